"""Why the threads that a queue has in use differ from what its budget would suggest."""

from collections.abc import Iterator, Sequence

from mainline_jobs.insight.queues import QueueFacts
from mainline_jobs.insight.text import counted
from mainline_jobs.store.reading.fleet import GroupRow


def thread_notes(queue: QueueFacts) -> Iterator[str]:
    if (over := len(queue.on_threads) - queue.threads) > 0:
        yield f"its budget was lowered while jobs ran, so it is {counted(over, 'thread')} over until they end"
    if stopping := len(queue.jobs_on_threads_of(queue.alive)) - len(queue.on_threads):
        yield f"a worker that is stopping is still running {counted(stopping, 'job')}"
    if queue.left_running:
        rescuer = "another worker" if queue.serving else "the next worker to start"
        yield f"a worker that has gone left {counted(queue.left_running, 'job')}, for {rescuer} to take back"
    if shortfall := budget_shortfall(queue.serving, queue.settings.override):
        yield shortfall


def budget_shortfall(groups: Sequence[GroupRow], override: int | None) -> str | None:
    """Say which workers cannot apply a budget override, if any."""
    limits = [group.max_budget for group in groups if group.max_budget and group.max_budget < (override or 0)]
    if not limits:
        return None
    return (
        f"{counted(len(limits), 'worker')} cannot go above {max(limits)}: the `dramatiq` command cannot "
        f"add threads. Use `mainline-jobs worker` for a budget of {override}"
    )
