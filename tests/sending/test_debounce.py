"""A debounced job runs once its key's sends have been quiet, with the last one's arguments."""

import asyncio
from datetime import date, timedelta

import psycopg
import pytest

from mainline_jobs import OptionError, current_job
from mainline_jobs.routing import Queue
from mainline_jobs.store import workers
from mainline_jobs.testing import open_sandbox
from tests.store.claiming import Claimer
from tests.support import job_row

MINUTE = timedelta(minutes=1)


@pytest.fixture
def work(routed, ran):
    @routed(store_results=True)
    def work(value: date | int):
        ran.append(value)
        return current_job().tenant

    return work


@pytest.fixture
def jobs(broker, url, work):
    with open_sandbox(broker, url) as sandbox:
        yield sandbox


def send(actor, value, debounce=10 * MINUTE, **options):
    return actor.send_with_options(args=[value], unique_key="k", debounce=debounce, **options)


def test_each_send_puts_the_job_off_and_the_last_gives_its_arguments(broker, jobs, work, ran):
    first = work.message_with_options(args=[1], unique_key="k", debounce=10 * MINUTE, tenant="a")
    broker.enqueue(first)
    jobs.drain(ahead=9 * MINUTE)
    second = work.message_with_options(args=[2], unique_key="k", debounce=10 * MINUTE, tenant="a")
    broker.enqueue(second)
    jobs.drain(ahead=9 * MINUTE)
    day = date(2030, 1, 31)
    last = asyncio.run(work.asend_with_options(args=[day], unique_key="k", debounce=10 * MINUTE, tenant="a"))
    assert (last.message_id, last.args) == (first.message_id, ("2030-01-31",))
    broker.enqueue_many([first, second])  # As after a lost reply.
    jobs.drain(ahead=9 * MINUTE)
    assert ran == []
    jobs.drain(ahead=2 * MINUTE)
    assert ran == [day]
    assert first.get_result() == second.get_result() == "a"


@pytest.mark.parametrize(("debounce", "run"), [(10 * MINUTE, 14), ((10 * MINUTE, 25 * MINUTE), 3)])
def test_a_stream_that_never_stops_still_runs_it(jobs, work, ran, debounce, run):
    for n in range(run + 2):
        send(work, n, debounce)
        jobs.drain(ahead=7 * MINUTE)
    assert ran == [run]


def test_the_last_send_is_the_last_to_be_made_and_no_transaction_waits(broker, url, jobs, work, ran):
    send(work, 0)
    with (
        psycopg.connect(url, options="-c lock_timeout=1") as early,
        psycopg.connect(url, options="-c lock_timeout=1") as late,
    ):
        for connection, value in (early, 1), (late, 2), (late, 3):
            with broker.using(connection):
                send(work, value)
        late.commit()
        assert jobs.assert_sent(work).args == (3,)
        early.commit()
        with broker.using(early):
            send(work, 4)
        early.rollback()
    jobs.drain(ahead=11 * MINUTE)
    assert ran == [3]


def test_a_plain_send_or_an_operator_runs_it_now_whatever_is_sent_next(broker, jobs, work, ran):
    send(work, 1)
    work.send_with_options(args=[2], unique_key="k")
    send(work, 3)
    jobs.drain()
    broker.control.retry(send(work, 4))
    send(work, 5)
    jobs.drain()
    assert ran == [3, 5]


def test_a_job_that_is_put_off_gives_up_its_turn_at_a_concurrency_key(database, jobs, work, ran):
    first = send(work, 1, (MINUTE, 60 * MINUTE), concurrency_key="c")
    second = work.send_with_options(args=[2], concurrency_key="c", delay=2 * MINUTE)
    database.query(
        "SELECT dramatiq.reschedule_jobs(array_agg(message_id), array_agg(run_at - interval '3 min')) "
        "FROM dramatiq.queue; SELECT dramatiq.release_held('work', '-infinity');"
        "SELECT dramatiq.park_jobs(ARRAY[ctid]) FROM dramatiq.queue WHERE message_id = %s",
        [second.message_id],
    )
    send(work, 3, concurrency_key="c")
    jobs.drain()
    assert ran == [2]
    assert job_row(database, first)["state"] == "scheduled"


def test_sends_that_commit_between_claims_cannot_keep_an_overdue_job_from_starting(
    broker, database, url, work
):
    send(work, 0, (1, 1))
    database.query("SELECT pg_sleep(0.002)")
    claimed = []
    with psycopg.connect(url) as connection, broker.using(connection):
        for n in range(1, 3):
            send(work, n)
            connection.execute("DELETE FROM dramatiq.changed_parent")  # So only the claim sees it.
            connection.commit()
            with database.connect() as line:
                epoch = workers.enter(line, me := workers.Identity("work"), epoch=0, budget=1, routes={})
                for rows, request, _ in Claimer(Queue("work", 1), ["work"]).trips(line, me.id, epoch, 1):
                    claimed += rows
                    if request.kinds:  # One try.
                        break
    assert len(claimed) == 1


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"unique_key": None}, "needs a unique_key"),
        ({"delay": MINUTE}, "both debounce and delay"),
        ({"run_at": "2030-01-01T00:00Z"}, "both debounce and run_at"),
        ({"after": ["01234567-0123-0123-0123-0123456789ab"]}, "cannot wait for the parents"),
        ({"idempotency_key": 1}, "a job of its own"),
        ({"max_age": MINUTE}, "would expire"),
        ({"debounce": timedelta(0)}, "above zero"),
        ({"debounce": (2 * MINUTE, MINUTE)}, "no shorter"),
        ({"debounce": "soon"}, "is a timedelta"),
        ({"debounce": 30}, "is a timedelta"),
    ],
)
def test_a_senseless_debounce_is_refused(unconnected, options, reason):
    work = unconnected(lambda: None)
    with pytest.raises(OptionError, match=reason):
        work.send_with_options(**{"unique_key": "k", "debounce": MINUTE} | options)
