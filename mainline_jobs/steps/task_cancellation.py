"""Making sure that each task of a cancelled async job gets `Cancelled`.

The error is first raised at the steps that are under way. Other tasks would go on working during the
compensation, and one that only waits for any task to end would mistake the cancellation for a result. So each
of them gets the error at its next step.
"""

import asyncio
from typing import Any

from mainline_middleware import Cancelled
from mainline_middleware.awaited import package_of, suspended_frames

Task = asyncio.Task[Any]


class TasksToCancel:
    def __init__(self, tasks: list[Task]) -> None:
        """`tasks` are the job's other tasks, at the moment when one of its steps first raises Cancelled."""
        self._awaiting = {
            task: task._fut_waiter  # type: ignore[attr-defined]
            for task in tasks
            if not (task.done() or _passes_errors_on(task))
        }

    def take(self, task: Task) -> bool:
        """Remove the task. Returns True if neither a step nor what it awaited has given it Cancelled yet."""
        if task not in self._awaiting:
            return False
        future = self._awaiting.pop(task)
        error = future.exception() if future and future.done() and not future.cancelled() else None
        return not (
            isinstance(error, Cancelled)
            or (isinstance(error, BaseExceptionGroup) and error.subgroup(Cancelled))
        )


def _passes_errors_on(task: Task) -> bool:
    """Whether it is in a TaskGroup's exit, `as_completed` or `wait_for`, which raise what their tasks do."""
    frames = suspended_frames(task.get_coro())
    names = {
        frame.f_code.co_qualname.rpartition("<locals>.")[2]
        for frame in frames
        if package_of(frame) == "asyncio"
    }
    return any(
        name.startswith("TaskGroup.") or name.endswith(("_wait_for_one", "wait_for")) for name in names
    )
