"""A group's second thread and connection: it listens, beats, ticks schedules and does the upkeep."""

import threading
import time
from collections.abc import Callable

from mainline_jobs.errors import DatabaseUnavailable
from mainline_jobs.store import Connection, workers
from mainline_jobs.worker.app import App
from mainline_jobs.worker.claiming.dispatcher import Dispatcher
from mainline_jobs.worker.outage import Outage
from mainline_jobs.worker.upkeep.duties import DepthReader, Pruner, Reconciler, Rescuer, Tidier
from mainline_jobs.worker.upkeep.scheduler import Scheduler

CONTROL = "dramatiq.control"
# Connections that jobs' own sends opened are closed after this many idle seconds.
_IDLE = 2.0
# No duty's statement is given longer than this many seconds.
_LONGEST_STEP = workers.HEARTBEAT_TIMEOUT + 60


class Keeper:
    def __init__(self, app: App, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._me = dispatcher.membership.identity
        self._database = app.database
        self._timings = timings = app.timings
        self._peers = app.peers
        self._stopped = threading.Event()
        self.due = float("inf")  # By when this thread comes round again, even in an outage.
        queue = self._me.queue
        self.depth = DepthReader(queue, app.peers)
        self._rescuer = Rescuer(self._me.id, timings, app.peers)
        self._reconciler = Reconciler(app.peers)
        self._scheduler = Scheduler(self._me.id, app.tick_job)
        upkeep = (self._rescuer, Pruner(queue, timings, app.peers), Tidier(app.peers), self.depth)
        duties = (self._reconciler, self._scheduler, *upkeep)
        steps: list[Callable[[Connection], float]] = [self._beat, *(duty.run for duty in duties)]
        self._due = dict.fromkeys(steps, 0.0)
        self._rests_until = dict.fromkeys(steps, 0.0)
        self._took = dict.fromkeys(steps, 0.0)
        self._failures = {step: Outage(f"Upkeep of {queue} failed, and is tried again") for step in steps}

    def start(self) -> None:
        threading.Thread(target=self._run, name=f"{self._me.queue}-keeper", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        self._peers.groups.discard(self._dispatcher.membership)

    def _run(self) -> None:
        outage = Outage(f"{self._me.queue} cannot send its heartbeat")
        while not self._stopped.is_set():
            self.due = time.perf_counter() + _LONGEST_STEP
            try:
                with self._peers.keepers_gate.passing(self):
                    connection = self._database.connect()
                with connection:
                    self._serve(connection, outage)
            except Exception as error:
                self._dispatcher.membership.keeper_error = f"{type(error).__name__}: {error}"
                self.depth.latest = ({}, None)  # No reading is better than a stale one.
                if not self._stopped.is_set():
                    self._stopped.wait(outage.note(error))

    def _serve(self, connection: Connection, outage: Outage) -> None:
        connection.patience = workers.HEARTBEAT_TIMEOUT
        # Behind a pooler, notifications would reach some other client.
        if connection.session:
            connection.listen(f"dramatiq.{self._me.queue}.enqueue", CONTROL)
        self._dispatcher.wake()
        self._due[self._beat] = 0.0
        while not self._stopped.is_set():
            self.due = time.perf_counter() + self._timings.heartbeat.total_seconds() + _LONGEST_STEP
            duty = min(self._due, key=self._due.__getitem__)
            if channels := connection.notifications(self._due[duty] - time.monotonic()):
                self._dispatcher.wake(look_back=CONTROL in channels)
                if CONTROL in channels:
                    self._due[self._beat] = min(self._due[self._beat], time.monotonic())
            if self._due[duty] <= time.monotonic() and not self._stopped.is_set():
                self._run_duty(duty, connection)
                self._dispatcher.membership.keeper_error = None
                outage.end()

    def _run_duty(self, duty: Callable[[Connection], float], connection: Connection) -> None:
        # Little more than it needed last time, since a silent connection holds up every duty for as long.
        connection.patience = workers.HEARTBEAT_TIMEOUT + min(2 * self._took[duty], 60)
        began = time.monotonic()
        try:
            wait = duty(connection)
            self._failures[duty].end()
        except DatabaseUnavailable:
            # A duty that keeps timing out must leave the next connection time enough for a rescue.
            self._due[duty] = self._rests_until[duty] = time.monotonic() + 1 + 3 * (time.monotonic() - began)
            raise
        except Exception as error:
            if not connection.reusable:
                raise
            wait = self._failures[duty].note(error)
        finally:
            self._took[duty] = time.monotonic() - began
        self._due[duty] = time.monotonic() + wait

    def _beat(self, connection: Connection) -> float:
        if not self._dispatcher.membership.may_vouch():
            self._rescuer.note_pause()  # Or it would take the turns of its process's healthy groups.
            return self._timings.heartbeat.total_seconds()
        orders = self._dispatcher.membership.beat(connection)
        self._rescuer.note_beat(orders["now"])
        if orders["catalog_changed"]:
            self._call_for(self._reconciler.run, 0.0)
        if orders["next_tick"] is not None:
            self._call_for(self._scheduler.run, orders["next_tick"] - orders["now"])
        self._database.close(idle_for=_IDLE)
        return self._dispatcher.membership.beat_every

    def _call_for(self, duty: Callable[[Connection], float], within: float) -> None:
        self._due[duty] = max(
            min(self._due[duty], time.monotonic() + max(within, 0.0)), self._rests_until[duty]
        )
