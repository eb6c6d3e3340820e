"""Which of the app's transactions a send joins, if any."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar

from mainline_jobs.errors import ConfigurationError
from mainline_jobs.store.callers import AsyncCallerConnection, AsyncQuery, CallerConnection, is_async
from mainline_jobs.store.connection import Row
from mainline_jobs.store.shards import IDENTITY, Shards


class Transactions:
    """Finds the caller's transaction: that of a `broker.using` block, or else a framework's."""

    def __init__(self, shards: Shards) -> None:
        self.shards = shards
        self.block: ContextVar[Using | None] = ContextVar("using", default=None)
        # A framework such as Django sets these two. Each is called at every send, and returns its connection,
        # or None outside a transaction.
        self.ambient: Callable[[], object | None] | None = None
        self.async_ambient: Callable[[], Awaitable[AsyncQuery | None]] | None = None
        # Whether the framework's transaction is only the one that wraps a test. By default it returns False.
        self.in_test_transaction_only: Callable[[], bool] = bool

    def current(self) -> CallerConnection | None:
        """The caller's connection, for a blocking call."""
        if block := self.block.get():
            if not isinstance(block.caller, CallerConnection):
                block.check_open()
                raise ConfigurationError(
                    "a blocking call cannot join the transaction of the asynchronous connection that "
                    "broker.using was given. Await its twin, such as actor.asend(...)."
                )
            # A new task or thread may inherit the context, but must not share a blocking connection.
            if block.owner == _owner():
                if block.needs_identity():
                    [(identity,)] = block.caller.query(IDENTITY, ())
                    block.identify(identity)
                return block.caller
        if self.ambient and (connection := self.ambient()) is not None:
            return CallerConnection(connection, self.shards.current)
        if block and block.owner is not None:
            # Sent by itself, the job could run before the block commits, and would survive its rollback.
            raise ConfigurationError(
                "this thread or task was started in a broker.using block, but cannot share that block's "
                "blocking connection. Make the call in the block itself, or after the block has ended."
            )
        return None

    async def acurrent(self) -> AsyncQuery | None:
        """What runs a statement on the caller's connection, for an awaited call."""
        if block := self.block.get():
            if not isinstance(block.caller, CallerConnection):
                if block.needs_identity():
                    [(identity,)] = await block.query(IDENTITY, ())
                    await block.aidentify(identity)
                return block.query
            if block.owner is not None:
                raise ConfigurationError(
                    "an awaited call cannot join the transaction of the blocking connection that "
                    "broker.using was given. Call its blocking twin, such as actor.send(...), or give "
                    "broker.using an asynchronous connection."
                )
        return await self.async_ambient() if self.async_ambient else None


class Using:
    """A `broker.using` block, for `with` or `async with`."""

    def __init__(self, transactions: Transactions, connection: object) -> None:
        adapter = AsyncCallerConnection if is_async(connection) else CallerConnection
        self._shards = transactions.shards
        self._shard, self._database = self._shards.name, self._shards.current
        self._identified = False
        self.caller = adapter(connection, self._database)
        self.owner: object = None  # The task or thread that is in the block.
        self._block = transactions.block
        self._loop: asyncio.AbstractEventLoop | None = None
        self._statement_lock = asyncio.Lock()  # A connection takes one statement at a time.
        self.one_step = asyncio.Lock()  # A job's concurrent steps take turns in this transaction.

    def __enter__(self) -> None:
        self.owner = _owner()
        if isinstance(self.owner, asyncio.Task):
            self._loop = self.owner.get_loop()
        self._token = self._block.set(self)

    def __exit__(self, *exception: object) -> None:
        self.owner = None
        self._block.reset(self._token)

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        self.__exit__()
        # A task may be in the middle of a statement, and the commit or rollback needs the connection.
        async with self._statement_lock:
            pass

    def needs_identity(self) -> bool:
        """Whether we have yet to check that the connection leads to the current shard.

        The check waits for the first use, because a query on entering the block could begin the caller's
        transaction too early.
        """
        if self._shards.current is not self._database:
            raise ConfigurationError(
                f"a call to shard {self._shards.name!r} cannot join the transaction of a broker.using block "
                "that began outside that shard. Choose the shard first, or make the call after the block."
            )
        return bool(self._shards.databases) and not self._identified

    def identify(self, identity: str) -> None:
        self._shards.check_connection(self._shard, self._database, identity)
        self._identified = True

    async def aidentify(self, identity: str) -> None:
        if self._shards.is_known_as(self._database, identity):
            self.identify(identity)
        else:
            await self._database.in_thread(lambda: self.identify(identity))

    def check_open(self) -> None:
        # Sent by itself, the job could outlive a rollback that its sender expected to take it back.
        if self.owner is None:
            raise ConfigurationError(
                "this task began in a broker.using block that has ended, so it cannot join that "
                "transaction. Await the task inside the block, or start it outside."
            )

    async def query(self, sql: str, parameters: Sequence[object]) -> list[Row]:
        assert isinstance(self.caller, AsyncCallerConnection)
        if self._loop not in (None, asyncio.get_running_loop()):
            self.check_open()
            raise ConfigurationError(
                "broker.using was given a connection of another event loop. Send from that loop."
            )
        async with self._statement_lock:
            self.check_open()
            return await self.caller.query(sql, parameters)


def _owner() -> object:
    try:
        return asyncio.current_task() or threading.get_ident()
    except RuntimeError:
        return threading.get_ident()
