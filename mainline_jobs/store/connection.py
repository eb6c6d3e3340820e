"""One connection, on which no call can hang and every failure is one of our errors.

It uses psycopg2's asynchronous mode and waits in `select.poll`, which gives each call a deadline and
yields to other greenlets under gevent. Statements commit as they end.
"""

import os
import re
import select
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import psycopg2
from psycopg2 import extensions

from mainline_jobs.errors import (
    DatabaseError,
    DatabaseSilent,
    DatabaseUnavailable,
    MainlineError,
    SchemaError,
)
from mainline_jobs.store import address

Parameters = Sequence[object] | Mapping[str, object] | None
Row = tuple[Any, ...]

_DEFAULTS = {
    "fallback_application_name": "mainline-jobs",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
}
# Lost connections, shutdowns, deadlocks, lock timeouts, no free slot, disk or memory, a failing disk, and a
# primary that became a standby.
_PASSING = ("08", "57", "40", "55P03", "53", "58", "25006")
# The server's files that read and write its disk. A quota or a read-only disk has no code of its own there.
_STORAGE, _IO_ERROR = ("md.c", "fd.c", "buffile.c", "slru.c"), "58030"
# These leave the session sound: trouble with the disk, a lock timeout and a deadlock.
_SURVIVED = (_IO_ERROR, "55P03", "40P01")
_CANCELLED = "57014"
_NEEDS_AN_OPERATOR = ("42501", "XX001", "XX002")  # A missing privilege, and a damaged table or index.
_MISSING = ("3F000", "42P01", "42883", "42703", "42704")
_UUID_AS_TEXT = extensions.new_type((2950, 2951), "UUID_AS_TEXT", lambda text, cursor: text)  # And uuid[].
# libpq gives no SQLSTATE for a failed connect.
_REFUSED = re.compile(
    r"authentication failed|no password supplied|pg_hba\.conf|does not exist|permission denied"
    r"|not permitted to log in|no such (database|user)|invalid .*value|definition of service"
    r"|certificate|does not support SSL|could not match"
    # What the URL demands of the server, or of itself.
    r"|channel.binding|authentication method|require_auth|requirepeer|GSSAPI encryption required|weak sslmode"
    # What its `options` ask for.
    r'|parameter "|command-line argument|requires a value|unsupported startup parameter',
    re.IGNORECASE,
)


def translate(error: psycopg2.Error) -> MainlineError:
    # Only the first line: the details quote the statement, and with it a job's arguments.
    text = error.diag.message_primary or " ".join(str(error).split())
    if error.pgcode is not None:
        return error_for(_IO_ERROR if error.diag.source_file in _STORAGE else error.pgcode, text)
    lost = isinstance(error, psycopg2.OperationalError | psycopg2.InterfaceError)
    lost = (lost or type(error) is psycopg2.DatabaseError) and not _REFUSED.search(text)
    return error_for("", text, lost=lost)


def error_for(code: str, text: str, *, lost: bool = False) -> MainlineError:
    """Our error for a SQLSTATE. Without one, `lost` says whether a later try may succeed."""
    if code in _MISSING and "dramatiq" in text:
        return SchemaError(f"the schema is missing or out of date ({text}). Run `mainline-jobs migrate`.")
    ours = (
        DatabaseUnavailable(f"the database is unavailable: {text}")
        if lost or code.startswith(_PASSING)
        else DatabaseError(f"the database refused: {text}")
    )
    ours.code = code
    return ours


def is_servers_own(error: Exception) -> bool:
    """Whether the error tells of the server's state, and so says nothing against the statement's data."""
    if not isinstance(error, DatabaseError | DatabaseUnavailable):
        return False
    # A statement can outlast a timeout, or end its session, by its size alone.
    passing = error.code.startswith(_PASSING) and error.code != _CANCELLED
    return passing or error.code in _NEEDS_AN_OPERATOR or isinstance(error, SchemaError)


def keep_ids_as_text(cursor: extensions.cursor) -> None:
    """Django, among others, makes psycopg2 return UUID objects to everything in the process."""
    extensions.register_type(_UUID_AS_TEXT, cursor)


def cooperate_with_gevent() -> None:
    """Make the app's own psycopg2 connections yield to other greenlets while they wait."""
    if extensions.get_wait_callback() is None:  # The app may have set its own.
        extensions.set_wait_callback(lambda connection: _finish(connection, None))


def _finish(connection: extensions.connection, timeout: float | None) -> None:
    while (state := connection.poll()) != extensions.POLL_OK:
        events = select.POLLIN if state == extensions.POLL_READ else select.POLLOUT
        if not _ready(connection, events, timeout):
            raise DatabaseSilent(f"the database did not answer within {timeout:.0f} s")


def _ready(connection: extensions.connection, events: int, timeout: float | None) -> bool:
    waiter = select.poll()
    waiter.register(connection.fileno(), events)
    # The second look is for a process that was held up while the answer came in.
    return bool(waiter.poll(None if timeout is None else max(timeout, 0) * 1000) or waiter.poll(0))


def _identifier(name: str) -> str:
    """Quoted, and with no percent sign, which psycopg2 would take for a parameter's."""
    return 'U&"' + name.replace("\\", "\\\\").replace('"', '""').replace("%", "\\0025") + '"'


class Connection:
    def __init__(self, parameters: dict[str, str], timeout: float = 3.0, role: str | None = None) -> None:
        """`role` is taken on after logging in. A pooler would refuse it among the `options`."""
        # libpq applies this to a blocking connect only.
        if (given := parameters.get("connect_timeout", "")).isdecimal():
            timeout = int(given) or timeout
        self.patience: float | None = None  # If set, it takes the place of each call's timeout.
        self.opened_at = self.used_at = time.monotonic()
        self._prefix = ""
        self._role = role and _identifier(role)
        hosts = address.rotations(parameters)
        for candidate in hosts:
            try:
                self._open(candidate, timeout)
                return
            except DatabaseUnavailable as error:
                if candidate is hosts[-1]:
                    where = [f"{key} {parameters[key]}" for key in ("host", "port") if parameters.get(key)]
                    raise DatabaseUnavailable(f"{error} ({', '.join(where) or 'the default host'})") from None

    def _open(self, parameters: dict[str, str], timeout: float) -> None:
        dsn = extensions.make_dsn(None, **(_DEFAULTS | parameters | {"client_encoding": "UTF8"}))
        try:
            self._raw = psycopg2.connect(dsn, async_=True)
        except psycopg2.Error as error:
            raise translate(error) from None
        _connections.add(self)
        self._cursor: Any = None
        self._wait(timeout)
        self._cursor = self._raw.cursor()
        keep_ids_as_text(self._cursor)
        [(backend, isolation)] = self.query(
            "SELECT pg_backend_pid(), current_setting('default_transaction_isolation')", timeout=timeout
        )
        # A pooler makes up the pid in its handshake. Behind one, sessions are shared and prove nothing.
        self.session: int | None = backend if backend == self._raw.info.backend_pid else None
        if isolation != "read committed":
            # Our functions take a lock and then expect to see what its last holder committed.
            self._prefix = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; "
        if self._role and self.session:
            self.query(f"SET ROLE {self._role}", timeout=timeout)
        elif self._role:  # Each transaction may get another session.
            self._prefix += f"SET LOCAL ROLE {self._role}; "
        if self.session:
            # Or each statement that we give up on would keep its backend for as long as a lock held it up,
            # until no slot was left. Servers on some systems refuse the setting.
            with suppress(DatabaseError):
                self.query("SET client_connection_check_interval = '1s'", timeout=timeout)

    @property
    def reusable(self) -> bool:
        """Whether it is open, with no statement or transaction under way."""
        return (
            not self._raw.closed and self._raw.get_transaction_status() == extensions.TRANSACTION_STATUS_IDLE
        )

    def query(self, sql: str, parameters: Parameters = None, timeout: float | None = 10.0) -> list[Row]:
        """Run a statement. `timeout` is the longest silence to put up with."""
        self.begin_query(sql, parameters)
        return self.end_query(timeout)

    def query_alone(self, sql: str) -> None:
        """Run a statement that cannot be part of a transaction."""
        if self._role and not self.session:
            # It can have no prefix. A pooler gives back the session that it used last, unless it is busy.
            self._execute(f"SET ROLE {self._role}", None)
            self._wait(None)
        self._execute(sql, None)
        self._wait(None)

    def begin_query(self, sql: str, parameters: Parameters = None) -> None:
        self._execute(self._prefix + sql, parameters)

    def _execute(self, sql: str, parameters: Parameters) -> None:
        try:
            self._cursor.execute(sql, parameters)
        except psycopg2.Error as error:
            self.close()
            raise translate(error) from None

    def end_query(self, timeout: float | None = 10.0) -> list[Row]:
        self._wait(timeout)
        return self._cursor.fetchall() if self._cursor.description else []

    def listen(self, *channels: str) -> None:
        self.query("; ".join(f"LISTEN {extensions.quote_ident(name, self._raw)}" for name in channels))

    def notifications(self, timeout: float) -> set[str]:
        """The channels that have been notified, waiting up to `timeout` for the first."""
        if not self._raw.notifies and _ready(self._raw, select.POLLIN, timeout):
            self._wait(timeout)
        channels = {notification.channel for notification in self._raw.notifies}
        self._raw.notifies.clear()
        return channels

    def _wait(self, timeout: float | None) -> None:
        try:
            _finish(self._raw, self.patience or timeout)
        except psycopg2.Error as error:
            ours = translate(error)
            if error.pgcode is None or (isinstance(ours, DatabaseUnavailable) and ours.code not in _SURVIVED):
                self.close()
            raise ours from None
        except BaseException:
            # A timeout or an interrupt leaves a statement under way, whose answer the next would read.
            self.close()
            raise

    def close(self) -> None:
        self._raw.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


def _let_go_of_inherited_sockets() -> None:
    """A child that kept them would keep a dead worker's sessions open, and so hold up its rescue."""
    # Replaced, not closed: libpq would say goodbye in the parent's name, and still owns the numbers.
    with open(os.devnull) as nothing:
        for connection in _connections:
            with suppress(psycopg2.Error, OSError):
                os.dup2(nothing.fileno(), connection._raw.fileno(), inheritable=False)


os.register_at_fork(after_in_child=_let_go_of_inherited_sockets)
