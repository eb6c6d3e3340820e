"""Reading the schedules that are due, declared and stored alike, and sending their ticks."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from mainline_jobs.model import NewJob
from mainline_jobs.store.connection import Connection
from mainline_jobs.store.sending import as_json

# Each tick is a subtransaction, and past 64 in one transaction PostgreSQL slows down for every session.
BATCH = 50
BATCH_BYTES = 2**20

# sql/functions/schedules.sql says what each means.
Answer = Literal["sent", "taken", "unstarted", "unfinished", "paused", "held", "failed"]


class DueSchedule(NamedTuple):
    name: str
    kind: str
    spec: dict[str, Any]
    overlap: bool
    next_tick: datetime
    set_at: str | None = None  # Only a stored schedule has this and a message.
    message: str | None = None


class DueSchedules(NamedTuple):
    now: datetime
    next: datetime | None  # When the first is due of those that are not yet.
    due: list[DueSchedule]


class Ticking(NamedTuple):
    """A request to send a schedule's jobs and set its next tick to `following`, or to record `error`."""

    schedule: DueSchedule
    following: datetime
    jobs: Sequence[NewJob] = ()
    behind: bool = False  # Whether `following` is due too.
    passed_over: bool = False  # Whether catch_up dropped ticks.
    error: str | None = None


def due(connection: Connection, group: str) -> DueSchedules:
    [(found,)] = connection.query("SELECT dramatiq.due_schedules(%s, %s, %s)", (group, BATCH, BATCH_BYTES))
    schedules = [
        DueSchedule(name, kind, spec, overlap, _moment(tick), set_at, message)
        for name, kind, spec, overlap, tick, set_at, message in found["due"]
    ]
    return DueSchedules(_moment(found["now"]), found["next"] and _moment(found["next"]), schedules)


def send(connection: Connection, tickings: Sequence[Ticking]) -> list[Answer]:
    """Send the ticks, and return an answer for each.

    If time runs out the list is shorter, and the rest stay due.
    """
    rows = [
        {
            "name": one.schedule.name,
            "set_at": one.schedule.set_at,
            "spec": one.schedule.spec,
            "seen": one.schedule.next_tick.isoformat(),
            "following": one.following.isoformat(),
            "behind": one.behind,
            "jobs": as_json(one.jobs),
            "error": one.error,
        }
        for one in tickings
    ]
    # Do not escape non-ASCII text: a SQL_ASCII database cannot turn an escape back into a character.
    answers = connection.query("SELECT dramatiq.send_ticks(%s)", [json.dumps(rows, ensure_ascii=False)])
    return [answer for (answer,) in answers]


def _moment(text: str) -> datetime:
    return datetime.fromisoformat(text).astimezone(UTC)
