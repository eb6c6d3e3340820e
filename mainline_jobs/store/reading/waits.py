"""What bears on a few chosen waits. Times are in seconds since the epoch."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from mainline_jobs.store.database import Database
from mainline_jobs.store.reading import history
from mainline_jobs.store.reading.backlog import Pile
from mainline_jobs.store.reading.history import Period
from mainline_jobs.store.reading.rows import read, read_one


@dataclass(frozen=True)
class Wait:
    """One job's time between being ready and starting."""

    queue: str
    kind: str
    since: float
    until: float
    tenant: str | None = None
    key: str | None = None

    @property
    def seconds(self) -> float:
        return self.until - self.since


@dataclass(frozen=True)
class Circumstance:
    """A pause, a limit, a group or a deploy, for as long as it stayed the same."""

    sort: str
    name: str
    since: float
    until: float
    amount: int = 0  # A limit, or a group's budget.
    period: float = 0.0
    queue: str | None = None
    deploy: str | None = None
    kinds: Collection[str] = ()


class RunRow(NamedTuple):
    """An attempt in the queue of a wait."""

    kind: str
    tenant: str | None
    worker: str | None
    started: float
    ended: float
    has_key: bool = False  # The one that the waiting job needs.


def longest(database: Database, period: Period, queues: Collection[str], *, later: bool) -> list[Wait]:
    """Each kind's longest wait that ended in a period or, cut off at its end, `later`."""
    sql = f"""
        WITH wait AS MATERIALIZED (
            SELECT id, queue, kind, tenant, key, ready_at, least(started_at, %(until)s) - ready_at AS waited
            FROM ({history.attempts(later=later)}) AS attempt
            WHERE queue = ANY (%(queues)s) AND started_at >= %(since)s
                AND ready_at < least(started_at, %(until)s)
        )
        SELECT DISTINCT ON (queue, kind) queue, kind, date_part('epoch', ready_at),
            date_part('epoch', ready_at + waited), tenant, {history.KEY}
        FROM wait JOIN (SELECT queue, kind, max(waited) AS waited FROM wait GROUP BY 1, 2) AS worst
            USING (queue, kind, waited)
        ORDER BY queue, kind, ready_at DESC
    """
    return read(database, Wait, sql, **vars(period), queues=list(queues), most=history.MOST_ATTEMPTS)


def of_oldest(database: Database, piles: Sequence[Pile], until: datetime) -> list[Wait]:
    """The wait up to `until` of the oldest job in each pile of ready jobs, even if it has just left."""
    oldest = """
        SELECT tenant, concurrency_key FROM dramatiq.queue
        WHERE queue_name = pile.queue AND kind = pile.kind AND run_at <= pile.ready_at
            AND greatest(run_at, sent_at, ready_again_at) = pile.ready_at
    """
    sql = f"""
        SELECT queue, kind, date_part('epoch', ready_at), date_part('epoch', %(until)s), job.*
        FROM unnest(%(queues)s, %(kinds)s, %(holds)s::text[], %(times)s) AS pile (queue, kind, held, ready_at)
        LEFT JOIN LATERAL (
            {oldest} AND held IS NULL AND state = 'queued' AND hold IS NULL
            UNION ALL {oldest} AND hold = held::dramatiq.hold
            LIMIT 1
        ) AS job ON true
    """
    return read(
        database,
        Wait,
        # By the estimates a scan would meet the job early, but it may be the table's last.
        # A bitmap scan would go on through the whole pile after finding it.
        "SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; " + sql,
        queues=[pile.queue for pile in piles],
        kinds=[pile.kind for pile in piles],
        holds=[pile.hold for pile in piles],
        times=[pile.ready_at for pile in piles],
        until=until,
    )


def recorded_since(database: Database) -> float:
    sql = "SELECT date_part('epoch', coalesce(min(noted_at), 'infinity')) FROM dramatiq.circumstance"
    return read_one(database, float, sql)


def circumstances(database: Database, waits: Sequence[Wait], gone: Collection[str]) -> list[Circumstance]:
    """Those that may have touched these waits. The groups that are `gone` end at their last heartbeat."""
    what = "sort, name, amount, period, queue_name, deploy, kinds"
    sql = f"""
        SELECT sort, name, date_part('epoch', since), date_part('epoch', happened_at), coalesce(amount, 0),
            coalesce(date_part('epoch', period), 0), queue_name, deploy, coalesce(kinds, '{{}}')
        FROM (
            SELECT *, lag(happened_at, 1, '-infinity') OVER (PARTITION BY {what} ORDER BY noted_at) AS since
            FROM (
                SELECT {what}, began, happened_at, noted_at FROM dramatiq.circumstance
                WHERE noted_at >= to_timestamp(%(since)s)
                UNION ALL
                SELECT {what}, false, coalesce(
                    (SELECT heartbeat_at FROM dramatiq.worker WHERE id = name AND id = ANY (%(gone)s)),
                    'infinity'
                ), 'infinity'
                FROM dramatiq.present_circumstances()
            ) AS change
            WHERE sort = 'deploy' OR coalesce(queue_name, name) = ANY (%(names)s)
        ) AS change
        WHERE NOT began AND since < least(happened_at, to_timestamp(%(until)s))
    """
    return read(
        database,
        Circumstance,
        sql,
        since=min(wait.since for wait in waits),
        until=max(wait.until for wait in waits),
        names=list({name for wait in waits for name in (wait.queue, wait.kind, wait.tenant) if name}),
        gone=list(gone),
    )


def runs(
    database: Database, period: Period, waits: Sequence[Wait], before: Sequence[float], most_each: int
) -> list[list[RunRow]]:
    """For each wait, the attempts in its queue that ran meanwhile, the last to end first.

    Those of its own kind go back further, by its seconds in `before`.
    """
    sql = f"""
        SELECT number, kind, tenant, worker, date_part('epoch', started_at), date_part('epoch', ended_at),
            CASE WHEN kind = its_kind AND its_key IS NOT NULL THEN {history.KEY} = its_key END IS TRUE
        FROM (
            SELECT number, its_kind, its_key, id, kind, tenant, key, worker, started_at, ended_at,
                row_number() OVER (PARTITION BY number ORDER BY ended_at DESC) AS place
            FROM ({history.attempts(later=True)}) AS attempt JOIN (
                SELECT queue, kind, key, to_timestamp(since), to_timestamp(since - before),
                    to_timestamp(until), number
                FROM unnest(%(queues)s, %(kinds)s, %(keys)s::text[], %(starts)s, %(ends)s, %(before)s)
                    WITH ORDINALITY AS wait (queue, kind, key, since, until, before, number)
                OFFSET 0  -- Or the times are converted again for each attempt.
            ) AS wait (queue, its_kind, its_key, since, own_since, until, number) USING (queue)
            WHERE ending <> 'left' AND started_at < until
                AND ended_at > CASE WHEN kind = its_kind THEN own_since ELSE since END
        ) AS run
        WHERE place <= %(most_each)s ORDER BY number, place
    """
    found: list[list[RunRow]] = [[] for _ in waits]
    read(
        database,
        lambda number, *row: found[number - 1].append(RunRow(*row)),
        sql,
        **vars(period),
        most=history.MOST_ATTEMPTS,
        most_each=most_each,
        queues=[wait.queue for wait in waits],
        kinds=[wait.kind for wait in waits],
        keys=[wait.key for wait in waits],
        starts=[wait.since for wait in waits],
        ends=[wait.until for wait in waits],
        before=list(before),
    )
    return found
