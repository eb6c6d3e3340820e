"""One simulated system: a database, an app's transactions and some workers, judged after every move."""

import itertools
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psycopg2

from mainline_jobs import Cancelled, current_job
from mainline_jobs.errors import DatabaseUnavailable, MainlineError
from mainline_jobs.store import claims
from mainline_jobs.worker.upkeep.listener import CONTROL
from mainline_middleware import Job
from tests.lifecycle import app
from tests.lifecycle.clock import Clock
from tests.lifecycle.group import Group
from tests.lifecycle.rules.judge import Judge, by_id
from tests.lifecycle.rules.records import Violation, require
from tests.lifecycle.witness import Witness


@dataclass
class Trip:
    group: Group
    request: claims.Request
    outcomes: list
    paused: set
    elapsed: float
    looked_back: bool
    contended: bool
    rows: list = ()
    report: dict = None


class World:
    def __init__(self, site, broker, random, monkeypatch):
        self.site, self.broker = site, broker
        self.session = site.own.session
        self.clock = Clock(site.own)
        self.clock.take_over(monkeypatch, random)
        self.judge = Judge(broker, site.own, self.clock)
        self.records = self.judge.records
        self.groups = self.records.groups
        self.witness = Witness(self)
        self.trace = []
        self.breaches = []  # Those that other threads found.
        self.notified = random.random() < 0.8  # Otherwise polling must do.
        # A worker looks back less often when its scans are slow, as on a bloated table.
        self._scan_seconds = random.choice([0.00002, 0.00002, 0.001])
        self.runs = {}
        # For the next trip: what happens before it commits, and whether its request or its reply is lost.
        self.meanwhile = self.loss = None
        self.late_trips = []
        self._open_trip = self._tripping = None
        self._values = itertools.count(1)
        self._firsts = set()
        self._trip, self._end_alone = claims.trip, claims.end_alone
        monkeypatch.setattr(claims, "trip", self._watch_trip)
        monkeypatch.setattr(claims, "end_alone", self._watch_end_alone)
        monkeypatch.setattr(Job, "interrupt", self._interrupt_when_resumed(Job.interrupt))
        site.own.listen(CONTROL, *(f"dramatiq.{queue}.enqueue" for queue in app.QUEUES))
        site.own.notifications(0)

    def say(self, *words):
        indent = "  " if self._open_trip else ""
        self.trace.append(f"{self.clock.elapsed - 1000:8.3f} {indent}{' '.join(map(str, words))}")

    def review(self, seconds=0.0):
        """End a move."""
        self.site.watch.moves += 1
        rows = self.clock.advance(seconds, then="EXECUTE rows")
        channels = self.site.own.notifications(0)
        for group in self.groups if self.notified else ():
            group.hear(channels)
        if self.breaches:
            raise self.breaches[0]
        self.records.contended = bool(self._open_trip) or any(run.connection for run in self.runs.values())
        if self.judge.review(by_id(rows)):
            self.site.check_invariants(self.records)

    # Workers.

    def start_group(self, queue):
        group = Group(self, queue, f"{queue}-{len(self.groups) + 1}")
        self.groups.append(group)
        self.say(group, "starts")
        self.trip(group)

    def trip(self, group):
        outer, self._tripping = self._tripping, group
        group.trip()
        self._tripping = outer
        if group.left:
            self.say(group, "has left")
            self.review()

    def keep(self, *groups):
        if sum(group.keep() for group in groups):
            self.review()

    def advance(self, run):
        self.runs[id(run.claim)] = run
        self.say(run.group, "runs", self.label(run.claim.row.id))
        run.advance()
        if run.finished:
            run.group.note_end(run)
            del self.runs[id(run.claim)]
        self.review()

    def crash(self, group):
        self.say(group, "crashes")
        group.crashed, group.down_since = True, group.down_since or self.clock.elapsed
        self.site.own.query("UPDATE dramatiq.worker SET sessions = '{0}' WHERE id = %s", [group.id])
        for run in group.runs:
            self._cut_off(run)

    def label(self, id):
        return self.records.jobs.get(id, id)

    def query_as_worker(self, sql, parameters):
        try:
            if self.meanwhile and "dramatiq.trip(" in sql:
                self._open_trip = self.site.connection("slow")
                self._open_trip.query("BEGIN")
                return self._open_trip.query(sql, parameters)
            return self.site.connection("workers").query(sql, parameters, 60)
        except MainlineError as error:
            if not (getattr(error, "code", "") == "55P03" and self.records.contended):
                self.breaches.append(Violation(f"a worker's statement failed: {error}"))
            raise

    def _watch_trip(self, line, request, outcomes=(), timeout=None, late=None):
        group, records = late or self._tripping, self.records
        if request.epoch != group.epoch and not late:
            group.epoch = request.epoch
            self.review()  # It has entered again, which gives back the claims whose reply it lost.
        loss, self.loss = self.loss, None
        if loss == "request":
            self.say(group, "has a trip held up in the network")
            self.late_trips.append((group, line, request, outcomes))
            raise DatabaseUnavailable("the request was held up")
        trip = Trip(
            group,
            request,
            outcomes,
            set(records.paused),
            self.clock.elapsed,
            group.looked_back,
            records.contended,
        )
        group.looked_back = False
        trip.rows, trip.report = self._trip(line, request, outcomes)
        trip.report["held_seconds"] = self._scan_seconds
        for part in filter(None, (trip.report["look"], trip.report["census"])):
            part["seconds"] = self._scan_seconds
        if outcomes or trip.rows:
            ended = [f"{self.label(one.id)}={one.ending}" for one in outcomes]
            self.say(group, "reports", *ended, "and claims", *[self.label(row.id) for row in trip.rows])
        if self.meanwhile:
            self._commit_slowly(trip)
        else:
            self.judge.expect(self.judge.tripped, trip)
        self.review()
        if loss == "reply":
            self.say(group, "loses the reply")
            raise DatabaseUnavailable("the reply was lost")
        return trip.rows, trip.report

    def _watch_end_alone(self, line, queue, outcome, *, trial):
        """After two trips have failed, a worker stores their outcomes one at a time."""
        group, clock = self._tripping, self.clock
        dropped = self._end_alone(line, queue, outcome, trial=trial)
        if not trial:
            self.say(group, "reports", f"{self.label(outcome.id)}={outcome.ending}", "alone")
            self.judge.expect(self.judge.reported, group, [outcome], dropped, clock.now, clock.elapsed)
            self.review()
        return dropped

    def deliver_late_trip(self):
        group, line, request, outcomes = self.late_trips.pop(0)
        self.say("the trip of", group, "arrives")
        rows, _ = self._watch_trip(line, request, outcomes, late=group)
        require(
            not rows or request.epoch == group.epoch, group, "claimed on a connection that it had given up"
        )

    def _commit_slowly(self, trip):
        """Other things happen while the trip's transaction is open. If one must wait for it, it commits."""
        meanwhile, self.meanwhile = self.meanwhile, None
        connection, holders = self._open_trip, self.site.watch.holders
        self.records.contended = trip.contended = True
        committed = threading.Event()

        def commit():
            self.judge.expect(self.judge.tripped, trip, rows=by_id(connection.query("EXECUTE rows")))
            self._open_trip = None
            self.say(trip.group, "commits")
            connection.query("COMMIT")
            committed.set()

        self.say(trip.group, "is slow to commit")
        holders[connection.session] = commit
        meanwhile()
        if holders.pop(connection.session, None):
            commit()
        committed.wait()

    def _interrupt_when_resumed(self, interrupt):
        """In place of the threads and timers with which an interrupt reaches a running job."""

        def when_resumed(job, exception):
            run = self.runs.get(id(job.message))
            if run is None or run.thread is threading.current_thread():
                return interrupt(job, exception)
            run.interrupt = exception
            if exception is Cancelled and (record := self.records.jobs.get(job.id)):
                record.interrupted = True

        return when_resumed

    def _cut_off(self, run):
        if run.connection:
            pid, run.connection = run.connection.info.backend_pid if not run.connection.closed else 0, None
            self.site.watch.holders.pop(pid, None)
            self.site.terminate(pid)

    def close(self):
        """Let the threads of the runs that are left come to their ends."""
        self.site.watch.holders.clear()
        self.witness.close()
        if self._open_trip:
            self._open_trip.close()
        for run in self.runs.values():
            self._cut_off(run)
        self.site.empty()
        for run in list(self.runs.values()):
            while not run.finished:
                run.advance()

    # The stage, on which the jobs' own code runs.

    def _run(self):
        return self.runs[id(current_job().message)]

    def pause(self):
        self._run().pause()

    def first_time(self, what):
        known = len(self._firsts)
        self._firsts.add((current_job().id, what))
        return len(self._firsts) > known

    def note(self, event, *details):
        run = self._run()
        job = self.records.jobs.get(run.claim.row.id)
        if job and job.owner == (run.group, run.claim.number):
            if event not in ("began", "stepping", "waited", "saw"):
                self.say("   ", job, event, *details)
            try:
                getattr(self.judge.steps, event)(job, run, *details)
            except Exception as breach:
                self.breaches.append(breach)
        return next(self._values)

    def message(self, order, caller):
        return app.message(self.broker, order, caller)

    @contextmanager
    def transaction(self):
        run, holders = self._run(), self.site.watch.holders
        connection = run.connection = self.site.connections.begin(self.clock.now)
        pid = connection.info.backend_pid
        holders[pid] = lambda: self._give_way(run)
        try:
            with self.broker.using(connection):
                yield connection
            connection.commit()
        finally:
            holders.pop(pid, None)
            run.connection = None
            with suppress(psycopg2.Error):
                self.site.connections.give_back(connection)

    def _give_way(self, run):
        job = self.records.jobs.get(run.claim.row.id)
        if job and job.owner == (run.group, run.claim.number):
            self.breaches.append(Violation(f"a statement waited for the open step of {job}"))
        self._cut_off(run)  # As the next rescue would, since its claim has ended.
