from datetime import UTC, datetime, timedelta

import pytest

from mainline_jobs.insight.timeline import read_timeline

START = datetime.now(UTC).replace(microsecond=0) - timedelta(minutes=10)


def record(database, kind, ready, started, ended):
    """A done job, with its times in seconds from START."""
    ready, started, ended = (START + timedelta(seconds=n) for n in (ready, started, ended))
    database.query(
        "INSERT INTO dramatiq.queue "
        "(message_id, queue_name, kind, state, sent_at, run_at, started_at, mtime) "
        "VALUES (gen_random_uuid(), 'work', %s, 'done', %s, %s, %s, %s)",
        (kind, ready, ready, started, ended),
    )


def two_minutes(database):
    """A step is then a second."""
    return read_timeline(database, timedelta(seconds=120), START + timedelta(seconds=120))


def test_threads_and_waits_are_placed_in_their_steps(database):
    database.query("INSERT INTO dramatiq.declared_queue VALUES ('work', 2, NULL, '5 s')")
    record(database, "scan", -60, -50, 30.5)
    record(database, "scan", 10, 10, 500)
    record(database, "cron", 20, 30.5, 30.75)
    record(database, "cron", 118, 121, 122)

    [lane] = two_minutes(database).queues
    assert lane.threads["scan"] == pytest.approx([1] * 10 + [2] * 20 + [1.5] + [1] * 89)
    assert lane.threads["cron"] == pytest.approx([0] * 30 + [0.25] + [0] * 89)
    assert lane.waits == pytest.approx([0] * 20 + [*range(1, 11), 10.5] + [0] * 87 + [1, 2])
    assert (lane.missed, lane.longest) == (True, {"cron": 10.5, "scan": 0})
