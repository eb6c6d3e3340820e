"""A shard that began as a copy of another."""

import pytest

from mainline_jobs import ConfigurationError
from mainline_jobs.store import Database, copied_jobs


def test_no_worker_starts_on_a_copy_of_another_shards_waiting_jobs(deploy, databases, urls):
    def define(broker, job):
        job(actor_name="later")(lambda: None)

    app = deploy(define, workers=())
    message = app.later.message()
    for name in databases:
        with app.broker.shard(name):
            app.broker.enqueue(message, delay=3_600_000)
    # Neither one message that was sent to both, nor two names for one database, is a copy.
    assert copied_jobs.find_one(databases["us"], databases["eu"]) is None
    with Database(urls["us"]) as same:
        assert copied_jobs.find_one(databases["us"], same) is None

    [(sent_at,)] = databases["eu"].query("SELECT sent_at FROM dramatiq.queue")
    databases["us"].query("UPDATE dramatiq.queue SET sent_at = %s", [sent_at])
    with pytest.raises(ConfigurationError, match=f"'us' and 'eu' both have job {message.message_id}"):
        deploy(define, workers=["us"])
