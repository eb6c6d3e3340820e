"""Rate limits and named limits with their use, and the ends of pauses."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from mainline_jobs.store.database import Database
from mainline_jobs.store.reading.rows import read


@dataclass(frozen=True)
class RateRule:
    kind: str
    per_tenant: bool
    count: int
    period: float


@dataclass(frozen=True)
class RateUse:
    """One rate, and how much of it is used."""

    count: int
    period: float
    used: int = 0  # The cost of the starts within the last period.
    frees_in: float = 0.0  # Seconds until the first of those starts leaves the period.
    usual_cost: float = 1.0  # The mean cost of those starts.
    wanted: int = 0  # The cost of the jobs that it has refused, and keeps room for.

    @property
    def room(self) -> int:
        return self.room_for(None)

    def room_for(self, cost: int | None) -> int:
        """Estimate how many jobs may start now, if the last has this cost and the others the usual cost."""
        left = self.count - self.used - (cost or self.usual_cost)
        if left < 0 or self.used + self.wanted > self.count:
            return 0
        return 1 + int(left / self.usual_cost)


@dataclass(frozen=True)
class SharedLimit:
    name: str
    kinds: Sequence[str] = ()
    rates: Sequence[RateUse] = ()  # Several, while deploys disagree.
    concurrency: int | None = None
    running: Mapping[str, int] = field(default_factory=dict)  # By kind. Counted only under a concurrency.
    line: Sequence[str] = ()  # The kinds that it has just refused, in the order of their turns.
    paused: bool = False

    def room_for(self, cost: int | None) -> int:
        places = [] if self.concurrency is None else [max(self.concurrency - sum(self.running.values()), 0)]
        return min([*places, *(use.room_for(cost) for use in self.rates)], default=0)


@dataclass(frozen=True)
class PauseEnd:
    scope: str
    name: str
    until: datetime


@dataclass(frozen=True)
class OwnLimit:
    """One tenant's limit in a queue, in place of its tenant_limit."""

    queue: str
    tenant: str
    most: int


def rate_rules(database: Database) -> list[RateRule]:
    """Return the kinds' own rate limits, leaving out named limits."""
    sql = """
        SELECT kind, per_tenant, count, date_part('epoch', period) FROM dramatiq.rate_rule
        WHERE limit_name = ''
    """
    return read(database, RateRule, sql)


def kind_rates(database: Database) -> defaultdict[str, list[RateUse]]:
    return _rate_uses(database, "kind", "limit_name = '' AND NOT per_tenant")


def tenant_rates(database: Database, kind: str, tenant: str) -> list[RateUse]:
    return _rate_uses(database, "kind", "per_tenant AND kind = %(kind)s", kind, tenant)[kind]


def _rate_uses(
    database: Database, name: str, chosen: str, kind: str = "", tenant: str = ""
) -> defaultdict[str, list[RateUse]]:
    sql = f"""
        SELECT name, count, date_part('epoch', period), coalesce(used, 0),
            coalesce(date_part('epoch', first + period - now()), 0), coalesce(used::float8 / starts, 1),
            (SELECT coalesce(sum(cost), 0) FROM dramatiq.line_of(subject) WHERE ago < wait + patience)
        FROM (
            SELECT DISTINCT {name}, dramatiq.rate_subject(kind, %(tenant)s, limit_name), count, period
            FROM dramatiq.rate_rule WHERE period > '0' AND {chosen}
        ) AS rule (name, subject, count, period), LATERAL (
            SELECT sum(cost), count(*), min(started_at) FROM dramatiq.rate_start
            WHERE kind = subject AND started_at > now() - period
                AND number > (SELECT max(number) FROM dramatiq.rate_start WHERE kind = subject) - rule.count
        ) AS rate (used, starts, first)
        ORDER BY name, count
    """
    uses = defaultdict(list)
    for found, *use in read(database, lambda *row: row, sql, kind=kind, tenant=tenant):
        uses[found].append(RateUse(*use))
    return uses


def shared_limits(database: Database) -> list[SharedLimit]:
    """Every named limit that is declared or paused."""
    sql = """
        SELECT name, coalesce(kinds, '{}'), concurrency, (
            SELECT coalesce(json_object_agg(kind, jobs ORDER BY jobs DESC, kind), '{}') FROM (
                SELECT (SELECT kind FROM dramatiq.queue WHERE message_id = id), count(*)
                FROM dramatiq.running_under(subject) GROUP BY 1
            ) AS held (kind, jobs)
        ), ARRAY(
            SELECT waiting_kind FROM dramatiq.line_of(subject) WHERE ago < wait + patience ORDER BY since
        ), paused IS NOT NULL
        FROM (
            SELECT limit_name, array_agg(DISTINCT kind), min(count) FILTER (WHERE period = '0')
            FROM dramatiq.rate_rule WHERE limit_name <> '' GROUP BY limit_name
        ) AS declared (name, kinds, concurrency)
        FULL JOIN (SELECT name, true FROM dramatiq.pause WHERE scope = 'limit') AS pause (name, paused)
            USING (name),
        dramatiq.rate_subject('', '', name) AS subject
        ORDER BY name
    """
    rows = read(database, lambda *row: row, sql)
    rates = _rate_uses(database, "limit_name", "limit_name <> ''") if rows else {}
    return [SharedLimit(name, kinds, rates.get(name, ()), *rest) for name, kinds, *rest in rows]


def pause_ends(database: Database) -> list[PauseEnd]:
    """The pauses that will end by themselves, the soonest first."""
    sql = "SELECT scope, name, until FROM dramatiq.pause WHERE until IS NOT NULL ORDER BY until"
    return read(database, PauseEnd, sql)


def own_limits(database: Database) -> list[OwnLimit]:
    sql = "SELECT queue_name, tenant, most FROM dramatiq.tenant_limit ORDER BY queue_name, tenant"
    return read(database, OwnLimit, sql)


def cost_of(database: Database, id: str) -> int:
    sql = "SELECT coalesce(cost, 1) FROM dramatiq.queue WHERE message_id = %(id)s"
    return next(iter(read(database, int, sql, id=id)), 1)
