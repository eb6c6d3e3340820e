"""Compensation: a cancelled job with steps gets Cancelled at a step, and its clean-up is durable."""

import asyncio
import threading
import time
from contextlib import suppress
from datetime import timedelta

import pytest

from mainline_jobs import Cancelled, current_job, step
from mainline_jobs.steps import cancellation
from mainline_jobs.store import workers
from tests.support import state_of, wait_for_state, wait_until

DAY = timedelta(days=1)
COMPENSATED = ["charge", "refund", "refund", "release"]


@pytest.fixture(params=["blocking", "awaited", "TaskGroup"])
def saga(request, routed, effect):
    child = routed(actor_name="child")(lambda: None)

    def blocking(wait="signal"):
        step.run("charge", effect, "charge")
        try:
            step.wait_for("paid") if wait == "signal" else step.call("pack", [child.message()])
            step.run("ship", effect, "ship")
        except Cancelled:
            step.sleep("cool-off", DAY)
            step.with_options(max_retries=1).run("refund", effect, "refund", fails=1)
            raise
        finally:
            step.run("release", effect, "release")

    async def awaited(wait="signal"):
        await step.arun("charge", effect, "charge")
        try:
            waiting = step.await_for("paid") if wait == "signal" else step.acall("pack", [child.message()])
            if request.param == "TaskGroup":
                async with asyncio.TaskGroup() as group:
                    group.create_task(waiting), group.create_task(step.asleep("beside", DAY))
            else:
                await waiting
            await step.arun("ship", effect, "ship")
        except* Cancelled:
            await step.asleep("cool-off", DAY)
            await step.with_options(max_retries=1).arun("refund", effect, "refund", fails=1)
            raise
        finally:
            await step.arun("release", effect, "release")

    return routed(actor_name="saga")(blocking if request.param == "blocking" else awaited)


@pytest.mark.parametrize("wait", ["signal", "call"])
def test_a_cancelled_job_compensates_and_never_resumes(saga, broker, jobs, finish, ran, wait):
    message = saga.send(wait)
    jobs.drain(saga)
    assert broker.control.cancel(message) == 1
    jobs.drain(saga)
    assert broker.control.cancel(message) == 0  # It is left to finish.
    assert (finish(replay=True).ending, ran) == ("cancelled", COMPENSATED)
    broker.control.retry(message)
    jobs.signal(message, "paid")
    assert (finish().ending, ran) == ("cancelled", COMPENSATED)
    assert broker.job(message).children == ({"cancelled": 1} if wait == "call" else {})


def test_a_discarded_job_runs_nothing(saga, broker, jobs, ran):
    message = saga.send()
    jobs.drain()
    broker.control.cancel(message)
    broker.control.discard(message)
    assert (jobs.drain(ahead=DAY), ran) == ([], ["charge"])


def test_a_job_that_did_not_compensate_resumes_when_it_is_retried(routed, broker, jobs, ran):
    message = routed(actor_name="job")(lambda: ran.append(step.wait_for("go"))).send()
    jobs.drain()
    broker.control.cancel(message)
    assert [run.ending for run in jobs.drain()] == ["cancelled"]
    broker.control.retry(message)
    jobs.signal(message, "go", 1)
    assert ([run.ending for run in jobs.drain()], ran) == (["done"], [1])


@pytest.mark.parametrize("failing", ["a step", "its own code"])
def test_a_retrying_job_is_cancelled_and_is_not_retried(routed, broker, jobs, finish, effect, ran, failing):
    @routed()
    def job():
        step.run("charge", effect, "charge")
        try:
            step.run("ship", effect, "ship", fails=1) if failing == "a step" else effect("plain", fails=9)
        except Cancelled:
            step.run("refund", effect, "refund")
            raise

    message = job.send()
    jobs.drain(raise_errors=False)
    broker.control.cancel(message)
    assert finish().ending == ("cancelled" if failing == "a step" else "dead")
    assert ran[1:] == (["ship", "refund"] if failing == "a step" else ["plain", "plain"])


def test_a_step_that_a_deploy_added_does_not_take_the_cancellation(routed, broker, jobs, finish, effect, ran):
    added = []

    @routed()
    def job():
        for name in added:
            step.run(name, effect, name)
        try:
            step.wait_for("paid")
        finally:
            step.run("release", effect, "release")

    message = job.send()
    jobs.drain()
    added.append("log")
    broker.control.cancel(message)
    assert (finish().ending, ran) == ("cancelled", ["log", "release"])


@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize("step_ends", [True, False])
def test_a_running_job_compensates_for_what_it_has_done(
    routed, broker, database, start_worker, monkeypatch, ran, awaited, step_ends
):
    monkeypatch.setattr(cancellation, "GRACE", 30 if step_ends else 0.1)
    monkeypatch.setattr(cancellation, "STEP_GRACE", 30 if step_ends else 0.1)

    def charge():
        ran.append("charge")
        while not (step_ends and current_job().cancelled):
            time.sleep(0.01)

    async def acharge():
        ran.append("charge")
        while not (step_ends and current_job().cancelled):
            await asyncio.sleep(0.01)

    def blocking():
        at = "charge"
        try:
            step.run("charge", charge)
            step.run(at := "ship", ran.append, "ship")
        except Cancelled:
            step.sleep("cool-off", timedelta(seconds=0.01))
            step.run("undo", ran.append, f"cancelled at {at}")
            raise

    async def job():
        at = "charge"
        try:
            await step.arun("charge", acharge)
            await step.arun(at := "ship", ran.append, "ship")
        except Cancelled:
            await step.asleep("cool-off", timedelta(seconds=0.01))
            await step.arun("undo", ran.append, f"cancelled at {at}")
            raise

    message = routed(actor_name="job")(job if awaited else blocking).send()
    start_worker()
    wait_until(lambda: ran)
    broker.control.cancel(message)
    wait_for_state(database, message, "cancelled")
    assert ran == ["charge", "cancelled at ship" if step_ends else "cancelled at charge"]


def test_a_cancel_that_a_run_never_hears_of_is_not_lost(routed, broker, jobs, finish, effect, ran):
    @routed()
    def job():
        step.run("cancel", broker.control.cancel, current_job().id)
        try:
            step.wait_for("paid")
        finally:
            step.run("release", effect, "release")

    job.send()
    assert (finish().ending, ran) == ("cancelled", ["release"])


def test_a_job_that_is_interrupted_between_steps_cleans_up_and_cannot_resume(
    routed, broker, database, start_worker, monkeypatch, ran
):
    monkeypatch.setattr(cancellation, "GRACE", 0.1)
    working = threading.Event()

    @routed()
    def job():
        step.run("reserve", ran.append, "reserve")
        try:
            while True:
                working.set()
                time.sleep(0.01)
        finally:
            step.run("release", ran.append, "release")

    message = job.send()
    start_worker()
    assert working.wait(30)
    broker.control.cancel(message)
    wait_for_state(database, message, "cancelled")
    broker.control.retry(message)
    wait_until(lambda: state_of(database, message) == "dead")
    assert (ran, broker.job(message).error_type) == (["reserve", "release"], "StepError")


@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize("block", ["except", "finally"])
def test_a_cancellation_passes_over_clean_up_that_has_begun(
    routed, broker, jobs, finish, effect, ran, awaited, block
):
    patient = step.with_options(max_retries=1)

    def blocking():
        try:
            step.run("ship", effect, "ship", fails=block == "except")
        except OSError:
            patient.run("refund", effect, "refund", fails=1)
        finally:
            patient.run("release", effect, "release", fails=1)
        step.run("review", effect, "review")

    async def job():
        try:
            await step.arun("ship", effect, "ship", fails=block == "except")
        except OSError:
            await patient.arun("refund", effect, "refund", fails=1)
        finally:
            await patient.arun("release", effect, "release", fails=1)
        await step.arun("review", effect, "review")

    message = routed(actor_name="job")(job if awaited else blocking).send()
    jobs.drain()
    broker.control.cancel(message)
    assert finish().ending == "cancelled"
    assert ran == ["ship", *["refund"] * 2 * (block == "except"), "release", "release"]


@pytest.mark.parametrize("wait", ["sleep", "call", "signal"])
def test_a_cancellation_passes_over_a_wait_in_clean_up_that_ends_by_itself(
    routed, broker, jobs, finish, effect, ran, wait
):
    child = routed(actor_name="child")(lambda: effect("child"))

    @routed()
    def job():
        try:
            step.run("ship", effect, "ship", fails=1)
        except OSError:
            if wait == "call":
                step.call("wait", [child.message()])
            else:
                step.sleep("wait", DAY) if wait == "sleep" else step.wait_for("wait")
            step.run("refund", effect, "refund")
        step.run("review", effect, "review")

    message = job.send()
    jobs.drain(job)
    broker.control.cancel(message)
    assert finish().ending == "cancelled"
    assert ran[1:] == {"sleep": ["refund"], "call": ["child", "refund"], "signal": []}[wait]


def test_a_cancellation_passes_over_the_tasks_of_a_finally(routed, broker, jobs, finish, effect, ran):
    async def release(item):
        await step.asleep("settle", DAY)
        await step.arun("release", effect, item)

    @routed()
    async def job():
        try:
            await step.arun("ship", effect, "ship")
        finally:
            await asyncio.gather(release("stock"), release("van"))
        await step.arun("review", effect, "review")

    message = job.send()
    jobs.drain()
    broker.control.cancel(message)
    assert finish().ending == "cancelled"
    assert sorted(ran) == ["ship", "stock", "van"]


def test_a_step_that_swallows_its_interruption_does_not_swallow_the_cancel(
    routed, broker, database, start_worker, monkeypatch, ran
):
    monkeypatch.setattr(cancellation, "STEP_GRACE", 0.1)

    async def stubborn():
        ran.append("stubborn")
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(60)

    @routed()
    async def job():
        await step.arun("stubborn", stubborn)
        await step.arun("ship", ran.append, "ship")

    message = job.send()
    start_worker()
    wait_until(lambda: ran)
    broker.control.cancel(message)
    wait_for_state(database, message, "cancelled")
    assert ran == ["stubborn"]


def test_no_task_goes_on_working_beside_the_compensation(routed, broker, jobs, finish, effect, ran):
    async def ship(parcel, limit):
        async with limit:
            if parcel == 0:
                await step.await_for("packed")
            await step.arun("ship", effect, f"ship {parcel}")

    @routed()
    async def job():
        limit = asyncio.Semaphore(1)
        with suppress(Cancelled):
            await asyncio.gather(*(ship(parcel, limit) for parcel in range(3)))
        await step.arun("refund", effect, "refund")
        await step.asleep("cool-off", timedelta(seconds=1))

    message = job.send()
    jobs.drain()
    broker.control.cancel(message)
    assert (finish(replay=True).ending, ran) == ("done", ["refund"])


def test_a_cancellation_is_not_taken_for_an_answer(routed, broker, jobs, finish, effect, ran):
    @routed()
    async def job():
        approval = asyncio.create_task(step.await_for("approve"))
        await asyncio.wait([approval])
        await step.arun("pay", effect, "pay")

    message = job.send()
    jobs.drain()
    broker.control.cancel(message)
    assert (finish().ending, ran) == ("cancelled", [])


@pytest.mark.parametrize("awaited", [False, True])
def test_clean_up_is_not_interrupted_between_its_steps(
    routed, broker, database, start_worker, monkeypatch, ran, awaited
):
    looks, wait = [], cancellation.Cancellation._wait
    monkeypatch.setattr(cancellation, "GRACE", 0.01)
    monkeypatch.setattr(cancellation.Cancellation, "_wait", lambda self: (looks.append(1), wait(self)))

    def blocking():
        try:
            step.run("ship", int)
        finally:
            step.run("release", ran.append, "release")
            while len(looks) < 5:
                time.sleep(0.01)
            step.run("unbook", ran.append, "unbook")

    async def job():
        try:
            await step.arun("ship", int)
        finally:
            await step.arun("release", ran.append, "release")
            while len(looks) < 5:
                await asyncio.sleep(0.01)
            await step.arun("unbook", ran.append, "unbook")

    message = routed(actor_name="job")(job if awaited else blocking).send()
    start_worker()
    wait_until(lambda: ran)
    broker.control.cancel(message)
    wait_for_state(database, message, "done")
    assert ran == ["release", "unbook"]


def test_an_async_job_that_is_cancelled_as_it_starts_does_not_fail(routed, finish, effect, ran):
    @routed(max_retries=0)
    async def job():
        current_job().cancel()
        await step.arun("work", effect, "work")

    job.send()

    assert (finish().ending, ran) == ("cancelled", [])


def test_late_news_of_a_cancellation_spares_the_run_that_compensates(
    routed, broker, database, start_worker, monkeypatch, ran
):
    beat, runs = workers.beat, []
    heard, running_again, obeyed = threading.Event(), threading.Event(), threading.Event()

    def slow_beat(*args, **kwargs):
        if heard.is_set() and running_again.is_set():
            obeyed.set()
        orders = beat(*args, **kwargs)
        if orders["cancelled"] and not heard.is_set():
            heard.set()
            running_again.wait(10)
        return orders

    monkeypatch.setattr(workers, "beat", slow_beat)

    @routed()
    def job():
        runs.append(None)
        if len(runs) == 2:
            running_again.set()
            obeyed.wait(1)
        try:
            step.run("charge", ran.append, "charge")
            heard.wait(10)
            step.wait_for("paid")
        except Cancelled:
            step.run("refund", ran.append, "refund")
            raise

    message = job.send()
    start_worker()
    wait_until(lambda: ran)
    broker.control.cancel(message)
    wait_for_state(database, message, "cancelled")
    assert ran == ["charge", "refund"]
