"""broker.schedules: schedules that an app stores at run time."""

import asyncio
import json
import time
import uuid
from contextlib import closing
from datetime import UTC, datetime, timedelta

import psycopg
import psycopg2
import pytest

from mainline_jobs import Snooze, actor, current_job
from mainline_jobs.errors import MessageError, OptionError, RoutingError
from mainline_jobs.insight.doctor import examine
from mainline_jobs.store import workers
from mainline_jobs.testing import open_sandbox
from mainline_jobs.worker.upkeep.scheduler import Scheduler
from tests.deploys import Deploy, StillGroup
from tests.support import wait_until

OFTEN = timedelta(seconds=0.1)
HOUR = timedelta(hours=1)
YEAR = timedelta(days=365)


@pytest.fixture
def digest(routed, ran):
    @routed()
    def digest(customer=None):
        ran.append(customer)

    return digest


def make_due(database):
    database.query("UPDATE dramatiq.stored_schedule SET next_tick = date_trunc('hour', now(), 'UTC')")


def test_a_stored_schedule_sends_its_message_at_each_tick_until_it_is_removed(
    broker, routed, start_worker, database, ran
):
    @routed()
    def digest(customer: uuid.UUID, *, short):
        ran.append((customer, short, current_job().tenant, current_job().scheduled_at))

    start_worker()
    customer = uuid.uuid4()
    message = digest.message_with_options(args=(customer,), kwargs={"short": "é"}, tenant=7, priority=3)
    broker.schedules.set("café", message, every=OFTEN)
    wait_until(lambda: len(ran) >= 3)
    assert {run[:3] for run in ran} == {(customer, "é", "7")}
    assert all(tick.microsecond % 100_000 == 0 for *_, tick in ran)
    assert database.query("SELECT DISTINCT priority FROM dramatiq.job") == [(3,)]

    [stored] = broker.schedules.list(kind=digest, tenant=7)
    assert (stored.name, stored.tenant, stored.every, stored.cron) == ("café", "7", OFTEN, None)
    assert stored.last_tick < stored.next_tick
    assert broker.schedules.list(tenant="other") == []
    assert (broker.schedules.remove("café"), broker.schedules.remove("café")) == (True, False)
    assert broker.schedules.list() == []


def test_setting_a_schedule_again_keeps_its_tick_unless_its_timing_changes(broker, digest, database):
    broker.schedules.set("weekly", digest.message("old"), every=HOUR)
    make_due(database)
    broker.schedules.set("weekly", digest.message("new"), every=HOUR, catch_up="all")
    [kept] = broker.schedules.list()
    assert (kept.message.args, kept.next_tick <= datetime.now(UTC)) == (("new",), True)
    broker.schedules.set("weekly", kept.message, cron="0 8 * * 1", timezone="Asia/Tokyo")
    [changed] = broker.schedules.list()
    assert changed.next_tick > datetime.now(UTC)
    assert (changed.next_tick.weekday(), changed.next_tick.hour) == (6, 23)


@pytest.mark.parametrize(
    ("name", "send", "options", "error", "text"),
    [
        ("a", {}, {"cron": "61 * * * *"}, OptionError, "schedule 'a': cron="),
        ("a", {}, {"cron": "0 8 * * 1", "timezone": "Asia/Tokio"}, OptionError, "Asia/Tokyo"),
        ("a", {}, {}, OptionError, "neither cron nor every"),
        ("a", {}, {"every": 5}, OptionError, "every is a timedelta"),
        ("a", {}, {"every": HOUR, "overlap": "no"}, OptionError, "True or False"),
        ("a", {}, {"every": HOUR, "catchup": "all"}, OptionError, "Did you mean 'catch_up'"),
        ("a", {}, {"every": HOUR, "tenant": "acme"}, OptionError, "Give it to the message"),
        ("", {}, {"every": HOUR}, OptionError, "name is a non-empty string"),
        ("a\0", {}, {"every": HOUR}, OptionError, "NUL"),
        ("a", {"args": (1, 2)}, {"every": HOUR}, MessageError, "too many"),
        ("a", {"args": (object(),)}, {"every": HOUR}, MessageError, "customer"),
        ("a", {"delay": 5}, {"every": HOUR}, OptionError, "its message has delay"),
        ("a", {"queue": "wrok"}, {"every": HOUR}, RoutingError, "Did you mean 'work'"),
    ],
)
def test_bad_input_is_refused_before_the_database_is_asked(name, send, options, error, text):
    broker = Deploy("", {}).broker
    broker.registry.add_queue("work", budget=1)
    broker.registry.add_kind("digest", queue="work")
    digest = actor(lambda customer=None: None, actor_name="digest", broker=broker)
    with pytest.raises(error, match=text):
        broker.schedules.set(name, digest.message_with_options(**send), **options)


def test_an_open_transaction_holds_up_only_the_schedules_that_it_touches(
    broker, digest, start_worker, url, ran
):
    broker.schedules.set("replaced", digest.message("old"), every=OFTEN)
    broker.schedules.set("unique", digest.message_with_options(args=("unique",), unique_key="k"), every=OFTEN)
    broker.schedules.set("free", digest.message("free"), every=OFTEN)
    with closing(psycopg2.connect(url)) as connection:
        with broker.using(connection):
            broker.schedules.set("replaced", digest.message("new"), every=OFTEN)
            broker.schedules.set("added", digest.message("added"), every=OFTEN)
            digest.send_with_options(unique_key="k")
            assert len(broker.schedules.list()) == 4
        start_worker()
        wait_until(lambda: ran.count("free") >= 5 and "unique" in ran)
        assert set(ran) == {"free", "unique"}
        connection.rollback()
    wait_until(lambda: set(ran) == {"free", "old", "unique"})
    assert [(one.name, one.error) for one in broker.schedules.list()] == [
        (name, None) for name in ("free", "replaced", "unique")
    ]


def test_the_async_twins_join_an_async_transaction(broker, digest, url):
    async def main():
        await broker.schedules.aset("kept", digest.message(), every=HOUR)
        async with await psycopg.AsyncConnection.connect(url) as connection:
            with broker.using(connection):
                await broker.schedules.aset("undone", digest.message(), cron="0 8 * * 1")
                assert await broker.schedules.aremove("kept")
                assert [one.name for one in await broker.schedules.alist()] == ["undone"]
            await connection.rollback()
        return await broker.schedules.alist()

    assert [one.name for one in asyncio.run(main())] == ["kept"]


def test_many_schedules_that_are_due_at_once_each_tick_once(broker, digest, start_worker, database, ran):
    for n in range(130):
        broker.schedules.set(n, digest.message(n), every=timedelta(days=36_500), catch_up="all")
    make_due(database)
    start_worker(), start_worker()
    wait_until(lambda: len(ran) >= 130)
    assert sorted(ran) == list(range(130))
    assert database.query("SELECT count(*) FROM dramatiq.job") == [(130,)]


def test_a_stored_schedule_follows_its_kind_to_another_queue_unless_it_is_pinned(url, database):
    old = Deploy(url, {"digest": ("a", {})}).broker
    old.schedules.set("routed", old.actors["digest"].message(), every=HOUR)
    old.schedules.set("pinned", old.actors["digest"].message_with_options(queue="a"), every=HOUR)
    old.close()
    new = Deploy(url, {"digest": ("b", {"priority": 4}), "other": ("a", {})})
    make_due(database)
    new.start("b").tick()
    assert database.query("SELECT queue, priority FROM dramatiq.job") == [("b", 4)]
    new.start("a").tick()
    assert database.query("SELECT queue FROM dramatiq.job ORDER BY 1") == [("a",), ("b",)]


def test_a_paused_tenants_ticks_are_missed_ticks(broker, digest, database):
    for tenant in ("acme", "globex"):
        message = digest.message_with_options(tenant=tenant)
        broker.schedules.set(tenant, message, every=OFTEN, catch_up="none")
    broker.control.pause(tenant="acme")
    make_due(database)
    StillGroup(broker, "work").enter().tick()
    assert [(one.name, bool(one.last_job)) for one in broker.schedules.list()] == [
        ("acme", False),
        ("globex", True),
    ]


@pytest.mark.parametrize("scope", ["queue", "kind", "tenant"])
def test_a_pause_withdraws_no_tick_that_it_does_not_hold(broker, routed, digest, database, scope):
    report = routed(actor_name="report")(lambda: None)
    broker.registry.add_queue("other", budget=1)
    broker.schedules.set("hourly", digest.message_with_options(tenant="acme"), every=HOUR)
    group = StillGroup(broker, "work").enter()
    make_due(database)
    group.tick()
    [schedule] = broker.schedules.list()
    if scope == "queue":
        broker.control.move(schedule.last_job, to="other")
        broker.control.pause("work")
    elif scope == "kind":
        broker.schedules.set("hourly", report.message_with_options(tenant="acme"), every=HOUR)
        broker.control.pause(kind="report")
    else:
        broker.schedules.set("hourly", digest.message_with_options(tenant="globex"), every=HOUR)
        broker.control.pause(tenant="globex")
    database.query("UPDATE dramatiq.stored_schedule SET next_tick = now()")
    group.tick()
    assert broker.job(schedule.last_job).state == "ready"


def test_a_schedule_that_no_longer_fits_its_actor_says_so_and_stops_no_other(broker, digest, app, url):
    broker.schedules.set("stale", digest.message("acme"), every=HOUR)
    broker.schedules.set("sound", digest.message(), every=HOUR)
    make_due(app.database)
    Deploy(url, {"digest": ("work", {})}).start("work").tick()

    sound, stale = json.loads(app.run("schedules", "--json").stdout)
    assert (sound["last_state"], sound["error"], stale["last_job"]) == ("ready", None, None)
    assert "too many positional arguments" in stale["error"]
    [finding] = [one for one in examine(app.database).findings if one.check == "schedules"]
    assert "such as stale: MessageError" in finding.problem
    status = app.run("status", "--check")
    assert (status.returncode, "1 schedule of digest cannot tick" in status.stdout) == (3, True)
    table = app.run("schedules", "--failing").stdout
    assert "every 3600 s" in table
    assert "sound" not in table
    assert app.run("schedules", "--remove", "stale").returncode == 0
    assert [one.name for one in broker.schedules.list()] == ["sound"]


def test_a_sandbox_ticks_stored_schedules_and_their_pipelines(broker, routed, digest, url, ran):
    @routed()
    def customer():
        return current_job().scheduled_at.hour

    with open_sandbox(broker, url) as jobs:
        jobs.now = datetime(2030, 1, 1, tzinfo=UTC)
        broker.schedules.set("daily", customer.message() | digest.message(), cron="0 8,9 * * *")
        jobs.drain(ahead=timedelta(days=1))
        assert ran == [8, 9]
        assert len(jobs.sent(digest)) == 2
        broker.schedules.remove("daily")
        assert jobs.drain(ahead=timedelta(days=1)) == []


def tick(broker, database):
    """Do a worker's ticking once, and return in how many seconds it would look again."""
    database.retrying(broker.publish)
    me = workers.Identity("work")
    with database.connect() as connection:
        workers.enter(connection, me, epoch=0, budget=1, routes={"digest": "work"})
        scheduler = Scheduler(me.id, broker.tick_job, lambda connection: time.monotonic() - 86_400)
        while (wait := scheduler.run(connection)) == 0:
            pass
        workers.leave(connection, me)
    return wait


def ticks_of(database, tenant):
    return database.query("SELECT count(*) FROM dramatiq.job WHERE tenant = %s", [tenant])[0][0]


@pytest.mark.parametrize(("catch_up", "sent"), [("latest", 1), ("all", 4), ("none", 0)])
def test_one_paused_schedule_sends_nothing_and_resumes_as_catch_up_asks(
    broker, digest, database, catch_up, sent
):
    def subscribe(tenant):
        broker.schedules.set(
            tenant, digest.message_with_options(tenant=tenant), every=YEAR, catch_up=catch_up
        )

    subscribe("ann"), subscribe("bob")
    assert (broker.schedules.pause("ann"), broker.schedules.pause("ann")) == (True, False)
    database.query("UPDATE dramatiq.stored_schedule SET next_tick = next_tick - 4 * interval '8760 hours'")
    subscribe("ann")  # As an app does at every start.
    tick(broker, database)
    assert [one.paused for one in broker.schedules.list()] == [True, False]
    assert ticks_of(database, "ann") == 0
    assert ticks_of(database, "bob") > 0 or catch_up == "none"

    assert (asyncio.run(broker.schedules.aresume("ann")), broker.schedules.resume("ann")) == (True, False)
    assert broker.schedules.list()[0].next_tick > datetime.now(UTC) or catch_up != "none"
    tick(broker, database)
    assert ticks_of(database, "ann") == sent
    assert database.query("SELECT action, name, tenant FROM dramatiq.audit ORDER BY id") == [
        ("pause schedule", "ann", "ann"),
        ("resume schedule", "ann", "ann"),
    ]


def test_a_pause_holds_when_the_last_releases_set_clears_the_hold(broker, digest, database):
    broker.schedules.set("ann", digest.message_with_options(tenant="ann"), every=HOUR)
    broker.schedules.pause("ann")
    make_due(database)
    database.query("UPDATE dramatiq.stored_schedule SET held_until = NULL, set_at = now()")
    assert tick(broker, database) == float("inf")
    assert ticks_of(database, "ann") == 0


def test_a_pause_joins_a_transaction_ends_with_its_schedule_and_needs_a_known_name(broker, digest, url):
    broker.schedules.set("ann", digest.message(), every=HOUR)
    with psycopg.connect(url) as connection, broker.using(connection):
        assert broker.schedules.pause("ann")
        connection.rollback()
    assert broker.schedules.pause("ann")
    broker.schedules.remove("ann")
    with pytest.raises(OptionError, match="no stored schedule 'ann'"):
        broker.schedules.pause("ann")
    broker.schedules.set("ann", digest.message(), every=HOUR)
    assert not broker.schedules.list()[0].paused


@pytest.mark.parametrize(
    ("catch_up", "hours"), [("latest", [1, 4, 5]), ("all", [1, 2, 3, 4, 5]), ("none", [1, 5])]
)
def test_a_sandbox_pauses_a_schedule_and_catches_up_as_a_worker_does(
    broker, routed, url, ran, catch_up, hours
):
    note = routed(actor_name="note")(lambda: ran.append(current_job().scheduled_at.hour))
    with open_sandbox(broker, url) as jobs:
        jobs.now = datetime(2030, 1, 1, tzinfo=UTC)
        broker.schedules.set("hourly", note.message(), every=HOUR, catch_up=catch_up)
        jobs.drain(ahead=HOUR)
        broker.schedules.pause("hourly")
        assert jobs.drain(ahead=3.5 * HOUR) == []
        broker.schedules.resume("hourly")
        jobs.drain()
        assert ran == hours[:-1]
        jobs.drain(ahead=HOUR)
    assert ran == hours


@pytest.mark.parametrize(("catch_up", "hours"), [("latest", [1, 1, 4]), ("all", [1, 1, 2, 3, 4])])
def test_a_sandbox_keeps_ticks_from_overlapping(broker, routed, url, ran, catch_up, hours):
    @routed(every=HOUR, overlap=False, catch_up=catch_up)
    def refresh():
        ran.append(current_job().scheduled_at.hour)
        if len(ran) == 1:
            raise Snooze(2.5 * HOUR)

    with open_sandbox(broker, url) as jobs:
        jobs.now = datetime(2030, 1, 1, tzinfo=UTC)
        jobs.drain(ahead=4 * HOUR)
    assert ran == hours
