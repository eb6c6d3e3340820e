"""The public `Broker`, which wires the layers below it to Dramatiq's interface."""

import logging
import time
from collections.abc import AsyncIterable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from datetime import datetime, timedelta
from functools import partial
from time import perf_counter
from typing import Any
from uuid import UUID

import dramatiq
from dramatiq.results import Results
from dramatiq.threading import is_gevent_active
from dramatiq_pg import PostgresBroker

from mainline_jobs import routing
from mainline_jobs.broker.awaiting import Actor, SentMessage, aget_result
from mainline_jobs.broker.composition import patch_composition
from mainline_jobs.broker.dramatiq_worker import Consumer, DramatiqWorker
from mainline_jobs.broker.ecosystem import (
    adapt,
    anchor_among,
    default_middleware,
    follow_multiprocess_setting,
    replaced_by,
)
from mainline_jobs.broker.jobs import JobStatus, status_of
from mainline_jobs.broker.publishing import publish
from mainline_jobs.broker.results import ResultStore
from mainline_jobs.broker.schedules import ActorOrKind, Schedules, with_new_ids
from mainline_jobs.control import Control, Tenant
from mainline_jobs.dramatiq_internals import ActorOptions
from mainline_jobs.errors import ConfigurationError, NoSuchJob
from mainline_jobs.execution.claim import Claim
from mainline_jobs.execution.executor import Executor
from mainline_jobs.execution.thread_needs import ThreadNeeds
from mainline_jobs.hooks import Hooks
from mainline_jobs.kinds import Kind
from mainline_jobs.model import NewJob, Timings
from mainline_jobs.names import Actors, Kinds
from mainline_jobs.options import ACTOR_ONLY, job_id, milliseconds
from mainline_jobs.sending.carrying import Carrier
from mainline_jobs.sending.messages import Message
from mainline_jobs.sending.prepare import Preparer
from mainline_jobs.sending.sender import Sender
from mainline_jobs.sending.transactions import Using
from mainline_jobs.sending.writer import Writer
from mainline_jobs.steps import signals
from mainline_jobs.store import Connection, Database, catalog, control, schema
from mainline_jobs.store.connection import cooperate_with_gevent
from mainline_jobs.store.shards import Shards
from mainline_jobs.supervisor.launch import inherited_assignment
from mainline_jobs.worker.process.address import advertised
from mainline_middleware import Chain, serve_metrics
from mainline_middleware.patches import patch_for_jobs

logger = logging.getLogger("mainline_jobs.broker")


class Broker(PostgresBroker):
    """A Dramatiq broker that keeps its jobs in PostgreSQL. It connects at first use.

    Make one and pass it to `dramatiq.set_broker` before any actor is declared. The methods that send and
    read jobs have twins to await, such as `aenqueue`. Any method that uses the database can raise
    `DatabaseUnavailable` or `DatabaseError`.

    Args:
        url: The database, by default `DATABASE_URL`. Any form that libpq reads will do: a URI or keywords,
            with a socket, several hosts or a service file. The `PG*` variables and the password file fill in
            the rest. A host that is silent for 3 s, or for the URL's `connect_timeout`, is passed over.
        shards: In place of `url`, a name and a URL for each of several databases.
        registry: The queues and routes. The default is the global `registry`.
        middleware: Dramatiq middleware to use in place of `AgeLimit`, `Callbacks`, `Pipelines` and `Retries`.
            The chain and `Results` are always installed.
        metric_prefix: The start of the job metrics' names.
        timings: The workers' intervals.

    Attributes:
        chain: The layers that wrap every job. Add your own with `broker.chain.add_layer`.
        schedules: The schedules that the app stores at run time.
        backend: The result backend, which keeps each result in its job's row.
        actor_options: The names of the known options. Add the name of one that your own middleware reads.
    """

    def __init__(
        self,
        url: str | Database | None = None,
        *,
        shards: Mapping[str, str | Database] | None = None,
        registry: routing.Registry = routing.registry,
        middleware: Iterable[dramatiq.Middleware] | None = None,
        metric_prefix: str = "river",
        timings: Timings = Timings(),  # noqa: B008 (it is frozen)
    ) -> None:
        self.registry = registry
        self.timings = timings
        self.shards = Shards(url, shards)
        self.database = self.shards.home  # The database whose jobs this process's workers run.
        self.metric_prefix = metric_prefix
        self.chain = Chain(prefix=metric_prefix)
        self.hooks = Hooks(self)
        self.kinds = Kinds(lambda: catalog.kind_names(self.shards.current))
        self.metrics_address: str | None = None
        self.backend: Any = None  # Dramatiq's __init__ calls add_middleware, which reads this.
        super().__init__(pool=self.database, results=False, middleware=[self.chain])  # type: ignore[no-untyped-call]

        self.actors = Actors(self.kinds)
        self.actor_options = ActorOptions(self.actor_options | ACTOR_ONLY)
        preparer = Preparer(registry, self.kinds, self.actor_options)
        self.sender = Sender(preparer, Writer(self.shards), self.hooks)
        self.schedules = Schedules(preparer, self.sender, registry, self.kinds)
        self.declarations = catalog.Declarations(registry, self.kinds)
        self.executor = Executor(self.hooks, self.sender, self.kinds, timings)
        self.backend = ResultStore(self.shards, self.kinds)
        self.thread_needs = ThreadNeeds(self.hooks, self.chain, self.backend)
        self._dramatiq_worker = DramatiqWorker(self)
        self.add_middleware(Results(backend=self.backend))
        patch_composition()
        for one in default_middleware() if middleware is None else middleware:
            self.add_middleware(one)
        if inherited_assignment() is not None:
            # This is a worker process. Patch now, before the rest of the app is imported, because that may
            # connect to a database or run `from os import system`.
            _patch_for_a_worker()

    def add_middleware(
        self, middleware: dramatiq.Middleware, *, before: Any = None, after: Any = None
    ) -> None:
        """Add a Dramatiq middleware, by default at the end of the list.

        An `AgeLimit`, `Callbacks`, `GroupCallbacks`, `Pipelines`, `Results` or `Retries` replaces the one
        that the broker has. So `Results(backend=broker.backend, store_results=True)` changes the defaults for
        results. A `Results` with another backend stores them there, outside the job's transaction, and takes
        only what the encoder can write.

        Hooks differ from Dramatiq's in these ways:

        - `before_delay_message` and `after_declare_delay_queue` never fire, since there are no delay queues.
        - An error in a retry, result, callback or pipeline hook makes the job dead, unless it is being
          retried. Dramatiq would log the error and acknowledge the job.
        - `after_ack` and `after_nack` may run just before the outcome commits.
        - `after_enqueue` runs before the commit in `enqueue_many`, and for the jobs that follow from an
          outcome.
        - `forks` run once for each worker process. When it ends, they get SIGTERM and 1 s to exit.

        Args:
            middleware: The middleware.
            before: A middleware class to put it before. The chain does the work of `TimeLimit`,
                `ShutdownNotifications`, `AsyncIO` and `Prometheus`, and stands in for them here.
            after: A middleware class to put it after.

        Raises:
            ConfigurationError: It is a second `Chain`.
        """
        middleware = adapt(middleware, self.middleware, self.backend)
        before, after = (anchor_among(self.middleware, anchor) for anchor in (before, after))
        replaced = replaced_by(middleware, self.middleware)
        if before or after:
            super().add_middleware(middleware, before=before, after=after)  # type: ignore[no-untyped-call]
        self.middleware[:] = [old for old in self.middleware if old not in replaced]
        if not (before or after):
            super().add_middleware(middleware)  # type: ignore[no-untyped-call]

    def carry(self, variable: ContextVar[Any]) -> None:
        """Store a context variable's value with each send, and set it again while that job runs.

        Call it where the broker is set up, so that both senders and workers do. Layers and middleware see the
        value too. It is stored under the variable's name in the message's `_carried` option, which `show` and
        the dashboard display. A variable that the sender has not set is not sent.

        | This job | Has |
        |---|---|
        | A retry, or a job that resumes after a snooze or a step | The values that it was sent with |
        | A pipeline's next step, or a callback | The values that the job before it was sent with |
        | A job that another job sends or calls | The values at that moment |
        | A job that merged sends share | The values of the send whose arguments it keeps |
        | A batch | The values only if all of its sends agree |
        | A schedule's tick | None |

        Args:
            variable: It must hold a `str`, a finite number, a `bool`, a `UUID` or `None`. With any other
                value, a send raises `MessageError`.

        Raises:
            ConfigurationError: It is not a `ContextVar`, or another of the same name is carried already.
        """
        if not isinstance(variable, ContextVar):
            raise ConfigurationError(
                f"carry takes a contextvars.ContextVar, not a {type(variable).__name__}."
            )
        if self.sender.carrier is None:
            self.sender.carrier = Carrier(self.executor.settling.get)
            # It goes straight after the chain, so that all other middleware sees the values too.
            self.add_middleware(self.sender.carrier, after=Chain)
        self.sender.carrier.add(variable)

    def declare_actor(self, actor: dramatiq.Actor[Any, Any]) -> None:
        self.kinds[actor.actor_name] = Kind(actor, self.registry.limits)
        if type(actor) is dramatiq.Actor:
            actor.__class__ = Actor
        self.registry.adopt(actor)
        super().declare_actor(actor)  # type: ignore[no-untyped-call]
        if route := self.registry.routes.get(actor.actor_name):
            self.add_former_names(route)

    # The registry calls this too, because an actor may be declared before its route.
    def add_former_names(self, route: routing.Route) -> None:
        self.kinds.update(dict.fromkeys(route.formerly, self.kinds[route.kind]))
        if route.kind in self.chain.async_kinds:
            self.chain.async_kinds.update(route.formerly)

    # Unlike Dramatiq's, this declares no delay queue, because delayed jobs wait in the database.
    def declare_queue(self, queue_name: str) -> None:
        if queue_name not in self.queues:
            self.emit_before("declare_queue", queue_name)
            self.queues[queue_name] = True
            self.emit_after("declare_queue", queue_name)

    def enqueue(self, message: Message, *, delay: float | timedelta | None = None) -> Message:
        """Store a message as a job.

        Enqueuing the same message again does nothing while its job waits or runs, so that is the safe way to
        retry a send. Once the job has finished, it runs the job again.

        Args:
            message: From `actor.message` or `actor.message_with_options`.
            delay: How long the job waits, as a `timedelta` or in milliseconds.

        Returns:
            The message as stored, or that of the job that it was merged into at once by a key.

        Raises:
            MainlineError: Any of the errors of `Actor.send_with_options`.
        """
        if delay is not None:
            delay = milliseconds("delay", delay)
        return self._join_outcome(message, delay) or self.sender.send(message, delay)

    def _join_outcome(self, message: Message, delay: float | None) -> Message | None:
        # A send that a hook makes as a job ends commits with that job's outcome. The outcome is written to
        # the job's own shard, so it cannot include a send to another shard.
        return None if self.shards.away else self.executor.gather_send(message, delay)

    def enqueue_many(self, messages: Iterable[Message]) -> int:
        """Store all of the messages or none, and return how many there were.

        Args:
            messages: Any iterable. A generator is read in constant memory. Give options, `delay` included,
                with `actor.message_with_options`.

        Raises:
            MainlineError: Any of the errors of `Actor.send_with_options`.
        """
        if self.executor.settling.get() is not None and not self.shards.away:
            return len([self.enqueue(message) for message in messages])
        return self.sender.send_all(messages)

    async def aenqueue(self, message: Message, *, delay: float | timedelta | None = None) -> SentMessage[Any]:
        """The awaited twin of `enqueue`. For a pipeline, give it `pipeline.messages[0]`.

        Concurrent sends on one event loop share a round trip and a commit, and one that is refused fails
        alone. If an open transaction has sent the very same message, the send waits up to 8 s for it and
        holds up no other. If a send is cancelled, its job may still be stored. Middleware's `before_enqueue`
        and `after_enqueue` hooks run on the event loop.
        """
        if delay is not None:
            delay = milliseconds("delay", delay)
        sent = self._join_outcome(message, delay) or await self.sender.asend(message, delay)
        return SentMessage.of(sent)

    async def aenqueue_many(self, messages: Iterable[Message] | AsyncIterable[Message]) -> int:
        """The awaited twin of `enqueue_many`, which also takes an async iterable.

        Even if it is cancelled, it stores all of the messages or none.
        """
        return await self.sender.asend_all(messages)

    async def aget_result(
        self, message: Message | UUID | str, *, block: bool = False, timeout: float | timedelta | None = None
    ) -> Any:
        """Return a job's result, as `Message.get_result` does, without blocking the event loop.

        Args:
            message: The job's message or id.
            block: Whether to wait until there is a result.
            timeout: The longest wait, as a `timedelta` or in milliseconds. The default is 10 s.

        Raises:
            ResultFailure: The job is dead or cancelled. It has `orig_exc_type` and `orig_exc_msg`.
            ResultMissing: Without `block`, the job is unfinished or has kept no result.
            ResultTimeout: With `block`, no result came in time.
        """
        return await aget_result(self, message, block, timeout)

    def signal(self, job: Message | UUID | str, name: str, payload: object = None) -> None:
        """Give a payload to a job's next `step.wait_for(name)`. It joins a transaction as a send does.

        Args:
            job: The job's message or id.
            name: The signal's name, of 1 to 200 printable characters.
            payload: Any JSON value of up to 16 MiB.

        Raises:
            NoSuchJob: There is no such job.
            JobFinished: The job is done or cancelled. A dead job keeps the signal for its retry.
            MessageError: The payload is not JSON, or is too large.
            OptionError: The id or the name is invalid.
        """
        with self._naming_its_shard(job):
            signals.send(self.sender.writer.query, job, name, payload)

    async def asignal(self, job: Message | UUID | str, name: str, payload: object = None) -> None:
        """The awaited twin of `signal`."""
        try:
            await signals.asend(self.sender.writer.aquery, job, name, payload)
        except NoSuchJob:
            database = self.shards.current  # Asking the other shards blocks, so a thread does it.
            await database.in_thread(lambda: self.shards.check_jobs(database, [job_id(job)]))
            raise

    @contextmanager
    def _naming_its_shard(self, job: Message | UUID | str) -> Iterator[None]:
        """Replace NoSuchJob with an error that names the job's shard, if it is on another."""
        try:
            yield
        except NoSuchJob:
            self.shards.check_jobs(self.shards.current, [job_id(job)])
            raise

    def set_event(self, name: str, payload: object = None, *, tenant: Tenant = None) -> bool:
        """Give a payload to every `step.wait_for_event(name)`, now or later.

        The first event of a name stays for `Timings.keep`, and later ones are ignored. It joins a transaction
        as a send does.

        Args:
            name: The event's name, of 1 to 200 printable characters.
            payload: Any JSON value of up to 16 MiB.
            tenant: The tenant whose erasure removes the event. The default is the running job's.

        Returns:
            Whether this is the first event of its name.

        Raises:
            MessageError: The payload is not JSON, or is too large.
            OptionError: The name or the tenant is invalid.
        """
        return signals.set_event(self.sender.writer.query, name, payload, tenant)

    async def aset_event(self, name: str, payload: object = None, *, tenant: Tenant = None) -> bool:
        """The awaited twin of `set_event`."""
        return await signals.aset_event(self.sender.writer.aquery, name, payload, tenant)

    def job(self, job: Message | UUID | str) -> JobStatus:
        """Return a job's state, progress, children and result, by its message or id.

        Raises:
            NoSuchJob: The job was never sent, or has been removed.
        """
        with self._naming_its_shard(job):
            return status_of(self.shards.current, self.kinds, job)

    async def ajob(self, job: Message | UUID | str) -> JobStatus:
        """The awaited twin of `job`."""
        return await self.shards.current.in_thread(lambda: self.job(job))

    def find(self, actor: ActorOrKind, idempotency_key: str | int | UUID) -> Message:
        """Return the message of the job that has an idempotency key. It joins a transaction as a send does.

        Args:
            actor: The actor, or its kind.
            idempotency_key: The key that the job was sent with.

        Raises:
            NoSuchJob: No job of the kind has this key.
        """
        return self.sender.find(_kind_of(actor), idempotency_key)

    async def afind(self, actor: ActorOrKind, idempotency_key: str | int | UUID) -> SentMessage[Any]:
        """The awaited twin of `find`."""
        return SentMessage.of(await self.sender.afind(_kind_of(actor), idempotency_key))

    def using(self, connection: object) -> Using:
        """Return a block, for `with` or `async with`, whose sends join the transaction on `connection`.

        The block neither begins nor commits the transaction, and a database error reaches you as your
        library's own. It covers sends, pipelines, groups, signals, events, `find` and `schedules`.

        With a blocking connection, only the thread or task that entered the block may send. With an
        asynchronous one, tasks that start in the block join it too, and their sends take turns. Only `async
        with` waits at the end for a task's send that is under way. A plain `threading.Thread` knows nothing
        of the block, and sends outside it.

        Args:
            connection: A psycopg2, psycopg 3, asyncpg or Django connection, or a SQLAlchemy connection or
                session, to the database that holds the jobs. A session with `binds` and no `bind` sends on
                the engine whose URL names that database. One whose `get_bind` takes reads to a replica sends
                where it would flush an `INSERT`.

        Raises:
            ConfigurationError: The connection is of another type. A send raises this too, and sends nothing,
                if it cannot join the transaction: it blocks and the connection is asynchronous, or the
                reverse; it comes from a task or `asyncio.to_thread` call that would have to share a blocking
                connection; or its task has outlived an asynchronous connection's block.
        """
        return Using(self.sender.writer.transactions, connection)

    def shard(self, name: str) -> AbstractContextManager[None]:
        """Return a `with` block whose sends, reads and controls go to the shard `name`.

        It also works in a coroutine, and covers the tasks that start in it. A new thread needs its own block.

        Results, signals, `job` and `control` raise `NoSuchJob` for another shard's job, and name that shard.
        `after` refuses another shard's message. `using` refuses a connection to another shard, and takes one
        round trip in each block to check that.

        Raises:
            ConfigurationError: The broker has no such shard.
        """
        return self.shards.choose(name)

    @property
    def current_shard(self) -> str | None:
        """The name of the innermost `shard` block's shard, or else the value of `MAINLINE_SHARD`."""
        return self.shards.name

    @property
    def control(self) -> Control:
        """What an operator can do, such as retry, cancel and pause, on the current shard."""
        database = self.shards.current
        return Control(database, self.registry, partial(self.shards.check_jobs, database))

    # Builds the job for one tick of an actor's schedule, or of the stored schedule that has `message`.
    def tick_job(self, kind: str, tick: datetime, message: str | None = None) -> NewJob:
        made = self.actors[kind].message_with_options() if message is None else with_new_ids(message)
        return self.sender.prepare(made.copy(options={"run_at": tick}), stored=True)[1]

    # Dramatiq's own worker calls this. `prefetch` is ignored, because the queue's budget sets the limit.
    def consume(self, queue_name: str, prefetch: int = 1, timeout: int = 30000) -> Consumer:
        return self._dramatiq_worker.consume(queue_name, timeout / 1000)

    # Every worker calls this before it claims a job.
    def boot(self, metrics_port: int | None = None, metrics_host: str = "127.0.0.1") -> None:
        _patch_for_a_worker()
        self.registry.check(self)
        self.database.retrying(schema.check)
        if unrouted := self.database.retrying(lambda connection: self.publish(connection, booting=True)):
            logger.warning("%s", unrouted)
        self.database.close()
        host, port = serve_metrics(metrics_port, metrics_host)
        self.metrics_address = advertised(host, port)

    def publish(self, connection: Connection, *, booting: bool = False) -> str | None:
        return publish(connection, self.registry, self.kinds, self.declarations, booting)

    def emit_before(self, signal: str, *args: Any, **kwargs: Any) -> None:
        if signal == "process_message" and isinstance(args[0], Claim):
            args[0].started = perf_counter()
        elif signal == "worker_boot" and isinstance(args[0], dramatiq.Worker):
            self._dramatiq_worker.boot(args[0], self.get_declared_queues())
        elif signal == "worker_shutdown" and isinstance(args[0], dramatiq.Worker):
            self._dramatiq_worker.shut_down(args[0])
        self.hooks.call("before_" + signal, *args, **kwargs)
        if signal == "process_message" and isinstance(args[0], Claim):
            self.executor.restore(args[0])

    def emit_after(self, signal: str, *args: Any, **kwargs: Any) -> None:
        if signal == "process_message" and isinstance(args[0], Claim):
            self.executor.after_process(*args, **kwargs)
        elif signal == "skip_message" and isinstance(args[0], Claim):
            self.executor.after_skip(*args)
        else:
            self.hooks.call("after_" + signal, *args, **kwargs)
            if signal == "process_boot":
                follow_multiprocess_setting()

    def flush(self, queue_name: str) -> None:
        """Discard a queue's jobs, other than those that are running."""
        control.change(self.shards.current, "discard", control.Filter(queue=queue_name))

    def flush_all(self) -> None:
        """Discard the jobs of every queue, other than those that are running."""
        control.change(self.shards.current, "discard", control.Filter())

    def join(self, queue_name: str, *, timeout: int | None = None) -> None:
        """Wait until a queue has no job waiting or running.

        Args:
            queue_name: A declared queue.
            timeout: The longest wait in milliseconds. By default there is no limit.

        Raises:
            dramatiq.QueueJoinTimeout: Jobs were still left after `timeout`.
            RoutingError: The queue is not declared.
        """
        self.registry.declared(queue_name)
        deadline = float("inf") if timeout is None else time.monotonic() + timeout / 1000
        while control.has_unfinished(self.shards.current, queue_name):
            if time.monotonic() > deadline:
                raise dramatiq.QueueJoinTimeout(queue_name)
            time.sleep(0.02)

    def close(self) -> None:
        """Close the broker's idle database connections."""
        self.shards.close()


def _kind_of(actor: ActorOrKind) -> str:
    return actor.actor_name if isinstance(actor, dramatiq.Actor) else actor


def _patch_for_a_worker() -> None:
    patch_for_jobs()
    if is_gevent_active():
        cooperate_with_gevent()
