from datetime import timedelta

from mainline_jobs.insight.status import read_status
from mainline_jobs.insight.timeline import read_timeline
from mainline_jobs.store import migrate


def test_an_upgrade_takes_in_the_last_hour_and_calls_what_came_before_unknown(old):
    old.query(
        """
        INSERT INTO dramatiq.declared_queue VALUES ('work', 1, NULL, '5 s');
        INSERT INTO dramatiq.queue (message_id, queue_name, kind, state, sent_at, run_at, started_at, mtime)
        SELECT gen_random_uuid(), 'work', kind, 'done', at - '20 s'::interval, at - '20 s'::interval, at, at
        FROM (VALUES ('recent', now() - interval '10 min'), ('older', now() - interval '3 h'))
            AS job (kind, at)
        """
    )
    migrate(old)
    old.query("SELECT dramatiq.summarise()")

    assert [miss.kind for miss in read_status(old).queues[0].misses] == ["recent"]
    timeline = read_timeline(old, timedelta(hours=6), None)
    assert timedelta(minutes=59) < timeline.period.until - timeline.too_early.until < timedelta(minutes=70)
