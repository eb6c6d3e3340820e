"""The connections that a process's groups share for their round trips, each with a thread that uses it.

A task runs on the first free connection once it is due, so a group with nothing to do costs no thread and no
connection. The pool opens another when a task has waited too long, as it does behind one that is stuck on a
lock, and closes those that go unused. If the server refuses one, the tasks share those that there are.

A process has at most MAX_CONNECTIONS here. If that many groups meet a lock at once, they fill the pool until
their round trips time out after 2 s. From then on the failing groups share MAX_FOR_RETRIES connections, and
leave the rest to the others.
"""

import itertools
import threading
from collections.abc import Callable
from contextlib import suppress
from math import inf
from operator import attrgetter
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Protocol

from mainline_jobs.store import Connection, Database
from mainline_jobs.worker.outage import Outage

# One Python process cannot keep more than this many busy. docs/how-to/workers.md gives the number to users.
MAX_CONNECTIONS = 8
# Tasks whose last run failed may block again, so together they get only this many connections.
MAX_FOR_RETRIES = MAX_CONNECTIONS // 2
# A trip waits this many seconds for a busy connection before the pool opens one, which takes as long.
# Upkeep waits far longer, so that an idle process needs only one.
_TRIP_PATIENCE, _UPKEEP_PATIENCE = 0.015, 0.2
# Every connection but the oldest is closed after this many seconds without a trip. That is longer than the
# gaps in housekeeping, or a busy process would open a connection and plan its queries again for each round.
IDLE_SECONDS = 7.0
# After a failed connect: the seconds until the pool tries to grow, and until any task tries to connect.
_GROWTH_PAUSE, _CONNECT_PAUSE = 1.0, 0.1
_AGE = attrgetter("number")  # The oldest slot sorts first.

# A task calls this to get its connection. It opens a new one if the last has been lost.
Connect = Callable[[], Connection]


class PoolTask(Protocol):
    is_upkeep: bool
    failing: bool  # Whether its last run failed.

    def run(self, connect: Connect) -> float:
        """Do one bounded step, and handle its errors. Returns when the next is due, by `perf_counter`."""

    def after_runs(self) -> None:
        """Called after a run, unless the next has been given a connection already."""


def _patience(task: PoolTask) -> float:
    return _UPKEEP_PATIENCE if task.is_upkeep else _TRIP_PATIENCE


class _Slot:
    """One of the pool's threads, with its connection and the next task that it is to run."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.connection: Connection | None = None
        self.needed_at = perf_counter()
        self.inbox: SimpleQueue[PoolTask | None] = SimpleQueue()


class ConnectionPool:
    """Runs tasks on connections. Nothing blocks under its lock, so any thread may schedule a task."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        self._waiting: dict[PoolTask, float] = {}  # Each task, with the time at which it is due.
        self._running: dict[PoolTask, float] = {}  # Each task, with the time of its next run.
        self._retrying: set[PoolTask] = set()
        self._slots: set[_Slot] = set()
        self._free: set[_Slot] = set()
        self._numbers = itertools.count(1)
        self._open = self._has_timer = False
        self._alarm: SimpleQueue[None] = SimpleQueue()
        self._alarm_at = inf
        self._grow_after = 0.0
        self._connect_error: tuple[float, Exception] | None = None
        self._shortage = Outage("This worker gets no further connection, and shares those that it has")
        self.losses = 0  # How many of its connections have broken.
        self.connected = threading.Event()  # Set while it has any connection.

    def open(self) -> None:
        with self._lock:
            self._open = True
            needs_timer, self._has_timer = not self._has_timer, True
        if needs_timer:
            threading.Thread(target=self._keep_time, name="connection-timer", daemon=True).start()

    def close(self) -> None:
        """Stop the pool, which may be opened again. Tasks that are running finish their step."""
        with self._lock:
            self._open = False
            self._waiting.clear()
            for slot in list(self._free):
                self._remove(slot)
                slot.inbox.put(None)
            self._alarm.put(None)

    def schedule(self, task: PoolTask, at: float) -> None:
        """Run the task no later than `at`. A task never runs twice at once."""
        with self._lock:
            if task in self._running:
                self._running[task] = min(self._running[task], at)
            elif self._open and at < self._waiting.get(task, inf):
                self._waiting[task] = at
                self._assign()

    def sessions(self) -> list[int]:
        connections = [slot.connection for slot in list(self._slots)]
        return [connection.session for connection in connections if connection and connection.session]

    @property
    def error(self) -> str | None:
        """Why it has no connection at all, if it has none."""
        if self.connected.is_set() or not (refusal := self._connect_error):
            return None
        return f"{type(refusal[1]).__name__}: {refusal[1]}"

    # Deciding what runs where. These are called with the lock held.

    def _eligible(self) -> dict[PoolTask, float]:
        if len(self._retrying) < MAX_FOR_RETRIES:
            return self._waiting
        return {task: at for task, at in self._waiting.items() if not task.failing}

    def _assign(self) -> None:
        """Give the due tasks to free connections, and set the alarm for when there is more to do."""
        while self._free and (eligible := self._eligible()):
            task = min(eligible, key=eligible.__getitem__)
            if eligible[task] > perf_counter():
                return self._set_alarm(eligible[task])
            del self._waiting[task]
            self._running[task] = inf
            if task.failing:
                self._retrying.add(task)
            # Prefer the oldest connection. It has its plans cached, and the newer ones fall idle and close.
            slot = min(self._free, key=_AGE)
            self._free.remove(slot)
            slot.inbox.put(task)
        self._set_alarm(self._next_growth())

    def _next_growth(self) -> float:
        """Return the time at which another connection should be opened."""
        if self._free or len(self._slots) >= MAX_CONNECTIONS or self._grow_after == inf:
            return inf
        overdue = (at + _patience(task) if self._slots else at for task, at in self._eligible().items())
        return max(min(overdue, default=inf), self._grow_after)

    def _set_alarm(self, at: float) -> None:
        if at < self._alarm_at:
            self._alarm_at = at
            self._alarm.put(None)

    def _remove(self, slot: _Slot) -> None:
        self._slots.discard(slot)
        self._free.discard(slot)
        self._note_connections()

    def _note_connections(self) -> None:
        (self.connected.set if any(slot.connection for slot in self._slots) else self.connected.clear)()

    # The threads.

    def _keep_time(self) -> None:
        while True:
            with self._lock:
                if not self._open:
                    self._has_timer = False
                    return
                if grow := self._next_growth() <= perf_counter():
                    self._grow_after = inf  # Open only one connection at a time.
                self._alarm_at = inf
                self._assign()
                while not self._alarm.empty():
                    self._alarm.get()
                # Wake for the next task even if no connection is free now. One usually is by then, and would
                # otherwise wake this thread only to set the alarm.
                now = perf_counter()
                self._alarm_at = min([self._alarm_at, *(at for at in self._waiting.values() if at > now)])
                wait = max(self._alarm_at - now, 0)
            if grow:
                self._start_thread()
            else:
                with suppress(Empty):
                    self._alarm.get(timeout=min(wait, 3600))

    def _start_thread(self) -> None:
        slot = _Slot(next(self._numbers))
        try:
            threading.Thread(
                target=self._serve, args=[slot], name=f"connection-{slot.number}", daemon=True
            ).start()
        except RuntimeError:  # The system allows no more threads.
            self._allow_growth(after=_GROWTH_PAUSE)

    def _allow_growth(self, after: float) -> None:
        with self._lock:
            self._grow_after = perf_counter() + after
            self._assign()

    def _serve(self, slot: _Slot) -> None:
        # An extra thread takes no task until it has connected. The first thread connects when a task asks it
        # to, so that the task gets any error.
        try:
            if self._slots:
                slot.connection = self._database.connect()
        except Exception as error:
            self._allow_growth(after=_GROWTH_PAUSE)
            if self.connected.is_set():
                self._shortage.note(error)
            return
        with self._lock:
            self._slots.add(slot)
            self._note_connections()
            self._grow_after = 0.0
            self._offer(slot)
        try:
            while task := self._next_task(slot):
                self._run(slot, task)
        finally:
            with self._lock:
                self._remove(slot)
                self._assign()
            if slot.connection:
                slot.connection.close()

    def _offer(self, slot: _Slot) -> None:
        """With the lock held, free the slot. End it if it has no connection and is not the last."""
        if self._open and (slot.connection or len(self._slots) == 1):
            self._free.add(slot)
        else:
            self._remove(slot)
            slot.inbox.put(None)
        self._assign()

    def _next_task(self, slot: _Slot) -> PoolTask | None:
        while True:
            try:
                return slot.inbox.get(timeout=max(slot.needed_at + IDLE_SECONDS - perf_counter(), 0))
            except Empty:
                with self._lock:
                    connected = [other for other in self._slots if other.connection]
                    if slot in self._free and slot is not min(connected, key=_AGE, default=slot):
                        self._remove(slot)
                        return None
                slot.needed_at = perf_counter()

    def _run(self, slot: _Slot, task: PoolTask) -> None:
        again = task.run(lambda: self._connection_of(slot))
        if not task.is_upkeep:
            slot.needed_at = perf_counter()
        self._drop_if_broken(slot)
        with self._lock:
            self._retrying.discard(task)
            if (again := min(again, self._running.pop(task))) < inf and self._open:
                self._waiting[task] = again
            self._offer(slot)
            goes_on = task in self._running
        if not goes_on:
            task.after_runs()

    def _drop_if_broken(self, slot: _Slot) -> None:
        if slot.connection and not slot.connection.reusable:
            slot.connection.close()
            with self._lock:
                slot.connection = None
                self.losses += 1
                self._note_connections()

    def _connection_of(self, slot: _Slot) -> Connection:
        self._drop_if_broken(slot)
        if slot.connection:
            return slot.connection
        # In an outage, hundreds of tasks would otherwise each try, and wait out a timeout in turn.
        if (refusal := self._connect_error) and perf_counter() < refusal[0] + _CONNECT_PAUSE:
            raise refusal[1].with_traceback(None)
        try:
            connection = self._database.connect()
        except Exception as error:
            self._connect_error = perf_counter(), error
            raise
        with self._lock:
            slot.connection, self._connect_error = connection, None
            self._note_connections()
        return connection
