"""A group's round trip: outcomes out, claims back."""

import json
import time
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple, TypedDict

from mainline_jobs.model import Outcome
from mainline_jobs.store.connection import Connection
from mainline_jobs.store.sending import as_json


class Claimed(NamedTuple):
    """A claimed job's row. Times are the database's epoch seconds."""

    id: str
    kind: str
    priority: int
    run_at: float
    scheduled_at: float
    ready_at: float
    attempt: int
    suspect: bool  # It has been caught in two crashes.
    message: str


class Position(NamedTuple):
    """A place among a kind's ready jobs."""

    priority: int
    run_at: float


START = Position(-(2**31), float("-inf"))


class Lane(NamedTuple):
    """A kind to claim, from which position, and its rate limit as starts in a period of seconds."""

    kind: str
    position: Position = START
    rate: tuple[int, float] | None = None


class Request(NamedTuple):
    worker: str
    epoch: int
    queue: str
    lanes: Sequence[Lane] = ()
    free: int = 0
    ahead: int = 0
    fleet_limit: int | None = None
    suspect_ok: bool = True
    outcomes: Sequence[Outcome] = ()


class Report(TypedDict):
    member: bool  # False once the group has been taken for dead. It claims nothing until it enters again.
    claim: int
    now: float
    dropped: list[str]  # Outcomes whose claim no longer owned the job.
    again: float | None  # Seconds until a held job may be ready.
    heads: dict[str, list[float]]  # Each kind's first ready job.
    scan_seconds: float | None  # How long those took to find.


def exchange(connection: Connection, request: Request, timeout: float = 10.0) -> tuple[list[Claimed], Report]:
    now = time.perf_counter()
    done = sorted([outcome for outcome in request.outcomes if outcome.plain])
    others = [o for o in request.outcomes if not o.plain] if len(done) < len(request.outcomes) else []
    lanes = [
        {"kind": kind, "priority": priority, "run_at": str(run_at)}
        | ({"rate": rate[0], "period": rate[1]} if rate else {})
        for kind, (priority, run_at), rate in request.lanes
    ]
    rows = connection.query(
        "SELECT * FROM dramatiq.exchange(%s,%s,%s,%s,%s,%s,%s,%s,%s,%s,%s,%s,%s)",
        (
            request.worker,
            request.epoch,
            request.queue,
            # Array literals: psycopg2 would adapt, and PostgreSQL parse, each item on its own.
            "{" + ",".join([job.id for job in done]) + "}",
            "{" + str([job.claim for job in done])[1:-1] + "}",
            "{" + str([int((now - (job.started or now)) * 1e6) for job in done])[1:-1] + "}",
            "{" + str([int((now - (job.ended or now)) * 1e6) for job in done])[1:-1] + "}",
            outcomes_json(others) if others else None,
            json.dumps(lanes),
            request.free,
            request.ahead,
            request.fleet_limit,
            request.suspect_ok,
        ),
        timeout,
    )
    *claimed, last = map(Claimed._make, rows)
    claimed.sort(key=attrgetter("priority", "run_at"))
    return claimed, json.loads(last.message)


def current(connection: Connection, ids: list[str]) -> set[tuple[str, int]]:
    """Each of these jobs with its current claim."""
    sql = "SELECT message_id::text, claim FROM dramatiq.queue WHERE message_id = ANY (%s::uuid[])"
    return set(connection.query(sql, [ids]))


def outcomes_json(outcomes: Iterable[Outcome]) -> str:
    now = time.perf_counter()
    return json.dumps(
        [
            {
                "id": outcome.id,
                "claim": outcome.claim,
                "ending": outcome.ending,
                "started_ago": outcome.started and now - outcome.started,
                "ended_ago": outcome.ended and now - outcome.ended,
                "delay": outcome.delay,
                "message": outcome.message,
                "error_type": outcome.failure and outcome.failure.type,
                "error": outcome.failure and outcome.failure.message,
                "traceback": outcome.failure and outcome.failure.traceback,
                "result": outcome.result,
                "result_ttl": outcome.result_ttl,
                "followers": as_json(outcome.followers) or None,
                "barrier": outcome.barrier,
                "barrier_followers": as_json(outcome.barrier_followers),
            }
            for outcome in outcomes
        ]
    )
