"""What an operator can do to a running system. It needs the database, not the app."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from datetime import datetime, timedelta
from uuid import UUID

from mainline_jobs import erasure
from mainline_jobs.errors import MainlineError, NoSuchJob, OptionError, RoutingError, StepError, nearest
from mainline_jobs.operators import acting_as
from mainline_jobs.options import check_state, job_id
from mainline_jobs.routing import Registry
from mainline_jobs.schedules import LONGEST
from mainline_jobs.sending.options import check_key
from mainline_jobs.store import Database, catalog, control, rewinding
from mainline_jobs.store.control import Action, Filter, Scope
from mainline_jobs.store.reading.jobs import by_id
from mainline_jobs.store.reading.steps import StepName

# An override starts this many threads in every worker of the queue, so a slip of the keyboard must not.
MAX_BUDGET = 10_000

Tenant = str | int | UUID | None


class Control:
    """Jobs are chosen by messages or ids, by `queue`, `kind`, `tenant` and `state`, or by both together.

    Each change passes over the jobs that it does not apply to, and returns how many it changed.
    """

    def __init__(
        self,
        database: Database,
        registry: Registry | None = None,
        check_shard: Callable[[Sequence[str]], None] = lambda ids: None,
    ) -> None:
        self._database = database
        self._check_shard = check_shard  # It refuses the ids of another shard's jobs.
        self._registry = registry or Registry()

    def acting_as(self, user: str) -> AbstractContextManager[None]:
        """Name the person for whom the block acts, in the audit record."""
        return acting_as(user, "code")

    def pause(
        self,
        queue: str | None = None,
        *,
        kind: str | None = None,
        tenant: Tenant = None,
        limit: str | None = None,
        until: datetime | timedelta | None = None,
    ) -> None:
        """Start no more jobs of a queue, a kind, a tenant or a named limit. Those that are running finish.

        It lasts until a resume, or with `until`, to that time or for that long. It never shortens a pause.
        """
        _check_until(until)
        control.pause(self._database, *self._one_of(queue, kind, tenant, limit), until)

    def resume(
        self,
        queue: str | None = None,
        *,
        kind: str | None = None,
        tenant: Tenant = None,
        limit: str | None = None,
    ) -> None:
        control.resume(self._database, *self._one_of(queue, kind, tenant, limit))

    def set_tenant_limit(self, queue: str, tenant: str | int | UUID, n: int | None) -> None:
        """Let one tenant run `n` jobs at once in a queue, in place of its tenant_limit. None undoes that."""
        if n is not None and not (type(n) is int and 1 <= n < 2**31):
            raise RoutingError(
                f"a tenant cannot have a limit of {n!r}. Give a whole number of at least 1, "
                "or None for the queue's own; to stop the tenant, pause it."
            )
        control.set_tenant_limit(self._database, self._known("queue", queue), check_key("tenant", tenant), n)

    def set_budget(self, queue: str, budget: int) -> None:
        """Override a queue's budget in every worker, until it is reset."""
        if type(budget) is not int or not 1 <= budget <= MAX_BUDGET:
            raise RoutingError(
                f"queue {queue!r} cannot have a budget of {budget!r}. "
                f"Give a whole number from 1 to {MAX_BUDGET:,}; to stop the queue, pause it."
            )
        control.set_budget(self._database, self._known("queue", queue), budget)

    def reset_budget(self, queue: str) -> None:
        control.set_budget(self._database, self._known("queue", queue), None)

    def cancel(
        self,
        *jobs: object,
        queue: str | None = None,
        kind: str | None = None,
        state: str | None = None,
        tenant: Tenant = None,
    ) -> int:
        """Cancel waiting jobs, and interrupt running ones. A job with steps runs on, to compensate."""
        return self._change("cancel", jobs, queue, kind, state, tenant)

    def retry(
        self,
        *jobs: object,
        queue: str | None = None,
        kind: str | None = None,
        state: str | None = None,
        tenant: Tenant = None,
        from_step: str | None = None,
    ) -> int:
        """Give dead and cancelled jobs another attempt, and run retrying ones now.

        A scheduled job runs now only if it is chosen by its id or by `state`. With `from_step`, such as
        "charge" or "charge #2", one job first forgets that step and the later ones.
        """
        if from_step is None:
            return self._change("retry", jobs, queue, kind, state, tenant)
        if len(jobs) != 1 or (queue, kind, state, tenant) != (None,) * 4:
            raise OptionError("a retry from a step is for one job. Give its id, and no filter.")
        id = job_id(jobs[0])
        if not (found := by_id(self._database, [id])):
            raise NoSuchJob.of(id)
        step = find_step(self._database, found[0].id, from_step)
        if why_not := rewinding.retry_from(self._database, found[0].id, step, None):
            raise refusal(why_not, id, step.label)
        return 1

    def discard(
        self,
        *jobs: object,
        queue: str | None = None,
        kind: str | None = None,
        state: str | None = None,
        tenant: Tenant = None,
    ) -> int:
        """Delete jobs that are not running, with their record."""
        return self._change("discard", jobs, queue, kind, state, tenant)

    def move(
        self,
        *jobs: object,
        to: str,
        queue: str | None = None,
        kind: str | None = None,
        state: str | None = None,
        tenant: Tenant = None,
    ) -> int:
        """Put waiting, dead and cancelled jobs in another declared queue."""
        return self._change(
            "move", jobs, queue, kind, state, tenant, self._known("queue", to, must_be_declared=True)
        )

    def erase(self, *, tenant: str | int | UUID, timeout: timedelta = erasure.TIMEOUT) -> int:
        """Stop a tenant's work, and delete its jobs, schedules and name for good. It can be run again.

        It waits for running jobs to stop, and raises ErasureIncomplete if anything is left after `timeout`.
        """
        return erasure.erase(self._database, check_key("tenant", tenant), timeout)

    def _change(
        self,
        action: Action,
        jobs: Iterable[object],
        queue: str | None,
        kind: str | None,
        state: str | None,
        tenant: Tenant,
        to: str | None = None,
    ) -> int:
        ids = list(dict.fromkeys(map(job_id, jobs)))
        if not ids and queue is None and kind is None and state is None and tenant is None:
            raise OptionError(
                f"no jobs are chosen to {action}. Give their ids, or a queue, a kind, a tenant or a state."
            )
        check_state(state)
        self._check_shard(ids)
        chosen = Filter(
            ids or None,
            None if queue is None else self._known("queue", queue),
            None if kind is None else self._known("kind", kind),
            state,
            tenant=None if tenant is None else check_key("tenant", tenant),
        )
        return control.change(self._database, action, chosen, to)

    def _one_of(
        self, queue: str | None, kind: str | None, tenant: Tenant, limit: str | None
    ) -> tuple[Scope, str]:
        if [queue, kind, tenant, limit].count(None) != 3:
            raise OptionError("give exactly one of a queue, a kind, a tenant and a limit.")
        if limit is not None:
            return "limit", self._known("limit", limit)
        if queue is not None:
            return "queue", self._known("queue", queue)
        if kind is not None:
            return "kind", self._known("kind", kind)
        return "tenant", check_key("tenant", tenant)  # No tenant is declared, so any may be paused.

    def _known(self, scope: Scope, name: str, must_be_declared: bool = False) -> str:
        registry = self._registry
        kinds = {**registry.routes, **registry.renamed}
        names = {*{"queue": registry.queues, "kind": kinds, "limit": registry.limits}[scope]}
        names |= control.declared(self._database, scope)
        plausible = isinstance(name, str) and name.isprintable() and not must_be_declared
        if name in names or (plausible and control.in_use(self._database, scope, name)):
            if scope == "kind":  # Any of a renamed kind's names will do.
                return catalog.stored_kind(self._database, self._registry.oldest_name(name))
            return name
        fix = (
            "" if names else " No worker has run yet: start one, or run `mainline-jobs migrate --app MODULE`."
        )
        raise RoutingError(f"{scope} {name!r} is not declared.{nearest(name, names) or fix}")


def _check_until(until: object) -> None:
    """A time that has passed is no error, since it may come from another server's Retry-After."""
    if isinstance(until, timedelta) and not timedelta(0) <= until <= LONGEST:
        raise OptionError(f"a pause cannot last for {until!r}. For one with no end, leave `until` out.")
    aware = isinstance(until, datetime) and until.utcoffset() is not None
    if not (until is None or aware or isinstance(until, timedelta)):
        raise OptionError(f"until is a timedelta, or a datetime with a timezone, not {until!r}.")


def find_step(
    database: Database, id: str, typed: str, label: Callable[[StepName], str] = lambda step: step.label
) -> StepName:
    """The job's step with this label. `label` gives each as it is shown, which may hide part of its name."""
    if not isinstance(typed, str):
        raise OptionError(f"a step is chosen by its name, such as 'charge' or 'charge #2', not by {typed!r}.")
    steps = rewinding.starting_points(database, id)
    found = [step for step in steps if typed in (step.label, f"{step.name} #{step.occurrence}")]
    found = found or [step for step in steps if typed == label(step)]
    if len(found) > 1:
        raise StepError(
            f"job {id} has several steps that are shown as {typed!r}. "
            f"Give the whole name, which `mainline-jobs show {id} --reveal` prints."
        )
    if not steps:
        raise StepError(f"job {id} has no steps, so a plain retry runs all of it.")
    if not found:
        hint = nearest(typed, map(label, steps)) or f" `mainline-jobs show {id}` lists its steps."
        raise StepError(f"job {id} has no step {typed!r}.{hint}")
    return found[0]


def refusal(why_not: rewinding.Refusal, id: str, step: str) -> MainlineError:
    if why_not == "unknown":
        return NoSuchJob.of(id)
    reason = {
        "no step": "it no longer has that step.",
        "running": "it is running. Try again once it waits or has ended.",
        "done": "it is done. To do the work again, send a new job.",
        "compensated": "it was cancelled there or later and has begun to compensate, so it must not go on "
        "as if it had not. To do the work after all, send a new job.",
        "changed": "it has changed since its steps were listed. Look at it again.",
    }[why_not]
    return StepError(f"job {id} cannot be retried from step {step!r}: {reason}")
