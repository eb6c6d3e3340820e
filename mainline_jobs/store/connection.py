"""One connection, on which no call can hang and every failure is one of our errors.

It uses psycopg2's asynchronous mode and waits in `select.poll`, which gives each call a deadline and
yields to other greenlets under gevent. Statements commit as they end.
"""

import os
import re
import select
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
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
# The SQLSTATEs after which a later try may succeed: a lost connection, a shutdown, a deadlock, a lock
# timeout, too few connections or too little disk or memory, a failing disk, and a primary that became a
# standby.
_TRANSIENT = ("08", "57", "40", "55P03", "53", "58", "25006")
# PostgreSQL's source files that do disk I/O. An exceeded quota or a read-only disk has no SQLSTATE of its
# own, so any error from these files counts as an I/O error.
_STORAGE, _IO_ERROR = ("md.c", "fd.c", "buffile.c", "slru.c"), "58030"
# The connection can still be used after these: an I/O error, a lock timeout and a deadlock.
_CONNECTION_SURVIVES = (_IO_ERROR, "55P03", "40P01")
_CANCELLED = "57014"
_NEEDS_AN_OPERATOR = ("42501", "XX001", "XX002")  # A missing privilege, and a damaged table or index.
_MISSING = ("3F000", "42P01", "42883", "42703", "42704")
_UUID_AS_TEXT = extensions.new_type((2950, 2951), "UUID_AS_TEXT", lambda text, cursor: text)  # And uuid[].
# libpq gives no SQLSTATE for a failed connect, so its text must tell a refusal from an outage.
_REFUSED = re.compile(
    r"authentication failed|no password supplied|pg_hba\.conf|does not exist|permission denied"
    r"|not permitted to log in|no such (database|user)|invalid .*value|definition of service"
    r"|certificate|does not support SSL|could not match"
    # Security settings in the URL that cannot be met.
    r"|channel.binding|authentication method|require_auth|requirepeer|GSSAPI encryption required|weak sslmode"
    # Bad `options` in the URL.
    r'|parameter "|command-line argument|requires a value|unsupported startup parameter',
    re.IGNORECASE,
)


def translate(error: psycopg2.Error) -> MainlineError:
    """Return our error for one of psycopg2's."""
    # Keep only the primary message. The details quote the statement, and with it a job's arguments.
    text = error.diag.message_primary or " ".join(str(error).split())
    if error.pgcode is not None:
        return error_for(_IO_ERROR if error.diag.source_file in _STORAGE else error.pgcode, text)
    lost = isinstance(error, psycopg2.OperationalError | psycopg2.InterfaceError)
    lost = (lost or type(error) is psycopg2.DatabaseError) and not _REFUSED.search(text)
    return error_for("", text, lost=lost)


def error_for(code: str, text: str, *, lost: bool = False) -> MainlineError:
    """Return our error for a SQLSTATE. If `code` is empty, `lost` says whether a later try may succeed."""
    if code in _MISSING and "dramatiq" in text:
        return SchemaError(f"the schema is missing or out of date ({text}). Run `mainline-jobs migrate`.")
    ours = (
        DatabaseUnavailable(f"the database is unavailable: {text}")
        if lost or code.startswith(_TRANSIENT)
        else DatabaseError(f"the database refused: {text}")
    )
    ours.code = code
    return ours


def is_server_fault(error: Exception) -> bool:
    """Whether the server's own state caused the error, so that the statement's data is not to blame."""
    if not isinstance(error, DatabaseError | DatabaseUnavailable):
        return False
    # A cancelled statement does not count, since its size alone can make it outlast a timeout.
    transient = error.code.startswith(_TRANSIENT) and error.code != _CANCELLED
    return transient or error.code in _NEEDS_AN_OPERATOR or isinstance(error, SchemaError)


def keep_ids_as_text(cursor: extensions.cursor) -> None:
    """Make this cursor return UUIDs as text, even if Django has registered UUID objects for the process."""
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
    # Poll once more, in case this process was paused while the answer arrived.
    return bool(waiter.poll(None if timeout is None else max(timeout, 0) * 1000) or waiter.poll(0))


def _identifier(name: str) -> str:
    """Quote a name for SQL. Percent signs are escaped, since psycopg2 would take them for placeholders."""
    return 'U&"' + name.replace("\\", "\\\\").replace('"', '""').replace("%", "\\0025") + '"'


class Connection:
    """A connection to PostgreSQL, for one thread at a time.

    `session` is its backend's pid, or None behind a pooler.
    """

    def __init__(self, parameters: dict[str, str], timeout: float = 3.0, role: str | None = None) -> None:
        """Connect, and then SET ROLE to `role` if given. A pooler would refuse a role in `options`."""
        # libpq applies connect_timeout only to a blocking connect, so we apply it ourselves.
        if (given := parameters.get("connect_timeout", "")).isdecimal():
            timeout = int(given) or timeout
        self.patience: float | None = None  # If set, these seconds replace each call's timeout.
        self.after_next_send: Callable[[], None] | None = None  # Called once, even if the send fails.
        self.opened_at = self.used_at = time.monotonic()
        self._prefix = ""
        self._prepared: set[str] = set()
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
        # A pooler makes up the pid in its handshake, so a mismatch reveals one. Its sessions are shared, and
        # do not show whether this process is alive.
        self.session: int | None = backend if backend == self._raw.info.backend_pid else None
        if isolation != "read committed":
            # Our functions take a lock and then expect to see what its last holder committed.
            self._prefix = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; "
        if self._role and self.session:
            self.query(f"SET ROLE {self._role}", timeout=timeout)
        elif self._role:  # Each transaction may get another session.
            self._prefix += f"SET LOCAL ROLE {self._role}; "
        if self.session:
            # Without this, a statement that we gave up on would keep its backend while it waited for a lock,
            # and the server could run out of connections. Servers on some systems refuse the setting.
            with suppress(DatabaseError):
                self.query("SET client_connection_check_interval = '1s'", timeout=timeout)

    @property
    def reusable(self) -> bool:
        """Whether it is open, with no statement or transaction under way."""
        return (
            not self._raw.closed and self._raw.get_transaction_status() == extensions.TRANSACTION_STATUS_IDLE
        )

    def query(self, sql: str, parameters: Parameters = None, timeout: float | None = 10.0) -> list[Row]:
        """Run a statement and return its rows. It fails if the server is silent for `timeout` seconds."""
        self.begin_query(sql, parameters)
        return self.end_query(timeout)

    def call(self, function: str, arguments: Sequence[object], timeout: float | None = 10.0) -> list[Row]:
        """Return the rows of one of the schema's functions. This is for those that workers call all the time.

        The statement is prepared, which saves planning it. Behind a pooler it is not, since each transaction
        may get another session.
        """
        values = ",".join(["%s"] * len(arguments))
        if self.session is None:
            return self.query(f"SELECT * FROM dramatiq.{function}({values})", arguments, timeout)
        if function not in self._prepared:
            numbered = ",".join(f"${n + 1}" for n in range(len(arguments)))
            self.query(f"PREPARE {function} AS SELECT * FROM dramatiq.{function}({numbered})", None, timeout)
            self._prepared.add(function)
        return self.query(f"EXECUTE {function}({values})", arguments, timeout)

    def query_alone(self, sql: str) -> None:
        """Run a statement that cannot be part of a transaction."""
        if self._role and not self.session:
            # A prefix would put the statement in a transaction, so the role is set separately. That relies on
            # the pooler reusing the same session, which it does unless it is busy.
            self._execute(f"SET ROLE {self._role}", None)
            self._wait(None)
        self._execute(sql, None)
        self._wait(None)

    def begin_query(self, sql: str, parameters: Parameters = None) -> None:
        """Send a statement without waiting for it. `end_query` returns its rows."""
        call, self.after_next_send = self.after_next_send, None
        try:
            self._execute(self._prefix + sql, parameters)
        finally:
            if call:
                call()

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
            if error.pgcode is None or (
                isinstance(ours, DatabaseUnavailable) and ours.code not in _CONNECTION_SURVIVES
            ):
                self.close()
            raise ours from None
        except BaseException:
            # After a timeout or an interrupt the statement is still under way, and the next would read its
            # answer.
            self.close()
            raise

    def close(self) -> None:
        self._raw.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


def _drop_inherited_sockets() -> None:
    """Drop a forked child's copies of our sockets.

    They would keep a dead worker's sessions open, and so delay the rescue of its jobs.
    """
    # Point each descriptor at /dev/null rather than close it. libpq's close would end the parent's session,
    # and libpq would go on using the number of a descriptor that we closed ourselves.
    with open(os.devnull) as nothing:
        for connection in _connections:
            with suppress(psycopg2.Error, OSError):
                os.dup2(nothing.fileno(), connection._raw.fileno(), inheritable=False)


os.register_at_fork(after_in_child=_drop_inherited_sockets)
