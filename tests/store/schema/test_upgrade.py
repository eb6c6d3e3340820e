"""Upgrading an earlier release's schema: what comes out, and what may get in the way."""

import json
import re
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from mainline_jobs.errors import SchemaError
from mainline_jobs.store import Database, migrate, schema
from mainline_jobs.store.schema import plan, runner, scripts
from tests.faults.support import pgbouncer
from tests.store.schema.support import SEND, open_transaction, parts, parts_when_new
from tests.support import App, wait_until

LAST = 2  # The last release's schema version.
# It locks no table, so only an index build waits for it.
SNAPSHOT = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1"


@pytest.fixture(scope="module")
def new_parts(server_url):
    return parts_when_new(server_url)


def set_for_database(database, setting):
    [(name,)] = database.query("SELECT current_database()")
    database.query(f"ALTER DATABASE {name} SET {setting}")


def waited_for(session, lines):
    return wait_until(lambda: any(f"session {session} " in line for line in lines), what=lambda: lines)


@pytest.mark.parametrize(("schema_is", "version"), [("oldest", 1), ("old", LAST)])
def test_an_upgraded_schema_is_the_same_as_a_new_one(request, schema_is, version, new_parts):
    database = request.getfixturevalue(schema_is)
    with pytest.raises(SchemaError, match=f"at version {version}, and this release needs"):
        database.retrying(schema.check)
    assert migrate(database) == version
    assert parts(database) == new_parts
    assert schema.pending_sql(database) == ""


def test_every_routine_and_column_that_the_last_release_uses_is_still_there(old, last_release):
    source = "".join(file.read_text() for file in last_release.folder.glob("mainline_jobs/store/**/*.py"))
    routines = """
        SELECT proname, prokind, proargtypes::oid[]::regtype[]::text[], pronargs - pronargdefaults,
            rtrim(coalesce(pg_get_function_result(oid), ''), ')')
        FROM pg_proc WHERE pronamespace = 'dramatiq'::regnamespace AND proname = ANY (%(names)s)
    """
    columns = """
        SELECT table_name, column_name, udt_name FROM information_schema.columns
        WHERE table_schema = 'dramatiq' AND table_name = ANY (%(names)s)
    """
    # It puts the names of these together as it runs.
    composed = ["cancel", "retry", "discard", "move", "send_shared", "send_plain_shared"]
    called = {"names": re.findall(r"dramatiq\.(\w+)", source) + composed}
    old_routines, old_columns = old.query(routines, called), old.query(columns, called)
    assert {"send_one", "trip"} < {name for name, *_ in old_routines}
    migrate(old)

    assert not set(old_columns) - set(old.query(columns, called))
    present = old.query(routines, called)
    for name, sort, types, _, result in old_routines:
        assert any(
            (new_name, new_sort, new_types[: len(types)]) == (name, sort, types)
            and required <= len(types)
            and new_result.startswith(result)
            for new_name, new_sort, new_types, required, new_result in present
        ), f"{name}({', '.join(types)}) needs a routine that forwards to its successor"


def test_a_dry_run_changes_nothing_and_prints_sql_that_does_the_upgrade(old, empty_url, tmp_path, new_parts):
    before = parts(old)
    printed = App(tmp_path, empty_url).run("migrate", "--dry-run", MAINLINE_APP="").stdout
    assert parts(old) == before
    (tmp_path / "upgrade.sql").write_text(printed)
    with old.connect() as connection:
        for statement in scripts.statements(tmp_path / "upgrade.sql"):
            connection.query_alone(statement)
    assert parts(old) == new_parts


@pytest.mark.parametrize("schema_is", ["oldest", "old"])
def test_an_upgrade_that_stops_after_any_action_can_be_run_again(request, schema_is, new_parts, monkeypatch):
    old = request.getfixturevalue(schema_is)
    run = runner.Runner.run

    def run_and_stop(self, action):
        run(self, action)
        raise InterruptedError

    monkeypatch.setattr(runner.Runner, "run", run_and_stop)
    for _ in plan.upgrade(old.retrying(schema.state.read), scripts.read(scripts.SQL, schema.VERSION)):
        if schema.pending_sql(old):
            with pytest.raises(InterruptedError):
                migrate(old)
            if schema_is == "old":  # The last release works between any two.
                old.query(SEND)
    assert parts(old) == new_parts


def test_a_call_of_the_last_release_that_waits_out_the_change_of_routines_succeeds(old, monkeypatch):
    old.query(SEND)
    [(job,)] = old.query("UPDATE dramatiq.queue SET state = 'consumed', claim = 1 RETURNING message_id")
    child = json.dumps(
        [{"id": str(uuid.uuid4()), "queue": "work", "kind": "work", "priority": 0, "message": "{}"}]
    )
    run = runner.Runner.run

    def run_with_a_call_behind(self, action):
        if not action.title.startswith("Replace"):
            return run(self, action)
        with old.connect() as replacing, ThreadPoolExecutor() as threads:
            replacing.query(action.transaction.rpartition("COMMIT")[0], timeout=None)
            call = threads.submit(old.query, "SELECT dramatiq.begin_call(%s, 1, 'call', 1, %s)", [job, child])
            waiting = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'relation' AND query ~ 'begin_call'"
            wait_until(lambda: old.query(waiting))
            replacing.query("COMMIT")
            call.result()

    monkeypatch.setattr(runner.Runner, "run", run_with_a_call_behind)
    migrate(old)
    assert old.query("SELECT count(*) FROM dramatiq.called") == [(1,)]


def test_a_migrate_killed_in_an_index_build_is_finished_by_several_at_once(
    old, empty_url, tmp_path, new_parts
):
    app, lines = App(tmp_path, empty_url), []
    invalid = "SELECT 1 FROM pg_index WHERE NOT indisvalid"
    with ThreadPoolExecutor() as pool:
        with open_transaction(old, SNAPSHOT) as session:
            first = app.start([sys.executable, "-m", "mainline_jobs", "migrate"], MAINLINE_APP="")
            try:
                first.wait_for_log(f"Waiting for session {session} ")
                old.query(SEND)
            finally:
                app.close()
            assert old.query(invalid)
            set_for_database(old, "idle_in_transaction_session_timeout = '1s'")
            others = [pool.submit(migrate, old, lines.append) for _ in range(3)]
            waited_for(session, lines)
            wait_until(lambda: sum("another" in line for line in lines) >= 2)
        assert sorted(other.result() for other in others) == [LAST, schema.VERSION, schema.VERSION]
    assert parts(old) == new_parts


def test_a_statement_timeout_is_lifted_or_behind_a_pooler_explained(old, empty_url, new_parts):
    lines = []
    with ThreadPoolExecutor() as pool:
        with open_transaction(old, SNAPSHOT) as session:
            set_for_database(old, "statement_timeout = '500ms'")
            with (
                pgbouncer(empty_url) as url,
                Database(url) as pooled,
                pytest.raises(SchemaError, match="straight"),
            ):
                migrate(pooled)
            direct = pool.submit(migrate, old, lines.append)
            waited_for(session, lines)
            outlasted = """
                SELECT 1 FROM pg_stat_activity WHERE datname = current_database()
                    AND state = 'active' AND query_start < now() - interval '0.6 s'
            """
            wait_until(lambda: old.query(outlasted))
        assert direct.result() == LAST
    assert parts(old) == new_parts


def test_through_a_pooler_it_names_its_blocker_and_lets_sends_pass(old, empty_url, new_parts):
    lines = []
    with pgbouncer(empty_url) as url, Database(url) as pooled, ThreadPoolExecutor() as pool:
        with open_transaction(old) as session:
            upgrade = pool.submit(migrate, pooled, lines.append)
            waited_for(session, lines)
            old.query(SEND)
            assert not upgrade.done()
        assert upgrade.result() == LAST
    assert parts(old) == new_parts


def test_the_apps_role_can_use_what_an_upgrade_adds_or_replaces(old, release_with):
    app, producer = (f"{name}_{uuid.uuid4().hex}" for name in ("app", "producer"))
    old.query(
        f"""
        CREATE ROLE {app}; CREATE ROLE {producer};
        GRANT USAGE ON SCHEMA dramatiq TO {app};
        GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA dramatiq TO {app};
        GRANT SELECT, INSERT ON dramatiq.queue TO {producer};
        REVOKE ALL ON ALL ROUTINES IN SCHEMA dramatiq FROM PUBLIC;
        GRANT EXECUTE ON ALL ROUTINES IN SCHEMA dramatiq TO {app};
        ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON ROUTINES FROM PUBLIC
        """
    )
    try:
        for result, columns in (("bigint", "1 AS a, 2 AS b"), ("numeric", "2 AS b")):
            release_with(
                f"""
                CREATE FUNCTION dramatiq.add() RETURNS {result} LANGUAGE sql
                AS 'INSERT INTO dramatiq.more DEFAULT VALUES RETURNING id';
                CREATE VIEW dramatiq.seen AS SELECT {columns};
                """,
                "CREATE TABLE dramatiq.more (id bigserial PRIMARY KEY);",
            )
            migrate(old)
            with old.connect() as connection:
                connection.query(f"SET ROLE {app}")
                schema.check(connection)
                connection.query(SEND)
                assert connection.query("SELECT dramatiq.add() > 0, b FROM dramatiq.seen") == [(True, 2)]
        assert old.query(
            "SELECT has_table_privilege(%(role)s, 'dramatiq.more', 'SELECT'), "
            "has_function_privilege(%(role)s, 'dramatiq.add()', 'EXECUTE')",
            {"role": producer},
        ) == [(False, False)]
    finally:
        old.query(f"DROP OWNED BY {app}, {producer}; DROP ROLE {app}, {producer}")


def test_an_index_build_that_meets_the_upgrades_own_progress_query_ends(database, monkeypatch):
    monkeypatch.setattr(runner.Runner, "_show_index_build", lambda self: self.look("SELECT pg_sleep(1)"))
    database.query("CREATE TABLE sample (n integer)")
    # The pause lets the slow query begin. Should the build wait for ever, the timeout ends it.
    statements = (
        "SELECT pg_sleep(0.5)",
        "SET statement_timeout = '20s'",
        "CREATE INDEX CONCURRENTLY ON sample (n)",
    )

    with runner.turn(database, report=lambda line: None) as upgrade:
        upgrade.run(plan.Action("an index", "SELECT 1", concurrent=statements))
    assert database.query("SELECT indisvalid FROM pg_index WHERE indrelid = 'sample'::regclass") == [(True,)]
