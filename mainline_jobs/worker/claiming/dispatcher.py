"""A group's round trips, each of which writes outcomes and claims for the free threads.

The dispatcher is a task for the process's pool of connections. It runs when a job ends, a notification comes,
the shared poll finds work in its queue, or its last trip has named a time. In between it has no thread.
"""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from math import inf
from queue import SimpleQueue
from time import perf_counter

from mainline_jobs.errors import DatabaseError, DatabaseSilent, DatabaseUnavailable, MainlineError
from mainline_jobs.execution.claim import Claim, hand_back_all
from mainline_jobs.model import Outcome
from mainline_jobs.sending.messages import clock
from mainline_jobs.store import Connection, claims, workers
from mainline_jobs.store.claims import Claimed, Report, Request
from mainline_jobs.worker.app import App
from mainline_jobs.worker.claiming.outbox import Batch, Outbox
from mainline_jobs.worker.claiming.planner import Planner
from mainline_jobs.worker.claiming.prefetch import Prefetch
from mainline_jobs.worker.claiming.refused_outcomes import Refused
from mainline_jobs.worker.connection_pool import Connect
from mainline_jobs.worker.membership import Membership
from mainline_jobs.worker.outage import Outage
from mainline_jobs.worker.services import Services
from mainline_jobs.worker.threads import Threads
from mainline_middleware import Job, safe_logger

logger = safe_logger("mainline_jobs.worker")

# After a notification, the dispatcher looks again this soon, and then ever less often. Senders leave out most
# notifications in a burst, because transactions that notify commit one at a time.
FIRST_LOOK = 0.005
_TIMEOUT = 10.0
# This is locked while the process runs a suspect, which is a job that was running in two crashes. With only
# one at a time, a third crash shows which job is the cause.
_suspect = threading.Lock()


class Dispatcher:
    is_upkeep = False

    def __init__(
        self,
        app: App,
        services: Services,
        queue: str,
        ready: SimpleQueue[Claim | None],
        threads: Threads | None,
    ) -> None:
        self._app = app
        self._services = services
        self._ready = ready
        self._threads = threads
        self.queue = queue
        self._declared = app.registry.declared(queue)
        self.budget = self._declared.budget
        self._budget_lock = threading.Lock()
        self.membership = Membership(app, queue, max_budget=self.budget if threads is None else None)
        # Every claim whose outcome is not yet stored, by identity. Only a trip changes it.
        self.owned: dict[int, Claim] = {}
        self.stopping = False
        self.finished = threading.Event()
        self.answered = False  # Whether any trip has been answered yet.
        # When the database last answered a trip, or a poll that found no work for this queue.
        self.last_answer = perf_counter()
        self.failing = False
        self.error: str | None = None  # Why the last trip failed.
        self.reserved = 0  # How many of the budget's threads it must not claim for.
        self.deadline = inf  # The current trip ends by this time, even in an outage.
        self._outbox = Outbox()
        self._trip_requested = True  # True at first, so that no trip is scheduled before `start`.
        self._must_enter = True
        self._has_claimed = False  # Whether the group has had claims since it last entered.
        self._losses_seen = 0  # How many connections the pool had lost when it entered.
        self._not_before = 0.0
        self._outage = Outage(f"{queue} cannot claim")
        self._planner = Planner(self._declared, app.kinds)
        self._refused = Refused(queue)
        self._prefetch = Prefetch()
        self._poll = self._gap = app.timings.poll.total_seconds()
        self._timeout = _TIMEOUT
        self._suspect: Claim | None = None
        self._said_stopping = False
        self._resending = False  # Whether the last trip that carried outcomes lost its connection.
        self._on_entry: Callable[[], None] | None = None
        self._on_exit: Callable[[], None] | None = None

    def start(
        self, on_entry: Callable[[], None] | None = None, on_exit: Callable[[], None] | None = None
    ) -> None:
        """Begin making trips. Calls `on_entry` when the group first enters, and `on_exit` when it leaves."""
        self._on_entry, self._on_exit = on_entry, on_exit
        self.last_answer = perf_counter()
        self._services.add(self)
        self.request_trip()

    def request_trip(self) -> None:
        self._trip_requested = True
        self._services.pool.schedule(self, max(perf_counter(), self._not_before))

    def wake(self) -> None:
        """Request a trip and a few more soon after, since more jobs may follow without a notification."""
        self._gap = FIRST_LOOK
        self._planner.note_news()
        if not self._trip_requested:
            self.request_trip()

    def start_over(self) -> None:
        self._planner.start_over()

    def note_idle(self) -> None:
        # Check the outbox too: an interrupt may stop a job's thread between adding an outcome and requesting
        # a trip.
        if self._outbox or self._may_have_failed_over:
            self.request_trip()
        elif self.deadline == inf and not self.error:
            self.last_answer = perf_counter()

    @property
    def _may_have_failed_over(self) -> bool:
        """Whether a connection has broken. After a failover, the server may lack the latest claims."""
        return self._has_claimed and self._losses_seen != self._services.pool.losses

    def running(self) -> list[Claim]:
        return [claim for claim in list(self.owned.values()) if claim.started and not claim.settled]

    def obey(self, budget: int | None, cancelled: Iterable[Claim]) -> None:
        """Apply an operator's budget override, or its absence, and cancel running jobs."""
        budget = budget or self._declared.budget
        with self._budget_lock:
            if self._threads is None:
                budget = min(budget, self._declared.budget)
            else:
                self._threads.resize(budget)
            if budget != self.budget:
                logger.info("The budget of %s is now %d.", self.queue, budget)
                self.budget = budget
                self.wake()
        for claim in cancelled:
            claim.interrupt(Job.cancel)

    @property
    def _may_prefetch(self) -> bool:
        """Prefetching needs the group's own threads. Dramatiq's would run the extra jobs at once."""
        if self.stopping or self.reserved or self._declared.fleet_limit is not None:
            return False
        return self._threads is not None

    def _settle(self, claim: Claim, outcome: Outcome) -> None:
        self._outbox.add((claim, outcome))
        if not self._trip_requested:
            self.request_trip()

    def flush(self, timeout: float) -> bool:
        """Wait until every outcome so far is stored. Returns False if `timeout` passes first."""
        deadline = perf_counter() + timeout
        while not self.finished.wait(0.005):
            # If there are no claims at all, wait for the group to leave as well.
            if (claims := list(self.owned.values())) and not any(claim.settled for claim in claims):
                break
            if perf_counter() > deadline:
                return False
        return True

    def run(self, connect: Connect) -> float:
        """Make a trip, or leave. Returns when the next is due, unless something requests one sooner."""
        if self.finished.is_set():
            return inf
        if (now := perf_counter()) < self._not_before:
            return self._not_before
        self._trip_requested = False
        self.deadline = now + self._timeout + self._poll
        again = self._try_trip(connect) if self.owned or not self.stopping else inf
        if self.stopping and not self.owned:
            self._leave(connect)
            again = inf
        self.deadline = inf
        return again

    def after_runs(self) -> None:
        self._wake_threads()

    def _wake_threads(self) -> None:
        """Start the jobs that the last trip claimed. While prefetching, a trip that is due is sent first.

        A woken thread cannot run until this one gives up the GIL, which it does just before sending. The
        thread may then take its core too, and the database would sit idle for milliseconds.
        """
        if self._threads is not None:
            self._threads.wake()

    def _try_trip(self, connect: Connect) -> float:
        try:
            again = self._trip(connect)
        except Exception as error:
            self.error = f"{type(error).__name__}: {error}"
            # The trip may yet commit, or its reply may be lost. A new epoch deals with both.
            self.failing = self._must_enter = True
            # Allow more time after a timeout, or a slow claim would time out for ever.
            self._timeout = min(self._timeout * 1.5, 60) if isinstance(error, DatabaseSilent) else _TIMEOUT
            self._not_before = perf_counter() + self._outage.note(error)
            return self._not_before
        self.failing = bool(self._refused)  # Retrying a refused outcome may block on a lock.
        self.error = self._refused.error if len(self._refused) >= 2 * self.budget else None
        self._outage.end()
        return again

    def _leave(self, connect: Connect) -> None:
        # If this fails, other workers will find the group dead. It has no running jobs to lose.
        with suppress(MainlineError):
            if self.membership.epoch:
                workers.leave(connect(), self.membership.identity)
        if self._on_exit is not None:
            self._on_exit()
        self._services.remove(self)
        self.finished.set()

    def _trip(self, connect: Connect) -> float:
        """One round trip. Returns the time by which the next is due."""
        connection = connect()
        connection.after_next_send = self._wake_threads
        if self._must_enter or self._may_have_failed_over:
            self._enter(connection)
        began = perf_counter()
        if self.stopping or self._prefetch.hand_back_at() <= began:
            self._prefetch.note_hand_back(began)
            hand_back_all(self._ready)
        if self.stopping and not self._said_stopping:
            workers.mark_stopping(connection, self.membership.identity)
            self._said_stopping = True

        if self._refused:
            self._retry_refused(connection)
            connection = connect()  # A refusal may have cost the connection.

        batch = self._outbox.first(self._prefetch.outcomes_per_trip(len(self._outbox)))
        request = self._request(batch, began)
        if self._planner.only_counting:
            batch = []
        outcomes = [outcome for _, outcome in batch]
        try:
            rows, report = claims.trip(connection, request, outcomes, self._timeout)
        except Exception as error:
            if batch:
                self._note_failed(batch, error)
                # Go on at once, since one refused outcome must not delay the queue. If the cause was
                # something else, the next trip fails too.
                if isinstance(error, DatabaseError) and connection.reusable:
                    return began
            raise
        now = perf_counter()
        if len(self._refused) < 2 * self.budget:
            self.last_answer, self.answered = now, True
        self._timeout = _TIMEOUT
        if now - began < 0.5:
            clock.set(report["now"])

        self._outbox.remove(batch)
        self._forget([claim for claim, _ in batch])
        for job in report["dropped"]:
            doubt = ", unless it was already stored before the reconnect" if self._resending else ""
            logger.warning("Dropped the late outcome of job %s%s: its claim no longer owns it.", job, doubt)
        if batch:
            self._resending = False
        if rows:
            self._has_claimed = True
            self._deliver(rows, report, now)
        idle_until = self._planner.learn(request, rows, report, now)
        self._prefetch.note_trip(outcomes, self.budget, report["cut"], now)
        ended = len(self._outbox)
        delay = self._prefetch.delay_next_trip(len(self.owned) - ended, self.budget, ended)
        # A trip that found an unexpected lane has claimed nothing, so the next must follow at once.
        self._not_before = now if report["surprised"] else now + delay
        if not report["member"]:
            logger.warning("%s was taken for dead, and its jobs were rescued. It joins again.", self.queue)
            self._must_enter = True
            return now
        may_be_more = rows and idle_until <= now
        if may_be_more and self._may_prefetch and self._prefetch.room(len(self.owned) - ended - self.budget):
            # Claim the other half of the prefetch now. Once the threads have the GIL, they may finish all of
            # these jobs before the dispatcher runs again.
            return now
        return now if self._outbox.has_leftovers else self._next_trip(report, idle_until, now)

    def _note_failed(self, batch: Batch, error: Exception) -> None:
        """Set each outcome of a failed trip aside, to be tried alone.

        That is slow, and an outcome seldom causes a lost connection. So after one, the batch is first sent
        whole once more.
        """
        self._resending = isinstance(error, DatabaseUnavailable) and not self._resending
        if not self._resending:
            for claim, outcome in batch:
                self._refused.add(claim, outcome)
            self._outbox.remove(batch)

    def _retry_refused(self, connection: Connection) -> None:
        """Retry the refused outcomes that are due, for about 20 ms at most."""
        until = perf_counter() + 0.02
        while connection.reusable and self._refused.next_try() <= perf_counter() < until:
            if stored := self._refused.try_next(connection):
                self._forget([stored])

    def _enter(self, connection: Connection) -> None:
        """Register the group under a new epoch, and interrupt any jobs that were rescued from it."""
        held = [(claim.row.id, claim.number) for claim in self.owned.values()]
        self._has_claimed, self._losses_seen = bool(held), self._services.pool.losses
        self.membership.enter(connection, self.budget, held)
        self._said_stopping = False
        current = claims.current(connection, [job for job, _ in held]) if held else set()
        for claim in self.owned.values():
            if not claim.settled and (claim.row.id, claim.number) not in current:
                logger.warning("Interrupting %s: it was rescued, and may be running elsewhere.", claim)
                claim.interrupt(Job.shut_down)
        # Send a heartbeat before the first claim. Its reply has any lower budget that an operator has set.
        self._services.heartbeat.send(connection, [self])
        self._services.note_entry()
        self._must_enter = False
        if self._on_entry is not None:
            self._on_entry()
            self._on_entry = None

    def _request(self, batch: Batch, now: float) -> Request:
        # A refused outcome does not use up the budget. But if more than a budget's worth are refused, all are
        # probably failing, so the group claims less.
        gone = len(batch) + min(len(self._refused), self.budget)
        spare = 0 if self.stopping else self.budget - self.reserved - len(self.owned) + gone
        free = max(spare, 0)
        ahead = self._prefetch.room(free - spare) if self._may_prefetch and self.owned else 0
        me = (self.membership.id, self.membership.epoch, self.queue)
        # This is longer than the poll's horizon, so the trip sees any job that the poll woke it for.
        horizon = 2 * self._poll
        bare = Request(*me, free, ahead, not _suspect.locked(), horizon=horizon)
        self._planner.note_ends((claim.row, outcome) for claim, outcome in batch)
        ending = {id(claim) for claim, _ in batch}
        staying = (claim.row for key, claim in self.owned.items() if key not in ending)
        return self._planner.request(bare, staying, self.budget, now)

    def _forget(self, stored: list[Claim]) -> None:
        for claim in stored:
            self.owned.pop(id(claim), None)
        if self._suspect is not None and id(self._suspect) not in self.owned:
            self._suspect = None
            _suspect.release()
            self.start_over()
            self.wake()

    def _deliver(self, rows: list[Claimed], report: Report, now: float) -> None:
        """Give the newly claimed jobs to the threads. If some are prefetched, the threads are woken later."""
        number, offset, settle = report["claim"], now - report["now"], self._settle
        last = None
        for row in rows:
            claim = Claim(row, self.queue, number, offset, settle)
            self.owned[id(claim)] = claim
            if self.stopping or (row.crashes == 2 and not _suspect.acquire(blocking=False)):
                claim.hand_back()
                continue
            if row.crashes == 2:
                self._suspect = claim
            self._ready.put(last := claim)
        if last is not None and len(self.owned) > self.budget:
            self._prefetch.note_waiting(last, now)
        else:
            self._wake_threads()

    def _next_trip(self, report: Report, idle_until: float, now: float) -> float:
        """Return when the next trip is due. `idle_until` applies only if threads are free."""
        second_look = now + self._gap if self._gap < self._poll else inf
        due = min(second_look, self._prefetch.hand_back_at(), self._refused.next_try())
        self._gap = min(self._gap * 4, self._poll)
        if report["again"] is not None:
            due = min(due, now + max(report["again"], 0.0 if report["behind"] else 0.001))
        if self.stopping:
            return due
        if (
            len(self.owned) - len(self._refused) < self.budget - self.reserved
            and len(self._refused) < 2 * self.budget
        ):
            return min(due, idle_until)
        return due
