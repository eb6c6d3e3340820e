"""What later changes to the SQL can rely on, and what this release does with their schemas."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from mainline_jobs.errors import DatabaseError, SchemaError
from mainline_jobs.insight.doctor import examine
from mainline_jobs.store import migrate, schema
from tests.store.schema.support import SEND, open_transaction, parts, parts_when_new
from tests.support import wait_until

BEFORE = """
    CREATE TYPE dramatiq.pair AS (a integer, b integer);
    CREATE TYPE dramatiq.unused AS (a integer);
    CREATE FUNCTION dramatiq.first(p dramatiq.pair) RETURNS integer LANGUAGE sql AS 'SELECT p.a';
    CREATE FUNCTION dramatiq.result() RETURNS integer LANGUAGE sql AS 'SELECT 1';
    CREATE FUNCTION dramatiq.longer(a integer) RETURNS integer LANGUAGE sql AS 'SELECT a';
    CREATE FUNCTION dramatiq.renamed(a integer) RETURNS integer LANGUAGE sql AS 'SELECT a';
    CREATE FUNCTION dramatiq.sort() RETURNS integer LANGUAGE sql AS 'SELECT 1';
    CREATE FUNCTION dramatiq.gone() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
    CREATE TRIGGER gone BEFORE INSERT ON dramatiq.paused FOR EACH ROW EXECUTE FUNCTION dramatiq.gone();
    CREATE VIEW dramatiq.same_text AS SELECT dramatiq.result();
    CREATE VIEW dramatiq.gone_too AS SELECT 1 AS one;
"""
AFTER = """
    CREATE VIEW dramatiq.same_text AS SELECT dramatiq.result();
    CREATE TYPE dramatiq.pair AS (c text, a integer);  -- A comment; it isn't a statement.
    CREATE FUNCTION dramatiq.first(p dramatiq.pair) RETURNS integer LANGUAGE sql AS 'SELECT p.a';
    CREATE FUNCTION dramatiq.result() RETURNS text LANGUAGE sql AS $$ SELECT ';--' $$;
    CREATE FUNCTION dramatiq.longer(a integer, b integer = 0) RETURNS integer LANGUAGE sql AS 'SELECT a + b';
    CREATE FUNCTION dramatiq.renamed(b integer) RETURNS integer LANGUAGE sql AS 'SELECT b';
    CREATE PROCEDURE dramatiq.sort() LANGUAGE sql AS 'SELECT 1';
"""


def test_any_change_to_the_definitions_gives_the_same_schema_as_a_new_one(database, server_url, release_with):
    for functions in (BEFORE, AFTER, BEFORE):
        release_with(functions)
        assert migrate(database) == schema.VERSION
        assert parts(database) == parts_when_new(server_url)


def test_the_users_own_objects_and_unchanged_views_and_triggers_are_left_alone(database, release_with):
    database.query(
        """
        CREATE FUNCTION dramatiq.mine() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
        CREATE TRIGGER mine BEFORE INSERT ON dramatiq.queue FOR EACH ROW EXECUTE FUNCTION dramatiq.mine();
        CREATE VIEW dramatiq.report AS SELECT id FROM dramatiq.job
        """
    )
    mine = {part for part in parts(database) if "mine()" in part or part.startswith("report")}
    release_with("CREATE FUNCTION dramatiq.more() RETURNS integer LANGUAGE sql AS 'SELECT 1';")
    locks = f"{SEND}; SELECT FROM dramatiq.job, dramatiq.history"
    with ThreadPoolExecutor() as pool, open_transaction(database, locks):
        pool.submit(migrate, database).result(timeout=30)
    assert mine < parts(database)
    assert database.query("SELECT dramatiq.more()") == [(1,)]


def test_a_call_that_is_under_way_can_finish_with_a_routine_that_is_gone(database, release_with):
    release_with(
        """
        CREATE FUNCTION dramatiq.inner() RETURNS text LANGUAGE sql AS $$ SELECT 'old' $$;
        CREATE FUNCTION dramatiq.outer() RETURNS text LANGUAGE plpgsql
        AS 'BEGIN PERFORM FROM dramatiq.paused; RETURN dramatiq.inner(); END';
        """
    )
    migrate(database)
    release_with("CREATE FUNCTION dramatiq.outer() RETURNS text LANGUAGE sql AS $$ SELECT 'new' $$;")
    waiting = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'relation' AND datname = current_database()"
    with ThreadPoolExecutor() as pool:
        with open_transaction(database, "LOCK dramatiq.paused"):
            call = pool.submit(database.query, "SELECT dramatiq.outer()")
            wait_until(lambda: database.query(waiting))
            upgrade = pool.submit(migrate, database)
            wait_until(lambda: database.retrying(schema.state.read).has_retired)
            assert database.query("SELECT dramatiq.outer()") == [("new",)]
        assert call.result() == [("old",)]
        upgrade.result()
    assert database.query("SELECT to_regproc('dramatiq.inner')") == [(None,)]


def test_an_index_is_dropped_only_once_the_routines_that_needed_it_are_gone(
    database, server_url, release_with
):
    release_with(
        migration="""
        DROP INDEX CONCURRENTLY dramatiq.attempt_ended;
        CREATE INDEX CONCURRENTLY attempt_ended_2 ON dramatiq.attempt (ended_at, kind);
        """
    )
    lines = []
    migrate(database, lines.append)
    assert "CREATE INDEX" in lines[0]
    assert "DROP INDEX" in lines[-1]
    assert parts(database) == parts_when_new(server_url)


def test_a_failing_definition_leaves_the_old_ones_in_place(database, release_with):
    before = parts(database)
    release_with(BEFORE + "CREATE VIEW dramatiq.broken AS SELECT 1 / 'x';")
    with pytest.raises(DatabaseError, match="invalid input"):
        migrate(database)
    assert parts(database) == before


def test_a_deploy_can_be_rolled_back_until_the_schema_says_that_it_no_longer_serves_it(
    database, release_with
):
    added = "ALTER TABLE dramatiq.queue ADD more integer;"
    release_with(BEFORE, added)
    migrate(database)
    newer = parts(database)

    release_with()
    assert migrate(database) == schema.VERSION + 1
    assert parts(database) == newer
    database.retrying(schema.check)
    assert examine(database).checks["schema"] == "ok"

    release_with(BEFORE, f"{added} INSERT INTO dramatiq.migration VALUES ({schema.VERSION + 1});")
    migrate(database)
    release_with()
    with pytest.raises(SchemaError, match="no longer serves"):
        database.retrying(schema.check)
