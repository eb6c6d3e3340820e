"""The history is complete however many jobs run or are removed, and says what it does not know."""

import re
import time
from datetime import timedelta

import pytest

from mainline_jobs.insight.status import read_status
from mainline_jobs.insight.timeline import read_timeline
from mainline_jobs.model import Outcome
from mainline_jobs.store import claims
from mainline_jobs.store.reading import history
from tests.erasure.trial import dump
from tests.insight.blame.past import Past, shares
from tests.support import wait_for_state, wait_until

STARVED = "cron for tenant globex waited 22 s while its threads were held by scan for tenant acme (100%)"
SUMS = """
    SELECT width, sum(done), sum(failed), sum(late), round(sum(thread_seconds)) FROM dramatiq.summary
    GROUP BY width ORDER BY width
"""


def starve(past):
    past.enter(0, "w", 1, ["scan", "cron", "noise"])
    past.job("scan", 10, 10, 33, tenant="acme")
    past.job("cron", 11, 33, 33.001, tenant="globex")


def run(past, kind, since, worker="w"):
    """A job that is still running."""
    sql = "UPDATE dramatiq.queue SET state = 'consumed', claim = 1 WHERE message_id = %s"
    past.database.query(sql, [job := past.job(kind, since, since, since, worker)])
    return job


def test_a_starvation_shows_however_many_jobs_finish_just_afterwards(past, database, read):
    starve(past)
    past.traffic(51_000, 34, 40, queue="work")
    past.summarise()

    assert STARVED in read("/")
    for span in (None, 900, 86_400):
        assert STARVED in read("/timeline", span=span)
    assert STARVED in read("/timeline", span=2, until=past.at(12).timestamp())
    assert read_status(database).queues[0].jobs["done"] == 51_002


def test_a_backlog_too_large_to_read_is_blamed_from_the_summaries(past):
    past.enter(0, "w", 4, ["noise", "cron"])
    past.traffic(16_000, 10, 30, queue="work")
    past.job("cron", 10.5, 30, 30.1)
    past.summarise()
    assert shares(past.lane().blames[0].causes) == pytest.approx({"threads noise": 1}, abs=0.001)


def test_every_width_counts_each_attempt_once_however_the_turns_fall(past, database):
    starve(past)
    past.job("cron", 200, 200, 450.5)
    for second in (10, 11, 20, 33, 34, 34, 300, 450, 451):
        past.summarise(second)
    assert database.query(SUMS) == [
        (width, 3, 0, 1, pytest.approx(273.5, abs=0.5)) for width in (1, 10, 120, 1800)
    ]


def test_jobs_that_are_removed_before_their_summary_still_count(past, database, read):
    starve(past)
    database.query(
        "INSERT INTO dramatiq.attempt "
        "(message_id, claim, attempt, queue_name, kind, started_at, ended_at, ending) "
        "SELECT message_id, 1, 1, 'work', kind, %s, %s, 'retry' FROM dramatiq.queue WHERE kind = 'scan'",
        (past.at(1), past.at(3)),
    )
    database.query("SELECT dramatiq.remove(array_agg(message_id)) FROM dramatiq.queue")
    assert STARVED in read("/timeline")
    past.summarise()
    assert STARVED in read("/timeline")
    assert database.query(SUMS)[0] == (1, 2, 1, 1, 25)
    assert database.query("SELECT count(*) FROM dramatiq.removed_attempt") == [(0,)]


def test_a_long_job_holds_its_thread_in_every_turn_while_it_runs(past):
    past.enter(0, "w", 1, ["scan"])
    run(past, "scan", 0)
    for second in (5, 30, 60):
        past.summarise(second)
    assert past.lane(120, 120).threads["scan"] == pytest.approx([1] * 120)


@pytest.mark.parametrize("ending", ["done", "dead"])
def test_an_outcome_that_an_outage_held_up_is_still_counted(past, database, ending):
    past.enter(0, "w", 1, ["scan"])
    job = run(past, "scan", 0)
    past.summarise(580)
    now = time.perf_counter()
    outcome = Outcome(job, 1, ending, started=now - 600, ended=now - 300)
    with database.connect() as connection:
        claims.trip(connection, claims.Request("w", 1, "work"), [outcome])
    [queue] = read_status(database).queues
    assert (queue.jobs["done"], queue.error_rate) == ((1, 0) if ending == "done" else (0, 1))


@pytest.mark.parametrize("rescued", [False, True])
def test_a_killed_worker_holds_no_thread_after_its_last_heartbeat(past, database, rescued):
    past.enter(0, "w", 1, ["scan"])
    run(past, "scan", 0)
    database.query("UPDATE dramatiq.worker SET heartbeat_at = %s, sessions = '{0}'", [past.at(30)])
    if rescued:
        database.query("SELECT dramatiq.rescue('me', true, '4 s', '90 s')")
    lane = past.lane(120, 120)
    assert lane.threads["scan"] == pytest.approx([1] * 30 + [0] * 90)
    assert not any(lane.unheard)
    assert read_status(database).queues[0].error_rate == (1 if rescued else None)


def test_a_silent_workers_threads_are_not_known_behind_a_pooler(past, database, read):
    past.enter(0, "w", 1, ["scan"])
    run(past, "scan", 0)
    database.query("UPDATE dramatiq.worker SET heartbeat_at = %s, silent_after = '1 day'", [past.at(30)])
    lane = past.lane(120, 120)
    assert lane.threads["scan"] == pytest.approx([1] * 30 + [0] * 90)
    assert lane.unheard[31:] == pytest.approx([1] * 89)
    assert "not known: their worker was silent" in read("/timeline")


def test_the_time_before_the_history_began_is_not_called_calm(past, database, read):
    database.query("INSERT INTO dramatiq.summarised VALUES (%(at)s, %(at)s)", {"at": past.at(100)})
    past.job("cron", 200, 200, 201)
    assert "work within its max_wait" in read("/timeline")
    assert read_status(database).history_since == past.at(100)
    for page in (read("/timeline", span=900), read("/timeline", span=10, until=past.at(50).timestamp())):
        assert "Nothing is known of the time before" in page
        assert not re.search("within its max_wait|Nothing ran", page)


def test_summaries_that_are_far_behind_say_so_and_catch_up(past, database, read, monkeypatch):
    monkeypatch.setattr(history, "MOST_UNSUMMARISED", 1)
    past.job("cron", 1, 1, 2)
    past.summarise(5)
    starve(past)
    assert "the summaries are" in read("/").lower()
    assert re.search("Nothing is known yet .* work partly unknown", read("/timeline"))
    # A wait that began in an earlier period may have ended since.
    assert "work partly unknown" in read("/timeline", span=3, until=past.at(4).timestamp())

    # The last release's workers do this too, as they prune.
    database.query("SELECT dramatiq.prune('work', '7 days', 1000)")
    assert STARVED in read("/timeline")
    assert "known" not in read("/timeline")


def test_an_old_wait_keeps_its_victim_and_is_not_blamed_on_a_guess(database):
    past = Past(database, ago=3 * 86_400)
    starve(past)
    past.summarise()
    database.query("SELECT dramatiq.prune_summaries(1000)")
    assert database.query("SELECT DISTINCT width FROM dramatiq.summary ORDER BY 1") == [(120,), (1800,)]
    assert shares(past.lane(604_800).blames[0].causes) == {"threads scan": 1}

    database.query("DELETE FROM dramatiq.queue")
    for span, until in ((604_800, None), (2, 12)):
        [blame] = past.lane(span, until).blames
        assert (blame.waiter, shares(blame.causes)) == ("cron for tenant globex", {"no_detail": 1})


def test_a_period_keeps_a_bounded_number_of_waits_and_tenants(past, database):
    database.query(
        """
        INSERT INTO dramatiq.queue
            (message_id, queue_name, kind, tenant, state, sent_at, run_at, started_at, mtime)
        SELECT gen_random_uuid(), 'work', 'export', n, 'done', ready, ready, at, at + '0.9 s'
        FROM generate_series(1, 500) AS n, LATERAL (SELECT %s + n * interval '20 ms') AS start (at),
            LATERAL (SELECT at - interval '1 min' * random()) AS sent (ready)
        """,
        [past.at(100)],
    )
    for second in (103, 107, 120):
        past.summarise(second)
    [(waits, tenants)] = database.query(
        """
        SELECT (SELECT count(*) FROM dramatiq.long_wait GROUP BY width, starts_at ORDER BY 1 DESC LIMIT 1),
            (SELECT max((SELECT count(*) FROM jsonb_object_keys(tenants))) FROM dramatiq.summary)
        """
    )
    assert 5 <= waits <= 7
    assert tenants == 8


def test_erasing_a_tenant_leaves_its_miss_without_its_name(past, broker, url, read):
    starve(past)
    past.summarise(40)
    past.job("cron", 50, 50, 51, tenant="globex")
    for tenant in ("acme", "globex"):
        broker.control.erase(tenant=tenant)
    assert not re.search("acme|globex", "".join(dump(url).values()))
    assert "cron waited 22 s while its threads were held by scan (100%)" in read("/timeline")


def test_a_worker_skips_its_turn_while_another_is_summarising(past, database):
    starve(past)
    with database.connect() as other:
        other.query("BEGIN; SELECT dramatiq.summarise()")
        assert database.query("SELECT dramatiq.summarise()") == [(False,)]
        other.query("COMMIT")
    assert database.query(SUMS)[0] == (1, 2, 0, 1, 23)


def test_a_turn_costs_no_more_after_many_jobs_even_while_vacuum_is_held_off(past, database):
    def buffers(second):
        past.job("cron", second - 3, second - 2, second - 1)
        sql = "EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) SELECT dramatiq.summarise_until(%s)"
        plan = database.query(sql, [past.at(second)])[0][0][0]["Plan"]
        return plan["Shared Hit Blocks"] + plan["Shared Read Blocks"]

    past.enter(0, "w", 2, ["cron"])
    run(past, "scan", 0)
    few = min(buffers(second) for second in (5, 10, 15))
    with database.connect() as idle:
        idle.query("BEGIN; SELECT pg_current_xact_id()")
        past.traffic(5000, 20, 30, queue="work")
        for change in ("state = 'consumed', claim = 1", "state = 'done', claim = NULL"):
            database.query(f"UPDATE dramatiq.queue SET {change} WHERE kind = 'noise'")
        past.summarise(100)
        assert min(buffers(second) for second in (105, 110)) < few + 60


def test_summaries_go_on_after_the_clock_is_set_back(past, database):
    past.job("cron", 3000, 3000, 3001)
    past.summarise(4000)
    assert database.query("SELECT dramatiq.summarise()") == [(True,)]
    assert database.query("SELECT dramatiq.summarised_until() < now()") == [(True,)]
    assert read_status(database).queues[0].done_per_minute == 0


def test_workers_write_the_summaries(routed, start_worker, database, monkeypatch):
    monkeypatch.setattr("mainline_jobs.worker.upkeep.summariser._EVERY", 0.1)
    work = routed(actor_name="work")(lambda: None)
    start_worker()
    wait_for_state(database, work.send(), "done")
    wait_until(lambda: database.query("SELECT 1 FROM dramatiq.summary"))
    database.query("DELETE FROM dramatiq.queue")
    assert read_status(database).queues[0].jobs["done"] == 1
    assert list(read_timeline(database, timedelta(hours=1), None).queues[0].threads) == ["work"]
