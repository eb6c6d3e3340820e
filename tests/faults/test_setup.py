"""A database that is set up wrongly, or differently."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from mainline_jobs.errors import DatabaseError, SchemaError
from mainline_jobs.store import Database, migrate, schema
from tests.faults.support import changed_url, send, start, write
from tests.support import count_states, endings, wait_until


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ("DROP SCHEMA dramatiq CASCADE", "is missing. Run `mainline-jobs migrate`"),
        ("INSERT INTO dramatiq.migration VALUES (1000)", "Upgrade mainline-jobs"),
    ],
    ids=["missing", "newer"],
)
def test_a_worker_refuses_a_schema_that_is_not_its_own_and_says_what_to_do(app, change, advice):
    write(app).database.query(change)
    refused = app.run("worker")
    assert refused.returncode == 1
    assert advice in refused.stderr
    assert "Traceback" not in refused.stderr


def test_a_worker_refuses_an_older_schema(routed, start_worker, broker, monkeypatch):
    routed(actor_name="quick")(lambda: None)
    monkeypatch.setattr(schema, "VERSION", schema.VERSION + 1)
    with pytest.raises(SchemaError, match=r"this release needs \d+. Run `mainline-jobs migrate`"):
        broker.boot()


def test_migrations_that_start_together_take_turns(empty_url):
    with Database(empty_url) as database, ThreadPoolExecutor() as pool:
        found = sorted(pool.map(migrate, [database] * 4))
    assert found == [0, *[schema.VERSION] * 3]


def test_a_migration_that_fails_changes_nothing(empty_url):
    with Database(empty_url) as database:
        # In the way of one of its last steps.
        database.query(
            "CREATE SCHEMA dramatiq; CREATE FUNCTION dramatiq.tidy() RETURNS int LANGUAGE sql AS 'SELECT 1'"
        )
        with pytest.raises(DatabaseError, match="tidy"):
            migrate(database)
        assert database.query("SELECT tablename FROM pg_tables WHERE schemaname = 'dramatiq'") == []


@pytest.fixture(scope="module")
def with_roles(own_server):
    rules = own_server.data_dir / "pg_hba.conf"
    rules.write_text("local all guarded scram-sha-256\n" + rules.read_text())
    with Database(own_server.url) as database:
        database.query("CREATE ROLE guarded LOGIN PASSWORD 'right'; CREATE ROLE powerless LOGIN")
    own_server.stop()
    own_server.start()
    return own_server.url


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"user": "guarded", "password": "hunter2"}, 'password authentication failed for user "guarded"'),
        ({"dbname": "nowhere"}, 'database "nowhere" does not exist'),
        ({"user": "powerless"}, "permission denied for schema dramatiq"),
    ],
    ids=["password", "database", "privilege"],
)
def test_a_permanent_error_is_ours_and_is_not_retried(with_roles, own_server, broker, routed, changes, cause):
    broker.database.parameters = Database(changed_url(with_roles, **changes)).parameters
    with pytest.raises(DatabaseError, match=cause) as refusal:
        routed(actor_name="quick")(lambda: None).send()
    assert "hunter2" not in str(refusal.value)
    assert wait_until(lambda: own_server.log.read_text().count(cause)) == 1


@pytest.mark.parametrize("skew", [-7200, 7200])
def test_time_zones_and_a_workers_clock_make_no_difference(app, url, skew):
    database = app.database
    [(name,)] = database.query("SELECT current_database()")
    database.query(f"ALTER DATABASE {name} SET timezone = 'Pacific/Kiritimati'")
    write(
        app,
        f"""
        true_time = time.time
        time.time = lambda: true_time() + {skew}

        @job(min_backoff=300, max_backoff=300)
        def flaky():
            if current_job().attempt == 1:
                gated.send("a")
                quick.send_with_options(args=["soon"], delay=300)
                quick.send_with_options(args=["later"], delay=timedelta(hours=1))
                raise ValueError
        """,
        stale=0.3,
        silent=60,
    )
    start(app, TZ="America/Anchorage")
    job = send(app, "flaky")
    wait_until(lambda: count_states(database) == {"done": 2, "running": 1, "scheduled": 1})

    assert endings(database, job) == [("retry", "ValueError"), ("done", None)]
    [(delay,)] = database.query("SELECT run_at - sent_at FROM dramatiq.job WHERE state = 'scheduled'")
    assert abs(delay - timedelta(hours=1)) < timedelta(minutes=1)
    times = """
        SELECT unnest(ARRAY[ready_at, started_at, ended_at]) FROM dramatiq.history
        UNION SELECT heartbeat_at FROM dramatiq.worker
    """
    [(furthest,)] = database.query(
        f"SELECT max(abs(date_part('epoch', now() - at))) FROM ({times}) AS times (at)"
    )
    assert furthest < 120
