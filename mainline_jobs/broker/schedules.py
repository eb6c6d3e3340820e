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

# These options are about one job, so a message that is sent at every tick cannot have them.
_ONCE_ONLY = ("run_at", "delay", "eta", "after", "group_completion_uuid")


class ScheduleOptions(TypedDict, total=False):
    """When a stored schedule ticks. Give `cron` or `every`. Each option means what it does for `actor`."""

    cron: str | None
    timezone: str | None
    every: timedelta | None
    catch_up: str | None
    overlap: bool | None


@dataclass(frozen=True)
class StoredSchedule:
    """A schedule as `broker.schedules.list` returns it.

    Attributes:
        name: The name that it was set under.
        message: The message that is copied at each tick.
        kind: The message's kind.
        tenant: The tenant that it belongs to.
        cron: Its cron line, if it has one.
        timezone: The timezone of that line.
        every: Its period, if it has no cron line.
        catch_up: Which missed ticks it sends.
        overlap: Whether a tick is sent while the last one is unfinished.
        next_tick: When it ticks next. While it is paused, this is the first tick that it misses.
        last_tick: When it last ticked.
        last_job: The id of that tick's job.
        error: Why its next tick cannot be sent, if it cannot.
        paused: Whether it is paused.
    """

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
    error: str | None
    paused: bool = False


class Schedules:
    """`broker.schedules`: schedules that an app stores at run time, such as one for each customer.

    Each call joins the transaction of `broker.using`, as a send does. While that is open, only the schedules
    that it has changed wait.
    """

    def __init__(self, preparer: Preparer, sender: Sender, registry: Registry, kinds: Kinds) -> None:
        self._registry = registry
        self._kinds = kinds
        self._preparer = preparer
        self._sender = sender
        self._writer = sender.writer

    def set(
        self, name: Key, message: Message | dramatiq.pipeline, **options: Unpack[ScheduleOptions]
    ) -> None:
        """Create or replace a schedule, which sends a copy of `message` at each tick.

        It takes effect within a second. Unless the timing changes, the schedule keeps its next tick, so this
        is safe to call at every start. A paused schedule stays paused, but a change of timing drops the ticks
        that it has missed.

        The schedule follows its kind to another queue, unless the message names a `queue`. One that a
        tenant's job sets belongs to that tenant, unless the message names another.

        Args:
            name: A string of up to 1,000 bytes, an integer or a UUID.
            message: A message or a pipeline. It cannot have `run_at`, `delay`, `after`, `debounce` or an
                `idempotency_key`, or be for an actor that takes batches.
            **options: `cron` or `every`, and any of `timezone`, `catch_up` and `overlap`, as for `actor`.

        Raises:
            OptionError: The name, the timing or one of the message's options is invalid.
            MessageError: The arguments do not fit the actor.
            RoutingError: The kind has no route.
        """
        store.run(self._put(name, message, options), self._writer.query)

    async def aset(
        self, name: Key, message: Message | dramatiq.pipeline, **options: Unpack[ScheduleOptions]
    ) -> None:
        """The awaited twin of `set`."""
        await store.arun(self._put(name, message, options), self._writer.aquery)

    def pause(self, name: Key) -> bool:
        """Stop a schedule's ticks, and return whether it was running. The jobs that it has sent still run.

        Processes of 0.2.0 keep the pause, but their commands and dashboard show the schedule as overdue.

        Raises:
            OptionError: There is no such schedule.
        """
        return store.run(store.set_paused(_name(name), True), self._writer.query)

    async def apause(self, name: Key) -> bool:
        """The awaited twin of `pause`."""
        return await store.arun(store.set_paused(_name(name), True), self._writer.aquery)

    def resume(self, name: Key) -> bool:
        """Restart a schedule, and return whether it was paused.

        It sends the missed ticks that its `catch_up` asks for.

        Raises:
            OptionError: There is no such schedule.
        """
        return store.run(store.set_paused(_name(name), False), self._writer.query)

    async def aresume(self, name: Key) -> bool:
        """The awaited twin of `resume`."""
        return await store.arun(store.set_paused(_name(name), False), self._writer.aquery)

    def remove(self, name: Key) -> bool:
        """Delete a schedule with any pause, and return whether it existed. The jobs that it has sent stay."""
        return store.run(store.delete(_name(name)), self._writer.query)

    async def aremove(self, name: Key) -> bool:
        """The awaited twin of `remove`."""
        return await store.arun(store.delete(_name(name)), self._writer.aquery)

    def list(
        self, *, kind: ActorOrKind | None = None, tenant: Key | None = None
    ) -> builtins.list[StoredSchedule]:
        """Return the stored schedules in the order of their names, or only those of a `kind` or `tenant`."""
        return store.run(self._select(kind, tenant), self._writer.query)

    async def alist(
        self, *, kind: ActorOrKind | None = None, tenant: Key | None = None
    ) -> builtins.list[StoredSchedule]:
        """The awaited twin of `list`."""
        return await store.arun(self._select(kind, tenant), self._writer.aquery)

    def _select(
        self, kind: ActorOrKind | None, tenant: Key | None
    ) -> store.Statements[builtins.list[StoredSchedule]]:
        name = None if kind is None else check_key("kind", getattr(kind, "actor_name", kind))
        rows = yield from store.select(
            name and self._registry.oldest_name(name), None if tenant is None else check_key("tenant", tenant)
        )
        # A row that was selected by kind belongs to that kind, even if it is stored under a name that this
        # process does not know.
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
        # The schedule inherits the running job's tenant, as a send does, so that an erasure finds it.
        # No hook is called here, because middleware sees each tick's message when that is sent.
        setter = current_job()
        checked, priority, job_options = self._preparer.check(given, None, setter.tenant if setter else None)
        for option in _ONCE_ONLY:
            if checked.options.get(option) is not None:
                raise OptionError(f"{owner}: its message has {option}, but the schedule says when it runs.")
        if job_options and (job_options.idempotency_key or job_options.at_most or job_options.batch_size):
            raise OptionError(
                f"{owner}: each tick is a job of its own, due at the tick, so its message cannot have an "
                "idempotency_key or debounce, or be for an actor that takes batches."
            )
        _, job = self._sender.encode(checked, priority, job_options)
        # The warning names the kind and not the schedule. Python shows each distinct text once, and there may
        # be a schedule for each customer.
        if warning := zone_warning(f"a schedule of {job.kind!r}", options):
            warnings.warn(warning, stacklevel=3)
        tenant = checked.options.get("tenant")
        tenant = None if tenant is None else check_key("tenant", tenant)
        return store.put(
            name, store.Template(job.kind, checked.options.get("queue"), tenant, job.message), schedule
        )


def with_new_ids(stored: str) -> Message:
    """Decode a stored schedule's message, and give it and each step of its pipeline a new id and time."""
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
