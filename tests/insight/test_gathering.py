"""What `why`, `status` and the dashboard say of debounced jobs, batches and idempotency keys."""

from datetime import timedelta

import pytest

from mainline_jobs.insight.jobs import show_job
from mainline_jobs.insight.status import read_status
from mainline_jobs.store import workers
from mainline_jobs.testing import open_sandbox
from mainline_jobs.web.app import build

MINUTE = timedelta(minutes=1)


@pytest.fixture
def jobs(broker, url, routed):
    routed(max_wait=MINUTE, actor_name="work")(lambda value: None)
    routed(batch=(4, 10 * MINUTE), secret=["card"], actor_name="track")(lambda items: None)
    with open_sandbox(broker, url) as sandbox:
        yield sandbox


def test_a_job_that_waits_for_more_sends_says_so_and_misses_no_max_wait(broker, database, jobs):
    work, track = broker.actors["work"], broker.actors["track"]
    debounced = work.send_with_options(args=[1], unique_key=1, debounce=10 * MINUTE)
    track.send([{"card": "4111-1111"}, 2])
    jobs.drain(ahead=5 * MINUTE)
    last = track.send([3])

    why = show_job(database, debounced.message_id).why
    assert (why.reason, "unless another send of its key puts it off" in why.text) == ("debounce", True)
    shown = show_job(database, last.message_id)
    assert (shown.why.reason, shown.unique_key) == ("batch", None)
    assert "its batch has 3 of 4 items, and runs when it is full or else in 5" in shown.why.text
    with broker.database.connect() as connection:
        worker = workers.Identity("work")
        workers.enter(connection, worker, epoch=0, budget=1, routes={"work": "work", "track": "work"})
        [queue] = read_status(database).queues
        workers.leave(connection, worker)
    assert "2 waiting for a batch to fill and 1 waiting for debounced sends to stop" in queue.why.text

    jobs.drain(ahead=6 * MINUTE)
    assert show_job(database, last.message_id).args == [[{"card": "********"}, 2, 3]]
    [queue] = read_status(database).queues
    assert (queue.jobs["done"], queue.missed) == (2, None)


def test_the_dashboards_search_finds_a_job_by_its_idempotency_key(broker, database, jobs):
    keyed = broker.actors["work"].send_with_options(args=[1], idempotency_key="order/7")
    other = broker.actors["work"].send(2)
    jobs.drain()
    client = build(database, None, None, "river").test_client()
    page = client.get("/jobs", query_string={"search": "order/7"}).text
    assert (keyed.message_id in page, other.message_id in page) == (True, False)
    assert keyed.message_id not in client.get("/jobs?state=dead&search=order/7").text
