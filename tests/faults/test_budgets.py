from tests.faults.support import HOUR, send, start, write
from tests.support import count_states, wait_until


def test_a_worker_leaves_the_slow_jobs_that_it_cannot_start_to_another(app, mode):
    write(app, budget=3)
    for n in range(7):
        send(app, "gated", n)
    start(app, *mode)
    wait_until(lambda: len(app.notes) == 3)
    assert count_states(app.database) == {"running": 3, "ready": 4}

    start(app, *mode)
    wait_until(lambda: len(app.notes) == 6)
    shares = app.database.query("SELECT count(*) FROM dramatiq.job WHERE state = 'running' GROUP BY worker")
    assert shares == [(3,), (3,)]


def test_a_freed_thread_gets_its_next_job_without_a_poll_or_its_neighbours_ending(app, mode):
    write(
        app,
        """
        @job()
        def brief():
            time.sleep(0.01)
        """,
        budget=6,
        poll=HOUR,
    )
    for n in range(5):
        send(app, "gated", n)
    for _ in range(40):
        send(app, "brief")
    start(app, *mode)
    wait_until(lambda: count_states(app.database) == {"running": 5, "done": 40})


def test_delays_and_retries_come_due_by_timer_beside_20000_delayed_jobs(app, mode):
    write(
        app,
        """
        @job(min_backoff=400, max_backoff=400)
        def flaky():
            if current_job().attempt == 1:
                raise ValueError
            quick.send_with_options(args=["delayed"], delay=400)
        """,
        poll=HOUR,
    )
    app.database.query(
        """
        INSERT INTO dramatiq.queue (message_id, queue_name, state, kind, message, run_at, hold)
        SELECT gen_random_uuid(), 'work', 'queued', 'quick', '{}', now() + interval '1 hour', 'time'
        FROM generate_series(1, 20000)
        """
    )
    start(app, *mode)
    send(app, "flaky")
    wait_until(lambda: "ran delayed" in app.notes and count_states(app.database)["done"] == 2)
    # None was claimed, so none is in the worker's memory.
    assert app.database.query("SELECT count(*) FROM dramatiq.job WHERE worker IS NOT NULL") == [(2,)]
    assert count_states(app.database) == {"scheduled": 20000, "done": 2}
    early = "SELECT 1 FROM dramatiq.job WHERE state = 'done' AND started_at < run_at"
    assert not app.database.query(early)
