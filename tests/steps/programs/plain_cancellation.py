"""Which of the oracle's steps raise Cancelled.

First it is every step that the job waits in, but for clean-up, or else its next such step. Then it is the
next one of each other task, unless the error has reached that task through what it was awaiting.
"""

import asyncio

from tests.steps.programs.plain_steps import Cancelled

# These raise what their tasks raise.
_PASSING_ON = ("TaskGroup.__aexit__", "wait_for", "as_completed.<locals>._wait_for_one")


class PlainCancellation:
    def __init__(self, program, loop):
        self.program, self.loop = program, loop
        self.requested = self.due = False
        self.calls = []  # Those that are to raise it, in order.
        self.others = None  # The tasks that have not had it, with what each was awaiting.

    def request(self):
        self.due |= not self.requested
        self.requested = True

    def reach(self, call, listens):
        """Whether this call, which `listens` if it waits for a signal or an event, is to raise it."""
        if self.program.cleans_up_at(call.line) and not listens:
            return False
        if self.others and (task := asyncio.current_task()) in self.others:
            awaited = self.others.pop(task)
            if not (awaited and awaited.done() and not awaited.cancelled() and _is_it(awaited.exception())):
                self.calls.append(call)
        return self.due or call in self.calls

    def next_of(self, waits):
        """The wait that raises it now, if any. They are in the order in which the job reached them."""
        if self.due:
            cleans_up = self.program.cleans_up_at
            self.calls = [w.call for w in waits if w.signals or w.event or not cleans_up(w.call.line)]
            self.due = not self.calls
        return next((wait for call in self.calls for wait in waits if wait.call == call), None)

    def raised(self):
        if self.others is None:
            tasks = asyncio.all_tasks(self.loop)
            self.others = {task: task._fut_waiter for task in tasks if not _passes_on(task.get_coro())}
        if self.others:
            self.others.pop(asyncio.current_task(), None)


def _is_it(error):
    return isinstance(error, Cancelled) or (
        isinstance(error, BaseExceptionGroup) and error.subgroup(Cancelled)
    )


def _passes_on(coroutine):
    name = getattr(coroutine, "__qualname__", None)
    return name is not None and (name in _PASSING_ON or _passes_on(getattr(coroutine, "cr_await", None)))
