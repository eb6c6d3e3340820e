"""`broker.control`: what an operator can do to a running system. It needs the database, but not the app."""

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

# An override lets every worker of the queue start this many threads, so we cap what a typo can do.
MAX_BUDGET = 10_000

Tenant = str | int | UUID | None


class Control:
    """Pause, cancel, retry, move and delete jobs, and change limits. Get one from `broker.control`.

    Each change is stored in the database, reaches running workers within a second, and is recorded in the
    audit. Any method can raise `DatabaseUnavailable`.

    `cancel`, `retry`, `discard` and `move` choose jobs by messages or ids, by the filters `queue`, `kind`,
    `tenant` and `state`, or by both together. They pass over jobs that they do not apply to. A filter works
    through its jobs a thousand at a time, so to stop a large backlog at once, pause it first.
    """

    def __init__(
        self,
        database: Database,
        registry: Registry | None = None,
        check_shard: Callable[[Sequence[str]], None] = lambda ids: None,
    ) -> None:
        self._database = database
        self._check_shard = check_shard  # This raises if an id belongs to another shard.
        self._registry = registry or Registry()

    def acting_as(self, user: str) -> AbstractContextManager[None]:
        """Return a context manager inside which the audit records actions under a person's name.

        Without it, the audit names the running job's kind, or else `MAINLINE_USER` or the process's account.

        Args:
            user: The person's name. The first 200 characters are kept.

        Raises:
            OptionError: `user` is blank, or is not a string.
        """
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
        """Start no more jobs of a queue, a kind, a tenant or a named limit.

        Running jobs finish, and sends still work: a job that is sent after this returns waits. A new pause
        never shortens one that is in force. To shorten a pause, resume first.

        Args:
            queue: The queue to pause.
            kind: The kind to pause, in every queue.
            tenant: The tenant to pause, in every queue. Tenants are not declared, so any name is accepted.
            limit: The named limit whose kinds to pause.
            until: When the pause ends by itself, as a timedelta from now or a datetime with a timezone. A
                time that has passed is accepted. By default the pause lasts until `resume`.

        Raises:
            OptionError: Not exactly one of `queue`, `kind`, `tenant` and `limit` is given, or `until` is
                negative, is a timedelta of over 100 years, or has no timezone.
            RoutingError: The queue, kind or limit is unknown.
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
        """End the pause of a queue, a kind, a tenant or a named limit. It does nothing if there is none.

        Args:
            queue: The queue to resume.
            kind: The kind to resume.
            tenant: The tenant to resume.
            limit: The named limit to resume.

        Raises:
            OptionError: Not exactly one of the four is given.
            RoutingError: The queue, kind or limit is unknown.
        """
        control.resume(self._database, *self._one_of(queue, kind, tenant, limit))

    def set_tenant_limit(self, queue: str, tenant: str | int | UUID, n: int | None) -> None:
        """Give one tenant its own limit in a queue, in place of the queue's `tenant_limit`.

        It may be higher or lower than the queue's, and works in a queue that has none. If you lower it,
        running jobs finish.

        Args:
            queue: The queue in which the limit applies.
            tenant: The tenant, as its sends name it.
            n: How many jobs it may run at once, across all workers: 1 or more. `None` goes back to the
                queue's limit.

        Raises:
            RoutingError: The queue is unknown, or `n` is out of range.
        """
        if n is not None and not (type(n) is int and 1 <= n < 2**31):
            raise RoutingError(
                f"a tenant cannot have a limit of {n!r}. Give a whole number of at least 1, "
                "or None for the queue's own; to stop the tenant, pause it."
            )
        control.set_tenant_limit(self._database, self._known("queue", queue), check_key("tenant", tenant), n)

    def set_budget(self, queue: str, budget: int) -> None:
        """Override a queue's budget in every worker, until `reset_budget`.

        If you lower it, running jobs finish. A worker under the `dramatiq` command cannot go above the
        threads that it started with.

        Args:
            queue: The queue's name.
            budget: How many of its jobs each worker may run at once, from 1 to 10,000.

        Raises:
            RoutingError: The queue is unknown, or the budget is out of range.
        """
        if type(budget) is not int or not 1 <= budget <= MAX_BUDGET:
            raise RoutingError(
                f"queue {queue!r} cannot have a budget of {budget!r}. "
                f"Give a whole number from 1 to {MAX_BUDGET:,}; to stop the queue, pause it."
            )
        control.set_budget(self._database, self._known("queue", queue), budget)

    def reset_budget(self, queue: str) -> None:
        """Go back to the budget that the registry declares for a queue.

        Args:
            queue: The queue's name.

        Raises:
            RoutingError: The queue is unknown.
        """
        control.set_budget(self._database, self._known("queue", queue), None)

    def cancel(
        self,
        *jobs: object,
        queue: str | None = None,
        kind: str | None = None,
        state: str | None = None,
        tenant: Tenant = None,
    ) -> int:
        """Cancel waiting jobs, and interrupt running ones.

        In a running job, `current_job().cancelled` becomes true, `Cancelled` is raised when it next runs
        Python, and the programs that it has started are ended. It is not retried. A job inside a long C call
        keeps its thread and its limits until that call returns.

        A job that has steps runs on, so that it can compensate. It gets `Cancelled` at its first unfinished
        step. If it is already in an `except` or `finally` block, only a wait for a signal or an event raises
        it there. A second cancel does nothing.

        Args:
            *jobs: Messages or ids.
            queue: Only jobs in this queue.
            kind: Only jobs of this kind.
            state: Only jobs in this state, such as `"ready"`.
            tenant: Only this tenant's jobs.

        Returns:
            How many jobs were cancelled, or were told to stop.

        Raises:
            OptionError: No job or filter is given, or an id or the state is not valid.
            RoutingError: The queue or kind is unknown.
        """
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
        """Give dead and cancelled jobs one more attempt, and run retrying ones now.

        A scheduled job runs now only if you choose it by its id or by `state`. A job that was cancelled
        before it was due goes back to its time, and one that died of its `max_age` runs all the same. A retry
        also frees a stuck job that `doctor` reports.

        With `from_step`, one waiting, dead or cancelled job first forgets that step and the later ones. A
        forgotten wait needs a new signal, but takes an event again if that is still kept. A forgotten call
        sends its jobs again, and cancels the old ones that are unfinished. If a forgotten step had a value,
        the texts and tracebacks of the job's earlier errors are erased, because a secret that they quote
        could no longer be masked.

        Args:
            *jobs: Messages or ids.
            queue: Only jobs in this queue.
            kind: Only jobs of this kind.
            state: Only jobs in this state, such as `"dead"`.
            tenant: Only this tenant's jobs.
            from_step: A step's label, such as `"charge"`, or `"charge #2"` for its second use. It needs
                exactly one job, and no filter.

        Returns:
            How many jobs were retried.

        Raises:
            OptionError: No job or filter is given, an id or the state is not valid, or `from_step` is not for
                one job.
            RoutingError: The queue or kind is unknown.
            NoSuchJob: With `from_step`, the job does not exist.
            StepError: With `from_step`, the job has no such step, or is running or done. Or it has begun to
                compensate, and reached that step before or at its `Cancelled`.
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
        """Delete jobs that are not running, with their attempts and steps. This cannot be undone.

        A job that was cancelled and has steps does not compensate any further.

        Args:
            *jobs: Messages or ids.
            queue: Only jobs in this queue.
            kind: Only jobs of this kind.
            state: Only jobs in this state. Without it, the other filters choose waiting and finished jobs
                alike.
            tenant: Only this tenant's jobs.

        Returns:
            How many jobs were deleted.

        Raises:
            OptionError: No job or filter is given, or an id or the state is not valid.
            RoutingError: The queue or kind is unknown.
        """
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
        """Put waiting, dead and cancelled jobs in another queue.

        Args:
            *jobs: Messages or ids.
            to: The declared queue to put them in.
            queue: Only jobs that are in this queue now.
            kind: Only jobs of this kind.
            state: Only jobs in this state, such as `"ready"`.
            tenant: Only this tenant's jobs.

        Returns:
            How many jobs were moved.

        Raises:
            OptionError: No job or filter is given, or an id or the state is not valid.
            RoutingError: `to` is not declared, or the queue or kind is unknown.
        """
        return self._change(
            "move", jobs, queue, kind, state, tenant, self._known("queue", to, must_be_declared=True)
        )

    def erase(self, *, tenant: str | int | UUID, timeout: timedelta = erasure.TIMEOUT) -> int:
        """Stop a tenant's work, and delete its jobs, schedules and name for good.

        Jobs with steps get no time to compensate. It is safe to call this again.

        It removes the tenant's jobs a thousand at a time, with their attempts, steps, signals and results,
        and also its events and its own limits. Finding them reads the whole table of jobs a few times. The
        tenant's waits stay in the history without its name, and the audit record loses the name too.

        Another tenant's job may depend on an erased one:

        - If it waits `after` the job or a later step of its pipeline, it goes on if that was done. Otherwise
          it is cancelled, and runs without that parent if it is retried. This holds for sends up to a year
          later. With an encoder that does not write JSON, a job that waits for a later step stays blocked:
          `why` names the parent, whose id you then discard.
        - If it has called the job, it gets `ResultFailure`. If it has already read the result, or has yet to
          wake for one of the tenant's events, the erasure waits until it finishes or is discarded.
        - If the erased job called it, it is cancelled, unless it has finished.

        Args:
            tenant: The tenant, as its sends name it.
            timeout: How long to wait for its running jobs to stop. The default is one minute.

        Returns:
            How many jobs were deleted.

        Raises:
            ErasureIncomplete: Something is left after `timeout`. The tenant stays paused.
            OptionError: `timeout` is not a timedelta of zero or more, or a job is erasing its own tenant.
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
        """Return the name as it is stored, or raise if nothing declares it and no job has it."""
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
    """We accept a time that has passed, since it may come from another server's Retry-After header."""
    if isinstance(until, timedelta) and not timedelta(0) <= until <= LONGEST:
        raise OptionError(f"a pause cannot last for {until!r}. For one with no end, leave `until` out.")
    aware = isinstance(until, datetime) and until.utcoffset() is not None
    if not (until is None or aware or isinstance(until, timedelta)):
        raise OptionError(f"until is a timedelta, or a datetime with a timezone, not {until!r}.")


def find_step(
    database: Database, id: str, typed: str, label: Callable[[StepName], str] = lambda step: step.label
) -> StepName:
    """Return the job's step that has this label. `label` gives a step's label with its secrets masked."""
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
    """Return the error for a retry from a step that was refused."""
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
