"""What a program does when nothing is replayed. It runs in memory on a clock of its own, without the product.

Whenever the program can only wait, the oracle chooses what happens next, and notes it for the trials to
repeat. A failure that ends an attempt is not replayed either: the program runs afresh, and that step goes
straight to its next try.
"""

import asyncio
from collections import defaultdict
from contextlib import suppress
from random import Random
from types import SimpleNamespace
from typing import NamedTuple

from psycopg.errors import SerializationFailure

from tests.steps.programs.generator import EVENTS, SIGNALS
from tests.steps.programs.library import ATTEMPTS, Call, Mistake, current_call, describe, load
from tests.steps.programs.plain_cancellation import PlainCancellation
from tests.steps.programs.plain_steps import Cancelled, PlainSteps, Refused, ResultFailure
from tests.steps.programs.plain_transactions import PlainTransactions
from tests.steps.programs.story import Effect, Story, Undetermined

_MOST_STEPS = 16


def foresee(program):
    """The story of each attempt that differs from the one before. Raises Undetermined."""
    stories, spent = [], set()
    while len(stories) < ATTEMPTS:
        oracle = Oracle(program, spent)
        stories.append(oracle.tell())
        if oracle.story.last or not oracle.unsettled:
            break
        spent = spent | oracle.unsettled
    return stories


class _Loop(asyncio.BaseEventLoop):
    """It calls `idle` where another loop would block."""

    def __init__(self, idle):
        super().__init__()
        self.now = 0.0
        self._selector = SimpleNamespace(select=lambda timeout: timeout == 0 or idle())

    def time(self):
        return self.now

    def timers(self):
        return sorted(timer.when() for timer in self._scheduled if not timer.cancelled())

    def _process_events(self, events):
        pass


class _Wait(NamedTuple):
    future: asyncio.Future
    signals: tuple
    event: str | None
    at_once: bool
    call: Call


class Oracle:
    Cancelled, ResultFailure = Cancelled, ResultFailure

    def __init__(self, program, spent):
        self.program = program
        self.spent = spent  # The tries that earlier attempts made and did not go on from.
        self.random = Random(program.seed)
        self.api = PlainSteps(self)
        self.transactions = PlainTransactions(self)
        self.loop = _Loop(self._idle)
        self.story = Story()
        self.stopped = None
        self.cancellation = PlainCancellation(program, self.loop)
        self.waits, self.gates = [], {}
        self.signals, self.events = [], {}
        sendable = [*(("signal", name) for name in SIGNALS), *(("event", name) for name in EVENTS)]
        self.expected = [(action, name) for action, name in sendable if repr(name) in program.source]
        self.tries = defaultdict(int)
        self.latest = None
        # What the job has not gone on from: tries that failed or were rolled back, and their errors.
        self.unsettled, self.unsettled_errors, self.final_errors = set(), [], []
        self.quiet = True  # Whether every step that was reached has returned or been gone on from.
        self.unstored = False  # A step has raised since the job last went on.
        self.out_of_order = self.just_reordered = False
        self.overtaken = False  # Another step has ended since one of the unsettled tries.

    @property
    def hour(self):
        return int(self.loop.now // 3600)

    def tell(self):
        for action, name in self.expected:
            if self.random.random() < 0.2:
                self._send(action, name)
        job, error = load(self.program, self), None
        try:
            self.story.result = self.loop.run_until_complete(job()) if self.program.is_async else job()
        except BaseException as raised:
            error = raised
        if tasks := asyncio.all_tasks(self.loop):
            self.stopped = self.stop(Undetermined("tasks outlive the job"))
            self.loop.run_until_complete(asyncio.wait(tasks))
        self.loop.close()
        self.story.hours = self.hour
        if isinstance(self.stopped, Undetermined):
            raise self.stopped
        if self.stopped or error:
            self._judge(self.stopped or error)
        return self.story

    def _judge(self, error):
        story, leaves = self.story, _leaves(error)
        story.state, story.result = "dead", {type(error).__name__}
        if isinstance(error, Refused):
            story.result = {"StepError"}
        elif all(isinstance(leaf, Cancelled) for leaf in leaves):
            story.state, story.result = "cancelled", None
        elif not isinstance(error, Exception) or isinstance(error, NameError):
            raise Undetermined(f"it ends with {error!r}")
        elif final := [cause for cause in _causes(error) if cause in self.final_errors]:
            if isinstance(final[0], SerializationFailure):
                # A replay forces the failure of a commit, which is refused if the job lets it out.
                story.result.add("StepError")
                story.last = False
        else:
            story.last = False
            passing = all(
                leaf in self.unsettled_errors
                or (isinstance(leaf, Mistake) and not (leaf.__cause__ or self.cancellation.due))
                for leaf in leaves
            )
            if self.unsettled and (self.overtaken or not passing):
                raise Undetermined("it is open whether the job went on from a failure")

    def stop(self, reason):
        """From now on every step raises `reason`, whatever the program catches."""
        self.stopped = self.stopped or reason
        for future in (*(wait.future for wait in self.waits), *self.gates.values()):
            if not future.done():
                future.set_exception(self.stopped)
        return self.stopped

    # What the library reports.

    def reached(self, call):
        if len(self.story.reached) >= _MOST_STEPS:
            self.stop(Undetermined("it is too long"))
        if self.stopped:
            raise self.stopped
        self.story.reached.append(call)
        alone = len(asyncio.all_tasks(self.loop)) <= 1 and not self.transactions.open
        between_steps = alone and self.quiet and not self.unsettled and self.story.endings
        self._go_on()
        if between_steps and not self.cancellation.requested and self._cancels(0.06):
            self.story.cancelled_at = (call, len(self.story.endings))
            self.cancellation.request()

    def returned(self, call, value):
        self._ended(call, value, stored=True)

    def raised(self, call, error):
        self.quiet = False
        if isinstance(error, Cancelled):
            self.cancellation.raised()
        if isinstance(error, Exception | Cancelled):
            self._ended(
                call, ["raised", *describe(error)], stored=isinstance(error, TimeoutError | ResultFailure)
            )
        # A step that was given up has an ending too, which is stored only when the job goes on from it.
        self.unstored = True

    def _ended(self, call, outcome, stored):
        endings = self.story.endings
        self.overtaken |= any(other != call for other, _ in self.unsettled)
        self.out_of_order |= stored and (
            self.unstored or self.overtaken or self.transactions.uncommitted_elsewhere
        )
        # A step that was reached at the last ending may not have started, and so stored anything, by this
        # one.
        self.just_reordered = self.out_of_order or (self.just_reordered and not stored)
        if self.just_reordered:
            self.story.out_of_order |= {len(endings), len(endings) + 1}
        endings.append((call, outcome, self.hour))

    def _go_on(self):
        self.final_errors += self.unsettled_errors
        self.unsettled, self.unsettled_errors = set(), []
        self.quiet, self.overtaken, self.unstored = True, False, False
        self.out_of_order &= any(self.transactions.open.values())

    def start(self, call):
        pass

    async def gate(self, call):
        self.gates[call] = self.loop.create_future()
        try:
            await self.gates[call]
        finally:
            del self.gates[call]

    def perform(self, call, again=False):
        while (call, self.tries[call]) in self.spent:
            self.tries[call] += 1
        effect = Effect(self.hour, 0 if again else len(self.story.endings), self.latest)
        self.latest = (call, self.tries[call])
        self.story.effects[self.latest] = effect
        self.tries[call] += 1
        return self.latest[1]

    def hang(self):
        raise TimeoutError

    async def ahang(self):
        await self.loop.create_future()

    def read_unstorable(self, read):
        read()

    def event(self, name):
        return name

    def children(self, call, succeed, hours):
        duration = SimpleNamespace(total_seconds=lambda: hours * 3600)
        return [
            SimpleNamespace(name=f"child {n} of {call}", succeeds=succeeds, duration=duration)
            for n, succeeds in enumerate(succeed)
        ]

    # Waits.

    async def wait(self, duration, signals=(), event=None, at_once=False):
        """Returns the name and payload of what came, or None once the time is up."""
        if signals or event:
            self.cancellation.reach(current_call.get(), listens=True)
        self.waits.append(
            wait := _Wait(self.loop.create_future(), signals, event, at_once, current_call.get())
        )
        timer = duration and self.loop.call_later(duration.total_seconds(), wait.future.set_result, None)
        try:
            return await wait.future
        except asyncio.CancelledError:
            if self._arrival(wait):
                self.stop(Undetermined("a wait is given up just as it ends"))
            raise
        finally:
            self.waits.remove(wait)
            if timer:
                timer.cancel()

    async def heed_cancel(self):
        """Before a step that waits for no signal or event."""
        if self.cancellation.reach(current_call.get(), listens=False):
            await self.wait(None)

    def _arrival(self, wait):
        if wait.at_once:
            return "nothing", None
        if wait.event in self.events:
            return wait.event, self.events[wait.event]
        return next((signal for signal in self.signals if signal[0] in wait.signals), None)

    def _idle(self):
        """Exactly one thing happens, and the program does all that it can before the next."""
        ready = [wait for wait in self.waits if self._arrival(wait)]
        timers = self.loop.timers()
        in_order = sorted(self.waits, key=lambda wait: self.story.reached.index(wait.call))
        was_due = self.cancellation.due
        if told := self.cancellation.next_of(in_order):
            told.future.set_exception(Cancelled())
            if was_due and self.gates:
                self.stop(Undetermined("a step runs as the job is told that it is cancelled"))
        elif len(ready) > 1:
            self.stop(Undetermined("two waits end together"))
        elif ready:
            ready[0].future.set_result(arrival := self._arrival(ready[0]))
            with suppress(ValueError):
                self.signals.remove(arrival)
        elif self.gates:
            self.gates[self.random.choice(sorted(self.gates))].set_result(None)
        elif timers and timers[0] // 3600 == self.hour:
            self.loop.now = timers[0]
        elif any(self.transactions.open.values()):
            self.stop(Refused())
        else:
            self._go_on()
            self._pass_an_hour([when for when in timers if when // 3600 == self.hour + 1], bool(timers))

    def _pass_an_hour(self, due, will_wake):
        self.loop.now = due[0] if due else (self.hour + 1) * 3600.0
        wanted = sorted({("signal", name) for wait in self.waits for name in wait.signals})
        wanted += sorted({("event", wait.event) for wait in self.waits if wait.event})
        if len(due) > 1:
            self.loop.now = 0.0
            self.stop(Undetermined("two timers are due together"))
        elif due:
            return
        elif self._cancels(0.05 if self.cancellation.requested else 0.3):
            self.story.moves.append((self.hour, "cancel", None, None))
            self.cancellation.request()
        elif wanted and self.random.random() < (0.4 if will_wake else 0.9):
            self._send(*self.random.choice(wanted))
        elif self.random.random() < 0.05:
            self._send(*self.random.choice([("signal", "other"), *self.expected]))

    def _cancels(self, probability):
        return self.program.may_be_cancelled and self.random.random() < probability

    def _send(self, action, name):
        payload = self.random.choice([None, len(self.story.moves), {"move": len(self.story.moves)}])
        self.story.moves.append((self.hour, action, name, payload))
        if action == "signal":
            self.signals.append((name, payload))
        else:
            self.events.setdefault(name, payload)


def _leaves(error):
    if isinstance(error, BaseExceptionGroup):
        return [leaf for one in error.exceptions for leaf in _leaves(one)]
    return [error]


def _causes(error):
    return [error, *_causes(error.__cause__)] if error else []
