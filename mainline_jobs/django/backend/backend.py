"""The class that Django's `TASKS` setting names."""

from __future__ import annotations

from functools import cache
from typing import Any, ParamSpec, TypeVar

from django.utils import timezone

from mainline_jobs.django.backend.api import (
    DEFAULT_TASK_QUEUE_NAME,
    BaseTaskBackend,
    InvalidTask,
    Task,
    TaskResult,
    TaskResultDoesNotExist,
    TaskResultStatus,
    normalize_json,
    signals,
)
from mainline_jobs.django.backend.results import BACKEND
from mainline_jobs.django.backend.running import DecoratorsQueue, TaskRunner
from mainline_jobs.django.wiring import project_broker
from mainline_jobs.django_advice import lacks_the_app
from mainline_jobs.errors import ConfigurationError, OptionError, RoutingError
from mainline_jobs.options import job_id

P = ParamSpec("P")
R = TypeVar("R")


@cache
def _runner() -> TaskRunner:
    return TaskRunner(project_broker())


class TaskBackend(BaseTaskBackend):
    """A backend for `django.tasks`, which runs each task as a job whose kind is the task's dotted path.

    Priorities, `run_after`, coroutines, `takes_context`, results and the signals work as Django describes
    them. `enqueue` joins `atomic()` as a send does.

    - A task's route overrules its decorator's `queue_name`. `using(queue_name=...)` chooses any declared
      queue.
    - The backend's `OPTIONS` are actor options for the tasks defined on it, such as `{"max_retries": 3}`. By
      default a task that raises is not retried, but one whose worker dies runs again.
    - A result lasts as long as its job, by default seven days once it is done. A cancelled task has `FAILED`.
    - Each app's `tasks.py` is imported, and so is any other task that a route names. That holds whichever
      backend `TASKS` names, so tests can use Django's Immediate or Dummy backend with the same routes.

    Raises:
        ConfigurationError: `"mainline_jobs.django"` is not in `INSTALLED_APPS`.
    """

    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        if lacks_the_app():
            raise ConfigurationError(f'TASKS[{alias!r}] needs "mainline_jobs.django" in INSTALLED_APPS.')
        # Django's default allows one queue, called "default". Ours are those that the registry declares.
        super().__init__(alias, {"QUEUES": [], **params})

    def validate_task(self, task: Task[..., Any]) -> None:
        """Check a task and declare its actor. Django calls this for each task as it is defined."""
        super().validate_task(task)
        if task.module_path not in _runner().tasks:
            _runner().declare(task, self.options)

    def enqueue(self, task: Task[P, R], args: Any, kwargs: Any) -> TaskResult[P, R]:
        """Send the task's job. Raises `InvalidTask` if the task has no route, or names an unknown queue."""
        self.validate_task(task)
        broker, kind = project_broker(), task.module_path
        # A route is needed even if the task names a queue, since no worker would boot without one.
        if kind not in broker.registry.routes:
            raise InvalidTask(f"the task has no queue. Route it with registry.add_kind({kind!r}, queue=...).")
        options: dict[str, Any] = {BACKEND: self.alias, "priority": -int(task.priority)}
        if _was_given_a_queue(task):
            options["queue"] = task.queue_name
        if (moment := task.run_after) is not None:
            zone = timezone.get_default_timezone()
            options["run_at"] = moment if timezone.is_aware(moment) else timezone.make_aware(moment, zone)
        args, kwargs = normalize_json(args), normalize_json(kwargs)
        try:
            message = broker.actors[kind].send_with_options(args=args, kwargs=kwargs, **options)
        except RoutingError as error:
            raise InvalidTask(str(error)) from None
        result = TaskResult(
            task=task,
            id=message.message_id,
            status=TaskResultStatus.READY,
            enqueued_at=timezone.now(),
            started_at=None,
            last_attempted_at=None,
            finished_at=None,
            args=args,
            kwargs=kwargs,
            backend=self.alias,
            errors=[],
            worker_ids=[],
        )
        signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> TaskResult[..., Any]:
        """Return a task's result. Raises `TaskResultDoesNotExist` if its job is unknown or was pruned."""
        try:
            id = job_id(result_id)
        except OptionError:
            raise TaskResultDoesNotExist(result_id) from None
        if (result := _runner().result(id)) is None:
            raise TaskResultDoesNotExist(result_id)
        return result


def _was_given_a_queue(task: Task[..., Any]) -> bool:
    """The route overrules the decorator's queue, and only `using` overrules the route."""
    if isinstance(task.queue_name, DecoratorsQueue):
        return False
    # Repeating the default's or the decorator's name chooses no queue, unless a queue of that name is
    # declared.
    unspecific = DEFAULT_TASK_QUEUE_NAME, _runner().tasks[task.module_path].queue_name
    return task.queue_name in project_broker().registry.queues or task.queue_name not in unspecific


def adopt_task(task: Any) -> None:
    """Declare the actor of a routed task that belongs to another backend, since `using` may send it here."""
    if task.module_path not in project_broker().actors:
        _runner().declare(task, {})
