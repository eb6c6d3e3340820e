"""asyncio's own combinators over steps."""

import asyncio
import gc
import logging
import weakref
from contextlib import suppress
from datetime import timedelta

import anyio
import pytest

from mainline_jobs import step
from mainline_jobs.steps import driver
from tests.support import state_of, wait_for_state, wait_until

DAY = timedelta(days=1)


async def _forever():
    await asyncio.Event().wait()


@pytest.mark.parametrize("sent", ["approve", "reject"])
def test_the_first_of_two_waits_is_the_one_that_was_sent(routed, jobs, finish, ran, sent):
    @routed()
    async def job():
        waits = {asyncio.create_task(step.await_for(name)): name for name in ("approve", "reject")}
        [done], [pending] = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        pending.cancel()
        await step.asleep("replay", DAY)
        ran.append((waits[done], done.result(), await step.await_for(waits[pending])))

    message = job.send()
    assert [run.ending for run in jobs.drain(ahead=DAY)] == ["snoozed"]
    jobs.signal(message, sent, 1)
    jobs.signal(message, {"approve": "reject", "reject": "approve"}[sent], 2)
    assert (finish().ending, ran) == ("done", [(sent, 1, 2)])


@pytest.mark.parametrize("combinator", ["wait", "as_completed"])
def test_steps_end_in_the_same_order_in_every_run(routed, finish, ran, combinator):
    async def quote(n, gates):
        await gates[n].wait()
        asyncio.get_running_loop().call_later(0.02, gates[n - 1].set)
        return n

    @routed()
    async def job():
        gates = [asyncio.Event() for _ in range(3)]
        gates[2].set()
        tasks = [asyncio.create_task(step.arun("quote", quote, n, gates)) for n in range(3)]
        if combinator == "wait":
            order = [task.result() for task in (await asyncio.wait(tasks, return_when="FIRST_COMPLETED"))[0]]
        else:
            order = [await one for one in asyncio.as_completed(tasks)]
        ran.append(order)
        await step.asleep("replay", DAY)

    job.send()
    assert finish(replay=True).ending == "done"
    assert len(ran) > 1
    assert all(order == ([2] if combinator == "wait" else [2, 1, 0]) for order in ran)


@pytest.mark.parametrize("how", ["timeout", "wait_for", "wait"])
def test_a_fallback_after_a_timeout_stays(routed, finish, effect, ran, how):
    limit = [0.05]

    async def slow():
        if effect("slow") and ran.count("slow") == 1:
            await _forever()

    @routed()
    async def job():
        try:
            if how == "timeout":
                async with asyncio.timeout(limit[0]):
                    await step.arun("slow", slow)
            elif how == "wait_for":
                await asyncio.wait_for(step.arun("slow", slow), limit[0])
            else:
                _, [task] = await asyncio.wait(
                    [asyncio.create_task(step.arun("slow", slow))], timeout=limit[0]
                )
                task.cancel()
                raise TimeoutError
        except TimeoutError:
            limit[0] = 3600  # A replay must not wait for it again.
            ran.append(await step.arun("fallback", lambda: "fallback"))
        await step.asleep("replay", DAY)

    job.send()
    assert (finish().ending, ran) == ("done", ["slow", "fallback", "fallback"])


@pytest.mark.parametrize("signalled", [False, True])
def test_a_timeout_around_a_wait_is_durable(routed, jobs, finish, ran, signalled):
    @routed()
    async def job():
        try:
            async with asyncio.timeout(2 * DAY.total_seconds()):
                await step.asleep("first", DAY)
                answer = await step.await_for("answer")
        except TimeoutError:
            answer = "none"
        await step.asleep("replay", 5 * DAY)
        ran.append(answer)

    message = job.send()
    assert [run.ending for run in jobs.drain(ahead=1.9 * DAY)] == ["snoozed"] * 2
    if not signalled:
        jobs.drain(ahead=0.2 * DAY)
    jobs.signal(message, "answer", "yes")
    assert (finish().ending, ran) == ("done", ["yes" if signalled else "none"])


@pytest.mark.parametrize("combinator", ["gather", "TaskGroup"])
def test_a_step_does_not_outlive_its_attempt(routed, jobs, finish, effect, ran, combinator):
    async def slow():
        ran.append("slow")
        try:
            await asyncio.sleep(0.1)
        finally:
            ran.append("slow ended")

    @routed()
    async def job():
        steps = step.arun("slow", slow), step.arun("flaky", effect, "flaky", fails=1)
        if combinator == "gather":
            await asyncio.gather(*steps)
        else:
            async with asyncio.TaskGroup() as group:
                [group.create_task(one) for one in steps]

    job.send()
    assert [run.ending for run in jobs.drain(raise_errors=False)] == ["retry"]
    assert ran == ["slow", "flaky", "slow ended"]
    assert (finish().ending, ran.count("slow")) == ("done", 1 if combinator == "gather" else 2)


def test_a_failure_on_its_way_out_is_not_made_final_by_another_task(routed, finish, effect):
    async def failing():
        try:
            await step.arun("flaky", effect, "flaky", fails=1)
        finally:
            await asyncio.sleep(0.05)  # As a rollback would.

    async def busy():
        for _ in range(10):
            await step.arun("busy", asyncio.sleep, 0.005)

    @routed()
    async def job():
        await asyncio.gather(failing(), busy())

    job.send()
    assert finish()[2:4] == (2, "done")


@pytest.mark.parametrize("first", ["timeout", "signal", "call"])
def test_a_job_wakes_for_the_first_of_its_waits(routed, jobs, ran, first):
    child = routed(actor_name="child")(lambda: 1)
    never = routed(actor_name="never")(lambda: 1)

    async def noted(wait):
        with suppress(TimeoutError):
            await wait
        await step.arun("note", ran.append, "woke")

    @routed()
    async def job():
        waits = step.await_for("go", timeout=DAY), step.acall("a", [child.message()])
        await asyncio.gather(step.acall("b", [never.message()]), *map(noted, waits))

    message = job.send()
    jobs.drain(job)
    if first == "signal":
        jobs.signal(message, "go")
    jobs.drain(job, *[child] * (first == "call"), ahead=DAY * (first == "timeout"))
    assert ran == ["woke"]


def test_a_signal_reaches_a_job_that_is_busy_in_another_step(routed, broker, database, start_worker):
    @routed()
    async def job():
        go = asyncio.Event()

        async def listen():
            await step.await_for("go")
            go.set()

        await asyncio.gather(listen(), step.arun("busy", go.wait))

    start_worker()
    message = job.send()
    wait_until(lambda: database.query("SELECT 1 FROM dramatiq.step"))
    assert state_of(database, message) == "running"
    broker.signal(message, "go")
    wait_for_state(database, message, "done")


def test_a_job_is_not_suspended_while_a_task_has_something_to_do(routed, jobs, ran):
    async def ask():
        await asyncio.sleep(0.05)
        await asyncio.to_thread(int)
        await step.arun("ask", ran.append, "asked")

    @routed()
    async def job():
        await asyncio.gather(step.await_for("answer"), ask(), return_exceptions=True)
        ran.append("went on")

    job.send()
    assert ([run.ending for run in jobs.drain()], ran) == (["snoozed"], ["asked"])


@pytest.mark.parametrize("through", ["semaphore", "shield", "TaskGroup"])
def test_tasks_that_wait_for_each_other_hold_no_thread(routed, jobs, ran, through):
    async def one(n, limit):
        async with limit:
            await step.asleep("nap", timedelta(minutes=5))
            ran.append(n)

    @routed(time_limit=10_000)
    async def job():
        limit = asyncio.Semaphore(1 if through == "semaphore" else 2)
        if through == "TaskGroup":
            async with asyncio.TaskGroup() as group:
                [group.create_task(one(n, limit)) for n in range(2)]
        else:
            await asyncio.gather(*(asyncio.shield(one(n, limit)) for n in range(2)))

    job.send()
    assert [run.ending for run in jobs.drain()] == ["snoozed"]
    assert (jobs.drain(ahead=DAY)[-1].ending, ran[-2:]) == ("done", [0, 1])


def test_tasks_that_share_a_name_get_their_own_values_in_any_order(routed, finish, ran):
    async def handle(item):
        await asyncio.sleep(0.02 * (item if len(ran) % 2 else 2 - item))
        return await step.arun("fetch", str, item), await step.arun("store", lambda: item)

    @routed()
    async def job():
        ran.append(await asyncio.gather(*map(handle, range(3))))
        await step.asleep("replay", DAY)

    job.send()
    assert (finish().ending, ran) == ("done", [[("0", 0), ("1", 1), ("2", 2)]] * 2)


def test_a_deploy_may_add_and_remove_async_steps(routed, jobs, finish, effect, ran):
    names = {"left": ["a", "b"], "right": ["c", "d"]}

    async def branch(side):
        for name in names[side]:
            await step.arun(name, effect, name)

    @routed()
    async def job():
        await asyncio.gather(*map(branch, names))
        await step.asleep("replay", DAY)

    job.send()
    jobs.drain()
    names.update(left=["new", "b"], right=["d"])
    assert (finish().ending, sorted(ran)) == ("done", ["a", "b", "c", "d", "new"])


def test_on_a_loop_of_the_jobs_own_steps_work_one_at_a_time(routed, jobs, refused, effect, ran):
    async def steps():
        await step.arun("a", effect, "a")
        await step.asleep("nap", DAY)
        await asyncio.gather(step.arun("b", asyncio.sleep, 0), step.arun("c", effect, "c"))

    routed(actor_name="job")(lambda: asyncio.run(steps())).send()
    refused("Make the actor an `async def`")
    assert ran == ["a"]


def test_blocking_steps_work_in_an_async_jobs_threads(routed, finish, effect, ran):
    @routed()
    async def job():
        await step.arun("a", effect, "a")
        await asyncio.to_thread(step.run, "b", effect, "b")
        await asyncio.to_thread(step.sleep, "nap", DAY)
        await step.arun("c", effect, "c")

    job.send()
    assert (finish(replay=True).ending, ran) == ("done", ["a", "b", "c"])


def test_a_job_that_fails_of_a_stored_timeout_is_dead_at_once(routed, finish):
    @routed()
    async def job():
        async with asyncio.timeout(60):
            await step.await_for("go")

    job.send()
    assert finish()[2:4] == (1, "dead")


def test_the_tasks_of_as_completed_get_their_own_waits_in_any_order(routed, jobs, finish, ran):
    async def ask(item):
        return item, await step.await_for("answer")

    @routed()
    async def job():
        padding.append([ask(0) for _ in range(len(padding) % 3)])  # So that the set's order changes.
        ran.append([await one for one in asyncio.as_completed(list(map(ask, range(6))))])
        for _ in range(4):
            await step.asleep("replay", DAY)

    padding = []
    message = job.send()
    for answer in range(6):
        jobs.signal(message, "answer", answer)
    assert finish().ending == "done"
    [coroutine.close() for coroutines in padding for coroutine in coroutines]
    assert ran == [ran[0]] * 5


def test_anyios_timeouts_are_replayed_and_last_through_waits(routed, finish, effect, ran):
    @routed()
    async def job():
        with anyio.move_on_after(0.05):
            await step.arun("slow", lambda: effect("slow") and _forever())
        with anyio.move_on_after(3600):
            await step.await_for("answer")
        await step.asleep("replay", DAY)

    job.send()
    assert (finish().ending, ran) == ("done", ["slow"])


def test_a_task_that_nothing_awaits_neither_holds_the_job_nor_is_cancelled(routed, jobs, monkeypatch):
    monkeypatch.setattr(driver, "_UNAWAITED_TASK_WAIT", 0.05)
    shared = []

    @routed(time_limit=10_000)
    async def job():
        shared.append(asyncio.create_task(asyncio.sleep(60)))
        await step.asleep("day", DAY)

    job.send()
    assert ([run.ending for run in jobs.drain()], shared[0].done()) == (["snoozed"], False)
    shared[0].get_loop().call_soon_threadsafe(shared[0].cancel)


def test_a_job_that_has_failed_leaves_no_task_behind(routed, jobs, effect, caplog):
    caplog.set_level(logging.CRITICAL, "mainline_middleware.jobs")  # pytest would keep each traceback.
    tasks = weakref.WeakSet()

    @routed(max_retries=0)
    async def job():
        tasks.add(asyncio.current_task())
        await step.arun("flaky", effect, "flaky", fails=9)

    for _ in range(5):
        job.send()
    assert [run.ending for run in jobs.drain(raise_errors=False)] == ["dead"] * 5
    gc.collect()
    assert len(tasks) <= 1


def test_a_handlers_step_is_not_refused_for_overtaking_another_tasks(routed, finish, effect, ran):
    runs = []

    async def handle():
        if len(runs) == 1:
            await _forever()
        try:
            raise LookupError
        except LookupError:
            await step.arun("handler", effect, "handler")

    @routed()
    async def job():
        runs.append(None)
        handling = asyncio.create_task(handle())
        await asyncio.sleep(0)
        await step.arun("beside", effect, "beside")
        if len(runs) == 1:
            handling.cancel()
            raise OSError
        await handling

    job.send()

    assert (finish().ending, ran, len(runs)) == ("done", ["beside", "handler"], 2)


def test_a_job_is_suspended_while_the_clean_up_of_a_cancelled_wait_for_sleeps(routed, finish, effect, ran):
    async def hold():
        try:
            await step.await_for("never")
        finally:
            await step.asleep("cool off", DAY)
            await step.arun("release", effect, "release")

    @routed(time_limit=20_000, max_retries=0)
    async def job():
        with suppress(TimeoutError):
            await asyncio.wait_for(hold(), 3600)

    job.send()

    assert (finish().ending, ran) == ("done", ["release"])
