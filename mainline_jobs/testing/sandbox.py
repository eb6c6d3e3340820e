"""The sandbox, in which a test sees what an app has sent and runs those jobs."""

import json
import warnings
from asyncio import CancelledError
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any
from unittest import mock

import dramatiq
import dramatiq.broker

from mainline_jobs import encoding
from mainline_jobs.broker import Broker
from mainline_jobs.errors import ConfigurationError, MessageError, OptionError, RoutingError, nearest
from mainline_jobs.kinds import Kind
from mainline_jobs.options import job_id
from mainline_jobs.sending.options import check_step_name
from mainline_jobs.store import catalog, step_list
from mainline_jobs.store import sandbox as store
from mainline_jobs.store.callers import AsyncQuery, CallerConnection
from mainline_jobs.testing.inline import InlineWorker, Run
from mainline_middleware import Panic

ActorOrKind = dramatiq.Actor[Any, Any] | str
_SHOWN = 20
_ANOTHER_DATABASE = (
    "broker.using was given a connection to another database than the test's, where the job "
    "would be real. Connect to the sandbox's url, or override the mainline_database_url fixture."
)


@dataclass(frozen=True)
class SentJob:
    """A snapshot of a job in the sandbox.

    Attributes:
        id: The job's id.
        kind: Its kind.
        queue: Its queue.
        tenant: Its tenant, or None.
        state: One of scheduled, blocked, ready, running, retrying, done, dead and cancelled.
        attempt: The number of its current or next attempt.
        priority: Its priority. Lower runs first.
        scheduled_at: When it was first due.
        due_in: How long until it is next due, or zero if that time has come.
        args: Its positional arguments, as the actor will receive them.
        kwargs: Its keyword arguments, likewise.
        options: Its message's options.
    """

    id: str
    kind: str
    queue: str
    tenant: str | None
    state: str
    attempt: int
    priority: int
    scheduled_at: datetime
    due_in: timedelta
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    options: dict[str, Any]

    @property
    def message_id(self) -> str:
        """The same as `id`, so that `broker.control` accepts this object in place of a message."""
        return self.id


@dataclass(frozen=True)
class SeenStep:
    """A snapshot of one of a job's steps.

    Attributes:
        name: The step's name.
        occurrence: Which step of that name it is, from 1.
        sort: The function of `step` that made it, such as `"run"`, `"sleep"` or `"wait_for"`.
        state: One of waiting, retrying, done, failed, timeout, cancelled, abandoned and rolled_back.
        value: Its stored value, as plain data.
        failures: The types of its errors, oldest first.
    """

    name: str
    occurrence: int
    sort: str
    state: str
    value: Any
    failures: list[str]


class Sandbox:
    """An app's broker on a test's own database. Get one from `mainline_sandbox` or `open_sandbox`.

    If the broker has shards, all of them are on this one database.

    Attributes:
        broker: The app's broker.
        url: The URL of the sandbox's database.
        now: The time that schedules, and nothing else, go by. `drain(ahead=...)` advances it. To test a
            certain day, set it to a datetime with a timezone.
    """

    def __init__(self, broker: Broker, url: str) -> None:
        self.broker = broker
        self.url = url
        self.now = datetime.now(UTC)
        self.unused_stubs: set[str] = set()
        self._missed_ticks: dict[str, datetime] = {}

    def sent(self, actor: ActorOrKind | None = None, /, *args: object, **kwargs: object) -> list[SentJob]:
        """Return the committed jobs in any state, oldest first.

        Args:
            actor: An actor or its kind. By default, every job is returned.
            *args: Only jobs with at least these arguments match. They are compared as the job receives them,
                so without an annotation a tuple is a list.
            **kwargs: Likewise. An argument matches whether it was sent by name or by position.

        Raises:
            RoutingError: There is no such kind.
        """
        jobs = []
        for text, id, name, *columns in store.jobs(self.broker.database):
            fields = encoding.decode(text)
            call = tuple(fields["args"]), fields["kwargs"]
            if kind := self.broker.kinds.get(name):
                with suppress(MessageError):  # Then they are shown as stored, and the drain raises it.
                    call = kind.restore(*call, fields["options"])
            columns += [*call, fields["options"]]
            jobs.append(SentJob(id, self.broker.kinds.name_here(name), *columns))
        if actor is None:
            return jobs
        name = self._name(actor)
        positional: Sequence[str] = ()
        if kind := self.broker.kinds.get(name):
            kind.check_names(args, kwargs)  # Or a misspelt name would satisfy assert_not_sent.
            positional = kind.positional
        wanted = _by_name(positional, args, kwargs).items()
        return [
            j for j in jobs if j.kind == name and wanted <= _by_name(positional, j.args, j.kwargs).items()
        ]

    def assert_sent(self, actor: ActorOrKind, /, *args: object, **kwargs: object) -> SentJob:
        """Return the one job that matches, as for `sent`. Raises `AssertionError` for none or several."""
        __tracebackhide__ = True
        if len(jobs := self.sent(actor, *args, **kwargs)) != 1:
            raise self._mismatch(f"one job like {_call(self._name(actor), args, kwargs)}", len(jobs))
        return jobs[0]

    def assert_not_sent(self, actor: ActorOrKind, /, *args: object, **kwargs: object) -> None:
        """Raise `AssertionError` if any job matches, as for `sent`."""
        __tracebackhide__ = True
        if jobs := self.sent(actor, *args, **kwargs):
            raise self._mismatch(f"no job like {_call(self._name(actor), args, kwargs)}", len(jobs))

    def signal(self, job: SentJob | dramatiq.Message[Any] | str, name: str, payload: object = None) -> None:
        """Send a signal as `broker.signal` does. The next drain wakes the job."""
        self.broker.signal(job_id(job), name, payload)

    def steps(self, job: SentJob | dramatiq.Message[Any] | str) -> list[SeenStep]:
        """Return a job's steps in the order in which they began. Raises `NoSuchJob` for an unknown job."""
        id = self.broker.job(job_id(job)).id
        return [
            SeenStep(name, nth, sort, state, value and _plain_value(sort, value), failures)
            for name, nth, sort, state, value, failures in step_list.of_job(self.broker.database, id)
        ]

    def stub(self, name: str, fn: Callable[..., object]) -> None:
        """Make every `step.run` and `step.arun` of this name call `fn` instead, with the same arguments.

        A stub that is never called gives a warning when the sandbox closes.

        Raises:
            OptionError: `fn` is not callable.
        """
        check_step_name(name)
        if not callable(fn):
            raise OptionError(f"a stub is a function, such as `lambda *args: {fn!r:.40}`.")

        def stub(*args: object, **kwargs: object) -> object:
            self.unused_stubs.discard(name)
            return fn(*args, **kwargs)

        self.unused_stubs.add(name)
        self.broker.executor.journals.stubs[name] = stub

    def drain(
        self,
        *only: ActorOrKind,
        ahead: timedelta = timedelta(0),
        raise_errors: bool = True,
        limit: int = 2000,
        replay: bool = False,
    ) -> list[Run]:
        """Run the due jobs in this thread, and those that follow from them, until none is left.

        A drain uses the real layers, your middleware's message hooks and the real tables. So priorities, the
        fair order, keys, parents, rate limits and pauses all apply. It differs from a worker in these ways,
        most of which make every test run the same:

        - Jobs run one at a time, so kinds and tenants take turns, and no limit on running jobs is reached.
        - A retry waits the longest that its jitter allows.
        - A named limit's window is exactly its period, and no room is kept for another kind's costly job.
        - No boot hooks are called.

        Skipping ahead moves the waiting jobs, not a clock, so `datetime.now()` and `max_age` do not notice
        it. A `run_at` counts from the real time of the send, not from `now`. To test a job that gives up once
        `current_job().scheduled_at` is old, send it with a `run_at` that far back.

        Args:
            *only: The actors or kinds to run and tick. By default, all of them.
            ahead: How much time to go through. Delays, retries, snoozes, steps' sleeps and timeouts, rate
                limits, the ends of pauses and schedules each come at their moment.
            raise_errors: Raise the first error of a job, once its outcome is stored. If false, jobs fail and
                retry as they would in a worker.
            limit: The most runs, so that an endless loop fails the test.
            replay: Run each job again from the top after every step, as a crash would. The effects should be
                the same as without.

        Returns:
            The runs, in order.

        Raises:
            AssertionError: There were more than `limit` runs.
            OptionError: `ahead` is not a timedelta of zero or more, or `now` has no timezone.
            RoutingError: A kind in `only` has no actor.
        """
        __tracebackhide__ = True
        if not isinstance(ahead, timedelta) or ahead < timedelta(0):
            raise OptionError(f"ahead is a timedelta of zero or more, not {ahead!r}.")
        if self.now.utcoffset() is None:
            raise OptionError(f"now is a datetime with a timezone, not {self.now!r}.")
        self.now = self.now.astimezone(UTC)
        end = self.now + ahead
        runs: list[Run] = []
        # Not from the pool, which the jobs' own sends use.
        with (
            self.broker.database.connect() as connection,
            mock.patch.object(self.broker.executor.journals, "replaying", replay),
        ):
            worker = InlineWorker(self.broker, connection, self._kinds(only), self._missed_ticks)
            with worker.entered():
                worker.catch_up(self.now)
                while True:
                    # Ask for the next wait before running jobs. The real clock goes on, so in the other order
                    # a job that came due between the two would be neither run nor waited for.
                    wait, ran = worker.next_wait(), len(runs)
                    for run in worker.run_due():
                        runs.append(run)
                        if error := _error_to_raise(run, raise_errors):
                            error.add_note(f"Raised by attempt {run.attempt} of {run.kind} (job {run.id}).")
                            raise error
                        if len(runs) > limit:
                            raise AssertionError(
                                f"The drain has run more than {limit:,} jobs, the last of them {run.kind}. "
                                "If that is meant, pass a higher limit=; or name the actors to drain."
                            )
                    if self.now >= end:
                        return runs
                    if len(runs) == ran:
                        self.now = worker.advance(self.now, min(wait, end - self.now))

    def _kinds(self, only: Sequence[ActorOrKind]) -> dict[str, Kind]:
        """The kinds to drain, by their current and former names."""
        kinds = self.broker.kinds
        for name in (names := [self._name(actor) for actor in only]):
            if name not in kinds:
                raise RoutingError(f"kind {name!r} has no actor. Import the module that declares it.")
        return {name: kind for name, kind in kinds.items() if not names or kind.name in names}

    def _name(self, actor: ActorOrKind) -> str:
        name = actor.actor_name if isinstance(actor, dramatiq.Actor) else actor
        known = {*self.broker.kinds, *self.broker.registry.routes}
        if not isinstance(name, str) or name not in known:
            fix = nearest(name, known) or " Give an actor or its name."
            raise RoutingError(f"there is no kind {name!r}.{fix}")
        return self.broker.kinds.name_here(name)

    def _mismatch(self, expected: str, found: int) -> AssertionError:
        jobs = self.sent()
        lines = [f"\n  {_call(job.kind, job.args, job.kwargs)}, {job.state}" for job in jobs[:_SHOWN]]
        if len(jobs) > _SHOWN:
            lines.append(f"\n  and {len(jobs) - _SHOWN:,} more")
        sent = "Sent:" + "".join(lines) if jobs else "Nothing was sent, or nothing was committed."
        return AssertionError(f"Expected {expected}, and found {found}. {sent}")


@contextmanager
def open_sandbox(broker: Broker, url: str) -> Iterator[Sandbox]:
    """Point a broker at a test's database for a `with` block, and yield its `Sandbox`.

    Args:
        broker: The app's broker. It is Dramatiq's global broker during the block.
        url: The database, which is migrated and has its `dramatiq` schema emptied.

    Raises:
        ConfigurationError: The database is not a sandbox's, and holds jobs or has had workers. A send in the
            block raises it too, if `broker.using` has a connection to another database.
    """
    shards = broker.shards.databases
    with (
        store.redirected(broker.database, url),
        mock.patch.dict(shards, dict.fromkeys(shards, broker.database)),  # No test may reach a real shard.
        sandbox_in_place(broker, url) as sandbox,
    ):
        yield sandbox


@contextmanager
def sandbox_in_place(broker: Broker, url: str, *, disposable: bool = False) -> Iterator[Sandbox]:
    """As `open_sandbox`, for a broker that is on the test's database already."""
    transactions = broker.sender.writer.transactions
    current, acurrent = transactions.current, transactions.acurrent

    # Sends to another shard are not checked. Only Django's sandbox can reach one, and that is a test database
    # too.
    def checked() -> CallerConnection | None:
        # At each send, not on entering `using`, where a query could begin the caller's transaction early.
        if (caller := current()) and not broker.shards.away and store.mark_of(caller) != mark:
            raise ConfigurationError(_ANOTHER_DATABASE)
        return caller

    async def achecked() -> AsyncQuery | None:
        if (query := await acurrent()) and not broker.shards.away and not await store.has_mark(query, mark):
            raise ConfigurationError(_ANOTHER_DATABASE)
        return query

    with (
        mock.patch.multiple(transactions, current=checked, acurrent=achecked),
        mock.patch.multiple(broker.executor.journals, threaded=False, stubs={}),
        # Pipelines and groups send on the global broker, which might be a real one.
        mock.patch.object(dramatiq.broker, "global_broker", broker),
        # Jitter would make what a drain runs differ from one test run to the next.
        mock.patch("dramatiq.common.uniform", max),
    ):
        mark = store.take(broker.database, disposable=disposable)
        # Publish the routes, which dramatiq.send needs when a trigger calls it.
        declaration = broker.declarations.rebuild()
        broker.database.retrying(lambda connection: catalog.announce(connection, declaration, booting=False))
        # A renamed kind cannot start until a worker has found nothing left to rename.
        if broker.registry.renamed:
            broker.database.retrying(catalog.rename_some)
        yield (sandbox := Sandbox(broker, url))
        for name in sorted(sandbox.unused_stubs):
            warnings.warn(f"No step.run was named {name!r}, so its stub was never called.", stacklevel=1)


def _plain_value(sort: str, text: str) -> Any:
    return encoding.decode(text) if sort == "run" else json.loads(text)


def _error_to_raise(run: Run, raise_errors: bool) -> BaseException | None:
    cause = run.error.__cause__ if isinstance(run.error, Panic) else None
    if cause is not None and not isinstance(cause, SystemExit | CancelledError):
        return cause  # Ctrl-C or pytest.fail, which are meant for the test run.
    asked_for = isinstance(run.error, dramatiq.Retry) and run.ending == "retry"
    return run.error if raise_errors and not asked_for else None


def _by_name(
    positional: Sequence[str], args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, object]:
    return {positional[n] if n < len(positional) else str(n): arg for n, arg in enumerate(args)} | {**kwargs}


def _call(kind: str, args: Sequence[object], kwargs: Mapping[str, object]) -> str:
    parts = [f"{arg!r:.100}" for arg in args] + [f"{name}={arg!r:.100}" for name, arg in kwargs.items()]
    return f"{kind}({', '.join(parts)})"
