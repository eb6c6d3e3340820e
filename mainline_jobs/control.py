"""What an operator can do to a running system. It needs the database, not the app."""

from collections.abc import Iterable
from uuid import UUID

from mainline_jobs.errors import OptionError, RoutingError, nearest
from mainline_jobs.options import check_state, job_id
from mainline_jobs.routing import Registry
from mainline_jobs.sending.options import check_key
from mainline_jobs.store import Database, control
from mainline_jobs.store.control import Action, Filter, Scope

# An override starts this many threads in every worker of the queue, so a slip of the keyboard must not.
MAX_BUDGET = 10_000

Tenant = str | int | UUID | None


class Control:
    """Jobs are chosen by messages or ids, by `queue`, `kind`, `tenant` and `state`, or by both together.

    Each change passes over the jobs that it does not apply to, and returns how many it changed.
    """

    def __init__(self, database: Database, registry: Registry | None = None) -> None:
        self._database = database
        self._registry = registry or Registry()

    def pause(self, queue: str | None = None, *, kind: str | None = None, tenant: Tenant = None) -> None:
        """Start no more jobs of a queue, a kind or a tenant. Those that are running finish."""
        control.set_paused(self._database, *self._one_of(queue, kind, tenant), paused=True)

    def resume(self, queue: str | None = None, *, kind: str | None = None, tenant: Tenant = None) -> None:
        control.set_paused(self._database, *self._one_of(queue, kind, tenant), paused=False)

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
        """Cancel waiting jobs, and interrupt running ones."""
        return self._change("cancel", jobs, queue, kind, state, tenant)

    def retry(
        self,
        *jobs: object,
        queue: str | None = None,
        kind: str | None = None,
        state: str | None = None,
        tenant: Tenant = None,
    ) -> int:
        """Give dead and cancelled jobs another attempt, and run retrying ones now.

        A scheduled job runs now only if it is chosen by its id or by `state`.
        """
        return self._change("retry", jobs, queue, kind, state, tenant)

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
        chosen = Filter(
            ids or None,
            None if queue is None else self._known("queue", queue),
            None if kind is None else self._known("kind", kind),
            state,
            tenant=None if tenant is None else check_key("tenant", tenant),
        )
        return control.change(self._database, action, chosen, to)

    def _one_of(self, queue: str | None, kind: str | None, tenant: Tenant) -> tuple[Scope, str]:
        if [queue, kind, tenant].count(None) != 2:
            raise OptionError("give exactly one of a queue, a kind and a tenant.")
        if queue is not None:
            return "queue", self._known("queue", queue)
        if kind is not None:
            return "kind", self._known("kind", kind)
        return "tenant", check_key("tenant", tenant)  # No tenant is declared, so any may be paused.

    def _known(self, scope: Scope, name: str, must_be_declared: bool = False) -> str:
        names = {*(self._registry.queues if scope == "queue" else self._registry.routes)}
        names |= control.declared(self._database, scope)
        plausible = isinstance(name, str) and name.isprintable() and not must_be_declared
        if name in names or (plausible and control.in_use(self._database, scope, name)):
            return name
        fix = (
            "" if names else " No worker has run yet: start one, or run `mainline-jobs migrate --app MODULE`."
        )
        raise RoutingError(f"{scope} {name!r} is not declared.{nearest(name, names) or fix}")
