"""Turning a queue's schedules into jobs. Every worker of the queue tries; the database lets one through."""

import logging
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any

from mainline_jobs.model import NewJob
from mainline_jobs.schedules import Schedule
from mainline_jobs.store import Connection, catalog

logger = logging.getLogger("mainline_jobs.scheduler")

TickJob = Callable[[str, datetime], NewJob | None]


def send_due_ticks(
    connection: Connection,
    schedules: Iterable[tuple[str, dict[str, Any], float]],
    tick_job: TickJob,
    now: float,
    watched_since: float,
) -> float:
    """Send what is due, and return the time of the next tick. Times are the database's epoch seconds.

    The specs come from the database, so a worker of the last deploy follows the new one's schedule.
    """
    soonest = float("inf")
    for kind, spec, next_tick in schedules:
        if next_tick > now:
            soonest = min(soonest, next_tick)
            continue
        seen = _moment(next_tick)
        try:
            due = Schedule(**spec).due(seen, _moment(now), _moment(watched_since))
            jobs = [job for tick in due.ticks if (job := tick_job(kind, tick))]
        except Exception:
            # Such as a middleware's refusal. It must not stop the other schedules, or the upkeep.
            logger.exception("Cannot make the %s tick of %s, and will try again.", seen, kind)
            continue
        if len(jobs) < len(due.ticks):
            continue  # A worker that knows the kind will send it.
        answer = catalog.tick(connection, kind, spec, seen, due.following, jobs)
        if answer == "skipped" and due.ticks:
            logger.warning(
                "Skipped the %s tick of %s: the previous one has not started.", due.ticks[-1], kind
            )
        if answer != "taken" and due.passed_over:
            logger.warning(
                "Skipped ticks of %s that were missed since %s (catch_up=%r).", kind, seen, spec["catch_up"]
            )
        soonest = min(soonest, due.following.timestamp())
    return soonest


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
