"""A group's trip to the database: it sends outcomes and a request, and gets claimed jobs and a report.

Times are the database's epoch seconds. The fields of `Request`, `Look` and `Report` are the keys of the JSON
that `trip` in claim.sql reads and writes. The last release's workers call that too, so no key can be renamed.

A group is one queue's threads in one worker. A lane is one tenant's ready jobs of one kind and priority, and
its head is the time at which the oldest of them came due.
"""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, TypedDict

from mainline_jobs.limits import Rule
from mainline_jobs.model import Outcome
from mainline_jobs.store.connection import Connection
from mainline_jobs.store.database import Database
from mainline_jobs.store.schema import VERSION
from mainline_jobs.store.sending import as_json

BEGINNING = -1e11  # Before any time that Python can name.
# Non-ASCII text is not escaped, since a database that is not UTF-8 refuses such escapes.
_dump = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Claimed(NamedTuple):
    """A claimed job's row."""

    id: str
    kind: str
    priority: int
    tenant: str  # "" for none.
    run_at: float
    scheduled_at: float | None  # The original run_at, if a retry or a wait has changed it since.
    sent_at: float  # When it was sent, or else last handed back or moved.
    attempt: int
    crashes: int
    forced: bool  # `max_age` does not apply, since an operator has retried it or it has waited in a step.
    message: str


class TooCostly(Claimed):
    """A claimed job whose cost can never fit its rate limit. The worker must fail it without running it."""

    error = ""


class FoundLane(NamedTuple):
    """A lane, and when one of its ready jobs came due."""

    kind: str
    priority: int
    tenant: str
    run_at: float
    wait: float | None  # If a pause or a limit stops it, for how many seconds, or -1 if that is not known.
    whole_kind: bool  # Whether its whole kind is stopped.


class Look(NamedTuple):
    """What a trip reads before it claims. worker/claiming/lane_discovery.py explains the three parts."""

    survey: int | None = None  # Read this many lanes of every kind.
    since: float | None = None
    arrivals: int | None = None  # Read this many of the tenants' jobs that became ready since `since`.
    flood_since: float | None = None  # Arrivals from before then do not count towards `flooded`.
    # Without a survey, try these lanes with no tenant for a job that came due since `since`.
    kinds: Sequence[str] = ()
    priorities: Sequence[int] = ()
    sweeps: Sequence[tuple[str, int, str]] = ()  # After each of these lanes, read a `page` more of its kind.
    page: int = 0
    # With `careful`, the trip claims nothing if it finds an open lane that is not in `expected`. If
    # `expected` is None, only a more urgent lane has that effect.
    careful: bool = False
    expected: list[str] | None = None
    ignored: Sequence[str] = ()  # Kinds that the worker does not know, whose lanes never stop the claim.


def lane_name(kind: str, priority: int, tenant: str) -> str:
    """Return a lane's name in the form that `Look.expected` uses."""
    return f"{kind}\x1e{priority}\x1e{tenant}"


class Request(NamedTuple):
    """What a group asks of one round trip."""

    worker: str
    epoch: int  # Rises each time the group registers. A trip with an older epoch claims nothing.
    queue: str
    free: int = 0  # How many jobs to claim for free threads.
    ahead: int = 0  # How many more to prefetch.
    suspect_ok: bool = True  # Whether it can run a job that has been caught in two crashes.
    fair: bool = True
    fleet_limit: int | None = None
    tenant_limit: int | None = None
    rates: Mapping[str, Sequence[Rule]] = {}  # By kind.
    # The lanes to take from, in order, each with the time from which to read it and the most jobs to take.
    kinds: Sequence[str] = ()
    priorities: Sequence[int] = ()
    tenants: Sequence[str] = ()
    heads: Sequence[float] = ()
    quotas: Sequence[int] = ()
    held_since: float = BEGINNING  # Release the jobs on hold that have come due since then.
    horizon: float = 2.0  # Report no job that is due later than this many seconds from now.
    # Every running job was either claimed after `running_since`, or is named in `running_before`.
    running_since: float = BEGINNING
    running_before: Sequence[str] = ()
    running_age: float | None = None  # The most seconds since `running_since`, by the worker's clock.
    # Ask for a count of the running jobs: "recent", or "full" to ignore the three fields above. The key is
    # called `census` because the last release's workers send it under that name.
    census: str | None = None
    shared: bool = False  # Unless this is set, count them only if the look finds more than one lane.
    look: Look | None = None
    version: int = VERSION  # The trip claims no job that needs a later schema version.
    tenants_here: Sequence[str] = ()  # Report these tenants' own limits, as well as those of the lanes'.


class Looked(TypedDict):
    """What a look found."""

    lanes: list[FoundLane]  # From the survey, or else from the lanes with no tenant.
    arrivals: list[FoundLane]
    flooded: bool | None  # There may have been more arrivals than were read.
    seconds: float  # How long those two took to read.
    pages: list[list[FoundLane]]
    page_seconds: float


class Counted(TypedDict):
    """The answer to `Request.census`."""

    others: list[tuple[str, str, int]]  # Other workers' running jobs, by kind and tenant.
    since: float  # With `before`, the next request's `running_since` and `running_before`.
    age: float  # How long before the count `since` was.
    before: list[str]
    seconds: float


class Report(TypedDict):
    """What a round trip returns besides the claimed jobs."""

    member: bool  # False once the group has been taken for dead. It claims nothing until it registers.
    claim: int  # The number of this trip's claim.
    began: float  # When the trip began and ended.
    now: float
    dropped: list[str]  # Outcomes whose claim no longer owned the job.
    again: float | None  # Seconds until a job on hold may be ready, or the queue's pause ends.
    behind: bool  # Some jobs on hold that are due were left for the next trip.
    held_seconds: float  # How long looking for them took.
    room: int  # How many jobs a pause and the fleet limit allowed.
    own_limits: dict[str, int] | None  # By tenant. None if no tenant of the queue has a limit of its own.
    surprised: bool  # The look found an unexpected lane, so nothing was claimed.
    cut: bool  # The claim stopped early, at a job that may not be prefetched or that would not fit.
    # For the request's lanes: their heads now (None if empty), their quotas within the limits, and their
    # `wait` and `whole_kind` as in `FoundLane`.
    lanes: tuple[list[float | None], list[int], list[float | None], list[bool]] | None
    unparked: list[FoundLane] | None  # Jobs that became ready when their concurrency key was released.
    look: Looked | None
    census: Counted | None
    too_costly: dict[str, str] | None  # The error of each `TooCostly` job, by id.


def trip(
    connection: Connection, request: Request, outcomes: Sequence[Outcome] = (), timeout: float = 10.0
) -> tuple[list[Claimed], Report]:
    """Store the outcomes and carry out the request. Returns the claimed jobs, most urgent first."""
    now = time.perf_counter()
    done = sorted([outcome for outcome in outcomes if outcome.plain])
    others = [outcome for outcome in outcomes if not outcome.plain] if len(done) < len(outcomes) else []
    asked = request._asdict()
    if look := request.look:
        sweeps = [
            {"kind": kind, "priority": priority, "tenant": name} for kind, priority, name in look.sweeps
        ]
        asked["look"] = look._asdict() | {"sweeps": sweeps}
    rows = connection.call(
        "trip",
        (
            _dump(asked),
            # Array literals: psycopg2 would adapt, and PostgreSQL parse, each item on its own.
            "{" + ",".join([job.id for job in done]) + "}",
            "{" + str([job.claim for job in done])[1:-1] + "}",
            "{" + str([int((now - (job.started or now)) * 1e6) for job in done])[1:-1] + "}",
            "{" + str([int((now - (job.ended or now)) * 1e6) for job in done])[1:-1] + "}",
            outcomes_json(others) if others else None,
        ),
        timeout,
    )
    *claimed, last = map(partial(tuple.__new__, Claimed), rows)  # Claimed._make, but in C.
    claimed.sort(key=attrgetter("priority", "run_at"))
    report: Report = json.loads(last.message)
    if errors := report["too_costly"]:
        for n, row in enumerate(claimed):
            if row.id in errors:
                claimed[n] = marked = TooCostly(*row)
                marked.error = errors[row.id]
    return claimed, report


def end_alone(connection: Connection, queue: str, outcome: Outcome, *, trial: bool = False) -> list[str]:
    """Store one outcome, or with `trial` only check that it could be stored.

    Returns a list with the job's id if the outcome was dropped because its claim no longer owns the job.
    """
    sql = "SELECT dramatiq.end_alone(%s, %s)::text[]"
    arguments = (queue, outcomes_json([outcome]))
    if trial:
        connection.query(f"BEGIN; {sql}; ROLLBACK", arguments)
        return []
    return list(connection.query(sql, arguments)[0][0])


def current(connection: Connection, ids: list[str]) -> set[tuple[str, int]]:
    """Return each of these jobs' ids with the number of the claim that now owns it, or None if none does."""
    sql = "SELECT message_id::text, claim FROM dramatiq.queue WHERE message_id = ANY (%s::uuid[])"
    return set(connection.query(sql, [ids]))


def was_sent_within(database: Database, id: str, seconds: float) -> bool:
    """Whether a send was merged into this job in the last `seconds`. That keeps it within `max_age`."""
    sql = """
        SELECT 1 FROM dramatiq.duplicate WHERE job = %s AND sent_at > now() - make_interval(secs => %s)
        LIMIT 1
    """
    return bool(database.query(sql, (id, seconds)))


def outcomes_json(outcomes: Iterable[Outcome]) -> str:
    now = time.perf_counter()
    rows = []
    for outcome in outcomes:
        row: dict[str, Any] = {"id": outcome.id, "claim": outcome.claim, "ending": outcome.ending}
        if outcome.started and outcome.ended:
            row["started_ago"] = round(now - outcome.started, 6)
            row["ended_ago"] = round(now - outcome.ended, 6)
        if outcome.message or outcome.delay:
            row["message"], row["delay"] = outcome.message, outcome.delay
        if failure := outcome.failure:
            row |= {"error_type": failure.type, "error": failure.message, "traceback": failure.traceback}
        if outcome.result:
            row["result"], row["result_ttl"] = outcome.result, outcome.result_ttl
        if outcome.followers:
            row["followers"] = as_json(outcome.followers)
        rows.append(row)
    return _dump(rows)
