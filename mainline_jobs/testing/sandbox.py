"""An app's broker on a database of the test's own: what it was sent, and running that."""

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
    """A job as it stood when it was read. `due_in` is zero once its time has come."""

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
        """So that `broker.control` takes it as it takes a message."""
        return self.id


@dataclass(frozen=True)
class SeenStep:
    """One of a job's steps as it stood when it was read."""

    name: str
    occurrence: int
    sort: str  # The function of `step` that made it: run, sleep, wait_for and so on.
    state: str  # done, failed, timeout, cancelled, abandoned or rolled_back; or waiting, or retrying.
    value: Any  # As plain data.
    failures: list[str]  # The types of its errors, oldest first.


class Sandbox:
    """`now` is the time that schedules go by. Only a drain moves it, and a test may set it."""

    def __init__(self, broker: Broker, url: str) -> None:
        self.broker = broker
        self.url = url
        self.now = datetime.now(UTC)
        self.unused_stubs: set[str] = set()
        self._missed_ticks: dict[str, datetime] = {}

    def sent(self, actor: ActorOrKind | None = None, /, *args: object, **kwargs: object) -> list[SentJob]:
        """The committed jobs in any state, oldest first: all, or an actor's with at least these arguments."""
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
        """Exactly one job matches, which is returned."""
        __tracebackhide__ = True
        if len(jobs := self.sent(actor, *args, **kwargs)) != 1:
            raise self._mismatch(f"one job like {_call(self._name(actor), args, kwargs)}", len(jobs))
        return jobs[0]

    def assert_not_sent(self, actor: ActorOrKind, /, *args: object, **kwargs: object) -> None:
        __tracebackhide__ = True
        if jobs := self.sent(actor, *args, **kwargs):
            raise self._mismatch(f"no job like {_call(self._name(actor), args, kwargs)}", len(jobs))

    def signal(self, job: SentJob | dramatiq.Message[Any] | str, name: str, payload: object = None) -> None:
        """As `broker.signal`. The next drain wakes the job."""
        self.broker.signal(job_id(job), name, payload)

    def steps(self, job: SentJob | dramatiq.Message[Any] | str) -> list[SeenStep]:
        """A job's steps, in the order in which they began."""
        id = self.broker.job(job_id(job)).id
        return [
            SeenStep(name, nth, sort, state, value and _plain_value(sort, value), failures)
            for name, nth, sort, state, value, failures in step_list.of_job(self.broker.database, id)
        ]

    def stub(self, name: str, fn: Callable[..., object]) -> None:
        """Have every step of this name call `fn`, with the same arguments, in place of its own function."""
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
        """Run due jobs in this thread, and those that follow from them, until none is left.

        `ahead` goes on through so much time, with each job and tick at its moment. With `only`, other
        kinds neither run nor tick. A job's error is raised once its outcome is stored. With `replay`, a job
        runs again from the top after every step, as it would after a crash.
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
                    # Asked before looking: the real clock goes on, and a job that came due between the look
                    # and the question would be neither run nor waited for.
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
        """Under their former names too."""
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
    """Point `broker` at the database at `url`, which is migrated and emptied, and then back again."""
    shards = broker.shards.databases
    with (
        store.redirected(broker.database, url),
        mock.patch.dict(shards, dict.fromkeys(shards, broker.database)),  # No test may reach a real shard.
        sandbox_in_place(broker, url) as sandbox,
    ):
        yield sandbox


@contextmanager
def sandbox_in_place(broker: Broker, url: str, *, disposable: bool = False) -> Iterator[Sandbox]:
    """For a broker that is on the test's database already."""
    transactions = broker.sender.writer.transactions
    current, acurrent = transactions.current, transactions.acurrent

    # Only Django leaves another shard in reach, and has made a test database for that one too.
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
        # A trigger's dramatiq.send finds its route there.
        declaration = broker.declarations.rebuild()
        broker.database.retrying(lambda connection: catalog.announce(connection, declaration, booting=False))
        if broker.registry.renamed:  # Such a kind is stopped until a worker has found nothing left to rename.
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
