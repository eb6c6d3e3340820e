"""Connections that go silent, lose a reply or deliver late, and a pooler."""

import signal

import pytest

from mainline_jobs.errors import DatabaseUnavailable
from mainline_jobs.store import Database, sending
from tests.faults.support import HOUR, changed_url, open_gate, send, start, wait_for_note, write
from tests.support import count_states, endings, job_row, wait_for_state, wait_until


def test_jobs_start_while_the_listen_connection_is_silent_and_it_is_replaced(app, proxy, mode):
    write(app)
    worker = start(app, *mode, DATABASE_URL=proxy.url)
    [link] = wait_until(lambda: [link for link in proxy.links if link.listening])
    proxy.refusing = link.silent = True
    # Twice, since the look that follows an earlier notification might find the first.
    for name in "ab":
        wait_for_state(app.database, send(app, "quick", name), "done")

    proxy.refusing = False
    wait_until(lambda: sum(link.listening for link in proxy.links) > 1)
    assert "cannot send its heartbeat" in worker.log


def test_a_notification_starts_a_job_on_a_listen_connection_that_was_replaced(app):
    write(app, poll=HOUR)
    start(app)
    sessions = "SELECT unnest(sessions) FROM dramatiq.worker WHERE cardinality(sessions) = 2"
    [listener, _] = wait_until(lambda: app.database.query(sessions))
    app.database.query("SELECT pg_terminate_backend(%s)", listener)
    wait_until(lambda: listener not in (app.database.query(sessions) or [listener]))
    # Twice, since the claim that follows the reconnect might find the first.
    for name in "ab":
        wait_for_state(app.database, send(app, "quick", name), "done")


def test_a_claim_whose_reply_was_lost_goes_back_and_a_running_one_is_kept(app, proxy, mode):
    write(app)
    running = send(app, "gated", "running")
    start(app, *mode, DATABASE_URL=proxy.url)
    wait_for_note(app, "start running")
    proxy.lose_reply(reply=b"in the lost reply")
    job = send(app, "quick", "in the lost reply")
    wait_for_state(app.database, job, "done")
    assert proxy.lost.is_set()

    open_gate(app)
    wait_for_state(app.database, running, "done")
    assert app.notes == ["start running", "ran in the lost reply", "end running"]
    assert endings(app.database, job) == [("done", None)]


def test_an_outcome_whose_reply_was_lost_counts_once(app, proxy):
    write(
        app,
        """
        @job(max_retries=1, min_backoff=1, max_backoff=1)
        def fails():
            note("attempt", current_job().attempt)
            raise ValueError("in the lost outcome")
        """,
    )
    proxy.lose_reply(request=b"in the lost outcome")
    job = send(app, "fails")
    start(app, DATABASE_URL=proxy.url)
    wait_for_state(app.database, job, "dead")
    assert proxy.lost.is_set()
    assert app.notes == ["attempt 1", "attempt 2"]
    assert endings(app.database, job) == [("retry", "ValueError"), ("dead", "ValueError")]


def test_a_reconnect_that_arrives_late_takes_back_no_running_job(app, proxy):
    write(app)
    proxy.delay_request(b"dramatiq.enter")
    job = send(app, "gated", "a")
    start(app, DATABASE_URL=proxy.url)
    wait_for_note(app, "start a")
    claimed_at = job_row(app.database, job)["started_at"]
    proxy.deliver_late()
    assert job_row(app.database, job)["started_at"] == claimed_at

    open_gate(app)
    wait_for_state(app.database, job, "done")
    assert app.notes == ["start a", "end a"]


@pytest.fixture
def proxied(broker, proxy):
    """The broker, sending through the proxy."""
    broker.database.parameters = Database(proxy.url).parameters
    broker.database.query("SELECT 1")
    return broker


def test_a_send_whose_reply_was_lost_makes_one_job_even_if_that_has_run(proxied, proxy, routed, app):
    write(app)
    start(app)
    quick = routed(actor_name="quick")(lambda name: None)
    proxy.lose_reply(b"send_one", then=lambda: wait_until(lambda: count_states(app.database) == {"done": 1}))
    quick.send("a")
    assert proxy.lost.is_set()
    assert count_states(app.database) == {"done": 1}
    assert app.notes == ["ran a"]


def test_send_raises_when_the_database_goes_silent(proxied, proxy, routed, monkeypatch):
    monkeypatch.setattr(sending, "TIMEOUT", 0.2)
    quick = routed(actor_name="quick")(lambda: None)
    proxy.silent = True
    with pytest.raises(DatabaseUnavailable, match="did not answer"):
        quick.send()


def test_connect_timeout_sets_how_long_a_connect_may_take(proxy):
    proxy.silent = True
    with pytest.raises(DatabaseUnavailable, match=r"within 1 s \(host 127.0.0.1, port"):
        Database(changed_url(proxy.url, connect_timeout=1)).connect()


def test_a_send_outlasts_an_idle_connection_that_was_dropped_without_a_word(proxied, proxy, routed, database):
    quick = routed(actor_name="quick")(lambda: None)
    proxy.links[0].silent = True
    quick.send()
    assert count_states(database) == {"ready": 1}


def test_every_job_runs_once_through_pgbouncer(app, pooled_url, mode):
    write(
        app,
        """
        @job(min_backoff=1, max_backoff=1)
        def twice(n):
            note(n, current_job().attempt)
            if current_job().attempt == 1:
                raise dramatiq.Retry()
            quick.send(n)
        """,
        budget=4,
    )
    workers = [start(app, *mode, DATABASE_URL=pooled_url) for _ in range(2)]
    app.python("for n in range(100): twice.send(n)", DATABASE_URL=pooled_url)
    wait_until(lambda: count_states(app.database) == {"done": 200})
    assert sorted(app.notes) == sorted(note for n in range(100) for note in (f"{n} 1", f"{n} 2", f"ran {n}"))
    assert not any("cannot" in worker.log for worker in workers)


def test_behind_pgbouncer_only_a_long_silence_makes_a_worker_dead(app, pooled_url):
    write(app, stale=0.3, silent=3)
    job = send(app, "gated", "a")
    quiet = start(app, DATABASE_URL=pooled_url)
    wait_for_note(app, "start a")
    judge = start(app)
    quiet.signal(signal.SIGSTOP)
    # As the pooler does itself from time to time. It says nothing about the pooler's clients.
    app.database.query(
        """
        SELECT pg_terminate_backend(pid) FROM pg_stat_activity
        WHERE datname = current_database() AND pid <> pg_backend_pid()
            AND pid NOT IN (SELECT unnest(sessions) FROM dramatiq.worker WHERE pid = %s)
        """,
        [judge.pid],
    )
    [(last_beat,)] = app.database.query(
        "SELECT heartbeat_at FROM dramatiq.worker WHERE pid = %s", [quiet.pid]
    )

    wait_for_note(app, "start a", times=2)
    [(rescued_at,)] = app.database.query("SELECT ended_at FROM dramatiq.history WHERE id = %s", [job])
    assert (rescued_at - last_beat).total_seconds() >= 3
