"""The thread that makes a group's round trips: it writes outcomes and claims for the free threads."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import perf_counter

from mainline_jobs.errors import DatabaseError, DatabaseSilent, DatabaseUnavailable, MainlineError
from mainline_jobs.execution.claim import Claim
from mainline_jobs.model import Outcome
from mainline_jobs.sending.messages import clock
from mainline_jobs.store import Connection, claims, workers
from mainline_jobs.store.claims import Claimed, Report, Request
from mainline_jobs.worker.app import App
from mainline_jobs.worker.claiming.planner import Planner
from mainline_jobs.worker.claiming.prefetch import Prefetch
from mainline_jobs.worker.claiming.refused_outcomes import Refused
from mainline_jobs.worker.membership import Membership
from mainline_jobs.worker.outage import Outage
from mainline_jobs.worker.threads import Threads
from mainline_middleware import Job, safe_logger

logger = safe_logger("mainline_jobs.worker")

# After a notification, look again this soon and then ever more slowly: senders leave some out.
FIRST_LOOK = 0.005
_TIMEOUT = 10.0
# About the most that one round trip carries, unless a single outcome is larger.
_TRIP_BYTES = 4 * 2**20
# Held while this process runs a job that has been caught in two crashes, so that a third names the culprit.
_suspect = threading.Lock()


class Dispatcher:
    def __init__(
        self, app: App, queue: str, ready: SimpleQueue[Claim | None], threads: Threads | None
    ) -> None:
        self._app = app
        self._ready = ready
        self._threads = threads
        self.queue = queue
        self._declared = app.registry.declared(queue)
        self.budget = self._declared.budget
        self._budget_lock = threading.Lock()
        self.membership = Membership(app, self, max_budget=self.budget if threads is None else None)
        # Every claim whose outcome is not yet stored, by identity. Only this thread changes it.
        self.held: dict[int, Claim] = {}
        self.stopping = False
        self.finished = threading.Event()
        self.last_trip = perf_counter()
        self.error: str | None = None  # Why the last trip failed.
        self.reserved = 0  # How many of the budget's threads it must not claim for.
        self.due = float("inf")  # By when this thread comes round again, even in an outage.
        self._outbox: deque[tuple[Claim, Outcome]] = deque()
        self._sending: list[tuple[Claim, Outcome]] = []
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._rung = False
        self._planner = Planner(self._declared, app.kinds)
        self._refused = Refused(queue)
        self._prefetch = Prefetch()
        self._poll = self._gap = app.timings.poll.total_seconds()
        self._timeout = _TIMEOUT
        self._suspect: Claim | None = None
        self._said_stopping = False
        self._resending = False
        self._on_entry: Callable[[], None] | None = None

    def start(self, on_entry: Callable[[], None], on_exit: Callable[[], None]) -> None:
        """`on_entry` is called once, when the group has entered and published its schedules."""
        self._on_entry = on_entry
        name = f"{self.queue}-dispatcher"
        threading.Thread(target=self._run, args=[on_exit], name=name, daemon=True).start()

    def wake(self, look_back: bool = False) -> None:
        """There may be new jobs, or with `look_back` old ones."""
        if look_back:
            self._planner.start_over()
        self._gap = FIRST_LOOK
        self._ring()

    def running(self) -> list[Claim]:
        return [claim for claim in list(self.held.values()) if claim.started and not claim.settled]

    def stuck(self) -> list[Claim]:
        """Jobs that have been interrupted for their time limit, and run on."""
        limit = self._app.timings.stuck.total_seconds()
        return [claim for claim in self.running() if claim.overdue() > limit]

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
    def _may_claim_ahead(self) -> bool:
        """Only a group's own threads keep jobs that were claimed ahead within the budget."""
        if self.stopping or self.reserved or self._declared.fleet_limit is not None:
            return False
        return self._threads is not None

    def _settle(self, claim: Claim, outcome: Outcome) -> None:
        self._outbox.append((claim, outcome))
        self._ring()

    def flush(self, timeout: float) -> bool:
        deadline = perf_counter() + timeout
        while not self.finished.wait(0.005):
            # With nothing held, wait for the group to leave as well.
            if (claims := list(self.held.values())) and not any(claim.settled for claim in claims):
                break
            if perf_counter() > deadline:
                return False
        return True

    def _ring(self) -> None:
        if not self._rung:
            self._rung = True
            self._bell.put(None)

    def _wait(self, until: float) -> None:
        with suppress(Empty):
            self._bell.get(timeout=max(until - perf_counter(), 0))
        self._rung = True
        while not self._bell.empty():  # The trip answers every ring so far.
            self._bell.get()

    def _run(self, on_exit: Callable[[], None]) -> None:
        outage = Outage(f"{self.queue} cannot claim")
        while self.held or not self.stopping:
            self.due = perf_counter() + self._timeout + self._poll
            try:
                wake_at = self._trip()
                self.error = self._refused.error if len(self._refused) >= 2 * self.budget else None
                outage.end()
            except Exception as error:
                self.error = f"{type(error).__name__}: {error}"
                self.membership.disconnect()
                self._resending = True
                # A claim that outlasts its timeout would otherwise do so for ever.
                self._timeout = (
                    min(self._timeout * 1.5, 60) if isinstance(error, DatabaseSilent) else _TIMEOUT
                )
                time.sleep(outage.note(error))
                continue
            if self.held or not self.stopping:
                self._wait(wake_at)
        self._leave()
        on_exit()
        self.finished.set()

    def _leave(self) -> None:
        # If this fails, the others will find the group gone, holding nothing that it ran.
        with suppress(MainlineError):
            if self.membership.epoch:
                self.membership.connection = self.membership.connection or self._app.database.connect()
                workers.leave(self.membership.connection, self.membership.identity)
        self.membership.disconnect()

    def _trip(self) -> float:
        """One round trip. Returns the time by which the next is due."""
        self._rung = False
        connection = self.membership.connection or self._connect()
        self.membership.beat_if_late(connection)
        began = perf_counter()
        if self.stopping or self._prefetch.hand_back_at() <= began:
            self._hand_back_unstarted(began)
        if self.stopping and not self._said_stopping:
            workers.mark_stopping(connection, self.membership.identity)
            self._said_stopping = True

        if self._refused:
            connection = self._retry_refused(connection)

        batch = self._next_batch()
        request = self._request(batch, began)
        if self._planner.only_counting:
            batch = []
        outcomes = [outcome for _, outcome in batch]
        try:
            rows, report = claims.trip(connection, request, outcomes, self._timeout)
        except Exception as error:
            # A lost connection is seldom an outcome's doing, so they get a second try together.
            if self._resending or not isinstance(error, DatabaseUnavailable):
                for claim, outcome in batch:
                    self._refused.add(claim, outcome)
                del self._sending[: len(batch)]
                # The queue must not wait for one job's refusal. If it was not that, the next trip fails too.
                if batch and isinstance(error, DatabaseError) and connection.reusable:
                    return began
            raise
        now = perf_counter()
        if len(self._refused) < 2 * self.budget:
            self.last_trip = now
        self._timeout = _TIMEOUT
        if now - began < 0.5:
            clock.set(report["now"])

        del self._sending[: len(batch)]
        self._forget([claim for claim, _ in batch])
        for job in report["dropped"]:
            doubt = ", unless it was already stored before the reconnect" if self._resending else ""
            logger.warning("Dropped the late outcome of job %s%s: its claim no longer owns it.", job, doubt)
        self._resending = False
        if rows:
            self._deliver(rows, report, now)
        idle_until = self._planner.learn(request, rows, report, now)
        self._prefetch.note_trip(outcomes, self.budget, report["cut"], now)
        if not report["member"]:
            logger.warning("%s was taken for dead, and its jobs were rescued. It joins again.", self.queue)
            self.membership.disconnect()
            return now
        return now if self._sending else self._next_trip(report, idle_until, now)

    def _retry_refused(self, connection: Connection) -> Connection:
        """For a moment at most. Returns the connection to go on with."""
        until = perf_counter() + 0.02
        while self._refused.next_try() <= perf_counter() < until:
            if stored := self._refused.try_next(connection):
                self._forget([stored])
            elif not connection.reusable:
                self.membership.disconnect()
                return self._connect()
        return connection

    def _next_batch(self) -> list[tuple[Claim, Outcome]]:
        outbox = self._outbox
        self._sending += [outbox.popleft() for _ in range(len(outbox))]
        batch = self._sending[: self._prefetch.outcomes_per_trip(len(self._sending))]
        size = 0
        for n, (_, outcome) in enumerate(batch):
            large = outcome.result or outcome.followers or outcome.message or outcome.failure
            if large and (size := size + outcome.size) > _TRIP_BYTES:
                return batch[: max(n, 1)]
        return batch

    def _connect(self) -> Connection:
        held = [(claim.row.id, claim.number) for claim in self.held.values()]
        connection = self.membership.connect(self.budget, held)
        self._said_stopping = False
        current = claims.current(connection, [job for job, _ in held]) if held else set()
        for claim in self.held.values():
            if not claim.settled and (claim.row.id, claim.number) not in current:
                logger.warning("Interrupting %s: it was rescued, and may be running elsewhere.", claim)
                claim.interrupt(Job.shut_down)
        # Before the first claim, so that an operator's lower budget is never passed.
        self.membership.beat(connection)
        if self._on_entry is not None:
            self._on_entry()
            self._on_entry = None
        return connection

    def _request(self, batch: list[tuple[Claim, Outcome]], now: float) -> Request:
        # An outcome that is set aside takes no thread's place, unless so many are that all must be failing.
        gone = len(batch) + min(len(self._refused), self.budget)
        spare = 0 if self.stopping else self.budget - self.reserved - len(self.held) + gone
        free = max(spare, 0)
        ahead = self._prefetch.room(free - spare) if self._may_claim_ahead and self.held else 0
        me = (self.membership.id, self.membership.epoch, self.queue)
        # The next trip comes within one poll, whose pace may change a little meanwhile.
        horizon = 2 * self._poll * self._app.peers.pace
        bare = Request(*me, free, ahead, not _suspect.locked(), horizon=horizon)
        self._planner.note_ends((claim.row, outcome) for claim, outcome in batch)
        ending = {id(claim) for claim, _ in batch}
        staying = (claim.row for key, claim in self.held.items() if key not in ending)
        return self._planner.request(bare, staying, self.budget, now)

    def _forget(self, stored: list[Claim]) -> None:
        for claim in stored:
            self.held.pop(id(claim), None)
            claim.job = None  # It refers back, and a cycle would leave every job to the garbage collector.
        if self._suspect is not None and id(self._suspect) not in self.held:
            self._suspect = None
            _suspect.release()
            self.wake(look_back=True)

    def _deliver(self, rows: list[Claimed], report: Report, now: float) -> None:
        number, offset = report["claim"], now - report["now"]
        last = None
        for row in rows:
            claim = Claim(row, self.queue, number, offset, self._settle)
            self.held[id(claim)] = claim
            if self.stopping or (row.crashes == 2 and not _suspect.acquire(blocking=False)):
                claim.hand_back()
                continue
            if row.crashes == 2:
                self._suspect = claim
            self._ready.put(last := claim)
        if self._threads is not None:
            self._threads.wake()
        if last is not None and len(self.held) > self.budget:
            self._prefetch.note_waiting(last, now)

    def _hand_back_unstarted(self, now: float) -> None:
        self._prefetch.note_hand_back(now)
        with suppress(Empty):
            while claim := self._ready.get_nowait():
                claim.hand_back()

    def _next_trip(self, report: Report, idle_until: float, now: float) -> float:
        # Behind a pooler no notification comes.
        poll = self._poll * self._app.peers.pace / (1 if self.membership.session else 2)
        due = min(now + min(self._gap, poll), self._prefetch.hand_back_at(), self._refused.next_try())
        self._gap = min(self._gap * 4, poll)
        if report["again"] is not None:
            due = min(due, now + max(report["again"], 0.0 if report["behind"] else 0.001))
        if self.stopping:
            return due
        if (
            len(self.held) - len(self._refused) < self.budget - self.reserved
            and len(self._refused) < 2 * self.budget
        ):
            return min(due, idle_until)
        return due
