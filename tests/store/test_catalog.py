"""The stored queues, routes, limits and schedules follow from what the live workers declare."""

import itertools
from datetime import timedelta

import pytest

from mainline_jobs.control import Control
from mainline_jobs.store import workers
from tests.deploys import Deploy
from tests.support import wait_until

HOURLY = {"every": timedelta(hours=1)}
SECOND = timedelta(seconds=1)


def catalog(database):
    return [
        database.query(f"SELECT {columns} ORDER BY 1, 2")
        for columns in (
            "name, budget FROM dramatiq.declared_queue",
            "kind, queue_name FROM dramatiq.route",
            "kind, count, per_tenant FROM dramatiq.rate_rule",
            "kind, queue_name FROM dramatiq.schedule",
        )
    ]


def make_due(database):
    database.query("UPDATE dramatiq.schedule SET next_tick = '2020-01-01 00:00Z'")


def tidy(database):
    database.borrow(workers.tidy)


def test_a_schedule_that_moves_to_another_queue_ticks_in_any_order_of_starts_and_stops(url, database):
    old = Deploy(url, {"report": ("a", HOURLY), "other": ("a", {})})
    new = Deploy(url, {"report": ("b", HOURLY), "other": ("a", {})})
    for order in itertools.permutations(["new a", "new b", "old restarts", "old stops"]):
        if order.index("old stops") < order.index("old restarts"):
            continue
        database.query("DELETE FROM dramatiq.worker; DELETE FROM dramatiq.queue")
        live = {"old": old.start("a")}
        for event in order:
            if event.startswith("old"):
                live.pop("old").leave()
            if event != "old stops":
                name = event if event.startswith("new") else "old"
                live[name] = new.start(event[-1]) if event.startswith("new") else old.start("a")
            for group in live.values():
                group.beat()
            if live.keys() & {"old", "new b"}:
                make_due(database)
                for group in live.values():
                    group.tick()
                served = [group.queue for group in live.values()]
                sent = database.query("DELETE FROM dramatiq.queue RETURNING queue_name")
                assert [queue in served for (queue,) in sent] == [True], (order, event)
        assert catalog(database)[3] == [("report", "b")]


def test_a_tick_left_in_a_queue_that_has_gone_does_not_stop_its_schedule(url, database):
    old = Deploy(url, {"report": ("a", HOURLY)}).start("a")
    make_due(database)
    old.tick()
    old.leave()
    new = Deploy(url, {"report": ("b", HOURLY)}).start("b")
    make_due(database)
    new.tick()
    assert database.query("SELECT queue FROM dramatiq.job ORDER BY 1") == [("a",), ("b",)]


def test_workers_of_one_queue_that_know_different_kinds_each_tick_their_own(routed, start_worker, app, ran):
    routed("cron", actor_name="ours", every=SECOND / 10)(lambda: ran.append(len(app.notes)))
    start_worker()
    app.write("""
        registry.add_queue("cron", budget=5)
        registry.add_kind("theirs", queue="cron")
        actor(lambda: note("ticked"), actor_name="theirs", every=timedelta(seconds=0.1))
    """)
    canary = app.worker()
    wait_until(lambda: ran and ran[-1] > 5)
    assert catalog(app.database)[0] == [("cron", 5)]
    canary.kill()
    wait_until(lambda: catalog(app.database) == [[("cron", 2)], [("ours", "cron")], [], [("ours", "cron")]])


def test_a_tick_is_not_lost_while_the_only_worker_that_knows_its_kind_restarts(url, database):
    deploy = Deploy(url, {"report": ("cron", HOURLY)})
    first, other = deploy.start("cron"), Deploy(url, {"other": ("cron", {})}).start("cron")
    make_due(database)
    first.leave()
    other.beat()
    assert catalog(database)[3] == []
    deploy.start("cron").tick()
    assert database.query("SELECT kind FROM dramatiq.job") == [("report",)]


def test_a_withdrawn_deploy_takes_its_changes_with_it(url, database):
    old = Deploy(url, {"report": ("cron", HOURLY | {"rate_limit": (20, 10 * SECOND)})}).start("cron")
    before = catalog(database)
    limits = {"rate_limit": (2, SECOND), "tenant_rate_limit": (1, SECOND)}
    new = Deploy(url, {"report": ("cron", limits), "new": ("more", {})}, budget=5).start("cron")
    assert catalog(database) == [
        [("cron", 5), ("more", 5)],
        [("new", "more"), ("report", "cron")],
        [("report", 1, True), ("report", 2, False), ("report", 20, False)],
        [],
    ]
    new.leave()
    old.beat()
    assert catalog(database) == before


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM dramatiq.schedule; TRUNCATE dramatiq.rate_rule, dramatiq.route, dramatiq.declared_queue",
        "UPDATE dramatiq.route SET queue_name = 'x'; UPDATE dramatiq.declared_queue SET budget = 9",
        "UPDATE dramatiq.schedule SET queue_name = 'x'",
        "DELETE FROM dramatiq.declaration",
    ],
)
def test_the_next_beat_repairs_any_damage_and_then_beats_have_nothing_to_do(url, database, damage):
    group = Deploy(url, {"report": ("cron", HOURLY | {"rate_limit": (2, SECOND)})}).start("cron")
    before = catalog(database)
    database.query(damage)
    assert group.beat()
    assert catalog(database) == before
    make_due(database)
    group.tick()
    tidy(database)
    assert not group.beat()


def test_the_catalog_outlasts_the_last_worker(url, database):
    group = Deploy(url, {"report": ("cron", HOURLY | {"rate_limit": (2, SECOND)})}).start("cron")
    before = catalog(database)
    group.leave()
    database.query("SELECT dramatiq.reconcile('[]')")
    assert catalog(database) == before
    assert all(before)


def test_a_queue_that_migrate_declares_stays_while_old_workers_run_and_restart(url, database):
    old = Deploy(url, {"work": ("old", {})})
    group = old.start("old")
    new = Deploy(url, {"work": ("old", {}), "report": ("new", HOURLY)}, budget=7)
    new.announce()
    group.leave()
    group = old.start("old")
    tidy(database)
    Control(database).pause("new")
    assert catalog(database) == [[("new", 7), ("old", 1)], [("report", "new"), ("work", "old")], [], []]

    old.announce()  # The deploy is called off.
    group.beat()
    assert catalog(database)[0] == [("old", 1)]


def test_a_deploy_that_never_comes_is_forgotten(url, database):
    Deploy(url, {"work": ("old", {})}).start("old")
    Deploy(url, {"report": ("new", {})}).announce()
    database.query("UPDATE dramatiq.declaration SET expected_until = expected_until - interval '8 days'")
    tidy(database)
    assert catalog(database)[0] == [("old", 1)]
