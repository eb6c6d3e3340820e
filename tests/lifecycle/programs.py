"""The jobs. Each follows a script that came in its arguments, and tells a `stage` what it does.

The stage is the simulation or the chaos run. It has:

    pause()                   lets anything else happen
    first_time(what)          whether the running job has never asked this before
    note(event, *details)     records what the job did or saw
    transaction()             a context that gives a connection, and commits unless there is an error
    message(order, caller)    the message for a child
"""

import asyncio
from contextlib import contextmanager, suppress
from datetime import timedelta

from dramatiq.results import ResultFailure

from mainline_jobs import Cancelled, Snooze, current_job, step

SIGNALS = ("go", "stop")
EVENTS = ("dawn", "dusk")
ACTIONS = ("hold", "fail", "die", "snooze")
STEPS = ("run", "flaky", "write", "sleep", "wait", "wait_any", "event", "call", "race")


class Passing(Exception):
    """The job is retried."""


class Fatal(Exception):
    """The job is dead, until an operator retries it."""


def perform(stage, label, script):
    stage.note("began", label)
    try:
        for number, (action, *arguments) in enumerate(script):
            getattr(_Actions(stage, f"{action}-{number}"), action)(*arguments)
    except Cancelled:
        if ["undo"] in script:
            stage.note("compensating")
            step.run("undo", _effect, stage, "undo")
            _Actions(stage, "undo-sleep").sleep(0.5)
        raise
    stage.note("finished")
    return label


async def perform_async(stage, label, script):
    """A script of one race: a call, a signal and a sleep side by side, of which the first to end wins."""
    [(_, orders, signal, seconds)] = script
    stage.note("began", label)
    waits = {
        "call": step.acall("race-call", _messages(stage, orders), return_exceptions=True),
        "signal": step.await_for(signal),
        "sleep": step.asleep("race-sleep", timedelta(seconds=seconds)),
    }
    tasks = {asyncio.ensure_future(wait): name for name, wait in waits.items()}
    with _waiting(stage, "race", seconds, signals=[signal], children=_labels(orders)):
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    results = {tasks[task]: task.result() for task in done}  # This raises a step's Cancelled.
    if "signal" in results:
        stage.note("took", "race", signal, results["signal"])
    stage.note("saw", "race", sorted(results))
    await step.asleep("afterwards", timedelta(seconds=0.2))
    stage.note("finished")
    return label


class _Actions:
    def __init__(self, stage, name):
        self._stage = stage
        self._name = name

    def hold(self):
        self._stage.pause()

    def undo(self):
        """`perform` looks for this."""

    def fail(self):
        if self._stage.first_time(self._name):
            raise Passing

    def die(self):
        if self._stage.first_time(self._name):
            raise Fatal

    def snooze(self, seconds):
        if self._stage.first_time(self._name):
            raise Snooze(timedelta(seconds=seconds))

    def run(self):
        self._stage.note("stepping")
        self._stage.note("saw", self._name, step.run(self._name, _effect, self._stage, self._name))

    def flaky(self):
        self._stage.note("stepping")
        retried = step.with_options(max_retries=2, min_backoff=500, max_backoff=1000)
        self._stage.note("saw", self._name, retried.run(self._name, _fail_once, self._stage, self._name))

    def write(self):
        self._stage.note("stepping")
        with self._stage.transaction() as connection:
            step.run(self._name, _write, connection, self._name)
            self._stage.pause()
        self._stage.note("wrote", self._name)

    def sleep(self, seconds):
        with _waiting(self._stage, self._name, seconds):
            step.sleep(self._name, timedelta(seconds=seconds))
        self._stage.note("timed_out", self._name)

    def wait(self, signal, seconds):
        self._wait([signal], seconds, lambda timeout: (signal, step.wait_for(signal, timeout=timeout)))

    def wait_any(self, seconds):
        self._wait(
            SIGNALS, seconds, lambda timeout: step.wait_for_any(self._name, list(SIGNALS), timeout=timeout)
        )

    def _wait(self, signals, seconds, wait):
        taken = None
        with _waiting(self._stage, self._name, seconds, signals=signals), suppress(TimeoutError):
            taken = wait(seconds and timedelta(seconds=seconds))
        self._stage.note("saw", self._name, taken and list(taken))
        self._stage.note(*(("took", self._name, *taken) if taken else ("timed_out", self._name)))

    def event(self, event, seconds):
        payload = None
        with _waiting(self._stage, self._name, seconds, event=event), suppress(TimeoutError):
            payload = step.wait_for_event(event, timeout=seconds and timedelta(seconds=seconds))
        self._stage.note("saw", self._name, payload)
        self._stage.note(*(("heard", event, payload) if payload else ("timed_out", self._name)))

    def call(self, orders, tolerant):
        with _waiting(self._stage, self._name, None, children=_labels(orders)):
            results = step.call(self._name, _messages(self._stage, orders), return_exceptions=tolerant)
        results = [None if isinstance(result, ResultFailure) else result for result in results]
        self._stage.note("saw", self._name, results)
        self._stage.note("called", _labels(orders), results)


@contextmanager
def _waiting(stage, name, seconds, signals=(), event=None, children=()):
    """A wait that suspends the job never gets to its end, so the stage is left knowing what it waits for."""
    stage.note("stepping")
    stage.note("waiting", name, seconds, list(signals), event, list(children))
    yield
    stage.note("waited")


def _labels(orders):
    return [order["label"] for order in orders]


def _messages(stage, orders):
    return [stage.message(order, current_job().id) for order in orders]


def _effect(stage, name):
    """Its value differs each time, so that a second run of a stored step shows."""
    value = stage.note("effect", name)
    stage.pause()
    return value


def _fail_once(stage, name):
    if stage.first_time(name):
        raise Passing
    return _effect(stage, name)


def _write(connection, name):
    with connection.cursor() as cursor:
        cursor.execute("INSERT INTO written VALUES (%s, %s)", (current_job().id, name))
