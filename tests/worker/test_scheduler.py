import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest

from mainline_jobs import current_job
from mainline_jobs.store import ticks
from mainline_jobs.worker.upkeep.scheduler import send_ticks
from tests.deploys import Deploy
from tests.support import wait_until

HOUR = timedelta(hours=1)
NOON = datetime(2020, 1, 1, 12, tzinfo=UTC)


@pytest.fixture
def deploy(url, database):
    """A worker, with no threads, of an app whose `report` actor has these options."""
    return lambda **options: Deploy(url, {"report": ("cron", options)}).start("cron")


def set_next_tick(database, tick):
    database.query("UPDATE dramatiq.schedule SET next_tick = %s", [tick])


def next_tick(database):
    [(tick,)] = database.query("SELECT next_tick FROM dramatiq.schedule")
    return tick


def due(group, database):
    return database.borrow(lambda connection: ticks.due(connection, group.id).due)


def step(group, database, now, seen=None):
    """One turn of a worker that has just started."""
    seen = seen or due(group, database)
    with database.connect() as connection:
        send_ticks(connection, seen, group.broker.tick_job, now, watched_since=now - timedelta(seconds=1))


def end_jobs(database, change="state = 'done'"):
    database.query(f"UPDATE dramatiq.queue SET started_at = now(), {change} WHERE state <> 'done'")


def sent_ticks(database):
    return [tick for (tick,) in database.query("SELECT scheduled_at FROM dramatiq.job ORDER BY 1")]


def test_workers_that_race_for_a_tick_make_one_job(deploy, database):
    group = deploy(every=HOUR, catch_up="all")
    set_next_tick(database, NOON)
    seen, together = due(group, database), threading.Barrier(8)

    def race(_):
        together.wait()
        step(group, database, NOON, seen)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(race, range(8)))
    assert sent_ticks(database) == [NOON]


@pytest.mark.parametrize(("catch_up", "hours"), [(None, [3]), ("all", [0, 1, 2, 3]), ("none", [])])
def test_after_downtime_catch_up_chooses_the_ticks_that_are_sent(deploy, database, caplog, catch_up, hours):
    deploy(cron="0 * * * *", catch_up=catch_up)
    set_next_tick(database, NOON)
    group = deploy(cron="0 * * * *", catch_up=catch_up)
    step(group, database, NOON + 3.5 * HOUR)
    assert sent_ticks(database) == [NOON + n * HOUR for n in hours]
    assert ("Skipped ticks of report" in caplog.text) == (catch_up != "all")
    assert next_tick(database) == NOON + 4 * HOUR


@pytest.mark.parametrize(("catch_up", "hours"), [("latest", [0]), ("none", [0]), ("all", [0, 1, 2])])
def test_a_tick_is_skipped_and_logged_while_the_last_has_not_started(
    deploy, database, caplog, catch_up, hours
):
    group = deploy(every=HOUR, catch_up=catch_up)
    set_next_tick(database, NOON)
    for n in range(3):
        step(group, database, NOON + n * HOUR)
    assert sent_ticks(database) == [NOON + n * HOUR for n in hours]
    assert caplog.text.count("the previous one has not started") == 3 - len(hours)


def test_a_tick_that_is_still_running_does_not_hold_back_the_next(routed, start_worker):
    seen, finish = [], threading.Event()

    @routed(budget=2, every=timedelta(seconds=0.2))
    def slow():
        seen.append(current_job().scheduled_at)
        finish.wait(30)

    start_worker()
    wait_until(lambda: len(seen) == 2)
    finish.set()
    assert all(tick.microsecond % 200_000 == 0 for tick in seen)


@pytest.mark.parametrize("last", ["state = 'consumed', claim = 1", "hold = 'time', attempt = 2"])
def test_without_overlap_a_tick_is_skipped_while_the_last_is_running_or_retrying(
    deploy, database, caplog, last
):
    group = deploy(every=HOUR, overlap=False)
    set_next_tick(database, NOON)
    step(group, database, NOON)
    end_jobs(database, last)
    step(group, database, NOON + HOUR)
    end_jobs(database, "state = 'rejected', claim = NULL, hold = NULL")
    step(group, database, NOON + 2 * HOUR)
    assert sent_ticks(database) == [NOON, NOON + 2 * HOUR]
    assert "has not ended (overlap=False)" in caplog.text


def test_without_overlap_all_missed_ticks_run_in_order_one_at_a_time(routed, start_worker, database):
    seen = []

    @routed(budget=3, every=HOUR, catch_up="all", overlap=False, max_retries=1, min_backoff=1, max_backoff=2)
    def bill():
        seen.append(current_job().scheduled_at)
        assert len(seen) > 1  # The first tick is retried, and the second waits for that.

    start_worker()
    wait_until(lambda: database.query("SELECT 1 FROM dramatiq.schedule"))
    first = next_tick(database) - 3 * HOUR
    set_next_tick(database, first)
    wait_until(lambda: len(seen) >= 4)
    assert seen[:4] == [first, first, first + HOUR, first + 2 * HOUR]


@pytest.mark.parametrize("scope", ["kind", "queue"])
@pytest.mark.parametrize(("catch_up", "hours"), [("latest", [2]), ("none", []), ("all", [0, 1, 2])])
def test_ticks_in_a_pause_are_missed_ticks(deploy, database, scope, catch_up, hours):
    group = deploy(every=HOUR, catch_up=catch_up)
    paused = {scope: "report" if scope == "kind" else "cron"}
    set_next_tick(database, NOON)
    group.broker.control.pause(**paused)
    for n in range(3):
        step(group, database, NOON + n * HOUR)
    group.broker.control.resume(**paused)
    assert sent_ticks(database) == [NOON + n * HOUR for n in hours]
    end_jobs(database)
    step(group, database, NOON + 3 * HOUR)
    assert sent_ticks(database)[len(hours) :] == [NOON + 3 * HOUR]


def test_a_changed_schedule_takes_effect_on_deploy_and_old_workers_follow_it(deploy, database):
    old = deploy(every=HOUR)
    set_next_tick(database, NOON)
    stale = due(old, database)
    deploy(cron="0 2 1 1 *")
    deploy(every=HOUR)
    step(old, database, NOON, stale)
    assert sent_ticks(database) == []

    new_year = next_tick(database).astimezone(UTC)
    assert (new_year.month, new_year.day, new_year.hour) == (1, 1, 2)
    set_next_tick(database, new_year := new_year.replace(year=2020))
    step(old, database, new_year)
    assert sent_ticks(database) == [new_year]
    assert next_tick(database) == new_year.replace(year=2021)


def test_changing_only_catch_up_keeps_the_missed_ticks(deploy, database):
    deploy(every=HOUR)
    set_next_tick(database, NOON)
    step(deploy(every=HOUR, catch_up="all"), database, NOON + HOUR)
    assert sent_ticks(database) == [NOON, NOON + HOUR]


def test_a_removed_schedule_ends_on_deploy_and_an_old_worker_cannot_bring_it_back(deploy, database):
    old = deploy(every=HOUR)
    set_next_tick(database, NOON)
    stale = due(old, database)
    deploy()
    deploy(every=HOUR)
    step(old, database, NOON, stale)
    assert (database.query("TABLE dramatiq.schedule"), sent_ticks(database)) == ([], [])


def test_a_schedule_that_one_worker_cannot_read_does_not_stop_its_others(deploy, database, caplog):
    group = deploy(every=HOUR)
    set_next_tick(database, NOON)
    unreadable = ticks.DueSchedule(
        "newer", "newer", {"cron": "0 2 * * *", "timezone": "Not/Here"}, True, NOON
    )
    step(group, database, NOON, [unreadable, *due(group, database)])
    assert sent_ticks(database) == [NOON]
    assert "newer" in caplog.text


def test_a_two_second_schedule_on_three_workers_with_one_killed_has_no_gap_and_no_double_tick(app):
    app.write("""
        registry.add_queue("cron", budget=2)
        registry.add_kind("tick", queue="cron")

        @actor(every=timedelta(seconds=2))
        def tick():
            note(os.getpid(), current_job().scheduled_at.timestamp())
    """)
    workers = {worker.pid: worker for worker in (app.worker() for _ in range(3))}
    before = len(app.notes)
    wait_until(lambda: len(app.notes) > before)
    workers[int(app.notes[-1].split()[0])].kill()
    wait_until(lambda: len(app.notes) >= before + 4)

    ticks = sent_ticks(app.database)
    assert {later - tick for tick, later in pairwise(ticks)} == {timedelta(seconds=2)}
    assert {float(line.split()[1]) for line in app.notes[: before + 4]} <= {t.timestamp() for t in ticks}
