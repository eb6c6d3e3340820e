"""Turning a queue's schedules into jobs. Every worker of the queue tries; the database lets one through."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from operator import attrgetter

from mainline_jobs.errors import MainlineError
from mainline_jobs.model import NewJob
from mainline_jobs.schedules import Schedule
from mainline_jobs.store import Connection, ticks
from mainline_jobs.store.ticks import Answer, DueSchedule, Ticking
from mainline_middleware import safe_logger

logger = safe_logger("mainline_jobs.scheduler")

# Builds a job from a kind, a tick's time and, for a stored schedule, its message.
TickJob = Callable[[str, datetime, str | None], NewJob]

_WHY_SKIPPED = {
    "unstarted": "the previous one has not started",
    "unfinished": "the previous one has not ended (overlap=False)",
}
_MOST_JOBS = 500


@dataclass
class Scheduler:
    """A duty that sends one batch of ticks. Heartbeats say when it is due."""

    group: str
    tick_job: TickJob
    # Since when the group has been in touch with the database, by `time.monotonic`.
    connected_since: Callable[[Connection], float] = attrgetter("opened_at")

    def run(self, connection: Connection) -> float:
        found = ticks.due(connection, self.group)
        if not found.due:
            return (found.next - found.now).total_seconds() if found.next else float("inf")
        # Allow an extra second, or a worker that has just started would drop a tick that another is sending.
        watched_since = found.now - timedelta(seconds=time.monotonic() - self.connected_since(connection) + 1)
        send_ticks(connection, found.due, self.tick_job, found.now, watched_since)
        return 0.0


def send_ticks(
    connection: Connection,
    schedules: Iterable[DueSchedule],
    tick_job: TickJob,
    now: datetime,
    watched_since: datetime,
) -> list[NewJob]:
    """Send as many due ticks as fit in one round trip, and return the jobs that were sent.

    The specs come from the database, so a worker of the last deploy follows the new one's schedule.
    """
    tickings = []
    jobs = size = 0
    for schedule in schedules:
        tickings.append(ticking := _plan(schedule, tick_job, now, watched_since))
        jobs += len(ticking.jobs)
        size += sum(len(job.message) for job in ticking.jobs)
        if jobs >= _MOST_JOBS or size >= ticks.BATCH_BYTES:
            break
    answered = list(zip(tickings, ticks.send(connection, tickings), strict=False))
    _log(answered)
    return [job for ticking, answer in answered if answer == "sent" for job in ticking.jobs]


def _plan(row: DueSchedule, tick_job: TickJob, now: datetime, watched_since: datetime) -> Ticking:
    try:
        most = min(_MOST_JOBS, ticks.BATCH_BYTES // len(row.message or " ") + 1)
        due = Schedule(**row.spec, overlap=row.overlap).due(row.next_tick, now, watched_since, most)
        jobs = [tick_job(row.kind, tick, row.message) for tick in due.ticks]
    except Exception as error:
        # Such as arguments that no longer fit the actor. It must not stop the other schedules.
        logger.error(
            "Cannot make the %s tick of %s, and will try again: %s",
            *(row.next_tick, row.name, error),
            exc_info=not isinstance(error, MainlineError),
        )
        text = f"{type(error).__name__}: {error!s:.1000}".replace("\0", " ")
        return Ticking(row, row.next_tick, error=text.encode("ascii", "backslashreplace").decode())
    return Ticking(row, due.following, jobs, behind=due.following <= now, passed_over=due.passed_over)


def _log(answered: Sequence[tuple[Ticking, Answer]]) -> None:
    """One line for each thing that happened, since it may have happened to thousands of schedules."""
    events = defaultdict(list)
    for ticking, answer in answered:
        row = ticking.schedule
        if answer in _WHY_SKIPPED:
            events[f"Skipped a tick of %s: {_WHY_SKIPPED[answer]}."].append(row.name)
        elif answer == "failed" and not ticking.error:
            events["The database refused a tick of %s. `mainline-jobs schedules` says why."].append(row.name)
        if ticking.passed_over and answer not in ("taken", "held", "failed"):
            events[f"Skipped ticks of %s that were missed (catch_up={row.spec['catch_up']!r})."].append(
                row.name
            )
    for line, names in events.items():
        logger.warning(line, ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else ""))
