import asyncio
import threading
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta

import psycopg2
import pytest

from mainline_jobs import JobFinished, MessageError, NoSuchJob, step
from tests.support import count_states, job_row, wait_for_state, wait_until

DAY = timedelta(days=1)


def test_a_sleep_uses_no_attempt_outlives_max_age_and_cannot_be_swallowed(routed, database, jobs, ran):
    @routed(max_retries=0, max_age=timedelta(minutes=1))
    def job():
        with suppress(Exception):
            step.sleep("months", 90 * DAY)
        step.sleep("past", datetime(2020, 1, 1, tzinfo=UTC))
        ran.append("woke")

    message = job.send()
    assert [run.ending for run in jobs.drain(ahead=89 * DAY)] == ["snoozed"]
    database.query("UPDATE dramatiq.queue SET message = message::jsonb || '{\"message_timestamp\": 1}'")
    assert [(run.ending, run.attempt) for run in jobs.drain(ahead=DAY)] == [("done", 1)]
    assert ran == ["woke"]
    assert jobs.broker.job(message).step is None


def test_a_sleeping_job_frees_its_thread_and_its_concurrency_key(routed, database, start_worker):
    @routed(budget=1)
    def job(days):
        step.sleep("nap", days * DAY)

    sleeper = job.send_with_options(args=[1], concurrency_key="k")
    other = job.send_with_options(args=[0], concurrency_key="k")
    start_worker()
    wait_for_state(database, other, "done")
    assert job_row(database, sleeper)["state"] == "scheduled"


def test_signals_are_taken_in_order_each_once(routed, broker, jobs, ran):
    @routed()
    def job():
        ran.append([step.wait_for("n") for _ in range(4)])

    message = job.send()
    jobs.signal(message, "n", 1)
    jobs.signal(message, "n")
    jobs.drain(ahead=1000 * DAY)
    assert broker.job(message).step == "n"
    jobs.signal(message, "other", 0)
    assert [run.ending for run in jobs.drain()] == ["snoozed"]  # In case a deploy has renamed the wait.
    asyncio.run(broker.asignal(message.message_id, "n", {"a": 3}))
    jobs.signal(jobs.assert_sent(job), "n", 4)
    jobs.drain()
    assert ran == [[1, None, {"a": 3}, 4]]
    with pytest.raises(JobFinished, match="is done"):
        broker.signal(message, "n")
    with pytest.raises(NoSuchJob):
        broker.signal(job.message(), "n")
    with pytest.raises(MessageError, match="signal 'n' cannot be sent: its payload"):
        broker.signal(message, "n", object())


def test_a_timeout_is_raised_in_every_run_and_leaves_a_late_signal(routed, jobs, ran):
    @routed()
    def other():
        pass

    @routed()
    def job():
        try:
            step.wait_for("answer", timeout=DAY)
        except TimeoutError:
            ran.append("timeout")
        step.sleep("then", DAY)
        ran.append(step.wait_for("answer", timeout=timedelta(0)))

    message = job.send()
    jobs.drain()
    jobs.drain(other, ahead=2 * DAY)
    jobs.signal(message, "answer", "late")
    jobs.drain(ahead=2 * DAY)
    assert ran == ["timeout", "timeout", "late"]


def test_a_signal_that_comes_as_the_job_suspends_wakes_it(routed, broker, database, start_either_worker, ran):
    @routed()
    def job(id):
        try:
            ran.append(step.wait_for("go"))
        finally:
            if not ran:
                broker.signal(id, "go", "raced")
                wait_until(lambda: not database.query("SELECT 1 FROM dramatiq.changed_parent"))

    message = job.message(None)
    broker.enqueue(message.copy(args=(message.message_id,)))
    start_either_worker()
    wait_for_state(database, message, "done")
    assert ran == ["raced"]


def test_a_signal_counts_when_its_transaction_commits(routed, broker, database, url, start_worker, ran):
    @routed()
    async def job():
        ran.append(await step.await_for("go"))

    message = job.send()
    with closing(psycopg2.connect(url)) as connection:
        with broker.using(connection):
            broker.signal(message, "go", "rolled back")
            connection.rollback()
            broker.signal(message, "go", "committed")
        start_worker()
        wait_for_state(database, message, "scheduled")  # So the transaction holds up no claim or outcome.
        connection.commit()
    wait_for_state(database, message, "done")
    assert ran == ["committed"]


def test_no_signal_is_lost_in_a_race(routed, broker, database, start_worker, ran):
    @routed(budget=4)
    def job():
        ran.append([step.wait_for("n") for _ in range(5)])

    def signal_all(messages):
        for n in range(5):
            for message in messages:
                broker.signal(message, "n", n)

    start_worker(), start_worker()
    messages = [job.send() for _ in range(24)]
    senders = [threading.Thread(target=signal_all, args=[messages[n::8]]) for n in range(8)]
    for sender in senders:
        sender.start()
    wait_until(lambda: count_states(database) == {"done": 24})
    assert ran == [list(range(5))] * 24


def test_steps_work_in_a_worker_process(app, mode, database):
    app.write(
        """
        from mainline_jobs import step

        registry.add_queue("work", budget=2)
        for kind in ("child", "blocking", "awaiting"):
            registry.add_kind(kind, queue="work")

        @actor
        def child(n):
            return n * 2

        @actor(max_retries=0)
        def blocking():
            current_job().progress(1)
            step.sleep("nap", timedelta(seconds=0.01))
            assert step.call("twice", [child.message(step.run("n", int, "4"))]) == [8]

        @actor(max_retries=0)
        async def awaiting():
            current_job().progress(1)
            await step.asleep("nap", timedelta(seconds=0.01))
            n = await step.arun("n", asyncio.sleep, 0, 4)
            assert await step.acall("twice", [child.message(n)]) == [8]
        """
    )
    for kind in ("blocking", "awaiting"):
        app.run("send", kind)
    app.worker(*mode)
    wait_until(lambda: count_states(database) == {"done": 4}, what=lambda: count_states(database))


def test_a_signal_for_a_step_that_a_deploy_removed_wakes_nothing(routed, broker, database, start_worker, ran):
    code = {"step": "old"}

    @routed()
    def job():
        ran.append(code["step"])
        step.wait_for(code["step"])

    message = job.send()
    start_worker()
    wait_for_state(database, message, "scheduled")
    code["step"] = "new"
    broker.signal(message, "old")
    wait_until(lambda: broker.job(message).step == "new", timeout=10)
    wait_until(lambda: not database.query("SELECT 1 FROM dramatiq.changed_parent"), timeout=10)
    assert (ran, broker.job(message).state) == (["old", "new"], "scheduled")
    code["step"] = "old"  # The deploy is rolled back, and the signal is still there.
    broker.signal(message, "new")
    wait_for_state(database, message, "done")
