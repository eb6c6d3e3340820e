import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest

from mainline_jobs import Broker, Registry, actor, current_job
from mainline_jobs.store import workers
from mainline_jobs.worker.membership import publish_schedules
from mainline_jobs.worker.scheduler import send_due_ticks
from tests.support import wait_until

HOUR = timedelta(hours=1)
NOON = datetime(2020, 1, 1, 12, tzinfo=UTC)


@pytest.fixture
def deploy(url, database):
    """Do what a booting worker does for an app whose `report` actor has these options."""

    def deploy(reconnecting=False, **options):
        broker = Broker(url, registry=Registry())
        broker.registry.add_queue("cron", budget=1)
        broker.registry.add_kind("report", queue="cron")
        actor(lambda: None, actor_name="report", broker=broker, **options)
        database.borrow(lambda c: publish_schedules(broker, c, "cron", overwrite=not reconnecting))
        return broker

    return deploy


def set_next_tick(database, tick):
    database.query("UPDATE dramatiq.schedule SET next_tick = %s", [tick])


def schedules(database):
    return database.query("SELECT kind, spec, date_part('epoch', next_tick) FROM dramatiq.schedule")


def step(broker, database, now, seen=None):
    """One turn of a worker that has just started."""
    with database.connect() as connection:
        at = now.timestamp()
        send_due_ticks(connection, seen or schedules(database), broker.tick_job, at, watched_since=at - 1)


def sent_ticks(database):
    return [tick for (tick,) in database.query("SELECT scheduled_at FROM dramatiq.job ORDER BY 1")]


def test_workers_that_race_for_a_tick_make_one_job(deploy, database):
    broker = deploy(every=HOUR, catch_up="all")
    set_next_tick(database, NOON)
    seen, together = schedules(database), threading.Barrier(8)

    def race(_):
        together.wait()
        step(broker, database, NOON, seen)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(race, range(8)))
    assert sent_ticks(database) == [NOON]


@pytest.mark.parametrize(("catch_up", "hours"), [(None, [3]), ("all", [0, 1, 2, 3]), ("none", [])])
def test_after_downtime_catch_up_chooses_the_ticks_that_are_sent(deploy, database, caplog, catch_up, hours):
    deploy(cron="0 * * * *", catch_up=catch_up)
    set_next_tick(database, NOON)
    broker = deploy(cron="0 * * * *", catch_up=catch_up)
    step(broker, database, NOON + 3.5 * HOUR)
    assert sent_ticks(database) == [NOON + n * HOUR for n in hours]
    assert ("Skipped ticks of report" in caplog.text) == (catch_up != "all")
    assert schedules(database)[0][2] == (NOON + 4 * HOUR).timestamp()


@pytest.mark.parametrize(("catch_up", "hours"), [("latest", [0]), ("none", [0]), ("all", [0, 1, 2])])
def test_a_tick_is_skipped_and_logged_while_the_last_has_not_started(
    deploy, database, caplog, catch_up, hours
):
    broker = deploy(every=HOUR, catch_up=catch_up)
    set_next_tick(database, NOON)
    for n in range(3):
        step(broker, database, NOON + n * HOUR)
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


def test_a_changed_schedule_takes_effect_on_deploy_and_old_workers_follow_it(deploy, database):
    old = deploy(every=HOUR)
    set_next_tick(database, NOON)
    stale = schedules(database)
    deploy(cron="0 2 1 1 *")
    deploy(every=HOUR, reconnecting=True)
    step(old, database, NOON, stale)
    assert sent_ticks(database) == []

    new_year = datetime.fromtimestamp(schedules(database)[0][2], UTC)
    assert (new_year.month, new_year.day, new_year.hour) == (1, 1, 2)
    step(old, database, new_year)
    assert sent_ticks(database) == [new_year]
    assert schedules(database)[0][2] == new_year.replace(year=new_year.year + 1).timestamp()


def test_changing_only_catch_up_keeps_the_missed_ticks(deploy, database):
    deploy(every=HOUR)
    set_next_tick(database, NOON)
    step(deploy(every=HOUR, catch_up="all"), database, NOON + HOUR)
    assert sent_ticks(database) == [NOON, NOON + HOUR]


def test_a_removed_schedule_ends_on_deploy_and_an_old_worker_cannot_bring_it_back(deploy, database):
    old = deploy(every=HOUR)
    set_next_tick(database, NOON)
    stale = schedules(database)
    database.borrow(lambda c: workers.enter(c, workers.Identity("cron"), epoch=0, budget=1, routes={}))
    database.query("UPDATE dramatiq.worker SET started_at = %s", [NOON])
    deploy()
    deploy(every=HOUR, reconnecting=True)
    step(old, database, NOON, stale)
    assert (schedules(database), sent_ticks(database)) == ([], [])


def test_a_schedule_comes_back_when_the_deploy_that_removed_it_is_withdrawn(routed, start_worker, app):
    @routed("cron", budget=2, every=HOUR)
    def report(): ...

    def published():
        budgets = app.database.query("SELECT budget FROM dramatiq.declared_queue")
        return [kind for kind, *_ in schedules(app.database)], budgets

    start_worker()
    wait_until(lambda: published() == (["report"], [(2,)]))
    app.write("""
        registry.add_queue("cron", budget=5)
        registry.add_kind("other", queue="cron")
        actor(lambda: None, actor_name="other")
    """)
    canary = app.worker()
    wait_until(lambda: published() == ([], [(5,)]))
    canary.kill()
    wait_until(lambda: published() == (["report"], [(2,)]))


def test_a_schedule_that_was_tidied_away_comes_back_with_its_workers(deploy, database):
    database.borrow(lambda c: workers.enter(c, workers.Identity("cron"), epoch=0, budget=1, routes={}))
    deploy(every=HOUR, reconnecting=True)
    assert [kind for kind, *_ in schedules(database)] == ["report"]


def test_a_schedule_that_one_worker_cannot_read_does_not_stop_its_others(deploy, database, caplog):
    broker = deploy(every=HOUR)
    set_next_tick(database, NOON)
    unreadable = ("newer", {"cron": "0 2 * * *", "timezone": "Not/Here"}, NOON.timestamp())
    step(broker, database, NOON, [unreadable, *schedules(database)])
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
