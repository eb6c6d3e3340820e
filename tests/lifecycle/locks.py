"""Transactions that stay open across moves, and what happens when a statement waits for one of them."""

import threading
from contextlib import contextmanager, suppress

import psycopg2

_WAITS = """
    SELECT unnest(pg_blocking_pids(pid)),
        locktype = 'advisory' OR waitstart < pg_catalog.now() - %s * interval '1 s'
    FROM pg_locks WHERE NOT granted
"""
# Longer than the timeouts with which the product gives way to a lock, so that those are left to do so.
_LONG_WAIT = 0.15


class Connections:
    """The app's own. They are used again, since a new one must compile every routine that it calls."""

    def __init__(self, url):
        self._url = url
        self._idle = []

    def begin(self, now):
        while True:
            connection = self._idle.pop() if self._idle else psycopg2.connect(self._url)
            with suppress(psycopg2.OperationalError, psycopg2.InterfaceError), connection.cursor() as cursor:
                cursor.execute("SELECT set_config('clock.began', to_timestamp(%s)::text, true)", [now])
                return connection

    def give_back(self, connection):
        with suppress(psycopg2.Error):
            connection.rollback()
            self._idle.append(connection)

    def close(self):
        for connection in self._idle:
            connection.close()


class LockWatch:
    """Only one thing moves at a time, so a wait for a lock would never end. This ends the holder instead.

    `holders` has, by its backend's pid, a function that ends each open transaction.
    """

    def __init__(self, connection):
        self._connection = connection
        self.holders = {}
        self.moves = 0
        self._patience = _LONG_WAIT
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    @contextmanager
    def impatiently(self):
        """For an operator's change, which keeps trying and never waits long."""
        self._patience = 0
        try:
            yield
        finally:
            self._patience = _LONG_WAIT

    def _watch(self):
        seen = None
        while not self._stopped.wait(0.01):
            if self.holders and seen == self.moves:
                for pid, is_stuck in self._connection.query(_WAITS, [self._patience]):
                    if is_stuck and (give_way := self.holders.pop(pid, None)):
                        give_way()
            seen = self.moves

    def stop(self):
        self._stopped.set()
        self._thread.join()
