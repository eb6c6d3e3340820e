"""Reading the records that explain a few chosen waits. Times are in seconds since the epoch."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mainline_jobs.store.database import Database
from mainline_jobs.store.reading import history
from mainline_jobs.store.reading.history import Coverage
from mainline_jobs.store.reading.rows import read, read_one
from mainline_jobs.store.reading.waits import Wait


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


class Use(NamedTuple):
    """A use of threads: by one attempt, or by all of one kind's and tenant's attempts in one summary."""

    kind: str
    tenant: str | None
    since: float
    until: float
    worker: str | None = None
    claimed_until: float | None = None  # If the job stayed claimed after its worker had last been heard from.
    has_key: bool = False  # Whether it held the concurrency key that the waiting job needs.
    threads: float = 1.0  # On average.
    starts: float = 1.0  # For one attempt, its cost.


class Scope(NamedTuple):
    """What is read for one wait: its queue from `since` to `until`, and its own kind from `own_since`."""

    queue: str
    kind: str
    key_hash: int | None
    own_since: float
    since: float
    until: float
    width: int

    def in_whole_periods(self) -> "Scope":
        """The scope of the summaries that overlap this one."""
        since, until = history.whole_periods(self.since, self.until, self.width)
        own_since, _ = history.whole_periods(self.own_since, self.until, self.width)
        # The kind matters only if more of it is read. Leaving it out makes more scopes equal.
        kind = self.kind if own_since < since else ""
        return Scope(self.queue, kind, None, own_since, since, until, self.width)


class Attempts(NamedTuple):
    """A scope's single attempts, with totals over its whole periods that tell whether any is missing."""

    thread_seconds: float
    starts: int
    uses: list[Use] | None  # None if they are too many.


_SCOPES = """
    unnest(
        %(queue)s::text[], %(kind)s::text[], %(key_hash)s::integer[], %(own_since)s::float8[],
        %(since)s::float8[], %(until)s::float8[], %(width)s::integer[]
    ) WITH ORDINALITY AS scope (queue, its_kind, key_hash, own_since, since, until, its_width, number)
"""


def _columns(scopes: Sequence[Scope]) -> dict[str, list[object]]:
    return dict(zip(Scope._fields, map(list, zip(*scopes, strict=True)), strict=True))


def recorded_since(database: Database) -> float:
    """Return the time from which the record of circumstances is complete."""
    sql = "SELECT date_part('epoch', coalesce(min(noted_at), 'infinity')) FROM dramatiq.circumstance"
    return read_one(database, float, sql)


def circumstances(database: Database, waits: Sequence[Wait], gone: Collection[str]) -> list[Circumstance]:
    """Return the circumstances that may have affected these waits.

    The groups that are `gone` are taken to have ended at their last heartbeat.
    """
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
                    -- A pause that has run out keeps its row until a worker tidies up.
                    (
                        SELECT until FROM dramatiq.paused
                        WHERE scope = replace(sort, '_paused', '') AND name = present.name
                    ),
                    'infinity'
                ), 'infinity'
                FROM dramatiq.present_circumstances() AS present
            ) AS change
            WHERE sort IN ('deploy', 'limit_paused', 'shared_rate', 'shared_concurrency')
                OR coalesce(queue_name, name) = ANY (%(names)s)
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


def summaries(database: Database, known: Coverage, scopes: Sequence[Scope]) -> list[list[Use]]:
    """For each scope, a use for each tenant that a summary names, and one for the rest of its kind."""
    condition = """
        queue_name = queue AND starts_at >= own_since::bigint AND starts_at < until::bigint
        AND (kind = its_kind OR starts_at >= since)
    """
    sql = f"""
        SELECT number, kind, starts_at,
            -- The latest stored summary may end early, where the fresh ones begin.
            least(starts_at + width, CASE WHEN starts_at < stored_until THEN stored_until ELSE now END),
            thread_seconds, started, tenants
        FROM date_part('epoch', dramatiq.summarised_until()) AS stored_until,
            date_part('epoch', now()) AS now, {_SCOPES},
            LATERAL {history.summaries("its_width", condition)} AS summary
    """
    whole = [scope.in_whole_periods() for scope in scopes]
    distinct = list(dict.fromkeys(whole))
    found: dict[Scope, list[Use]] = {scope: [] for scope in distinct}

    def add(
        number: int,
        kind: str,
        since: float,
        until: float,
        held: float,
        starts: float,
        tenants: dict[str, list[float]] | None,
    ) -> None:
        if until <= since:
            return
        uses, seconds = found[distinct[number - 1]], until - since
        for tenant, (its_held, its_starts) in (tenants or {}).items():
            uses.append(Use(kind, tenant, since, until, threads=its_held / seconds, starts=its_starts))
            held, starts = held - its_held, starts - its_starts
        if held > 0.001 or starts > 0:
            uses.append(Use(kind, None, since, until, threads=max(held, 0) / seconds, starts=starts))

    history.read_summaries(database, known, add, sql, **_columns(distinct))
    return [found[scope] for scope in whole]


def attempts(database: Database, scopes: Sequence[Scope], scanned: int, returned: int) -> list[Attempts]:
    """Read each scope's single attempts, if there are no more than `returned`.

    Attempts are found by when they ended, and a long one ends after the scope does. So this looks through
    `scanned` attempts from the scope's start.
    """
    sql = f"""
        SELECT found.* FROM {_SCOPES}, LATERAL (
            SELECT to_timestamp(floor(own_since / its_width) * its_width),
                to_timestamp(floor(since / its_width) * its_width),
                to_timestamp(ceil(until / its_width) * its_width),
                to_timestamp(own_since), to_timestamp(since), to_timestamp(until)
            OFFSET 0  -- Or the times are converted again for each attempt.
        ) AS time (own_first, first, last, own_start, start, finish), LATERAL (
            WITH attempt AS MATERIALIZED (
                SELECT *, started_at < finish AND coalesce(claimed_until, ended_at) >
                    CASE WHEN kind = its_kind THEN own_start ELSE start END AS near
                FROM dramatiq.attempts_since(own_first, queue, %(scanned)s)
                WHERE ending <> 'left' AND started_at < last
            )
            SELECT
                coalesce(date_part('epoch', sum(least(ended_at, last) - greatest(started_at, first))
                    FILTER (WHERE ended_at > first)), 0),
                count(*) FILTER (WHERE started_at >= CASE WHEN kind = its_kind THEN own_first ELSE first END),
                CASE WHEN count(*) FILTER (WHERE near) <= %(returned)s THEN (
                    SELECT coalesce(json_agg(json_build_array(
                        kind, tenant, date_part('epoch', started_at), date_part('epoch', ended_at), worker,
                        date_part('epoch', claimed_until),
                        CASE WHEN kind = its_kind AND key_hash IS NOT NULL THEN key_hash = hashtext(
                            coalesce(key, (SELECT concurrency_key FROM dramatiq.queue WHERE message_id = id))
                        ) END IS TRUE,
                        1, coalesce(cost, (SELECT cost FROM dramatiq.queue WHERE message_id = id), 1)
                    )), '[]')
                    FROM attempt WHERE near
                ) END
            FROM attempt
        ) AS found
        ORDER BY number
    """

    def make(thread_seconds: float, starts: int, rows: list[list[Any]] | None) -> Attempts:
        return Attempts(thread_seconds, starts, None if rows is None else [Use(*row) for row in rows])

    settings = "SET LOCAL enable_bitmapscan = off; "
    return read(database, make, settings + sql, **_columns(scopes), scanned=scanned, returned=returned)
