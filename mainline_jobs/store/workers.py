"""The statements by which a group registers, sends heartbeats and leaves, and those of shared upkeep."""

import itertools
import json
import os
import secrets
import socket
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple, TypedDict

from mainline_jobs.model import Outcome, Timings
from mainline_jobs.store.claims import outcomes_json
from mainline_jobs.store.connection import Connection
from mainline_jobs.store.schema import VERSION

# Short, so that a connection which has gone silent is replaced before its heartbeat is missed.
HEARTBEAT_TIMEOUT = 2.0
# Each call of `enter` uses a higher epoch than the last, even if the last was never answered.
_epochs = itertools.count(1)


@dataclass(frozen=True)
class Identity:
    """What identifies a group in the database."""

    queue: str
    metrics_address: str | None = None
    max_budget: int | None = None  # The most that an override can give it, if it cannot add threads.
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    # A replacement may have the same host name and pid, as in a container.
    token: str = field(default_factory=lambda: secrets.token_hex(4))

    @property
    def id(self) -> str:
        return f"{self.host}:{self.pid}:{self.token}"


class GroupHeartbeat(NamedTuple):
    """What a heartbeat says of one group."""

    id: str
    queue: str
    epoch: int
    budget: int
    stuck: int = 0
    stopping: bool = False
    busy: bool = True  # Whether it holds any job.


class HeartbeatReply(TypedDict):
    """The database's reply to a heartbeat."""

    now: float
    missed: list[str]  # The groups whose row was gone, locked or of another epoch.
    budgets: dict[str, int]  # Operators' overrides, by queue.
    cancelled: list[str]
    undeclared: list[str]  # The digests of the groups' declarations that the database lacks.
    catalog_changed: bool
    next_ticks: dict[str, float]  # By group, for those with a schedule that is due within the horizon.


class Trouble(NamedTuple):
    """Something that is wrong with a group, as `why` and `doctor` report it."""

    queue: str
    group: str
    claiming: bool  # If so, its process lacks only the connection that listens.
    error: str


class Depth(NamedTuple):
    jobs: dict[str, int]  # A queue's unfinished and dead jobs, by state.
    oldest_age: float | None  # Of its ready jobs.


def enter(
    connection: Connection,
    me: Identity,
    *,
    epoch: int,
    budget: int,
    routes: Mapping[str, str],
    held: Iterable[tuple[str, int]] = (),
    started_at: datetime | None = None,
    declaration: str | None = None,
    timings: Timings | None = None,
) -> int:
    """Register the group and return its new epoch. Claims that are not in `held` go back to the queue.

    `routes` has the kinds of the group's own queue. `declaration` is the digest of its app's registry.
    """
    row = {
        "id": me.id,
        "queue_name": me.queue,
        "host": me.host,
        "pid": me.pid,
        "metrics_address": me.metrics_address,
        "budget": budget,
        "max_budget": me.max_budget,
        "routes": dict(routes),
        "declaration": declaration,
        "version": VERSION,
        "stale_after": timings and f"{timings.stale.total_seconds():f} seconds",
        "silent_after": timings and f"{timings.silent.total_seconds():f} seconds",
        "started_at": started_at and started_at.isoformat(),
        "sessions": connection.session and [connection.session],
        "epoch": max(epoch + 1, next(_epochs)),
    }
    [(epoch,)] = connection.query(
        "SELECT dramatiq.enter(json_populate_record(NULL::dramatiq.worker, %s), %s)",
        (json.dumps(row, ensure_ascii=False), [f"{id}:{claim}" for id, claim in held]),
    )
    return int(epoch)


def beat(
    connection: Connection,
    groups: Sequence[GroupHeartbeat],
    *,
    sessions: Sequence[int] = (),
    horizon: timedelta = 2 * Timings.heartbeat,
) -> HeartbeatReply:
    """Send one heartbeat for these groups.

    `sessions` are the process's other database sessions. While any of them lasts, the groups do not count as
    disconnected.
    """
    ids, queues, epochs, budgets, stuck, stopping, _ = map(_array, zip(*groups, strict=True))
    busy = _array({group.queue for group in groups if group.busy})
    sessions = list(dict.fromkeys(filter(None, (*sessions, connection.session))))
    reply: HeartbeatReply = connection.query(
        "SELECT dramatiq.heartbeats(%s, %s, %s, %s, %s, %s, %s, %s, %s)",
        (ids, queues, epochs, budgets, stuck, stopping, busy, sessions or None, horizon),
        HEARTBEAT_TIMEOUT,
    )[0][0]
    return reply


def poll(connection: Connection, queues: Iterable[str], horizon: timedelta) -> dict[str, float]:
    """The queues that need a round trip, or were slow to check, each with the seconds that it took."""
    return dict(connection.query("SELECT * FROM dramatiq.poll(%s, %s)", (_array(queues), horizon)))


def _array(items: Iterable[object]) -> str:
    """Format an array literal. Given a list, psycopg2 and PostgreSQL would handle each item separately."""
    return "{" + json.dumps(list(items), ensure_ascii=False)[1:-1] + "}"


def report(connection: Connection, token: str, troubles: Iterable[Trouble], good_for: timedelta) -> None:
    """Replace this process's report of what is wrong with its groups."""
    host, pid = socket.gethostname(), os.getpid()
    # In ASCII, which a database in any encoding takes.
    groups = [
        one._asdict()
        | {"error": one.error[:1000].replace("\0", " ").encode("ascii", "backslashreplace").decode()}
        for one in troubles
    ]
    connection.query(
        """
        INSERT INTO dramatiq.trouble VALUES (%s, %s, %s, %s, now() + %s)
        ON CONFLICT (process) DO UPDATE SET groups = excluded.groups, good_until = excluded.good_until
        """,
        (f"{host}:{pid}:{token}", host, pid, json.dumps(groups), good_for),
        HEARTBEAT_TIMEOUT,
    )


def mark_stopping(connection: Connection, me: Identity) -> None:
    connection.query("UPDATE dramatiq.worker SET stopping = true WHERE id = %s", [me.id])


def leave(connection: Connection, me: Identity) -> None:
    """Remove a group that is running nothing."""
    connection.query(
        """
        SELECT FROM dramatiq.worker WHERE id = %(id)s FOR UPDATE;
        SELECT dramatiq.take_back(%(id)s, %(queue)s, '{}', 'returned', NULL, NULL);
        SELECT dramatiq.dismiss(%(id)s, %(queue)s)
        """,
        {"id": me.id, "queue": me.queue},
    )


def leave_running(connection: Connection, me: Identity, outcomes: Iterable[Outcome]) -> None:
    """Leave outcomes for jobs that only the process's exit can stop. Their rescuer stores them."""
    connection.query(
        "UPDATE dramatiq.worker SET stopping = true, heartbeat_at = now(), last_outcomes = %s WHERE id = %s",
        (outcomes_json(outcomes), me.id),
        HEARTBEAT_TIMEOUT,
    )


def rescue(
    connection: Connection,
    me: str,
    *,
    judging: bool,
    stale: timedelta,
    silent: timedelta,
    in_touch: timedelta | None = None,
) -> dict[str, int]:
    """Take back dead workers' jobs, and return how many each had."""
    arguments = (me, judging, stale, silent, in_touch)
    return dict(connection.query("SELECT * FROM dramatiq.rescue(%s, %s, %s, %s, %s)", arguments))


def prune(connection: Connection, queues: Iterable[str], keep: timedelta, batch: int) -> bool:
    """Remove one batch of old jobs, and return whether there are more."""
    sql = "SELECT dramatiq.prune_queues(%s, %s, %s)"
    return bool(connection.query(sql, (_array(queues), keep, batch))[0][0])


def summarise(connection: Connection) -> bool:
    """Returns whether the summaries are still behind."""
    return bool(connection.query("SELECT dramatiq.summarise()")[0][0])


def tidy(connection: Connection) -> None:
    connection.query("SELECT dramatiq.tidy()")


def depths(connection: Connection, queues: Sequence[str]) -> dict[str, Depth]:
    states = ("scheduled", "blocked", "ready", "running", "retrying", "dead")
    found = {queue: Depth(dict.fromkeys(states, 0), 0.0) for queue in queues}
    rows = connection.query("SELECT * FROM dramatiq.depths(%s)", [_array(queues)], timeout=30)
    for queue, state, jobs, age in rows:
        found[queue].jobs[state] = jobs
        if state == "ready":
            found[queue] = found[queue]._replace(oldest_age=max(age, 0.0))
    return found
