"""One run of a trial's job: where it crashes, and whether it keeps to the oracle's story."""

import asyncio
import threading
import time
from collections import Counter
from contextvars import Context

from dramatiq.middleware import Shutdown
from dramatiq.results import ResultFailure

import mainline_jobs
from mainline_jobs import step
from mainline_jobs.errors import StepError
from tests.steps.programs.library import current_call, describe
from tests.steps.programs.transactions import Transactions
from tests.steps.programs.trial import PLANS

_MOST_RUNS = 1000


class Killed(Shutdown):
    """Raised by whatever a run tries after its crash, so that it ends without leaving a trace."""


class Run:
    """The world that the library reports to."""

    api, ResultFailure = step, ResultFailure
    Cancelled = mainline_jobs.Cancelled

    def __init__(self, trial, driver, claim):
        self.trial, self.driver, self.story = trial, driver, trial.story
        self.claim = claim
        self.dead = self.refused = self.has_acted = False
        self.result = None
        self.seen = 0
        self.ran = set()
        self.latest = None
        self.passed = Counter()
        self.lock = threading.RLock()  # An async job's statements run in other threads.
        # Calls that failed, were rolled back or were given up. They are final once the job goes on.
        self.unsettled, self.abandoned, self.gone_on_from = set(), set(), {}
        # Calls that ran and whose endings are not stored, and whether another task's has been stored since.
        self.unstored, self.overtaken = set(), False
        self.transactions = Transactions(self)
        self.sleepers = []
        trial.runs += 1
        trial.log.append(f" run {trial.runs}, hour {trial.hour}, attempt {trial.failed_attempts + 1}")
        if trial.runs > _MOST_RUNS:
            trial.fail("it runs again and again")

    # Crashes.

    def point(self, side, what):
        """Crash here, if the plan says so and no earlier run has."""
        trial = self.trial
        with self.lock:
            self.check_alive()
            place = (trial.hour, trial.failed_attempts, self.seen, self.latest, side, what)
            self.passed[place] += 1
            sides, probability = PLANS[trial.plan]
            # A crash before a run has done anything would leave all as it was.
            self.has_acted |= side == "after"
            if self._is_out_of_order(side, what) or not self.has_acted:
                return
            if side in sides and (point := (place, self.passed[place])) not in trial.points:
                trial.points.add(point)
                if trial.random.random() < probability:
                    raise self.kill(f"{side} {what}")

    def _is_out_of_order(self, side, what):
        """See `Story.out_of_order`. The oracle cannot foresee which of two writes wins a race."""
        if (side, what) == ("after", "record_endings"):
            self.unstored -= self.unsettled
        racing = (side, what) == ("before", "record_step")
        self.overtaken = bool(self.unstored) and (self.overtaken or racing)
        return self.overtaken or self.seen in self.story.out_of_order

    def kill(self, where):
        with self.lock:
            if not self.dead:
                self.dead = True
                self.trial.crashes += 1
                self.trial.log.append(f"  crash {where}")
                self._wake()
                if self.trial.program.is_async and self.claim.job:
                    self.claim.job.shut_down()  # Or its other tasks would wait for what never comes.
        return Killed()

    def check_alive(self):
        if self.dead:
            raise Killed

    def fail(self, fault):
        self.trial.fail(fault)
        return self.kill("to end the trial")

    def suspended(self):
        self.trial.final |= self.unsettled - self.transactions.unwound

    # What the library reports.

    def reached(self, call):
        self.check_alive()
        if (call, self.seen) == self.story.cancelled_at and self.trial.cancel == "not yet":
            self.trial.cancel = "now"
            raise self.kill(f"before {call}, and a cancel")
        self.gone_on_from[call] = self.unsettled | self.abandoned

    def returned(self, call, value):
        self._ended(call, value)
        if (uncommitted := self.transactions.uncommitted) is None:
            self.trial.final.add(call)
        elif call in self.ran:
            uncommitted.append(call)
            self.unstored.add(call)

    def raised(self, call, error):
        if self.dead:
            return
        if isinstance(error, StepError):
            self.refused = True
            self.trial.log.append(f"  {call} is refused: {error}")
        elif isinstance(error, Exception | self.Cancelled):
            self._ended(call, ["raised", *describe(error)])
            self.unsettled.add(call)
            self.unstored |= {call} & self.ran
        else:
            self.transactions.unwind()
            if isinstance(error, asyncio.CancelledError):
                self.abandoned.add(call)

    def _ended(self, call, outcome):
        trial = self.trial
        self.check_alive()
        due = self.story.endings[self.seen] if self.seen < len(self.story.endings) else None
        if due is None or due[:2] != (call, outcome):
            raise self.fail(
                f"{call} gave {outcome}, where {f'{due[0]} gives {due[1]}' if due else 'no step ends'}"
            )
        self.seen += 1
        if self.seen > max(trial.furthest.values(), default=0):
            trial.log.append(f"  {call} gives {outcome}")
            if due[2] != trial.hour:
                raise self.fail(f"{call} ended in hour {trial.hour}, and should in hour {due[2]}")
        trial.furthest[trial.failed_attempts] = max(trial.furthest[trial.failed_attempts], self.seen)
        if outcome != ["raised", "Cancelled"]:  # That step never started.
            trial.final |= self.gone_on_from[call]
        self._wake()

    def start(self, call):
        self.check_alive()
        if call in self.trial.final:
            raise self.fail(f"{call} ran again after the job had gone on from it")
        if call not in self.story.reached or self.refused:
            raise self.fail(f"{call} ran, which it does not do without a replay")
        self.trial.final |= self.gone_on_from[call]

    def _try_of(self, call):
        now, tries = (self.trial.hour, self.trial.failed_attempts), self.trial.tries[call]
        return call, tries.index(now) if now in tries else len(tries)

    def perform(self, call):
        trial, (_, number) = self.trial, (key := self._try_of(call))
        self.point("before", f"the effect of {call}")
        if key not in self.story.effects or self.story.effects[key].hour != trial.hour:
            raise self.fail(f"{call} had try {number + 1} in hour {trial.hour}, which it should not")
        if trial.performed.get(key) == trial.crashes:
            raise self.fail(f"{call} ran twice with no crash between")
        trial.repeats += key in trial.performed
        trial.tries[call][number:] = [(trial.hour, trial.failed_attempts)]
        trial.performed[key] = trial.crashes
        trial.log.append(f"  {call} runs")
        self.ran.add(call)
        self.latest = call
        self._wake()
        self.point("after", f"the effect of {call}")
        return number

    async def gate(self, call):
        """Hold a step's function until its turn in the oracle's order, or for ever if it is given up."""
        effect = self.story.effects.get(self._try_of(call))
        while not (effect and effect.seen <= self.seen and effect.after in (None, *self.trial.performed)):
            await self._change(call)
        # The job first does all that follows from the last ending, as it does on the oracle's loop.
        loop = asyncio.get_running_loop()
        for _ in range(100):
            if not loop._ready:
                break
            await asyncio.sleep(0)

    async def _change(self, call):
        loop = asyncio.get_running_loop()
        self.sleepers.append(future := loop.create_future())
        # In an empty context, so that the product does not take it for one of the job's own timers.
        backstop = Context().run(
            loop.call_later, self.driver.patience, self.fail, f"it hangs while {call} runs"
        )
        try:
            self.check_alive()
            await future
            self.check_alive()
        finally:
            backstop.cancel()

    def _wake(self):
        while self.sleepers:
            future = self.sleepers.pop()
            future.get_loop().call_soon_threadsafe(lambda f=future: f.done() or f.set_result(None))

    def hang(self):
        self.start(call := current_call.get())
        deadline = time.monotonic() + self.driver.patience
        while time.monotonic() < deadline:
            time.sleep(0.001)
        raise self.fail(f"{call} was not stopped at its time limit")

    async def ahang(self):
        self.start(call := current_call.get())
        while True:
            await self._change(call)

    def read_unstorable(self, read):
        try:
            read()
        except StepError:
            self.refused = self.trial.read_unstorable = True
            raise

    def event(self, name):
        return f"{self.trial.id} {name}"

    def children(self, call, succeed, hours):
        return [
            self.driver.child.message(self.trial.id, f"child {n} of {call}", succeeds, hours * (n == 0))
            for n, succeeds in enumerate(succeed)
        ]
