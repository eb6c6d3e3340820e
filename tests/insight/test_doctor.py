"""Each finding, produced for real."""

import json
import re
import shlex
from datetime import timedelta

import pytest

from mainline_jobs import Broker, Registry, actor
from mainline_jobs.insight.doctor import Limits, examine
from mainline_jobs.local import temporary_postgres
from mainline_jobs.store import Database
from mainline_jobs.store.reading.fleet import declared_routes
from mainline_jobs.worker import Worker
from tests.cli.in_process import command_fixture  # noqa: F401
from tests.faults.support import Proxy, changed_url, pgbouncer
from tests.support import QUICK, count_states, migrated_template, wait_until


@pytest.fixture(scope="module")
def server_url():
    """A server of its own, since the doctor sees every session on it."""
    with temporary_postgres() as server:
        yield server.url


@pytest.fixture(scope="module")
def template(server_url):
    with migrated_template(server_url) as options:
        yield options


@pytest.fixture
def deploy(url):
    """`deploy({kind: queue})` starts a worker of an app with those routes, and returns it."""
    workers = []

    def deploy(routes, at=url):
        broker = Broker(at, registry=Registry(), timings=QUICK)
        for queue in set(routes.values()):
            broker.registry.add_queue(queue, budget=1)
        for kind, queue in routes.items():
            broker.registry.add_kind(kind, queue=queue)
            actor(lambda: None, actor_name=kind, broker=broker)
        workers.append((worker := Worker(broker, ()), broker))
        worker.start()
        with Database(url) as database:
            count = len(set(routes.values()))
            wait_until(lambda: list(declared_routes(database).values()).count(routes) >= count)
            published = "SELECT kind, queue_name FROM dramatiq.route"
            wait_until(lambda: routes.items() <= set(database.query(published)))
        return worker, broker

    yield deploy
    for worker, broker in workers:
        worker.stop(grace=0)
        broker.close()


def findings(database, check, registry=None, **limits):
    return [found for found in examine(database, registry, Limits(**limits)).findings if found.check == check]


def retire(database, worker):
    worker.stop(grace=5)
    wait_until(lambda: not database.query("SELECT 1 FROM dramatiq.worker"))


def test_a_healthy_system_passes_every_check_without_its_app(deploy, command, url):
    deploy({"a": "one", "b": "two"})
    done = command("doctor", "--json", DATABASE_URL=url, MAINLINE_APP="not_installed")
    report = json.loads(done.stdout)
    assert (done.exit_code, report["findings"], set(report["checks"].values())) == (0, [], {"ok"})


def test_an_error_is_printed_with_its_fix_and_exits_with_3(command, empty_url):
    done = command("doctor", DATABASE_URL=empty_url)
    assert done.exit_code == 3
    assert re.search(
        r"error +The Mainline Jobs schema is missing.\s+Fix: Run `mainline-jobs migrate`", done.output
    )
    assert re.search(r"skipped +Every queue has a worker", done.output)
    assert re.search(r"ok +Notifications arrive", done.output)


def test_an_unreachable_database_is_a_finding_without_its_password(server_url):
    with Database(changed_url(server_url, dbname="absent", password="hunter2")) as database:
        report = examine(database)
    assert (report.ok, report.checks["database"], report.checks["schema"]) == (False, "error", "skipped")
    assert "absent" in report.findings[0].problem
    assert "hunter2" not in repr(report)


@pytest.mark.parametrize(
    ("damage", "fix"),
    [
        ("INSERT INTO dramatiq.migration VALUES (99)", "Upgrade"),
        ("DROP TABLE dramatiq.paused CASCADE", "Restore"),
    ],
)
def test_a_newer_or_damaged_schema_is_found(database, damage, fix):
    database.query(damage)
    [found] = examine(database).findings
    assert (found.check, found.fix.split()[0]) == ("schema", fix)


def test_a_queue_whose_worker_has_stopped_is_found_and_its_jobs_are_not_stranded(deploy, database):
    assert "No worker has declared" in examine(database).findings[0].problem
    worker, broker = deploy({"a": "one"})
    retire(database, worker)
    broker.actors["a"].send()
    [found] = examine(database).findings
    assert (found.problem, found.fix) == (
        "Queue one has no live worker, and 1 job waiting.",
        "Start one with `mainline-jobs worker one --app MODULE`.",
    )


def test_with_the_app_a_queue_that_never_had_a_worker_is_found(deploy, command, url):
    deploy({"resize": "media"})
    done = command("doctor", "--app", "shop", DATABASE_URL=url)
    assert "Queue release has no live worker" in done.output
    assert "to release for the app" in done.output


@pytest.mark.parametrize(
    ("routes", "cause", "left"),
    [
        ({"kept": "old"}, "whose workers do not know that kind", {}),
        ({"kept": "new"}, "which is not declared", {}),
        ({"gone": "new"}, "which is not declared", {"scheduled": 1}),
    ],
    ids=["removed kind", "removed queue and kind", "removed queue"],
)
def test_stranded_jobs_are_found_and_the_fix_cures_them(deploy, database, command, url, routes, cause, left):
    worker, old = deploy({"gone": "old"})
    retire(database, worker)
    old.actors["gone"].send_with_options(delay=timedelta(hours=1))
    deploy(routes)
    wait_until(lambda: database.query("SELECT dramatiq.tidy()") and not findings(database, "workers"))
    [found] = wait_until(lambda: findings(database, "stranded"))
    assert found.problem == f"1 job of gone cannot start in queue old, {cause}."

    for fix in re.findall(r"`mainline-jobs (.*?)`", found.fix):
        assert command(*shlex.split(fix), DATABASE_URL=url).exit_code == 0
    assert (findings(database, "stranded"), count_states(database)) == ([], left)


def test_doctor_does_not_vouch_for_jobs_that_the_app_has_no_actor_for(routed, command, url):
    routed(actor_name="forgotten")(lambda: None).send()
    with_app = command("doctor", "--app", "shop", DATABASE_URL=url).output
    assert "1 job of forgotten cannot start" in with_app
    assert "can run every waiting job" not in with_app
    assert "arguments are checked only with --app" in command("doctor", DATABASE_URL=url).output


def test_workers_that_disagree_on_a_route_are_found(deploy, database):
    deploy({"a": "one", "b": "one"})
    deploy({"a": "one", "b": "two"})
    [found] = findings(database, "routing")
    assert re.fullmatch(
        r"The routing of b differs: to \w+ for worker .*; to \w+ for worker .*", found.problem
    )


def test_a_server_that_is_running_out_of_connections_is_found(database):
    [(limit,)] = database.query("SELECT current_setting('max_connections')::integer")
    assert not findings(database, "connections", connection_share=10 / limit)
    held = [database.connect() for _ in range(10)]
    [found] = findings(database, "connections", connection_share=10 / limit)
    for connection in held:
        connection.close()
    assert (found.severity, found.fix.split(",")[0]) == ("warning", "Raise max_connections")


def test_a_role_with_no_room_for_a_missing_worker_is_an_error(deploy, database, url):
    retire(database, deploy({"a": "one", "b": "two"})[0])
    database.query("CREATE ROLE tight LOGIN CONNECTION LIMIT 2 IN ROLE pg_read_all_data")
    with Database(changed_url(url, user="tight")) as limited:
        [found] = findings(limited, "connections")
    assert found.severity == "error"
    assert "needs 2 more" in found.problem
    assert "ALTER ROLE tight CONNECTION LIMIT" in found.fix


def test_listen_is_found_not_to_arrive_behind_pgbouncer(deploy, database, url):
    with pgbouncer(url) as pooled_url, Database(pooled_url) as pooled:
        assert "a pooler's" in findings(pooled, "listen")[0].problem
        worker, _ = deploy({"a": "one"}, at=pooled_url)
        for either in (database, pooled):
            report = examine(either)
            assert (report.ok, [found.check for found in report.findings]) == (True, ["listen"])
            assert "the workers of one" in report.findings[0].problem
        retire(database, worker)


def test_a_notification_that_is_lost_on_the_way_is_found(url):
    class Deaf(Database):
        def query(self, sql, *arguments, **options):
            for link in proxy.links:
                link.silent = link.listening
            return super().query(sql, *arguments, **options)

    with Proxy(url) as proxy, Deaf(proxy.url) as database:
        [found] = findings(database, "listen", notification=timedelta(seconds=0.2))
    assert "did not arrive" in found.problem


def test_an_old_transaction_is_found_without_its_query_and_the_fix_ends_it(database):
    with database.connect() as forgotten:
        forgotten.query("BEGIN; SELECT pg_current_xact_id(), 'a secret'")
        assert not findings(database, "transactions")

        def ours():
            old = findings(database, "transactions", transaction=timedelta(0))
            return [found for found in old if f"Session {forgotten.session} " in found.problem]

        [found] = ours()
        assert "secret" not in repr(found)
        database.query(re.search(r"SELECT \S+\)", found.fix)[0])
        wait_until(lambda: not ours())


def test_another_roles_transaction_is_found_although_its_age_is_hidden(database, url):
    database.query("CREATE ROLE onlooker LOGIN IN ROLE pg_read_all_data")
    with database.connect() as forgotten, Database(changed_url(url, user="onlooker")) as theirs:
        forgotten.query("BEGIN; SELECT pg_current_xact_id()")
        for _ in range(20):
            database.query("SELECT pg_current_xact_id()")
        old = findings(theirs, "transactions", transactions_since=10)
        assert re.search(rf"Session {forgotten.session} .* open for \d+ transactions", repr(old))


def test_a_prepared_transaction_and_then_a_standby_are_found():
    with temporary_postgres() as server, Database(server.url) as database:

        def restart():
            server.stop()
            server.start()

        with database.connect() as connection:
            connection.query_alone("ALTER SYSTEM SET max_prepared_transactions = 1")
        restart()
        database.query("BEGIN; CREATE TABLE t (); PREPARE TRANSACTION 'half done'")
        assert "ROLLBACK PREPARED 'half done'" in repr(
            findings(database, "transactions", transaction=timedelta(0))
        )

        (server.data_dir / "standby.signal").touch()
        restart()
        assert [found.fix for found in examine(database).findings] == ["Point DATABASE_URL at the primary."]


def test_dead_rows_then_empty_space_and_a_disabled_autovacuum_are_found(database):
    def bloat():
        return [found.problem for found in findings(database, "bloat", dead_rows=1000, table_bytes=100_000)]

    with database.connect() as connection:  # Closing it reports its statistics.
        connection.query(
            """
            ALTER TABLE dramatiq.queue SET (autovacuum_enabled = off);
            INSERT INTO dramatiq.queue (message_id, queue_name, kind, state, message, priority)
            SELECT gen_random_uuid(), 'q', 'k', 'done', '{}', n FROM generate_series(1, 3000) AS n;
            DELETE FROM dramatiq.queue WHERE priority > 10
            """
        )
    wait_until(lambda: "dramatiq.queue has 2,990 dead rows beside 10 live ones." in bloat(), what=bloat)
    assert bloat()[0] == "Autovacuum is off for dramatiq.queue."

    with database.connect() as connection:
        connection.query("ALTER TABLE dramatiq.queue RESET (autovacuum_enabled)")
        wait_until(lambda: connection.query_alone("VACUUM ANALYZE dramatiq.queue") or "takes" in bloat()[0])
        connection.query_alone("VACUUM FULL dramatiq.queue")
    assert bloat() == []
