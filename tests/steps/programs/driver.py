"""Runs many trials on one database: a worker with no threads, whose clock moves an hour at a time."""

import asyncio
import re
from collections import defaultdict
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar
from time import perf_counter
from unittest import mock

import psycopg

from mainline_jobs import Broker, Registry, actor, current_job, step
from mainline_jobs.errors import DatabaseError
from mainline_jobs.execution.claim import Claim
from mainline_jobs.model import Outcome
from mainline_jobs.store import Connection, claims, sandbox, workers
from mainline_jobs.testing import open_sandbox
from mainline_middleware.loop import shared_loop
from tests.steps.programs.library import ATTEMPTS, HOUR, Mistake, load
from tests.steps.programs.run import Killed, Run
from tests.steps.programs.transactions import PromptConnection

_KINDS = ("blocking", "awaited", "child")
_AT_ONCE = 500
_current_run = ContextVar("current_run", default=None)
_ROUTINE = re.compile(r"dramatiq\.(\w+)\(")


@contextmanager
def open_driver(url, patience=60.0):
    """`patience` is the backstop, in seconds, for a run that hangs."""
    broker = Broker(url, registry=Registry())
    driver = Driver(broker, url, patience)
    try:
        with (
            open_sandbox(broker, url),
            mock.patch.object(Connection, "query", _with_crashes(Connection.query)),
            # Most programs fail on purpose, and nobody reads their tracebacks.
            mock.patch("traceback.format_exception", _no_traceback),
            broker.database.connect() as driver.own,
            psycopg.connect(url) as driver.connection,
        ):
            driver.own.query("CREATE TABLE IF NOT EXISTS written (job text, call text)")
            driver.async_connections += [_on_the_loop(PromptConnection.connect(url)) for _ in range(5)]
            yield driver
    finally:
        for connection in driver.async_connections:
            _on_the_loop(connection.close())
        broker.close()


def _no_traceback(*args, **kwargs):
    return []


def _on_the_loop(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, shared_loop()).result()


def _with_crashes(query):
    """Every routine that a run calls is a point to crash at, and a run that has crashed reaches nothing."""

    def crashing(connection, sql, *args, **kwargs):
        if (run := _current_run.get()) is None:
            return query(connection, sql, *args, **kwargs)
        try:
            run.check_alive()
            if not (routine := _ROUTINE.search(sql)):
                return query(connection, sql, *args, **kwargs)
            run.point("before", routine[1])
            rows = query(connection, sql, *args, **kwargs)
            run.point("after", routine[1])
            return rows
        except Killed:
            # The error that ends a run soonest, with no traceback to format.
            raise DatabaseError(f"this claim no longer owns job {run.trial.id}") from None

    return crashing


class Driver:
    def __init__(self, broker, url, patience):
        self.broker, self.url, self.patience = broker, url, patience
        self.own = self.connection = None
        self.async_connections = []
        self.trials = {}

        def blocking():
            run = _current_run.get()
            run.result = load(run.trial.program, run)()

        async def awaited():
            run = _current_run.get()
            run.result = await load(run.trial.program, run)()

        def child(parent, name, succeeds, hours):
            self.ran_children[parent, name].add(current_job().id)
            if hours:
                step.sleep("work", hours * HOUR)
            if not succeeds:
                raise Mistake
            return name

        broker.registry.add_queue("programs", budget=_AT_ONCE)
        for kind in _KINDS:
            broker.registry.add_kind(kind, queue="programs")
        options = {"broker": broker, "max_retries": ATTEMPTS - 1, "time_limit": patience * 2000}
        self.blocking, self.awaited = actor(blocking, **options), actor(awaited, **options)
        self.child = actor(child, broker=broker, max_retries=0)
        self.ran_children = defaultdict(set)

    def run(self, trials):
        """Take each trial to its end, and leave in it any fault that was found."""
        self._begin(trials)
        for hour in range(max(trial.stories[-1].hours for trial in trials) + 1):
            if hour:
                sandbox.skip(self.own, HOUR)
            for trial in trials:
                trial.hour = hour
                for when, *move in trial.stories[-1].moves:
                    if when == hour and not (trial.ending or trial.fault):
                        self._move(trial, *move)
            self._drain()
        states = dict(self.own.query("SELECT id::text, state FROM dramatiq.job"))
        rows = dict(self.own.query("SELECT job, array_agg(call) FROM written GROUP BY job"))
        for (parent, name), jobs in self.ran_children.items():
            self.trials[parent].children[name] = len(jobs)
        for trial in trials:
            trial.check_the_end(states[trial.id], rows.get(trial.id, []))
        workers.leave(self.own, self.me)

    def _begin(self, trials):
        if self.trials:
            sandbox.take(self.broker.database)
            self.own.query("TRUNCATE written")
            self.own.query_alone("VACUUM dramatiq.queue, dramatiq.step, dramatiq.changed_parent")
        self.ran_children.clear()
        messages = [(self.awaited if trial.program.is_async else self.blocking).message() for trial in trials]
        self.broker.enqueue_many(messages)
        self.trials = {message.message_id: trial for message, trial in zip(messages, trials, strict=True)}
        for id, trial in self.trials.items():
            trial.id = id
        self.me = workers.Identity("programs")
        routes = dict.fromkeys(_KINDS, "programs")
        self.epoch = workers.enter(self.own, self.me, epoch=0, budget=_AT_ONCE, routes=routes)

    def _move(self, trial, action, name=None, payload=None):
        trial.log.append(f" {action} {name or ''}")
        if action == "signal":
            self.broker.signal(trial.id, name, payload)
        elif action == "event":
            self.broker.set_event(f"{trial.id} {name}", payload)
        else:
            self.broker.control.cancel(trial.id)

    def _drain(self):
        nothing = claims.Request(self.me.id, self.epoch, "programs")
        lanes = len(_KINDS)
        request = nothing._replace(
            free=_AT_ONCE,
            kinds=_KINDS,
            priorities=[0] * lanes,
            tenants=[""] * lanes,
            heads=[claims.BEGINNING] * lanes,
            quotas=[_AT_ONCE] * lanes,
        )
        busy = True
        while busy:
            busy = sandbox.release(self.own, ["programs"])
            rows, report = claims.trip(self.own, request, timeout=self.patience + 60)
            if not rows:
                continue
            busy = True
            clock = perf_counter() - report["now"]
            outcomes = [self._run(Claim(row, "programs", report["claim"], clock, None)) for row in rows]
            claims.trip(self.own, nothing, outcomes, timeout=self.patience + 60)
            # So many crashes would mark any job as poison.
            self.own.query("UPDATE dramatiq.queue SET crashes = 0 WHERE crashes > 0")
            for trial in self.trials.values():
                if trial.cancel == "now":
                    trial.cancel = "done"
                    self._move(trial, "cancel")

    def _run(self, claim):
        if (trial := self.trials.get(claim.row.id)) is None:
            return Context().run(self.broker.executor.run, claim)
        run, context = Run(trial, self, claim), Context()
        if trial.ending:
            trial.fail("it ran after it had ended")
        if not trial.fault:
            context.run(_current_run.set, run)
            outcome = context.run(self.broker.executor.run, claim)
            with suppress(Killed):
                run.point("before", "the outcome")
        crashed, run.dead = run.dead, True
        if trial.fault:
            return Outcome(claim.row.id, claim.number, "dead")
        if crashed:
            return Outcome(claim.row.id, claim.number, "crashed")
        failure = outcome.failure
        trial.log.append(f"  {outcome.ending}" + (f": {failure.type}: {failure.message}" if failure else ""))
        if outcome.ending == "snoozed":
            run.suspended()
        elif outcome.ending == "retry":
            trial.failed_attempts += 1
            return outcome._replace(delay=0.0)  # The oracle's attempts follow each other at once.
        elif outcome.ending in ("done", "dead", "cancelled"):
            trial.ending = (outcome.ending, failure.type if failure else run.result)
        return outcome
