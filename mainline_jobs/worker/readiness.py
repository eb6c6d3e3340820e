"""The health check that fails from a worker's boot until the database has answered each of its groups."""

import time
from collections.abc import Callable, Collection, Iterable

from mainline_jobs.worker.group import Group
from mainline_middleware import add_health_check

# A probe waits this many seconds for the first answers, so that a successor's start does not fail one.
_PATIENCE = 0.8


def require_first_answers(
    queues: Collection[str], groups: Callable[[], Iterable[Group]]
) -> Callable[[], None]:
    """Add the health check, and return the function that removes it."""
    unanswered = set(queues)

    def problem() -> str | None:
        deadline = time.monotonic() + _PATIENCE
        while unanswered:
            unanswered.difference_update([group.queue for group in groups() if group.answered])
            if (left := sorted(unanswered)) and time.monotonic() > deadline:
                return "\n".join(f"{queue} has not been able to claim yet" for queue in left)
            time.sleep(0.005)
        return None

    return add_health_check(problem)
