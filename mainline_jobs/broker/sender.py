"""From a message to a durable job: routing, checks, encoding, and the transaction that it joins."""

import asyncio
import dataclasses
import itertools
import re
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import dramatiq

from mainline_jobs.broker import encoding, options
from mainline_jobs.broker.claim import Claim, settling
from mainline_jobs.errors import DatabaseUnavailable, OptionError, RoutingError
from mainline_jobs.model import NewJob, Terms
from mainline_jobs.routing import is_kind_name
from mainline_jobs.store import Connection, sending
from mainline_jobs.store.sending import CallerConnection
from mainline_middleware import current_job

if TYPE_CHECKING:
    from mainline_jobs.broker.broker import Broker

Message = dramatiq.Message[Any]

# A process notifies a queue at most this often. A woken worker looks again once it has passed.
QUIET = 0.003
_BATCH_JOBS = 250
_BATCH_BYTES = 2**20
_CANONICAL_ID = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}").fullmatch


class Sender:
    def __init__(self, broker: "Broker") -> None:
        self._broker = broker
        self._using: ContextVar[tuple[CallerConnection, list[object]] | None] = ContextVar(
            "using", default=None
        )
        self._notified: dict[str, float] = {}
        # When each send that may or may not have committed was first tried, by its first job's id.
        self._in_doubt: dict[str, float] = {}

    @contextmanager
    def using(self, connection: object) -> Iterator[None]:
        owners: list[object] = [_owner()]
        token = self._using.set((CallerConnection(connection), owners))
        try:
            yield
        finally:
            owners.clear()
            self._using.reset(token)

    def _callers_connection(self) -> CallerConnection | None:
        # A new task or thread may inherit the context, but must not share the connection.
        using = self._using.get()
        return using[0] if using and _owner() in using[1] else None

    def enqueue(self, message: Message, delay: float | timedelta | None) -> Message:
        hooks = self._broker.hooks
        if delay is not None:
            delay = options.milliseconds("delay", delay)
        claim = settling.get()
        running = claim or (job.message if (job := current_job()) else None)
        if isinstance(running, Claim) and running.message_id == message.message_id and not running.settled:
            hooks.call("before_enqueue", message, delay)
            running.run_again(message, (delay or 0) / 1000)
        else:
            message, new = self.prepare(message, delay)
            if claim is not None and claim.consumer.broker is self._broker:
                claim.followers += (new,)
            elif matches := self._write([new]):
                message = dramatiq.Message(**encoding.decode(matches[0]))
        hooks.call("after_enqueue", message, delay)
        return message

    def enqueue_many(self, messages: Iterable[Message]) -> int:
        if settling.get() is not None:
            return len([self.enqueue(message, None) for message in messages])
        count = 0
        hooks = self._broker.hooks

        def batches() -> Iterator[list[NewJob]]:
            nonlocal count
            batch: list[NewJob] = []
            size = 0
            for message in messages:
                if len(batch) == _BATCH_JOBS or size > _BATCH_BYTES:
                    yield batch
                    batch, size = [], 0
                message, new = self.prepare(message, None)
                batch.append(new)
                size += len(new.message)
                count += 1
                if hooks.named("after_enqueue"):
                    hooks.call("after_enqueue", message, None)
            if batch:
                yield batch

        rest = batches()
        first = list(itertools.islice(rest, 2))
        if len(first) == 1:
            self._write(first[0])
        elif caller := self._callers_connection():
            for batch in itertools.chain(first, rest):
                caller.send(batch)
        elif first:
            # A generator cannot be replayed, so only reaching the database is retried.
            self._broker.database.query("SELECT 1", timeout=sending.TIMEOUT)
            self._broker.database.borrow(lambda c: sending.send_batches(c, itertools.chain(first, rest)))
        return count

    def create_barrier(self, key: str, parties: int) -> None:
        if caller := self._callers_connection():
            sending.create_barrier(caller, key, parties)
        else:
            self._broker.database.retrying(
                lambda connection: sending.create_barrier(connection, key, parties)
            )

    def prepare(self, message: Message, delay: float | None) -> tuple[Message, NewJob]:
        """Route, check and encode a message. Returns it as it will be stored, and as a job."""
        if type(message) is not dramatiq.Message:
            message = _plain_message(message)
        broker = self._broker
        kind = broker.kinds.get(message.actor_name)
        if kind is not None:
            kind.check_arguments(message.args, message.kwargs)
        priority = kind.priority if kind else 0
        id = message.message_id
        if not (type(id) is str and _CANONICAL_ID(id)):
            message = dataclasses.replace(message, message_id=(id := options.job_id(id)))

        queue = self._route(message.actor_name, message.options.get("queue"))
        terms = None
        if message.options or delay:
            plain = self._plain_options(message.options)
            message = dataclasses.replace(message, queue_name=queue, options=plain)
            priority = priority if plain.get("priority") is None else plain["priority"]
            terms = self._terms(id, plain, delay)
        elif queue != message.queue_name:
            message = dataclasses.replace(message, queue_name=queue)

        if broker.hooks.named("before_enqueue"):
            broker.hooks.call("before_enqueue", message, delay)
        text = encoding.encode_message(message, kind.positional if kind else ())
        return message, NewJob(id, queue, message.actor_name, priority, text, terms)

    def _route(self, kind: str, pinned: str | None) -> str:
        # Here and not in a hook, whose error Dramatiq would log and drop.
        registry = self._broker.registry
        if pinned is not None and not is_kind_name(kind):
            raise RoutingError(f"{kind!r} cannot be a kind. Give an actor's name.")
        return registry.declared(registry.queue_for(kind) if pinned is None else pinned).name

    def _plain_options(self, given: dict[str, Any]) -> dict[str, Any]:
        """Check the options now, and those of the messages that will follow from this one."""
        options.refuse_misspelt(given, self._broker.actor_options)
        plain = options.send_options(given)

        def follower(fields: dict[str, Any]) -> dict[str, Any]:
            self._route(fields["actor_name"], fields["options"].get("queue"))
            return fields | {"options": self._plain_options(fields["options"])}

        if plain.get("pipe_target"):
            plain["pipe_target"] = follower(plain["pipe_target"])
        if plain.get("group_completion_callbacks"):
            plain["group_completion_callbacks"] = list(map(follower, plain["group_completion_callbacks"]))
        for name in options.CALLBACKS:
            if plain.get(name):
                self._route(plain[name], None)
        return plain

    def _terms(self, id: str, plain: dict[str, Any], delay: float | None) -> Terms | None:
        delay = delay or plain.get("delay")
        if delay and plain.get("run_at"):
            raise OptionError("the send has both delay and run_at. Keep one of them.")
        # A parent that is older than any kept job, and is not in the table, has been done and pruned.
        pruned_before = (time.time() - self._broker.timings.keep.total_seconds()) * 1000
        after = [
            (parent, made is not None and made < pruned_before) for parent, made in plain.get("after") or ()
        ]
        if any(parent == id for parent, _ in after):
            raise OptionError("the job is after itself, so it could never run. Remove it from after.")
        terms = Terms(
            (delay or 0) / 1000,
            plain.get("run_at"),
            plain.get("unique_key"),
            plain.get("concurrency_key"),
            after,
        )
        return terms if any(terms) else None

    def _write(self, jobs: list[NewJob]) -> list[str]:
        if caller := self._callers_connection():
            return caller.send(jobs)
        first = jobs[0]
        tried = self._in_doubt.pop(first.id, None)

        def write(connection: Connection) -> list[str]:
            nonlocal tried
            now = time.monotonic()
            # An earlier try may have committed, and its job have run since. A second covers the latency.
            doubt = 0.0 if tried is None else now - tried + 1
            tried = tried or now
            if len(jobs) > 1:
                return sending.send(connection, jobs, doubt)
            if notify := bool(doubt) or now - self._notified.get(first.queue, 0.0) > QUIET:
                self._notified[first.queue] = now
            return sending.send_one(connection, first, doubt, notify)

        try:
            return self._broker.database.retrying(write)
        except DatabaseUnavailable:
            if tried is not None:
                if len(self._in_doubt) >= 10_000:
                    self._in_doubt.clear()
                self._in_doubt[first.id] = tried
            raise


def _plain_message(message: object) -> Message:
    if not isinstance(message, dramatiq.Message | dramatiq.MessageProxy):
        raise OptionError(
            f"a {type(message).__name__} cannot be enqueued. Give a message: actor.message(...)."
        )
    return dramatiq.Message(**message.asdict())


def _owner() -> object:
    with suppress(RuntimeError):
        return asyncio.current_task() or threading.get_ident()
    return threading.get_ident()
