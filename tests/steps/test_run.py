import asyncio
import threading
from datetime import timedelta
from decimal import Decimal

import pytest

from mainline_jobs import MessageError, NoSuchJob, OptionError, Snooze, StepError, current_job, step
from mainline_jobs.steps import journal
from tests.support import count_states, endings, wait_for_state, wait_until

DAY = timedelta(days=1)


def test_a_step_runs_once_through_a_retry_and_a_snooze(routed, database, start_either_worker, ran):
    seen = []

    def price(n) -> tuple[Decimal, int]:
        ran.append(n)
        return Decimal("1.10"), n

    @routed(min_backoff=1, max_backoff=1)
    def job():
        seen.append([step.run("price", price, n) for n in range(3)] + [step.run("plain", lambda: (1, 2))])
        if len(seen) == 1:
            raise ValueError
        if len(seen) == 2:
            raise Snooze(timedelta(0))

    start_either_worker()
    wait_for_state(database, job.send(), "done")
    assert ran == [0, 1, 2]
    assert seen == [[*((Decimal("1.10"), n) for n in range(3)), [1, 2]]] * 3


def test_an_interrupted_job_resumes(routed, database, start_worker, ran):
    @routed()
    def job():
        step.run("once", ran.append, "once")
        ran.append("run")
        if ran.count("run") == 1:
            current_job().shut_down()

    start_worker()
    wait_for_state(database, job.send(), "done")
    assert ran == ["once", "run", "run"]


def test_a_deploy_may_add_and_remove_steps(routed, jobs, ran):
    names = ["a", "b"]

    @routed()
    def job():
        for name in names:
            step.run(name, ran.append, name)
        if "a" in names:
            step.sleep("gone", DAY)

    job.send()
    jobs.drain()
    names[:] = ["new", "b"]
    assert [run.ending for run in jobs.drain(ahead=DAY)] == ["done"]
    assert ran == ["a", "b", "new"]


@pytest.mark.parametrize("as_lambda", [False, True])
def test_a_second_try_and_the_next_item_keep_their_own_numbers(routed, jobs, ran, as_lambda):
    seen = []

    def send(item):
        ran.append(item)
        if item == "bad" or (item == "flaky" and ran.count(item) == 1):
            raise OSError
        return item

    @routed()
    def job():
        for item in ("bad", "flaky", "good"):
            for _ in range(2):
                try:
                    call = (lambda: send(item),) if as_lambda else (send, item)  # noqa: B023
                    seen.append((item, step.run("send", *call)))
                    break
                except OSError:
                    continue
        step.sleep("again", DAY)

    job.send()
    jobs.drain(ahead=DAY)
    assert seen == [("flaky", "flaky"), ("good", "good")] * 2
    assert (ran.count("flaky"), ran.count("good")) == (2, 1)


def test_a_retry_resumes_and_a_new_send_starts_afresh(routed, broker, jobs, ran):
    @routed(max_retries=0)
    def job():
        step.run("work", ran.append, 1)
        raise ValueError

    message = job.send()
    jobs.drain(raise_errors=False)
    broker.control.retry(message)
    assert len(jobs.drain(raise_errors=False)) == 1
    assert ran == [1]
    broker.enqueue(message)
    jobs.drain(raise_errors=False)
    assert ran == [1, 1]


def test_a_refused_record_fails_only_its_own_step(routed, database, start_worker):
    database.query("ALTER TABLE dramatiq.step ADD CHECK (value::text <> '3')")
    together = threading.Barrier(6)

    @routed(budget=6, max_retries=0)
    def job(n):
        step.run("value", lambda: (together.wait(20), n)[1])

    messages = [job.send(n) for n in range(6)]
    start_worker()
    wait_until(lambda: count_states(database) == {"done": 5, "dead": 1})
    assert endings(database, messages[3]) == [("dead", "DatabaseError")]


def test_steps_that_end_together_share_commits(routed, database, start_worker):
    together = threading.Barrier(6)

    @routed(budget=6)
    def job():
        for n in range(20):
            step.run('a "name", {odd}', lambda n: (together.wait(20), f"é\x1e{n}")[1], n)

    for _ in range(6):
        job.send()
    start_worker()
    wait_until(lambda: count_states(database) == {"done": 6})
    rows = database.query("SELECT name, occurrence, value, xmin::text FROM dramatiq.step")
    assert sorted(row[:3] for row in rows) == [
        ('a "name", {odd}', n + 1, f"é\x1e{n}") for n in range(20) for _ in range(6)
    ]
    assert len({row[3] for row in rows}) < len(rows)


def test_all_of_a_processs_queues_write_their_steps_on_one_connection(routed, database, start_worker):
    database.query("ALTER TABLE dramatiq.step ADD session integer DEFAULT pg_backend_pid()")
    for queue in ("first", "second", "third"):
        routed(queue, actor_name=queue)(lambda: step.run("only", int)).send()
    start_worker()
    wait_until(lambda: count_states(database) == {"done": 3})
    assert database.query("SELECT count(*), count(DISTINCT session) FROM dramatiq.step") == [(3, 1)]


def test_a_late_claim_stores_nothing_and_stops(routed, database, start_worker, ran):
    def lose_the_claim():
        database.query("UPDATE dramatiq.queue SET claim = claim + 1")

    @routed()
    def job():
        try:
            step.run("late", lose_the_claim)
        except BaseException as error:
            ran.append(type(error).__name__)
            raise

    job.send()
    start_worker()
    assert wait_until(lambda: ran) == ["Shutdown"]
    assert not database.query("SELECT 1 FROM dramatiq.step")


def test_async_steps_beside_a_sleep_are_stored_before_it_suspends(routed, database, start_either_worker, ran):
    async def slow(n):
        await asyncio.sleep(0.05 * n)
        ran.append(n)
        return n

    @routed()
    async def job():
        nap = step.asleep("nap", timedelta(seconds=0.05))
        ran.append(await asyncio.gather(nap, step.arun("slow", slow, 2), step.arun("slow", slow, 1)))

    start_either_worker()
    wait_for_state(database, job.send(), "done")
    assert ran == [1, 2, [None, 2, 1]]


async def _coroutine():
    pass


@pytest.mark.parametrize(
    ("misuse", "error", "text"),
    [
        (lambda: step.run("x", object), MessageError, "'x' ran, but cannot finish"),
        (lambda: step.run("x", lambda: "a" * 17 * 2**20), MessageError, "past 16 MiB"),
        (lambda: step.run("x", step.sleep, "y", DAY), StepError, "inside step 'x'"),
        (lambda: step.run("x", _coroutine), StepError, "step.arun"),
        (lambda: step.run("x", 3), OptionError, "takes a function"),
        (lambda: step.run("a\0", int), OptionError, "printable"),
        (lambda: step.sleep("x", 5), OptionError, "timedelta"),
        (lambda: step.call("x", [1]), OptionError, "Give messages"),
        (lambda: [step.run("x", int) for _ in range(4)], StepError, "at most 3"),
        (lambda: current_job().progress("half"), TypeError, "finite numbers"),
    ],
)
def test_misuse_is_explained(routed, jobs, monkeypatch, misuse, error, text):
    monkeypatch.setattr(journal, "MAX_STEPS", 3)
    routed(actor_name="job")(misuse).send()
    with pytest.raises(error, match=text):
        jobs.drain()


def test_a_step_needs_a_job_and_must_not_block_the_loop(routed, jobs):
    @routed()
    async def job():
        step.run("x", int)

    with pytest.raises(StepError, match="outside a job"):
        step.run("x", int)
    job.send()
    with pytest.raises(StepError, match=r"await step\.arun"):
        jobs.drain()


def test_progress_shows_while_the_job_runs_and_after(routed, broker, database, start_worker):
    go_on = threading.Event()

    @routed(store_results=True)
    def job() -> Decimal:
        for row in range(5001):
            current_job().progress(row, 10_000, "reading\0")
        go_on.wait(30)
        current_job().progress(10_000, 10_000)
        return Decimal(7)

    message = job.send()
    assert (broker.job(message).state, broker.job(message).progress) == ("ready", None)
    start_worker()
    wait_until(lambda: (progress := broker.job(message.message_id).progress) and progress.done == 5000)
    assert broker.job(message).progress.note == "reading\\x00"
    go_on.set()
    wait_for_state(database, message, "done")
    status = asyncio.run(broker.ajob(message))
    assert (status.progress.done, status.progress.total, status.result) == (10_000, 10_000, Decimal(7))
    with pytest.raises(NoSuchJob):
        broker.job(job.message())


def test_all_that_a_job_stored_is_pruned_with_it(routed, database, jobs):
    @routed()
    def child():
        return 1

    @routed()
    def job():
        current_job().progress(1)
        step.call("children", [child.message()])

    jobs.signal(job.send(), "unheard")
    jobs.drain()

    def counts():
        tables = ("step", "signal", "called", "progress", "dependency")
        return [len(database.query(f"SELECT 1 FROM dramatiq.{table}")) for table in tables]

    assert counts() == [1] * 5
    database.query("SELECT dramatiq.prune('work', '0', 100)")
    assert counts() == [0] * 5
