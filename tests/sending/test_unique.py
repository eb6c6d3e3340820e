import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import dramatiq
import psycopg
import psycopg2
import pytest

from mainline_jobs import Broker, OptionError, Registry, actor, current_job
from tests.support import count_states, job_row, wait_for_state, wait_until


@pytest.fixture
def work(routed):
    return routed(actor_name="work")(lambda value=None: None)


def test_forty_racing_sends_with_one_key_make_one_job(app, broker):
    app.write("""
        registry.add_queue("work", budget=3)
        registry.add_kind("work", queue="work")

        @actor
        def work():
            note(current_job().id)
    """)
    returned = app.python("""
        import multiprocessing
        together = multiprocessing.get_context("fork").Barrier(40)
        for _ in range(40):
            if os.fork() == 0:
                broker.database.query("SELECT 1")
                together.wait(60)
                os.write(1, f"{work.send_with_options(unique_key='one').message_id} ".encode())
                os._exit(0)
        for _ in range(40):
            os.wait()
    """).split()
    app.worker()
    wait_until(lambda: count_states(app.database) == {"done": 1})
    assert [broker.job(id).id for id in returned] == app.notes * 40


def test_another_send_returns_the_waiting_job_as_it_was_sent(database, work):
    first = work.send_with_options(args=["first"], unique_key=7, delay=timedelta(hours=1))
    second = work.send_with_options(args=["second"], unique_key="7", delay=timedelta(hours=2))
    assert (second.message_id, second.args) == (first.message_id, ("first",))
    assert count_states(database) == {"scheduled": 1}


def test_the_earlier_time_and_the_more_urgent_priority_win(database, work):
    first = work.send_with_options(unique_key="k", delay=timedelta(days=1), priority=5)
    work.send_with_options(unique_key="k", delay=timedelta(days=2), priority=3)
    assert (job_row(database, first)["state"], job_row(database, first)["priority"]) == ("scheduled", 3)
    work.send_with_options(unique_key="k", priority=9)
    assert (job_row(database, first)["state"], job_row(database, first)["priority"]) == ("ready", 3)


def test_a_key_belongs_to_one_kind_and_also_holds_within_a_batch(broker, database, routed, work):
    other = routed(actor_name="other")(lambda: None)
    keys = ["a", "a", uuid.UUID(int=1), uuid.UUID(int=1)]
    broker.enqueue_many(one.message_with_options(unique_key=key) for one in (work, other) for key in keys)
    assert count_states(database) == {"ready": 4}


def test_the_key_is_free_once_the_job_starts_and_its_retry_never_collides(
    broker, database, routed, start_worker
):
    ran, sent = [], []

    @routed(min_backoff=1, max_backoff=1)
    def sync(version):
        ran.append(version)
        if ran == [1]:
            sent.append(sync.send_with_options(args=[2], unique_key="k", delay=timedelta(hours=1)))
            raise ConnectionError

    first = sync.send_with_options(args=[1], unique_key="k")
    start_worker()
    wait_for_state(database, first, "done")
    broker.control.retry(*sent)
    wait_until(lambda: count_states(database) == {"done": 2})
    assert ran == [1, 1, 2]


def test_a_cancelled_job_gives_up_its_key_and_can_still_be_retried(broker, database, work):
    first = work.send_with_options(unique_key="k")
    broker.control.cancel(first)
    assert work.send_with_options(unique_key="k").message_id != first.message_id
    broker.control.retry(first)
    assert count_states(database) == {"ready": 2}


def test_every_change_is_seen_by_the_job_that_its_send_stands_for(
    broker, database, url, routed, start_worker
):
    database.query("CREATE TABLE change (id serial)")
    seen = {}

    @routed(budget=3)
    def sync():
        seen[current_job().id] = {id for (id,) in database.query("SELECT id FROM change")}

    def change(_):
        with psycopg.connect(url) as connection:
            for _ in range(25):
                with connection.transaction(), broker.using(connection):
                    [id] = connection.execute("INSERT INTO change DEFAULT VALUES RETURNING id").fetchone()
                    yield id, sync.send_with_options(unique_key="k").message_id

    start_worker()
    start_worker()
    with ThreadPoolExecutor(3) as pool:
        changes = [pair for pairs in pool.map(list, map(change, range(3))) for pair in pairs]
    wait_until(lambda: count_states(database).keys() == {"done"})
    assert [id for id, sent in changes if id not in seen[broker.job(sent).id]] == []


@pytest.mark.dramatiq
def test_a_group_completes_although_a_member_matched_a_waiting_job(database, work, start_worker):
    work.send_with_options(unique_key="k")
    group = dramatiq.group([work.message_with_options(unique_key="k")])
    group.add_completion_callback(work.message())
    group.run()
    start_worker()
    wait_until(lambda: count_states(database) == {"done": 2})


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"uniqe_key": "k"}, "Did you mean 'unique_key'"),
        ({"unique_keys": True}, "Did you mean 'unique_key'"),
        ({"unique_key": True}, "a non-empty string, an integer or a UUID"),
        ({"unique_key": ""}, "a non-empty string"),
        ({"unique_key": "é" * 501}, "longer than 1000 bytes. Use a hash"),
        ({"unique_key": "a\0"}, "NUL"),
        ({"concurency_key": "k"}, "Did you mean 'concurrency_key'"),
        ({"concurrency_key": (1, 2)}, "concurrency_key is a non-empty string"),
    ],
)
def test_a_bad_key_is_refused_at_send_with_its_fix(options, fix):
    broker = Broker(registry=Registry())
    broker.registry.add_queue("work", budget=1)
    broker.registry.add_kind("work", queue="work")
    with pytest.raises(OptionError, match=fix):
        actor(lambda: None, actor_name="work", broker=broker).send_with_options(**options)


def test_a_message_that_matched_a_waiting_job_has_that_jobs_result(broker, routed, start_worker):
    @routed(store_results=True)
    def echo(word):
        return word

    first, second = (echo.message_with_options(args=[word], unique_key="k") for word in ("one", "two"))
    broker.enqueue_many([first, second])
    start_worker()
    assert second.get_result(block=True, timeout=30_000) == "one"


@pytest.mark.parametrize("end", ["commit", "rollback"])
def test_pipeline_steps_whose_key_is_in_an_open_transaction_neither_stall_nor_pile_up(
    broker, database, routed, start_worker, url, end
):
    step = routed(actor_name="step", pipe_ignore=True)(lambda: None)
    last = routed(actor_name="last")(lambda: None)
    broker.control.pause(kind="last")
    with closing(psycopg2.connect(url)) as connection:
        with broker.using(connection):
            last.send_with_options(unique_key="k")
        for _ in range(400):
            (step.message() | last.message_with_options(unique_key="k")).run()
        (step.message() | step.message()).run()
        start_worker()
        wait_until(lambda: count_states(database) == {"done": 402, "ready": 1})
        getattr(connection, end)()
    wait_until(lambda: count_states(database) == {"done": 402, "ready": 1})


def test_a_pipeline_whose_finished_step_is_sent_again_in_an_open_transaction_goes_on(
    broker, database, routed, start_worker, url
):
    step = routed(actor_name="step", pipe_ignore=True)(lambda: None)
    pipe = (step.message() | step.message()).run()
    start_worker()
    wait_until(lambda: count_states(database) == {"done": 2})
    with closing(psycopg2.connect(url)) as connection:
        with broker.using(connection):
            broker.enqueue(pipe.messages[1])
        pipe.run()
        wait_until(lambda: database.query("SELECT 1 FROM dramatiq.postponed"))
        wait_for_state(database, step.send(), "done")
    wait_until(lambda: not database.query("SELECT 1 FROM dramatiq.postponed"))
    wait_until(lambda: count_states(database) == {"done": 3})
