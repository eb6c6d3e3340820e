"""A job's record as Django's TaskResult."""

from __future__ import annotations

import builtins
from datetime import UTC, datetime
from typing import Any

from django.conf import settings
from django.utils import timezone
from dramatiq.middleware import TimeLimitExceeded

from mainline_jobs import encoding
from mainline_jobs.django.backend.api import Task, TaskError, TaskException, TaskResult, TaskResultStatus
from mainline_jobs.errors import MessageError
from mainline_jobs.model import Failure
from mainline_jobs.store.reading.record import JobRecord
from mainline_middleware import Cancelled

BACKEND = "task_backend"  # The option that holds the alias of the backend that a task was enqueued on.
CANCELLED = Failure("Cancelled", "The job was cancelled.")

_STATUS = {
    "running": TaskResultStatus.RUNNING,
    "done": TaskResultStatus.SUCCESSFUL,
    "dead": TaskResultStatus.FAILED,
    "cancelled": TaskResultStatus.FAILED,
}
_RAISED_BY_THE_WORKER = {error.__name__: error for error in (Cancelled, MessageError, TimeLimitExceeded)}


def task_result(record: JobRecord, declared: Task[..., Any]) -> TaskResult[..., Any]:
    message = encoding.decode(record.message)
    options = message["options"]
    run_at = options.get("run_at")
    task = declared.using(
        # Kept within Django's range, since `manage.py jobs send` takes any.
        priority=max(-100, min(-record.priority, 100)),
        queue_name=options.get("queue"),
        run_after=run_at and _naive_unless_use_tz(datetime.fromisoformat(run_at)),
        backend=options.get(BACKEND),
    )
    status = _STATUS.get(record.state, TaskResultStatus.READY)
    errors = [task_error(run.failure) for run in record.runs if run.failure]
    if record.state == "cancelled":
        errors.append(task_error(CANCELLED))
    starts = [_moment(run.started_at) for run in record.runs]
    workers = [run.worker for run in record.runs]
    attempts = record.attempt - (record.state not in ("running", "done", "dead"))
    result: TaskResult[..., Any] = TaskResult(
        task=task,
        id=record.id,
        status=status,
        enqueued_at=_moment(record.sent_at),
        started_at=starts[0] if starts else None,
        last_attempted_at=starts[-1] if starts else None,
        finished_at=_moment(record.changed_at) if record.state in ("done", "dead", "cancelled") else None,
        args=message["args"],
        kwargs=message["kwargs"],
        backend=task.backend,
        errors=errors,
        # Django counts attempts by this list. Only the latest 50 are on record, so it is padded.
        worker_ids=[""] * (attempts - len(workers)) + workers,
    )
    if record.result is not None:
        amend(result, _return_value=encoding.decode(record.result))
    return result


def task_error(failure: Failure) -> TaskError:
    path = failure.type
    if "." not in path:  # A task's own errors are stored under their full names, unless they are built in.
        path = class_path(_RAISED_BY_THE_WORKER.get(path) or getattr(builtins, path, TaskException))
    text = failure.traceback or f"{failure.type}: {failure.message}\n"
    return TaskError(exception_class_path=path, traceback=text)


def class_path(error: type) -> str:
    return f"{error.__module__}.{error.__qualname__}"


def amend(result: TaskResult[..., Any], **fields: object) -> None:
    """A TaskResult is frozen, and this is how Django's own backends change one."""
    for name, value in fields.items():
        object.__setattr__(result, name, value)


def _moment(seconds: float) -> datetime:
    return _naive_unless_use_tz(datetime.fromtimestamp(seconds, UTC))


def _naive_unless_use_tz(moment: datetime) -> datetime:
    return moment if settings.USE_TZ else timezone.make_naive(moment, timezone.get_default_timezone())
