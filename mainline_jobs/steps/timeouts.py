"""The timeouts that an async job sets with asyncio, treated as steps.

A timeout becomes a step once it is pending at the same time as another step. It then fires in its turn among
the steps' endings, so a replay does not wait for it again. Its deadline is stored if the job is suspended.
"""

import asyncio
from datetime import timedelta

from mainline_jobs.schedules import LONGEST
from mainline_jobs.steps.journal import Journal
from mainline_jobs.steps.live_step import LiveStep
from mainline_jobs.steps.open_waits import OpenWaits
from mainline_jobs.steps.turns import Turn, Turns
from mainline_jobs.steps.waiting import WaitSpec
from mainline_middleware.tasks import JobTasks, Timer


class Timeouts:
    def __init__(self, journal: Journal, tasks: JobTasks, turns: Turns, waits: OpenWaits) -> None:
        self._journal = journal
        self._tasks = tasks
        self._turns = turns
        self._waits = waits
        self.steps: dict[Timer, LiveStep] = {}
        self.expired: list[Timer] = []  # The timers whose time has come in this process.
        self.final = False  # Whether the job is reacting to a timeout that is stored.

    def adopt(self) -> None:
        """Make a step of each timer that the job has set since the last call."""
        new = [timer for timer in self._tasks.new_timers.values() if timer.pending]
        self._tasks.new_timers.clear()
        for timer in new:
            self.steps[timer] = step = self._journal.reach(self._journal.number("timer", timer.name))
            if step.ended:
                self._fire_in(self._turns.add(step, step.ended.position), timer, stored=True)
            elif step.stored:
                self._wait_for(timer, step)

    def queue_expired(self) -> None:
        """Give each expired timer a turn, unless a stored deadline or ending decides when it fires."""
        for timer in self.expired:
            if (step := self.steps.get(timer)) is None:
                timer.fire()
            elif step.stored is None and step not in self._waits.by_step:
                self._fire_in(self._turns.add(step, next(self._journal.order)), timer, stored=False)
        self.expired.clear()

    def update_waits(self, *, suspending: bool) -> None:
        """Stop waiting for cancelled timers. Before a suspension, store a wait for each of the rest."""
        for timer, step in list(self.steps.items()):
            if not timer.pending:
                self._waits.remove(self.steps.pop(timer))
            elif suspending and step not in self._waits.by_step and step.ended is None:
                self._wait_for(timer, step)

    def _wait_for(self, timer: Timer, step: LiveStep) -> None:
        left = timer.handle.when() - asyncio.get_running_loop().time()
        over = self._waits.add(step, WaitSpec(timedelta(seconds=min(max(left, 0), LONGEST.total_seconds()))))
        over.add_done_callback(lambda _: self._fire_in(over.result()[1], timer, stored=True))

    def _fire_in(self, turn: Turn, timer: Timer, *, stored: bool) -> None:
        def fire(_: object) -> None:
            if timer.pending:
                if not stored:
                    self._journal.add_pending(turn.step, "done", position=turn.position)
                self.final, self._journal.has_timed_out = stored, True
                timer.fire()

        turn.ready = True
        turn.future.add_done_callback(fire)
