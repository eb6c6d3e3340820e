"""A send from end to end: prepare the message, let middleware see it, and write it."""

from collections.abc import AsyncIterable, Callable, Iterable

from mainline_jobs.errors import ConfigurationError, MessageError, NoSuchJob
from mainline_jobs.hooks import Hooks
from mainline_jobs.model import JobOptions, NewJob
from mainline_jobs.sending.async_writer import AsyncWriter
from mainline_jobs.sending.carrying import Carrier
from mainline_jobs.sending.chunks import AsyncChunks, Chunks
from mainline_jobs.sending.messages import Message
from mainline_jobs.sending.options import check_key
from mainline_jobs.sending.prepare import Preparer
from mainline_jobs.sending.shard_marks import check_parents, mark
from mainline_jobs.sending.writer import Writer
from mainline_jobs.store.connection import Row
from mainline_jobs.store.sending import FIND
from mainline_middleware import current_job


class Sender:
    def __init__(self, preparer: Preparer, writer: Writer, hooks: Hooks) -> None:
        self._preparer = preparer
        self._hooks = hooks
        self.writer = writer
        self.carrier: Carrier | None = None
        self._async_writer = AsyncWriter(writer)

    def check(self, message: Message, delay: float | None) -> None:
        """Raise if the message has a bad route, argument or option. This needs no database."""
        self._preparer.check(message, delay, None)

    def prepare(
        self,
        message: Message,
        delay: float | None = None,
        tenant: str | None = None,
        piped: bool = False,
        stored: bool = False,
    ) -> tuple[Message, NewJob]:
        """The message as it will be stored, and its job. `delay` is in milliseconds.

        Unless it names a tenant, it inherits the one given, or else the running job's.
        """
        if tenant is None and (job := current_job()):
            tenant = job.tenant
        given = message
        message, priority, job_options = self._preparer.check(message, delay, tenant, piped, stored)
        # A schedule's tick has no sender whose values it could carry.
        if self.carrier is not None and not stored:
            message = self.carrier.attach(message)
        if shard := self.writer.shards.name:
            check_parents(given, shard)
            mark(given, shard)
            mark(message, shard)
        if self._hooks.named("before_enqueue"):
            self._hooks.call("before_enqueue", message, delay)
        return self.encode(message, priority, job_options)

    def encode(
        self, message: Message, priority: int, job_options: JobOptions | None
    ) -> tuple[Message, NewJob]:
        try:
            return message, self._preparer.encode(message, priority, job_options)
        except MessageError:
            # The encoder is tried first, so plain arguments cost nothing extra and arrive as it wrote them.
            pass
        message = self.plain(message)
        return message, self._preparer.encode(message, priority, job_options)

    def plain(self, message: Message) -> Message:
        """Return a copy whose typed arguments are dumped as plain data, by the actor's annotations."""
        return self._preparer.plain(message)

    def send(self, message: Message, delay: float | None) -> Message:
        """Returns the message as stored, or that of the job that it was merged into at once."""
        message, job = self.prepare(message, delay)
        for match in self.writer.write([job]):
            message = self._preparer.message_from(match)
        self._hooks.call("after_enqueue", message, delay)
        return message

    async def asend(self, message: Message, delay: float | None) -> Message:
        message, job = self.prepare(message, delay)
        if match := await self._async_writer.write(job):
            message = self._preparer.message_from(match)
        self._hooks.call("after_enqueue", message, delay)
        return message

    def send_all(self, messages: Iterable[Message]) -> int:
        chunks = Chunks(self._bulk_preparer(), messages)
        self.writer.write_all(chunks)
        return chunks.count

    async def asend_all(self, messages: Iterable[Message] | AsyncIterable[Message]) -> int:
        chunks = AsyncChunks(self._bulk_preparer(), messages)
        await self._async_writer.write_all(chunks)
        return chunks.count

    def find(self, kind: str, key: object) -> Message:
        """The message of the job that has this idempotency key."""
        wanted = self._preparer.stored_name(kind), check_key("idempotency_key", key)
        return self._found(self.writer.query(FIND, wanted), kind, key)

    async def afind(self, kind: str, key: object) -> Message:
        wanted = self._preparer.stored_name(kind), check_key("idempotency_key", key)
        return self._found(await self.writer.aquery(FIND, wanted), kind, key)

    def _found(self, rows: list[Row], kind: str, key: object) -> Message:
        if not rows:
            raise NoSuchJob(
                f"no job of {kind!r} has the idempotency key {key!r:.80}. "
                "It was never sent, was discarded, or finished long ago."
            )
        return self._preparer.message_from(rows[0][0])

    def announce(self, messages: Iterable[Message]) -> None:
        """Call the `after_enqueue` hooks for prepared messages that the caller has written itself."""
        for message in messages:
            self._hooks.call("after_enqueue", message, None)

    def _bulk_preparer(self) -> Callable[[Message], NewJob]:
        announce = self._hooks.named("after_enqueue")
        shards = self.writer.shards
        database = shards.current

        def prepare(given: Message) -> NewJob:
            if shards.current is not database:
                raise ConfigurationError(
                    "enqueue_many sends to one shard, but its generator yielded inside broker.shard for "
                    "another. Leave that block before yielding, or call enqueue_many for each shard."
                )
            message, job = self.prepare(given)
            if announce:
                self._hooks.call("after_enqueue", message, None)
            return job

        return prepare
