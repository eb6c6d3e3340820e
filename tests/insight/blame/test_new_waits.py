"""Whatever gives an overdue job a new time ends its wait, which stays on record."""

from datetime import timedelta

from mainline_jobs.insight.status import read_status

OVERDUE = """
    UPDATE dramatiq.queue SET sent_at = now() - interval '2 min', run_at = now() - interval '1 min',
        last_sent_at = last_sent_at - interval '2 min'
"""


def misses(database):
    return [(miss.ongoing, miss.waited >= 60) for miss in read_status(database).queues[0].misses]


def test_retrying_an_overdue_job_leaves_its_miss(routed, broker, database):
    job = routed(actor_name="job", max_wait=timedelta(seconds=30))(lambda: None)
    database.retrying(broker.publish)
    message = job.send_with_options(delay=timedelta(hours=1))
    database.query(OVERDUE)
    assert misses(database) == [(True, True)]
    assert broker.control.retry(message) == 1
    assert misses(database) == [(False, True)]


def test_debouncing_an_overdue_job_leaves_its_miss(routed, broker, database):
    job = routed(actor_name="job", max_wait=timedelta(seconds=30))(lambda: None)
    database.retrying(broker.publish)
    for _ in range(2):
        job.send_with_options(unique_key="one", debounce=timedelta(minutes=1))
    assert database.query("SELECT count(*) FROM dramatiq.ended_wait") == [(0,)]
    database.query(OVERDUE)
    assert misses(database) == [(True, True)]
    job.send_with_options(unique_key="one", debounce=timedelta(minutes=1))
    assert database.query("SELECT state FROM dramatiq.job") == [("scheduled",)]
    assert misses(database) == [(False, True)]
