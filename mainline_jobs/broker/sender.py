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
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

import dramatiq

from mainline_jobs.broker import encoding, options
from mainline_jobs.broker.batches import Batches
from mainline_jobs.broker.claim import Claim, settling
from mainline_jobs.broker.doubts import Doubts
from mainline_jobs.broker.messages import Message
from mainline_jobs.errors import DatabaseUnavailable, MessageError, OptionError, RoutingError
from mainline_jobs.model import MAX_DEPTH, NewJob, Terms
from mainline_jobs.routing import is_kind_name
from mainline_jobs.store import Connection, sending
from mainline_jobs.store.sending import CallerConnection
from mainline_middleware import current_job

if TYPE_CHECKING:
    from mainline_jobs.broker.broker import Broker

# A process notifies a queue at most this often. A woken worker looks again once it has passed.
QUIET = 0.003
_CANONICAL_ID = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}").fullmatch


class Sender:
    def __init__(self, broker: "Broker") -> None:
        self._broker = broker
        self._using: ContextVar[tuple[CallerConnection, list[object]] | None] = ContextVar(
            "using", default=None
        )
        self._notified: dict[str, float] = {}
        self._doubts = Doubts()
        self._routes: dict[str, str] = {}  # A route never changes once it is made.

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
        batches = Batches(self.prepare, self._broker.hooks, messages)
        first = next(batches, None)
        if first is None:
            return 0
        if batches.exhausted:
            self._write(first)
        elif caller := self._callers_connection():
            for batch in itertools.chain([first], batches):
                caller.send(batch)
        else:
            self._write_batches(first, batches)
        return batches.count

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

        terms = None
        if message.options or delay:
            queue = self._route(message.actor_name, message.options.get("queue"))
            plain = self._plain_options(message.actor_name, message.options)
            message = dataclasses.replace(message, queue_name=queue, options=plain)
            priority = priority if plain.get("priority") is None else plain["priority"]
            terms = self._terms(id, plain, delay)
        elif (
            queue := self._routes.get(message.actor_name) or self._route(message.actor_name)
        ) != message.queue_name:
            message = dataclasses.replace(message, queue_name=queue)

        if broker.hooks.named("before_enqueue"):
            broker.hooks.call("before_enqueue", message, delay)
        text = encoding.encode_message(message, kind.positional if kind else ())
        return message, NewJob(id, queue, message.actor_name, priority, text, terms)

    def _route(self, kind: str, pinned: str | None = None) -> str:
        # Here and not in a hook, whose error Dramatiq would log and drop.
        registry = self._broker.registry
        if pinned is None:
            return self._routes.setdefault(kind, registry.declared(registry.queue_for(kind)).name)
        if not is_kind_name(kind):
            raise RoutingError(f"{kind!r} cannot be a kind. Give an actor's name.")
        return registry.declared(pinned).name

    def _plain_options(self, kind: str, given: dict[str, Any], step: int = 1) -> dict[str, Any]:
        """Check the options now, and the messages that will follow from this one."""
        if step >= MAX_DEPTH // 2:  # Each step of a pipeline is two levels inside the last.
            raise MessageError(
                f"a pipeline holds at most {MAX_DEPTH // 2 - 1} steps. Split it, or use after=."
            )
        options.refuse_misspelt(given, self._broker.actor_options)
        plain = options.send_options(given)

        def check(name: str, pinned: str | None, args: list[object], kwargs: dict[str, Any]) -> None:
            self._route(name, pinned)
            if known := self._broker.kinds.get(name):
                known.check_arguments(args, kwargs)

        def follower(fields: dict[str, Any], *results: object) -> dict[str, Any]:
            name = fields["actor_name"]
            check(name, fields["options"].get("queue"), [*fields["args"], *results], fields["kwargs"])
            return fields | {"options": self._plain_options(name, fields["options"], step + 1)}

        if target := plain.get("pipe_target"):
            actor = self._broker.actors.get(kind)
            ignored = target["options"].get("pipe_ignore") or (actor and actor.options.get("pipe_ignore"))
            plain["pipe_target"] = follower(target) if ignored else follower(target, None)
        if plain.get("group_completion_callbacks"):
            plain["group_completion_callbacks"] = list(map(follower, plain["group_completion_callbacks"]))
        for name in options.CALLBACKS:
            if plain.get(name):
                check(plain[name], None, [None, None], {})
        return plain

    def _terms(self, id: str, plain: dict[str, Any], delay: float | None) -> Terms | None:
        delay = delay or plain.get("delay")
        if delay and plain.get("run_at"):
            raise OptionError("the send has both delay and run_at. Keep one of them.")
        run_at = plain.get("run_at")
        if not (delay or run_at) and (eta := plain.get("eta")) is not None:
            # Dramatiq's own field, which a message that another broker has delayed still carries.
            if type(eta) not in (int, float) or not 0 <= eta < 1e14:
                raise OptionError(f"eta is Dramatiq's time in epoch milliseconds, not {eta!r}. Use run_at.")
            run_at = datetime.fromtimestamp(eta / 1000, UTC).isoformat()
        # A parent that is older than any kept job, and is not in the table, has been done and pruned.
        pruned_before = (time.time() - self._broker.timings.keep.total_seconds()) * 1000
        after = [
            (parent, made is not None and made < pruned_before) for parent, made in plain.get("after") or ()
        ]
        if any(parent == id for parent, _ in after):
            raise OptionError("the job is after itself, so it could never run. Remove it from after.")
        terms = Terms(
            (delay or 0) / 1000,
            run_at,
            plain.get("unique_key"),
            plain.get("concurrency_key"),
            after,
        )
        return terms if any(terms) else None

    def _write(self, jobs: list[NewJob]) -> list[str]:
        if caller := self._callers_connection():
            return caller.send(jobs)
        first = jobs[0]

        def write(connection: Connection) -> list[str]:
            doubt = self._doubts.begin(first.id)()
            if len(jobs) > 1:
                return sending.send(connection, jobs, doubt)
            now = time.monotonic()
            if notify := bool(doubt) or now - self._notified.get(first.queue, 0.0) > QUIET:
                self._notified[first.queue] = now
            return sending.send_one(connection, first, doubt, notify)

        matches = self._broker.database.retrying(write)
        self._doubts.end(first.id)
        return matches

    def _write_batches(self, first: list[NewJob], rest: Iterable[list[NewJob]]) -> None:
        def write(connection: Connection) -> DatabaseUnavailable | None:
            sending.begin(connection)
            try:
                sending.send_batches(
                    connection, itertools.chain([first], rest), self._doubts.begin(first[0].id)
                )
            except DatabaseUnavailable as error:
                return error  # Past the retries: a generator cannot be replayed.
            return None

        if error := self._broker.database.retrying(write):
            raise error
        self._doubts.end(first[0].id)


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
