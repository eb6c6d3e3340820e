"""The Dramatiq broker."""

import logging
import time
from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from datetime import datetime, timedelta
from functools import partial
from time import perf_counter
from typing import Any
from uuid import UUID
from weakref import WeakSet

import dramatiq
from dramatiq.middleware import (
    AgeLimit,
    Callbacks,
    GroupCallbacks,
    Pipelines,
    Retries,
)
from dramatiq.results import Results
from dramatiq.threading import is_gevent_active
from dramatiq_pg import PostgresBroker

from mainline_jobs import routing
from mainline_jobs.broker.awaiting import Actor, SentMessage, aget_result
from mainline_jobs.broker.composition import patch_composition
from mainline_jobs.broker.consumer import Consumer
from mainline_jobs.broker.ecosystem import anchor_among, follow_multiprocess_setting
from mainline_jobs.broker.jobs import JobStatus, status_of
from mainline_jobs.broker.results import ResultStore
from mainline_jobs.broker.schedules import ActorOrKind, Schedules, renewed
from mainline_jobs.control import Control, Tenant
from mainline_jobs.dramatiq_internals import ActorOptions
from mainline_jobs.errors import ConfigurationError, NoSuchJob, RoutingError
from mainline_jobs.execution.claim import Claim
from mainline_jobs.execution.executor import Executor
from mainline_jobs.execution.expiry import Expiry
from mainline_jobs.execution.thread_needs import ThreadNeeds
from mainline_jobs.hooks import Hooks
from mainline_jobs.kinds import Kind
from mainline_jobs.model import ATTEMPTS, NewJob, Timings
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
from mainline_jobs.store.secret import publish_secrets
from mainline_jobs.store.shards import Shards
from mainline_jobs.supervisor.launch import inherited_assignment
from mainline_jobs.worker.group import Group
from mainline_jobs.worker.process.address import advertised
from mainline_jobs.worker.process.connection_check import check_connections
from mainline_jobs.worker.readiness import require_first_answers
from mainline_jobs.worker.services import Services
from mainline_middleware import Chain, serve_metrics
from mainline_middleware.patches import patch_for_jobs

logger = logging.getLogger("mainline_jobs.broker")

# A second of any of these would do its work twice, so one that the app adds takes the place of ours.
_ONE_OF_EACH = (AgeLimit, Callbacks, GroupCallbacks, Pipelines, Results, Retries)


class Broker(PostgresBroker):
    """Jobs in PostgreSQL, at `url` or DATABASE_URL, routed by `registry`. It connects at first use.

    `middleware` replaces Dramatiq's default list, as on any broker. The chain and results stay.
    `shards` takes the place of `url`, with a name and a URL for each of several databases.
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
        self.database = self.shards.home  # The one whose jobs this process's workers run.
        self.metric_prefix = metric_prefix
        self.chain = Chain(prefix=metric_prefix)
        self.hooks = Hooks(self)
        self.kinds = Kinds(lambda: catalog.kind_names(self.shards.current))
        self._lent_groups: WeakSet[Group] = WeakSet()  # Those that run on Dramatiq's worker's threads.
        self._services: Services | None = None  # What those groups share.
        self._remove_check: Callable[[], None] = lambda: None
        self.metrics_address: str | None = None
        super().__init__(pool=self.database, results=False, middleware=[self.chain])  # type: ignore[no-untyped-call]

        self.actors = Actors(self.kinds)
        self.actor_options = ActorOptions(self.actor_options | ACTOR_ONLY)
        preparer = Preparer(registry, self.kinds, self.actor_options)
        self.sender = Sender(preparer, Writer(self.shards), self.hooks)
        self.schedules = Schedules(preparer, self.sender, registry, self.kinds)
        self.declarations = catalog.Declarations(registry, self.kinds)
        self.executor = Executor(self.hooks, self.sender, self.kinds, timings)
        self.backend: Any = ResultStore(self.shards, self.kinds)
        self.thread_needs = ThreadNeeds(self.hooks, self.chain, self.backend)
        self.add_middleware(Results(backend=self.backend))
        patch_composition()
        if middleware is None:
            middleware = [Expiry(), Callbacks(), Pipelines(), Retries(max_retries=ATTEMPTS - 1)]
        for one in middleware:
            self.add_middleware(one)
        if inherited_assignment() is not None:
            # Before the rest of the app is imported, which may connect, or take `system` out of `os`.
            _patch_for_a_worker()

    def add_middleware(
        self, middleware: dramatiq.Middleware, *, before: Any = None, after: Any = None
    ) -> None:
        if isinstance(middleware, Chain) and any(isinstance(one, Chain) for one in self.middleware):
            raise ConfigurationError("this broker has its chain already. Use broker.chain.add_layer(layer).")
        if type(middleware) is AgeLimit:
            middleware = Expiry(max_age=middleware.max_age)  # type: ignore[no-untyped-call, unused-ignore]
        if isinstance(middleware, Results) and middleware.backend is None:
            middleware.backend = self.backend
        before, after = (anchor_among(self.middleware, anchor) for anchor in (before, after))
        replaced = [
            old
            for old in self.middleware
            for one in _ONE_OF_EACH
            if isinstance(old, one) and isinstance(middleware, one)
        ]
        if before or after:
            super().add_middleware(middleware, before=before, after=after)  # type: ignore[no-untyped-call]
        self.middleware[:] = [old for old in self.middleware if old not in replaced]
        if not (before or after):
            super().add_middleware(middleware)  # type: ignore[no-untyped-call]

    def carry(self, variable: ContextVar[Any]) -> None:
        """Give each job, and all that follows from it, the value that `variable` had when it was sent."""
        if not isinstance(variable, ContextVar):
            raise ConfigurationError(
                f"carry takes a contextvars.ContextVar, not a {type(variable).__name__}."
            )
        if self.sender.carrier is None:
            self.sender.carrier = Carrier(self.executor.settling.get)
            # Outermost but for the chain, so that other middleware sees the values too.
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

    def add_former_names(self, route: routing.Route) -> None:
        """For a kind that has an actor, which may be declared before its route or after it."""
        self.kinds.update(dict.fromkeys(route.formerly, self.kinds[route.kind]))
        if route.kind in self.chain.async_kinds:
            self.chain.async_kinds.update(route.formerly)

    def declare_queue(self, queue_name: str) -> None:
        """With no delay queue beside it: delays wait in the database."""
        if queue_name not in self.queues:
            self.emit_before("declare_queue", queue_name)
            self.queues[queue_name] = True
            self.emit_after("declare_queue", queue_name)

    def enqueue(self, message: Message, *, delay: float | timedelta | None = None) -> Message:
        """Store a job. If it is merged into another at once, by a key, return that job's message instead."""
        if delay is not None:
            delay = milliseconds("delay", delay)
        return self._gather(message, delay) or self.sender.send(message, delay)

    def _gather(self, message: Message, delay: float | None) -> Message | None:
        # A job's outcome is written to its own shard, so it cannot carry a send to another.
        return None if self.shards.away else self.executor.gather_send(message, delay)

    def enqueue_many(self, messages: Iterable[Message]) -> int:
        """Store all of the messages or none, in constant memory, and return how many there were."""
        if self.executor.settling.get() is not None and not self.shards.away:
            return len([self.enqueue(message) for message in messages])
        return self.sender.send_all(messages)

    async def aenqueue(self, message: Message, *, delay: float | timedelta | None = None) -> SentMessage[Any]:
        if delay is not None:
            delay = milliseconds("delay", delay)
        sent = self._gather(message, delay) or await self.sender.asend(message, delay)
        return SentMessage.of(sent)

    async def aenqueue_many(self, messages: Iterable[Message] | AsyncIterable[Message]) -> int:
        return await self.sender.asend_all(messages)

    async def aget_result(
        self, message: Message | UUID | str, *, block: bool = False, timeout: float | timedelta | None = None
    ) -> Any:
        """The result of any job, by its message or id, as `Message.get_result` gives it."""
        return await aget_result(self, message, block, timeout)

    def signal(self, job: Message | UUID | str, name: str, payload: object = None) -> None:
        """Give `payload` to the job's next `step.wait_for(name)`. It joins a transaction as a send does."""
        try:
            signals.send(self.sender.writer.query, job, name, payload)
        except NoSuchJob:
            self._check_shard(job)
            raise

    async def asignal(self, job: Message | UUID | str, name: str, payload: object = None) -> None:
        try:
            await signals.asend(self.sender.writer.aquery, job, name, payload)
        except NoSuchJob:
            await self.shards.current.in_thread(partial(self._check_shard, job))
            raise

    def _check_shard(self, job: Message | UUID | str) -> None:
        """Raise an error that names the job's shard, if it is on another."""
        self.shards.check_jobs(self.shards.current, [job_id(job)])

    def set_event(self, name: str, payload: object = None, *, tenant: Tenant = None) -> bool:
        """Give `payload` to every `step.wait_for_event(name)`, now or later. It joins a transaction.

        The first event of a name stays. Returns whether this is that one. It is erased with `tenant`, which
        is the running job's by default.
        """
        return signals.set_event(self.sender.writer.query, name, payload, tenant)

    async def aset_event(self, name: str, payload: object = None, *, tenant: Tenant = None) -> bool:
        return await signals.aset_event(self.sender.writer.aquery, name, payload, tenant)

    def job(self, job: Message | UUID | str) -> JobStatus:
        """A job's state, progress, children and result. Raises NoSuchJob."""
        try:
            return status_of(self.shards.current, self.kinds, job)
        except NoSuchJob:
            self._check_shard(job)
            raise

    async def ajob(self, job: Message | UUID | str) -> JobStatus:
        return await self.shards.current.in_thread(lambda: self.job(job))

    def find(self, actor: ActorOrKind, idempotency_key: str | int | UUID) -> Message:
        """The message of the job that has this key. Raises NoSuchJob. It joins a transaction."""
        return self.sender.find(_kind_of(actor), idempotency_key)

    async def afind(self, actor: ActorOrKind, idempotency_key: str | int | UUID) -> SentMessage[Any]:
        return SentMessage.of(await self.sender.afind(_kind_of(actor), idempotency_key))

    def using(self, connection: object) -> Using:
        """Make the block's sends part of the transaction on `connection`. Also for `async with`."""
        return Using(self.sender.writer.transactions, connection)

    def shard(self, name: str) -> AbstractContextManager[None]:
        """Make the block's sends, reads and controls go to this shard."""
        return self.shards.choose(name)

    @property
    def current_shard(self) -> str | None:
        """That of the innermost `shard` block, or else MAINLINE_SHARD."""
        return self.shards.name

    @property
    def control(self) -> Control:
        database = self.shards.current
        return Control(database, self.registry, partial(self.shards.check_jobs, database))

    def tick_job(self, kind: str, tick: datetime, message: str | None = None) -> NewJob:
        """The job for one tick of an actor's schedule, or of the stored one that has this `message`."""
        made = self.actors[kind].message_with_options() if message is None else renewed(message)
        return self.sender.prepare(made.copy(options={"run_at": tick}), stored=True)[1]

    def consume(self, queue_name: str, prefetch: int = 1, timeout: int = 30000) -> Consumer:
        """The queue's budget takes the place of `prefetch`."""
        group = Group(self, self._services or Services(self), queue_name, own_threads=False)
        self._lent_groups.add(group)
        group.start()
        return Consumer(group, self.executor, timeout / 1000)

    def boot(self, metrics_port: int | None = None, metrics_host: str = "127.0.0.1") -> None:
        """What every worker does before it claims anything."""
        _patch_for_a_worker()
        self.registry.check(self)
        self.database.retrying(schema.check)
        if unrouted := self.database.retrying(lambda connection: self.publish(connection, booting=True)):
            logger.warning("%s", unrouted)
        self.database.close()
        host, port = serve_metrics(metrics_port, metrics_host)
        self.metrics_address = advertised(host, port)

    def publish(self, connection: Connection, *, booting: bool = False) -> str | None:
        """Store the registry and route stock producers' jobs by it. Returns a report on any that are left."""
        if reused := catalog.reused_names(connection, self.registry):
            raise RoutingError(" ".join([*reused, catalog.REUSE_FIX]))
        catalog.announce(connection, self.declarations.rebuild(), booting=booting)
        self.kinds.learn(catalog.kind_names(connection))
        publish_secrets(connection, self.kinds.secret_rules())
        while catalog.route_strays(connection):
            pass
        return describe_strays(catalog.strays(connection))

    def emit_before(self, signal: str, *args: Any, **kwargs: Any) -> None:
        if signal == "process_message" and isinstance(args[0], Claim):
            args[0].started = perf_counter()
        elif signal == "worker_boot" and isinstance(args[0], dramatiq.Worker):
            self._check_shared_threads(args[0])
            self.boot()
            check_connections(self.database)
            self._services = Services(self)
            self._remove_check()
            queues = self.get_declared_queues() & set(args[0].consumer_whitelist or self.queues)
            self._remove_check = require_first_answers(queues, lambda: list(self._lent_groups))
        elif signal == "worker_shutdown" and isinstance(args[0], dramatiq.Worker):
            self._remove_check()
            for group in list(self._lent_groups):
                if group.queue in args[0].consumers:
                    group.drain()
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

    def _check_shared_threads(self, worker: dramatiq.Worker) -> None:
        names = worker.consumer_whitelist or self.registry.queues
        needed = sum(self.registry.declared(name).budget for name in names)
        if worker.worker_threads < needed:
            raise ConfigurationError(
                f"this worker shares {worker.worker_threads} threads among queues whose budgets come to "
                f"{needed}, so one could starve another. Pass --threads {needed}, "
                "or run `mainline-jobs worker`."
            )

    def flush(self, queue_name: str) -> None:
        """Discard a queue's jobs, other than those that are running."""
        control.change(self.shards.current, "discard", control.Filter(queue=queue_name))

    def flush_all(self) -> None:
        control.change(self.shards.current, "discard", control.Filter())

    def join(self, queue_name: str, *, timeout: int | None = None) -> None:
        """Wait until a queue has no job waiting or running. `timeout` is in milliseconds."""
        self.registry.declared(queue_name)
        deadline = float("inf") if timeout is None else time.monotonic() + timeout / 1000
        while control.has_unfinished(self.shards.current, queue_name):
            if time.monotonic() > deadline:
                raise dramatiq.QueueJoinTimeout(queue_name)
            time.sleep(0.02)

    def close(self) -> None:
        self.shards.close()


def _kind_of(actor: ActorOrKind) -> str:
    return actor.actor_name if isinstance(actor, dramatiq.Actor) else actor


def _patch_for_a_worker() -> None:
    patch_for_jobs()
    if is_gevent_active():
        cooperate_with_gevent()


def describe_strays(strays: dict[str, int]) -> str | None:
    if not strays:
        return None
    kinds = ", ".join(f"{count:,} of {kind!r}" for kind, count in strays.items())
    return (
        f"Jobs from dramatiq-pg producers are kept, but have no route yet: {kinds}. "
        "They run once a worker starts whose registry routes their kind."
    )
