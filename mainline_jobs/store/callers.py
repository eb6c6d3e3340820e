"""Running our statements on an app's own connection. Its driver's errors reach the app unchanged.

A statement has `%s` for each parameter, and no other percent sign. So that every driver reads it alike, a
parameter is a string, a number, a boolean or None, and other types go through text: `%s::text::uuid`.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from inspect import iscoroutinefunction
from typing import Any, Literal

from mainline_jobs.errors import ConfigurationError
from mainline_jobs.store.connection import Connection, Row
from mainline_jobs.store.database import Database

Query = Callable[[str, Sequence[object]], list[Row]]
AsyncQuery = Callable[[str, Sequence[object]], Awaitable[list[Row]]]


def _is(thing: object, library: str, *names: str) -> bool:
    """Like `isinstance`, without importing a library that the app may not have."""
    return any(
        base.__name__ in names and base.__module__.partition(".")[0] == library
        for base in type(thing).__mro__
    )


def is_async(connection: Any) -> bool:
    return iscoroutinefunction(getattr(connection, "commit", None)) or _is_asyncpg(connection)


def _is_asyncpg(connection: object) -> bool:
    return _is(connection, "asyncpg", "Connection", "PoolConnectionProxy")


def _unknown(connection: object) -> ConfigurationError:
    return ConfigurationError(
        "broker.using takes a psycopg2, psycopg 3, asyncpg or Django connection, or a SQLAlchemy "
        f"connection or session, not {type(connection).__name__}."
    )


def condition(driver: Any) -> Literal["open", "closed", "broken", "closed or broken"]:
    """The state of a driver's connection. Only a broken one can have lost the reply to a commit."""
    if _is(driver, "psycopg", "Connection", "AsyncConnection"):
        return "broken" if driver.broken else "closed" if driver.closed else "open"
    closed = driver.is_closed() if _is_asyncpg(driver) else getattr(driver, "closed", 1)
    # psycopg2 sets `closed` to 2 for a broken connection, and to 1 once close() is called on it.
    return "broken" if closed == 2 else "closed or broken" if closed else "open"


def sqlstate(error: BaseException) -> str | None:
    """PostgreSQL's code for an error of any driver, also where Django or SQLAlchemy has wrapped it."""
    code = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
    return code or (sqlstate(error.__cause__) if error.__cause__ else None)


@dataclass
class Savepoint:
    """The two ways to end a savepoint. On an asynchronous connection, each returns an awaitable."""

    release: Callable[[], Any]
    roll_back: Callable[[], Any]
    guarded: bool = False  # Whether a framework keeps the app from ending the transaction meanwhile.


_SAVEPOINT = "SAVEPOINT mainline_step"


def _plain_savepoint(query: Callable[[str, Sequence[object]], Any]) -> Savepoint:
    return Savepoint(
        partial(query, f"RELEASE {_SAVEPOINT}", ()), partial(query, f"ROLLBACK TO {_SAVEPOINT}", ())
    )


async def async_savepoint(query: AsyncQuery, caller: "AsyncCallerConnection | None") -> Savepoint:
    """As `CallerConnection.savepoint`. `query` runs on `caller`, or on a framework's connection."""
    if caller and hasattr(caller.connection, "begin_nested"):
        nested = await caller.connection.begin_nested()
        return Savepoint(nested.commit, nested.rollback)
    await query(_SAVEPOINT, ())
    return replace(_plain_savepoint(query), guarded=caller is None)


class CallerConnection:
    """A blocking psycopg2, psycopg 3, Django or SQLAlchemy connection to `database`."""

    def __init__(self, connection: Any, database: Database) -> None:
        self.query: Query
        self._connection = connection
        self._database = database
        if isinstance(connection, Connection):  # The `send` command passes one of our own connections.
            self.query = connection.query
        elif hasattr(connection, "exec_driver_sql") or hasattr(connection, "get_bind"):
            self.query = self._query_sqlalchemy
        elif _is(connection, "psycopg", "Connection"):
            self.query = self._query_psycopg
        elif hasattr(connection, "cursor") and hasattr(connection, "commit"):
            self.query = self._query_cursor
        else:
            raise _unknown(connection)

    def driver(self) -> object:
        """The driver's own connection, under a transaction that has begun."""
        connection = self._connection
        if hasattr(connection, "get_bind"):
            connection = self._of_session()
        if hasattr(connection, "exec_driver_sql"):
            return connection.connection.driver_connection
        return connection.connection if hasattr(connection, "ensure_connection") else connection

    def savepoint(self) -> Savepoint:
        """Begin a savepoint, which fails in autocommit.

        Under Django or SQLAlchemy it uses their API, because they have state of their own to roll back.
        """
        connection = self._connection
        if hasattr(connection, "begin_nested"):
            nested = connection.begin_nested()
            return Savepoint(nested.commit, nested.rollback)
        if getattr(connection, "in_atomic_block", False):
            from django.db.transaction import atomic

            block = atomic(connection.alias)
            block.__enter__()
            leave = block.__exit__
            return Savepoint(
                partial(leave, None, None, None), partial(leave, Exception, Exception(), None), True
            )
        self.query(_SAVEPOINT, ())
        return _plain_savepoint(self.query)

    def _query_sqlalchemy(self, sql: str, parameters: Sequence[object]) -> list[Row]:
        from sqlalchemy import text

        # Named parameters, which SQLAlchemy rewrites for whichever driver it has.
        names = [f"p{n}" for n in range(len(parameters))]
        statement = text(sql % tuple(f"(:{name})" for name in names))
        connection = self._of_session() if hasattr(self._connection, "get_bind") else self._connection
        result = connection.execute(statement, dict(zip(names, parameters, strict=True)))
        return list(result) if result.returns_rows else []

    def _of_session(self) -> Any:
        """The session's connection for writes. The session itself might send our SELECT to a replica."""
        # A scoped session is called to get the real one.
        session = self._connection() if callable(self._connection) else self._connection
        # The attribute is private before SQLAlchemy 2.1.
        binds = getattr(session, "binds", None) or getattr(session, "_Session__binds", None)
        engine = self._engine_among(binds) if binds and session.bind is None else _engine_for_writes(session)
        return session.connection(bind_arguments={"bind": engine})

    def _engine_among(self, binds: Mapping[object, Any]) -> object:
        """Choose the jobs' engine by its URL, for a session that has one for each model and no default."""
        found = set(binds.values())
        for theirs, ours in ("database", "dbname"), ("host", "host"), ("port", "port"):
            if len(found) > 1:
                wanted = self._database.parameters.get(ours, "")
                found = {bind for bind in found if str(getattr(bind.engine.url, theirs) or "") == wanted}
        if len(found) != 1:
            raise ConfigurationError(
                "broker.using cannot tell which of this session's engines has the jobs. "
                'Give it session.connection(bind_arguments={"bind": engine}).'
            )
        return found.pop()

    def _query_psycopg(self, sql: str, parameters: Sequence[object]) -> list[Row]:
        from psycopg import ProgrammingError
        from psycopg.rows import tuple_row

        with self._connection.cursor(row_factory=tuple_row) as cursor:
            cursor.execute(_numbered(sql) if _is(cursor, "psycopg", "RawCursor") else sql, parameters)
            try:
                return list(cursor.fetchall())
            except ProgrammingError as error:
                # In pipeline mode, only fetching tells whether there are rows.
                if error.sqlstate:
                    raise
                return []

    def _query_cursor(self, sql: str, parameters: Sequence[object]) -> list[Row]:
        with closing(self._connection.cursor()) as cursor:
            cursor.execute(sql, parameters)
            rows = cursor.fetchall() if cursor.description else []
        return [tuple(row.values() if isinstance(row, Mapping) else row) for row in rows]


def _engine_for_writes(session: Any) -> object:
    """Ask a session where it would write. Routing sessions look at the statement or at `_flushing`."""
    from sqlalchemy import insert, table

    flushing, session._flushing = session._flushing, True
    try:
        return session.get_bind(mapper=None, clause=insert(table("queue", schema="dramatiq")))
    finally:
        session._flushing = flushing


class AsyncCallerConnection:
    """An asyncpg connection, or an asynchronous one of psycopg 3 or SQLAlchemy, to `database`."""

    def __init__(self, connection: Any, database: Database) -> None:
        self.query: AsyncQuery
        # A scoped session differs in each task, so this takes the session of the task that opens the block.
        scoped = _is(connection, "sqlalchemy", "async_scoped_session")
        self.connection = connection() if scoped else connection
        self._database = database
        if hasattr(self.connection, "run_sync"):
            self.query = self._query_sqlalchemy
        elif _is(connection, "psycopg", "AsyncConnection"):
            self.query = self._query_psycopg
        elif _is_asyncpg(connection):
            self.query = self._query_asyncpg
        else:
            raise _unknown(connection)

    def driver(self) -> object:
        """The driver's own connection, under a transaction that has begun."""
        for name in ("sync_session", "sync_connection"):
            if blocking := getattr(self.connection, name, None):
                return CallerConnection(blocking, self._database).driver()
        # asyncpg's pool returns a proxy, which stops working once it is released, so this takes the real
        # connection.
        return getattr(self.connection, "_con", self.connection)

    async def _query_sqlalchemy(self, sql: str, parameters: Sequence[object]) -> list[Row]:
        def query(blocking: object) -> list[Row]:
            return CallerConnection(blocking, self._database).query(sql, parameters)

        return list(await self.connection.run_sync(query))

    async def _query_psycopg(self, sql: str, parameters: Sequence[object]) -> list[Row]:
        from psycopg import ProgrammingError
        from psycopg.rows import tuple_row

        async with self.connection.cursor(row_factory=tuple_row) as cursor:
            raw = _is(cursor, "psycopg", "AsyncRawCursor")
            await cursor.execute(_numbered(sql) if raw else sql, parameters)
            try:
                return list(await cursor.fetchall())
            except ProgrammingError as error:
                if error.sqlstate:
                    raise
                return []

    async def _query_asyncpg(self, sql: str, parameters: Sequence[object]) -> list[Row]:
        return list(map(tuple, await self.connection.fetch(_numbered(sql), *parameters)))


def _numbered(sql: str) -> str:
    return sql % tuple(f"${n + 1}" for n in range(sql.count("%s")))
