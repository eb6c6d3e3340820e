from datetime import UTC, datetime, timedelta

import pytest

from mainline_jobs.insight.status import read_status
from mainline_jobs.insight.timeline import read_timeline
from mainline_jobs.store.reading import fleet, history

START = datetime(2020, 1, 1, tzinfo=UTC)


def record(database, kind, ready, started, ended, start=START):
    """A done job, with its times in seconds from `start`."""
    ready, started, ended = (start + timedelta(seconds=n) for n in (ready, started, ended))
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

    [lane] = two_minutes(database).lanes
    assert lane.threads["scan"] == pytest.approx([1] * 10 + [2] * 20 + [1.5] + [1] * 89)
    assert lane.threads["cron"] == pytest.approx([0] * 30 + [0.25] + [0] * 89)
    assert lane.waits == pytest.approx([0] * 20 + [*range(1, 11), 10.5] + [0] * 87 + [1, 2])
    assert (lane.missed, lane.longest) == (True, {"cron": 10.5, "scan": 0})


def test_too_many_attempts_shorten_the_period_and_keep_the_rate_true(database, monkeypatch):
    monkeypatch.setattr(history, "MOST_ATTEMPTS", 20)
    now = fleet.now(database)
    for second in range(0, 120, 2):
        record(database, "tick", second, second, second + 2)
        record(database, "tick", second, second, second + 2, start=now - timedelta(seconds=120))

    timeline = two_minutes(database)
    assert timeline.shortened
    assert timeline.period.since == START + timedelta(seconds=80)
    assert timeline.lanes[0].threads["tick"] == pytest.approx([1] * 120, abs=0.01)
    status = read_status(database)
    minutes = (status.at - status.rates_since) / timedelta(minutes=1)
    assert status.rates_since == now - timedelta(seconds=40)
    assert status.queues[0].done_per_minute == pytest.approx(20 / minutes)
