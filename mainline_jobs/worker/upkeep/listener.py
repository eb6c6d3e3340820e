"""The one connection that a process keeps out of its pool. Its thread listens, and sends the heartbeat.

It runs nothing else, so that no slow statement can delay a wake-up or make the process look dead.
"""

import threading
import time
from collections.abc import Callable, Collection
from math import inf

from mainline_jobs.store import Connection, workers
from mainline_jobs.worker.app import App
from mainline_jobs.worker.membership import Members
from mainline_jobs.worker.outage import Outage
from mainline_jobs.worker.upkeep.heartbeat import Heartbeat

CONTROL = "dramatiq.control"
_BEFORE_QUEUE, _AFTER_QUEUE = "dramatiq.", ".enqueue"  # In the name of a queue's channel.
# Connections that jobs' own sends opened are closed after this many idle seconds.
_IDLE_SECONDS = 2.0
# The most seconds that connecting and one heartbeat can take, with any timeout in the URL.
_LONGEST_STEP = 60.0


class Listener:
    """It connects only while `pool_connected` is set, so that claims get the server's last connection."""

    def __init__(
        self,
        app: App,
        members: Members,
        heartbeat: Heartbeat,
        pool_connected: threading.Event,
        poll_now: Callable[[], None],
    ) -> None:
        self._database, self._shards = app.database, app.shards
        self._every = app.timings.heartbeat.total_seconds()
        self._members = members
        self._heartbeat = heartbeat
        self._pool_connected = pool_connected
        self._poll_now = poll_now
        self._outage = Outage("The listener cannot send its heartbeat")
        self._starting = threading.Lock()
        self._is_running = False
        self._beat_at = 0.0
        self.session: int | None = None
        self.error: str | None = None  # Why it has no connection.
        self.deadline = inf  # Its thread's current step ends by this time, even in an outage.

    def start(self) -> None:
        """The thread ends by itself once the process has no group."""
        with self._starting:
            was_running, self._is_running = self._is_running, True
        if not was_running:
            threading.Thread(target=self._run, name="listener", daemon=True).start()

    def hear(self, channels: Collection[str]) -> None:
        """Wake the groups that these notifications are for."""
        queues = {one[len(_BEFORE_QUEUE) : -len(_AFTER_QUEUE)] for one in channels if one != CONTROL}
        for member in self._members():
            if CONTROL in channels:
                member.start_over()
            if member.queue in queues:
                member.wake()
        if CONTROL in channels:  # An operator or a rescue has changed something, in any queue.
            self._beat_at = 0.0
            self._poll_now()

    def beat_if_due(self, connection: Connection) -> bool:
        if time.monotonic() < self._beat_at:
            return False
        try:
            wait = self._heartbeat.run(connection)
            self._outage.end()
        except Exception as error:
            if not connection.reusable:
                raise
            wait = min(self._outage.note(error), self._every)
        self._beat_at = time.monotonic() + wait
        self._shards.close(idle_for=_IDLE_SECONDS)
        return True

    def _is_needed(self) -> bool:
        with self._starting:
            self._is_running = bool(self._members())
            self.deadline = time.perf_counter() + self._every + _LONGEST_STEP if self._is_running else inf
            return self._is_running

    def _run(self) -> None:
        while self._is_needed():
            if not self._pool_connected.wait(self._every):
                continue
            try:
                with self._database.connect() as connection:
                    self.session, self.error = connection.session, None
                    self._serve(connection)
            except Exception as error:
                self.session, self.error = None, f"{type(error).__name__}: {error}"
                if self._members():
                    time.sleep(self._outage.note(error))
            self.session = None

    def _serve(self, connection: Connection) -> None:
        connection.patience = workers.HEARTBEAT_TIMEOUT
        subscribed: set[str] = set()
        self._beat_at = 0.0
        while members := self._members():
            self.deadline = time.perf_counter() + self._every + _LONGEST_STEP
            # Behind a pooler, notifications would reach some other client.
            if connection.session and (new := {member.queue for member in members} - subscribed):
                connection.listen(CONTROL, *(_BEFORE_QUEUE + queue + _AFTER_QUEUE for queue in new))
                subscribed |= new
                self.hear({CONTROL})  # Catch up on anything that was sent before LISTEN.
            while not self.beat_if_due(connection):
                if channels := connection.notifications(self._beat_at - time.monotonic()):
                    self.hear(channels)
