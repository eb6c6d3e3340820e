"""The sandbox's worker, which claims one job at a time and runs it in the test's thread."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import Context
from dataclasses import replace
from datetime import datetime, timedelta
from time import perf_counter
from typing import NamedTuple

from dramatiq.middleware import SkipMessage

from mainline_jobs.broker import Broker
from mainline_jobs.execution.claim import Claim
from mainline_jobs.kinds import Kind
from mainline_jobs.model import Ending, Outcome
from mainline_jobs.schedules import Schedule
from mainline_jobs.sending.shard_marks import marked_shard
from mainline_jobs.store import Connection, claims, sandbox, workers
from mainline_jobs.store.claims import Request
from mainline_jobs.store.ticks import DueSchedule
from mainline_jobs.worker.claiming.planner import Planner
from mainline_jobs.worker.upkeep.scheduler import send_ticks


class Run(NamedTuple):
    """One run of a job in a drain.

    Attributes:
        id: The job's id.
        kind: The job's kind.
        attempt: The attempt's number, from 1.
        ending: How it ended, such as `"done"`, `"retry"`, `"dead"` or `"cancelled"`. A snooze, or a wait in a
            step, is `"snoozed"`.
        error: What the job raised, or None.
    """

    id: str
    kind: str
    attempt: int
    ending: Ending
    error: BaseException | None


class InlineWorker:
    """Serves one drain. `missed` outlasts it, and has the first tick that each paused schedule missed."""

    def __init__(
        self, broker: Broker, connection: Connection, kinds: Mapping[str, Kind], missed: dict[str, datetime]
    ) -> None:
        self._missed = missed
        self._broker = broker
        self._connection = connection
        self._kinds = kinds
        self._has_limits = any(kind.rates for kind in kinds.values())
        self._planners: dict[str, Planner] = {}
        self._clock = 0.0
        self._me = workers.Identity("")
        self._epoch = 0

    @contextmanager
    def entered(self) -> Iterator[None]:
        routes = {name: kind.actor.queue_name for name, kind in self._broker.kinds.items()}
        self._epoch = workers.enter(self._connection, self._me, epoch=0, budget=1, routes=routes)
        try:
            yield
        finally:
            if self._connection.reusable:
                workers.leave(self._connection, self._me)

    def run_due(self) -> Iterator[Run]:
        """Run jobs until none is due, taking the queues in turn."""
        queues = list(self._broker.registry.queues)
        for planner in self._planners.values():
            planner.start_over()
        busy = True
        while busy:
            busy = sandbox.release(self._connection, queues)
            for queue in queues:
                if run := self._run_one(queue):
                    busy = True
                    yield run

    def next_wait(self) -> timedelta:
        return sandbox.next_wait(
            self._connection,
            list(self._broker.registry.queues),
            {name: kind.rates for name, kind in self._kinds.items()},
        )

    def advance(self, now: datetime, span: timedelta) -> datetime:
        """Skip through `span`, or to the first tick within it, and return that moment."""
        connection = self._connection
        schedules = sandbox.schedules(connection, self._kinds)
        # A tick that waited for the last one to end goes before time moves on.
        if self.catch_up(now) or [
            row for row, tick_waits, _ in schedules if tick_waits and self._tick(row, now)
        ]:
            return now
        ticks = [(*one, Schedule(**one.schedule.spec).after(now)) for one in schedules]
        then = min([now + span, *(tick for *_, tick in ticks)])
        sandbox.skip(connection, then - now)
        for row, tick_waits, paused, tick in ticks:
            if tick == then and paused:
                self._missed.setdefault(row.name, tick)
            elif tick == then and not tick_waits:
                self._tick(sandbox.set_next_tick(connection, row, tick), tick)
        return then

    def catch_up(self, now: datetime) -> bool:
        """Send what resumed schedules missed, and return whether there was anything."""
        if not self._missed:
            return False
        sent = False
        for row, _, paused in sandbox.schedules(self._connection, self._kinds):
            if row.set_at and not paused and (since := self._missed.pop(row.name, None)):
                # Its timing may have been changed in the pause.
                first = Schedule(**row.spec).after(since - timedelta.resolution)
                if first <= now and row.spec["catch_up"] != "none":
                    sent |= self._tick(sandbox.set_next_tick(self._connection, row, first), now)
        return sent

    def _tick(self, schedule: DueSchedule, now: datetime) -> bool:
        jobs = send_ticks(self._connection, [schedule], self._broker.tick_job, now, watched_since=now)
        sandbox.make_due(self._connection, [job.id for job in jobs])
        return bool(jobs)

    def _execute(self, claim: Claim) -> Outcome:
        """Run a job with its own shard as the current one, since the sandbox holds every shard's jobs."""
        shard = marked_shard(claim.row.message) if self._broker.shards.databases else None
        with self._broker.shard(shard) if shard else nullcontext():
            return self._broker.executor.run(claim)

    def _run_one(self, queue: str) -> Run | None:
        me = (self._me.id, self._epoch, queue)
        if queue not in self._planners:
            # Jobs run one at a time, which is within any limit on running jobs.
            declared = replace(self._broker.registry.queues[queue], fleet_limit=None, tenant_limit=None)
            self._planners[queue] = Planner(declared, self._kinds)
        planner = self._planners[queue]
        # Move the planner's clock far enough that every periodic search is due. Jobs then run in the same
        # order each time.
        now = self._clock = self._clock + 1000
        seen: list[object] = []
        while True:
            if self._has_limits:
                sandbox.drop_margins(self._connection)
            request = planner.request(Request(*me, free=1), (), 1, now)
            rows, report = claims.trip(self._connection, request)
            if looked := report["look"]:
                # Inside a test's transaction, every search reports the same jobs as new arrivals. The planner
                # would then retry for ever a job whose cost does not fit its limit.
                looked["arrivals"] = [one for one in looked["arrivals"] if one not in seen]
                seen += looked["arrivals"]
            due = planner.learn(request, rows, report, now)
            if rows:
                break
            if due > now:
                return None

        def store(claim: Claim, outcome: Outcome) -> None:
            claims.trip(self._connection, Request(*me), [outcome])

        [row] = rows
        claim = Claim(row, queue, report["claim"], perf_counter() - report["now"], store)
        # As in a worker's thread, the job sees none of the test's context, such as its `broker.using`.
        claim.settle(outcome := Context().run(self._execute, claim))
        # A skip is how the chain passes on a snooze or a cancellation, and is no error of the job's.
        raised = None if isinstance(claim.error, SkipMessage) else claim.error
        return Run(
            row.id,
            self._kinds[row.kind].name,
            row.attempt,
            outcome.ending,
            raised if claim.fault is None else claim.fault,
        )
