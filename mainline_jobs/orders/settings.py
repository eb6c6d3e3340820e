"""Orders that set pauses, budgets and tenants' own limits.

In each order, `shown` is a fingerprint of the setting as the operator's page showed it. A command passes
None, which skips the check. `registry` lets an order use a name that no worker has published yet.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

from mainline_jobs.control import Control
from mainline_jobs.insight.text import counted, listed, moment, printable
from mainline_jobs.insight.threads import budget_shortfall
from mainline_jobs.orders.order import Offer, Order, Receipt, nothing
from mainline_jobs.routing import Registry
from mainline_jobs.store import Database
from mainline_jobs.store.control import Scope, has_jobs
from mainline_jobs.store.reading import fleet, switches
from mainline_jobs.store.reading.switches import PauseRow

SCOPES: tuple[Scope, ...] = ("queue", "kind", "tenant", "limit")


class CurrentSettings:
    """The current settings, and offers to change them. A page reads each table once for all its offers."""

    def __init__(self, database: Database) -> None:
        self._database = database

    @cached_property
    def pauses(self) -> dict[tuple[str, str], PauseRow]:
        return {(row.scope, row.name): row for row in switches.pauses(self._database)}

    @cached_property
    def _overrides(self) -> dict[str, int]:
        return switches.overrides(self._database)

    @cached_property
    def _kinds(self) -> dict[tuple[str, str], list[str]]:
        return switches.kinds_under(self._database)

    @cached_property
    def _schedules(self) -> dict[str, int]:
        return switches.schedules_by_kind(self._database)

    def offer_pause_or_resume(self, scope: Scope, name: str) -> Offer:
        reach = self._affected_jobs(scope, name)
        if pause := self.pauses.get((scope, name)):
            return Offer(
                Resume(scope, name, _pause_fingerprint(pause)),
                f"Resume the {scope} {name}? That frees {reach}.",
            )
        return Offer(Pause(scope, name, ""), f"Pause the {scope} {name}? That holds back {reach}.")

    def _affected_jobs(self, scope: Scope, name: str) -> str:
        if scope == "tenant":
            return "all of its jobs, of every kind and in every queue"
        if scope == "kind":
            schedules = self._schedules.get(name, 0)
            ticks = f", and the ticks of its {counted(schedules, 'schedule')}" if schedules else ""
            return f"all of its jobs, for every tenant{ticks}"
        kinds = self._kinds.get((scope, name), [])
        which = f" of its {counted(len(kinds), 'kind')} ({listed(kinds)})" if kinds else " in it"
        return f"all jobs{which}, for every tenant"

    def offer_budget(self, queue: str, workers: int) -> Offer:
        order = SetBudget(queue, str(self._overrides.get(queue, "")))
        reach = f"each of its workers, now {workers:,}"
        return Offer(order, f"Set the budget of {queue}? That applies to {reach}, until it is reset.")

    def offer_tenant_limit(self, tenant: str) -> Offer:
        own = switches.own_limits(self._database, tenant)
        has = listed([f"{jobs:,} in {queue}" for queue, jobs in own.items()], 10) or "none"
        reach = "That applies to this tenant in one queue, across all workers"
        return Offer(
            SetTenantLimit(tenant, _limits_fingerprint(own)),
            f"Give {tenant} its own limit? {reach}. It has {has} now.",
        )


@dataclass(frozen=True)
class _Pausing(Order):
    scope: Scope
    name: str
    shown: str | None

    @property
    def subject(self) -> str:
        return f"the {self.scope} {self.name}"

    @property
    def _control_arguments(self) -> dict[str, Any]:
        return {scope: self.name if scope == self.scope else None for scope in SCOPES}

    @property
    def _label(self) -> str:
        prefix = {"tenant": "tenant ", "limit": "the limit "}.get(self.scope, "")
        return printable(prefix + self.name)

    def _pause(self, database: Database) -> PauseRow | None:
        return switches.find_pause(database, self.scope, self.name)

    def objection(self, database: Database) -> str | None:
        if self.shown is None or _pause_fingerprint(pause := self._pause(database)) == self.shown:
            return None
        if pause is None:
            return f"{self.subject} is no longer paused."
        end = f", until {moment(pause.until)}" if pause.until else ""
        return f"{self.subject} has been paused{' again' * bool(self.shown)} since that page was shown{end}."


@dataclass(frozen=True)
class Pause(_Pausing):
    until: timedelta | datetime | None = None
    registry: Registry | None = None

    def act(self, database: Database) -> Receipt:
        before = self._pause(database)
        Control(database, self.registry).pause(**self._control_arguments, until=self.until)
        after = self._pause(database)
        if before and after == before:
            end = f", until {moment(before.until)}" if before.until else ""
            return nothing(f"{self.subject} is paused already{end}.")
        text = f"Paused {self._label}" + (f" until {moment(after.until)}" if after and after.until else "")
        if self.scope == "tenant" and not has_jobs(database, self.name):
            return _tenant_has_no_jobs(text)
        return Receipt(f"{text}. Its running jobs will finish.")


@dataclass(frozen=True)
class Resume(_Pausing):
    registry: Registry | None = None

    def act(self, database: Database) -> Receipt:
        before = self._pause(database)
        Control(database, self.registry).resume(**self._control_arguments)
        return Receipt(f"Resumed {self._label}.") if before else nothing(f"{self.subject} is not paused.")


@dataclass(frozen=True)
class SetBudget(Order):
    queue: str
    shown: str | None
    threads: int | None = None  # None goes back to the registry's.
    registry: Registry | None = None

    @property
    def subject(self) -> str:
        return f"the budget of {self.queue}"

    def objection(self, database: Database) -> str | None:
        override = switches.overrides(database).get(self.queue)
        if self.shown in (None, str(override or "")):
            return None
        change = f"set to {override}" if override else "reset"
        return f"{self.subject} has been {change} since that page was shown."

    def act(self, database: Database) -> Receipt:
        before, control = switches.overrides(database).get(self.queue), Control(database, self.registry)
        if self.threads is None:
            control.reset_budget(self.queue)
            if before is None:
                return nothing(f"{self.queue} has the registry's budget already.")
            return Receipt(f"{self.queue} has the registry's budget again.")
        control.set_budget(self.queue, self.threads)
        if before == self.threads:
            return nothing(f"{self.subject} is set to {before} already.")
        serving = [
            group
            for group in fleet.workers(database)
            if group.queue == self.queue and group.health != "gone" and not group.stopping
        ]
        if shortfall := budget_shortfall(serving, self.threads):
            return Receipt(f"{self.queue} has its override, but {shortfall}.", "partial")
        return Receipt(f"{self.queue} has a budget of {self.threads} in each worker.")


@dataclass(frozen=True)
class SetTenantLimit(Order):
    tenant: str
    shown: str | None
    queue: str = ""
    jobs: int | None = None  # None goes back to the queue's limit for every tenant.
    registry: Registry | None = None

    @property
    def subject(self) -> str:
        return f"the limits of the tenant {self.tenant}"

    def objection(self, database: Database) -> str | None:
        if self.shown in (None, _limits_fingerprint(switches.own_limits(database, self.tenant))):
            return None
        return f"{self.subject} have changed since that page was shown."

    def act(self, database: Database) -> Receipt:
        before = switches.own_limits(database, self.tenant).get(self.queue)
        Control(database, self.registry).set_tenant_limit(self.queue, self.tenant, self.jobs)
        if before == self.jobs:
            limit = f"a limit of {before:,}" if before else "no limit of its own"
            return nothing(f"the tenant {self.tenant} has {limit} in {self.queue} already.")
        tenant = f"Tenant {printable(self.tenant)}"
        if self.jobs is None:
            return Receipt(f"{tenant} has no limit of its own in {self.queue} any more.")
        text = f"{tenant} may run {counted(self.jobs, 'job')} at once in {self.queue}"
        return Receipt(f"{text}.") if has_jobs(database, self.tenant) else _tenant_has_no_jobs(text)


def _tenant_has_no_jobs(done: str) -> Receipt:
    """Warn of a possible typo. Tenants are not declared, so we cannot refuse a misspelt one."""
    return Receipt(f"{done}, but no job has that tenant now.", "partial")


def _pause_fingerprint(pause: PauseRow | None) -> str:
    """Tell one pause from a later one, so that a stale page cannot end a pause that someone else has set."""
    return f"{pause.since.timestamp()} {pause.until and pause.until.timestamp()}" if pause else ""


def _limits_fingerprint(limits: dict[str, int]) -> str:
    return ascii(limits) if limits else ""
