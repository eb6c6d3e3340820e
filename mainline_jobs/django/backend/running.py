"""Tasks as actors: declaring them, and their context and signals while they run."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import dramatiq
from django.utils import timezone

from mainline_jobs import failures
from mainline_jobs.broker import Broker
from mainline_jobs.django.backend.api import (
    Task,
    TaskContext,
    TaskException,
    TaskResult,
    TaskResultStatus,
    normalize_json,
    signals,
)
from mainline_jobs.django.backend.results import (
    BACKEND,
    CANCELLED,
    amend,
    class_path,
    task_error,
    task_result,
)
from mainline_jobs.django.connections import like_a_request
from mainline_jobs.errors import OptionError
from mainline_jobs.execution.claim import Claim
from mainline_jobs.options import no_actor_option
from mainline_jobs.store.reading.record import read_record
from mainline_middleware import Cancelled, Job, Proceed

_running: ContextVar[TaskResult[..., Any]] = ContextVar("mainline_task_result")
_RESULT_KEY = "task_result"  # Where a claim keeps its TaskResult, from the layer to the last hook.


class DecoratorsQueue(str):
    """A queue name that came from a task's decorator, as opposed to one that `using` was given."""


class TaskRunner(dramatiq.Middleware):
    def __init__(self, broker: Broker) -> None:
        self.tasks: dict[str, Task[..., Any]] = {}  # By kind, each as its decorator made it.
        self.needs_thread = self.tasks  # Only tasks need a thread, since their signals' receivers may block.
        self._broker = broker
        broker.add_middleware(self)
        broker.chain.add_layer(self._around_task, needs_thread=self.tasks)

    @property
    def actor_options(self) -> set[str]:
        return {BACKEND}

    def declare(self, task: Task[..., Any], options: Mapping[str, Any]) -> None:
        """Declare a task's actor. Its route may be added later."""
        broker, kind = self._broker, task.module_path
        for name in options.keys() - broker.actor_options:
            raise OptionError(f"the OPTIONS of TASKS: {no_actor_option(name, broker.actor_options)}")
        # Django has no retries, so a task may not be safe to repeat after it has raised.
        defaults = {"max_retries": 0}
        dramatiq.actor(
            _with_context(task.func) if task.takes_context else task.func,
            actor_name=kind,
            queue_name=task.queue_name,
            priority=-int(task.priority),  # Django runs the higher first, and Dramatiq the lower.
            broker=broker,
            **{**defaults, **options, "store_results": True},
        )
        object.__setattr__(task, "queue_name", DecoratorsQueue(task.queue_name))  # A Task is frozen.
        self.tasks[kind] = task

    def result(self, id: str) -> TaskResult[..., Any] | None:
        record = read_record(self._broker.sender.writer.query, id)
        task = record and self.tasks.get(self._broker.kinds.look_up(record.kind))
        return task_result(record, task) if record and task else None

    def _around_task(self, job: Job, proceed: Proceed) -> object:
        if job.kind not in self.tasks:
            return proceed(job)
        if (result := self.result(job.id)) is None:
            raise Cancelled("The job was discarded as it started.")
        vars(job.message)[_RESULT_KEY] = result
        _running.set(result)
        try:
            signals.task_started.send(type(result.task.get_backend()), task_result=result)
            value = normalize_json(proceed(job))
        except BaseException as error:
            if type(error).__module__ != "builtins":  # A TaskError imports its class, so store the full path.
                failures.store_as(error, class_path(type(error)))
            raise
        amend(result, _return_value=value)
        return value

    # Only these hooks know whether a retry follows, in which case the task has not finished.

    def after_ack(self, broker: dramatiq.Broker, message: dramatiq.MessageProxy) -> None:
        if isinstance(message, Claim) and _RESULT_KEY in vars(message) and message.rerun is None:
            _finish(message, vars(message)[_RESULT_KEY], TaskResultStatus.SUCCESSFUL)

    def after_nack(self, broker: dramatiq.Broker, message: dramatiq.MessageProxy) -> None:
        if not isinstance(message, Claim) or (result := vars(message).get(_RESULT_KEY)) is None:
            return
        if message.job and message.job.ending == "cancelled":
            error: BaseException = Cancelled(CANCELLED.message)
        else:
            error = message.error or message.fault or TaskException("A middleware failed the message.")
        result.errors.append(task_error(failures.describe(error)))
        try:
            raise error
        except BaseException:  # Receivers expect to find the error in sys.exc_info().
            _finish(message, result, TaskResultStatus.FAILED)


def _finish(claim: Claim, result: TaskResult[..., Any], status: TaskResultStatus) -> None:
    amend(result, status=status, finished_at=timezone.now())
    backend = type(result.task.get_backend())
    like_a_request(claim.job, lambda: signals.task_finished.send(backend, task_result=result))


def _with_context(func: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return func(TaskContext(task_result=_running.get()), *args, **kwargs)

    async def acall(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    wrapper = acall if inspect.iscoroutinefunction(func) else call
    # So that the arguments are checked at each send, and secret ones are masked by their names.
    signature = inspect.signature(func)
    vars(wrapper)["__signature__"] = signature.replace(parameters=list(signature.parameters.values())[1:])
    return wrapper
