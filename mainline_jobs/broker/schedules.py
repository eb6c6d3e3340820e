"""`broker.schedules`: schedules that an app makes at run time, such as one for each customer."""

import builtins
import time
import uuid
import warnings
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, TypedDict, Unpack

import dramatiq

from mainline_jobs import encoding
from mainline_jobs.django_advice import zone_warning
from mainline_jobs.errors import OptionError, nearest
from mainline_jobs.names import Kinds
from mainline_jobs.options import ALIASES, SEND_ONLY
from mainline_jobs.routing import Registry
from mainline_jobs.schedules import schedule_of
from mainline_jobs.sending.messages import Message, new_id
from mainline_jobs.sending.options import check_key
from mainline_jobs.sending.prepare import Preparer
from mainline_jobs.sending.sender import Sender
from mainline_jobs.store import schedules as store
from mainline_middleware import current_job

Key = str | int | uuid.UUID
ActorOrKind = dramatiq.Actor[Any, Any] | str

# These are about one job, and would make no sense for every tick.
_ONCE_ONLY = ("run_at", "delay", "eta", "after", "group_completion_uuid")


class ScheduleOptions(TypedDict, total=False):
    """The same as an actor's."""

    cron: str | None
    timezone: str | None
    every: timedelta | None
    catch_up: str | None
    overlap: bool | None


@dataclass(frozen=True)
class StoredSchedule:
    name: str
    message: Message
    kind: str
    tenant: str | None
    cron: str | None
    timezone: str | None
    every: timedelta | None
    catch_up: str
    overlap: bool
    next_tick: datetime
    last_tick: datetime | None
    last_job: str | None
    error: str | None  # Why its next tick cannot be sent.
    paused: bool = False  # If so, `next_tick` is the first that it misses.


class Schedules:
    """Each call joins the transaction of `broker.using`, as a send does."""

    def __init__(self, preparer: Preparer, sender: Sender, registry: Registry, kinds: Kinds) -> None:
        self._registry = registry
        self._kinds = kinds
        self._preparer = preparer
        self._sender = sender
        self._writer = sender.writer

    def set(
        self, name: Key, message: Message | dramatiq.pipeline, **options: Unpack[ScheduleOptions]
    ) -> None:
        """Send a copy of `message` at each tick, in place of whatever had this name. A pause stays."""
        store.run(self._put(name, message, options), self._writer.query)

    async def aset(
        self, name: Key, message: Message | dramatiq.pipeline, **options: Unpack[ScheduleOptions]
    ) -> None:
        await store.arun(self._put(name, message, options), self._writer.aquery)

    def pause(self, name: Key) -> bool:
        """Send no more ticks. Returns False if it was paused already. The jobs that it has sent stay."""
        return store.run(store.set_paused(_name(name), True), self._writer.query)

    async def apause(self, name: Key) -> bool:
        return await store.arun(store.set_paused(_name(name), True), self._writer.aquery)

    def resume(self, name: Key) -> bool:
        """Returns False if it was not paused. Its `catch_up` says which of the missed ticks are sent."""
        return store.run(store.set_paused(_name(name), False), self._writer.query)

    async def aresume(self, name: Key) -> bool:
        return await store.arun(store.set_paused(_name(name), False), self._writer.aquery)

    def remove(self, name: Key) -> bool:
        """Returns whether there was such a schedule. The jobs that it has sent stay."""
        return store.run(store.delete(_name(name)), self._writer.query)

    async def aremove(self, name: Key) -> bool:
        return await store.arun(store.delete(_name(name)), self._writer.aquery)

    def list(
        self, *, kind: ActorOrKind | None = None, tenant: Key | None = None
    ) -> builtins.list[StoredSchedule]:
        """The stored schedules, by name."""
        return store.run(self._select(kind, tenant), self._writer.query)

    async def alist(
        self, *, kind: ActorOrKind | None = None, tenant: Key | None = None
    ) -> builtins.list[StoredSchedule]:
        return await store.arun(self._select(kind, tenant), self._writer.aquery)

    def _select(
        self, kind: ActorOrKind | None, tenant: Key | None
    ) -> store.Statements[builtins.list[StoredSchedule]]:
        name = None if kind is None else check_key("kind", getattr(kind, "actor_name", kind))
        rows = yield from store.select(
            name and self._registry.oldest_name(name), None if tenant is None else check_key("tenant", tenant)
        )
        # A row that was chosen by kind has one of that kind's names, though this process may not know it.
        return [_described(row, self._kinds.name_here(name or row.kind)) for row in rows]

    def _put(
        self, name: Key, message: Message | dramatiq.pipeline, options: ScheduleOptions
    ) -> store.Statements[None]:
        name = _name(name)
        owner = f"schedule {name!r}"
        known = ScheduleOptions.__annotations__
        for option in options.keys() - known.keys():
            meant = ALIASES.get(option, option)
            fix = nearest(meant, known) or f" The options are {', '.join(known)}."
            if meant in SEND_ONLY or meant in ("args", "kwargs"):
                fix = " Give it to the message: actor.message_with_options(...)."
            raise OptionError(f"{owner}: there is no option {option!r}.{fix}")
        if (schedule := schedule_of(owner, options)) is None:
            raise OptionError(f"{owner}: it has neither cron nor every. Give one of them.")

        given = message.messages[0] if isinstance(message, dramatiq.pipeline) else message
        # Middleware sees each tick's message when that is sent, and not this one.
        setter = (
            current_job()
        )  # Its tenant is inherited, as by a send, so that an erasure finds the schedule.
        checked, priority, terms = self._preparer.check(given, None, setter.tenant if setter else None)
        for option in _ONCE_ONLY:
            if checked.options.get(option) is not None:
                raise OptionError(f"{owner}: its message has {option}, but the schedule says when it runs.")
        if terms and (terms.idempotency_key or terms.at_most or terms.batch_size):
            raise OptionError(
                f"{owner}: each tick is a job of its own, due at the tick, so its message cannot have an "
                "idempotency_key or debounce, or be for an actor that takes batches."
            )
        _, job = self._sender.encode(checked, priority, terms)
        # By its kind, since Python shows each text once, and there may be a schedule for each customer.
        if warning := zone_warning(f"a schedule of {job.kind!r}", options):
            warnings.warn(warning, stacklevel=3)
        tenant = checked.options.get("tenant")
        tenant = None if tenant is None else check_key("tenant", tenant)
        return store.put(
            name, store.Template(job.kind, checked.options.get("queue"), tenant, job.message), schedule
        )


def renewed(stored: str) -> Message:
    """A stored schedule's message as a new one, with an id of its own for each step of its pipeline."""
    first = step = encoding.decode(stored)
    while step:
        made = time.time_ns() // 1_000_000
        step.update(message_id=new_id(made), message_timestamp=made)
        step = step["options"].get("pipe_target")
    return dramatiq.Message(**first)


def _name(name: Key) -> str:
    return check_key("a schedule's name", name)


def _described(row: store.StoredRow, kind: str) -> StoredSchedule:
    message: Message = dramatiq.Message(**encoding.decode(row.message) | {"actor_name": kind})
    cron, every = row.spec["cron"], row.spec["every"]
    return StoredSchedule(
        name=row.name,
        message=message,
        kind=message.actor_name,
        tenant=row.tenant,
        cron=cron,
        timezone=cron and row.spec["timezone"],
        every=every and timedelta(seconds=every),
        catch_up=row.spec["catch_up"],
        overlap=row.overlap,
        next_tick=row.next_tick,
        last_tick=row.last_tick,
        last_job=row.last_job,
        error=row.error,
        paused=row.paused,
    )
