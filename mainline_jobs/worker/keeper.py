"""A group's second thread and connection: it listens, beats, ticks schedules and does the upkeep."""

import threading
import time
from collections.abc import Callable

from mainline_jobs.errors import DatabaseUnavailable
from mainline_jobs.store import Connection, workers
from mainline_jobs.worker.app import App
from mainline_jobs.worker.dispatcher import Dispatcher
from mainline_jobs.worker.duties import DepthReader, Pruner, Rescuer, Tidier
from mainline_jobs.worker.outage import Outage
from mainline_jobs.worker.scheduler import send_due_ticks

CONTROL = "dramatiq.control"
# Connections that jobs' own sends opened are closed after this many idle seconds.
_IDLE = 2.0


class Keeper:
    def __init__(self, app: App, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._me = dispatcher.membership.identity
        self._database = app.database
        self._timings = timings = app.timings
        self._tick_job = app.tick_job
        self._stopped = threading.Event()
        self._newest = True
        queue = self._me.queue
        self.depth = DepthReader(queue)
        self._rescuer = Rescuer(self._me.id, timings)
        duties = (self._rescuer, Pruner(queue, timings), Tidier(), self.depth)
        steps: list[Callable[[Connection], float]] = [self._beat, *(duty.run for duty in duties)]
        self._due = dict.fromkeys(steps, 0.0)
        self._took = dict.fromkeys(steps, 0.0)
        self._failures = {step: Outage(f"Upkeep of {queue} failed, and is tried again") for step in steps}

    def start(self) -> None:
        threading.Thread(target=self._run, name=f"{self._me.queue}-keeper", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        outage = Outage(f"{self._me.queue} cannot send its heartbeat")
        while not self._stopped.is_set():
            try:
                with self._database.connect() as connection:
                    self._serve(connection, outage)
            except Exception as error:
                self._newest = False  # Others may come and go meanwhile.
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
            duty = min(self._due, key=self._due.__getitem__)
            if channels := connection.notifications(self._due[duty] - time.monotonic()):
                self._dispatcher.wake(look_back=CONTROL in channels)
                if CONTROL in channels:
                    self._due[self._beat] = min(self._due[self._beat], time.monotonic())
            if self._due[duty] <= time.monotonic() and not self._stopped.is_set():
                self._run_duty(duty, connection)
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
            self._due[duty] = time.monotonic() + 1 + 3 * (time.monotonic() - began)
            raise
        except Exception as error:
            if not connection.reusable:
                raise
            wait = self._failures[duty].note(error)
        finally:
            self._took[duty] = time.monotonic() - began
        self._due[duty] = time.monotonic() + wait

    def _beat(self, connection: Connection) -> float:
        dispatcher = self._dispatcher
        orders = dispatcher.membership.beat(connection)
        answered = time.monotonic()
        self._rescuer.note_beat(orders["now"])
        # The newest worker speaks for the queue, so a deploy that is withdrawn takes its schedules with it.
        if orders["newest"] and not self._newest and not dispatcher.stopping:
            dispatcher.membership.publish(connection)
        self._newest = bool(orders["newest"])
        self._database.close(idle_for=_IDLE)
        # Less a second, or a worker that has just started would drop a tick that another is sending.
        watched_since = orders["now"] - (answered - connection.opened_at) - 1
        next_tick = send_due_ticks(
            connection, orders["schedules"], self._tick_job, orders["now"], watched_since
        )
        until_tick = next_tick - orders["now"] - (time.monotonic() - answered)
        return min(self._timings.heartbeat.total_seconds(), until_tick)
