import re

import pytest

from mainline_jobs import DatabaseError
from mainline_jobs.store import Database, migrate, schema
from mainline_jobs.store.schema import scripts


def test_migrating_again_changes_nothing(database, routed):
    routed(actor_name="work")(lambda: None).send()
    versions = "SELECT xmin::text FROM dramatiq.queue UNION ALL SELECT xmin::text FROM dramatiq.migration"
    before = database.query(versions)
    assert migrate(database) == schema.VERSION
    assert database.query(versions) == before


def test_the_schema_stays_out_of_the_apps_own(empty_url):
    outside = """
        SELECT relname FROM pg_class WHERE relnamespace = 'public'::regnamespace
        UNION ALL SELECT proname FROM pg_proc WHERE pronamespace = 'public'::regnamespace
    """
    with Database(empty_url) as database:
        before = database.query(outside)
        assert migrate(database) == 0
        database.retrying(schema.check)
        assert database.query(outside) == before


def test_a_migration_that_fails_leaves_nothing_behind(empty_url):
    with Database(empty_url) as database:
        database.query("CREATE SCHEMA dramatiq; CREATE TABLE dramatiq.worker ()")
        with pytest.raises(DatabaseError, match='"worker" already exists'):
            migrate(database)
        assert database.query("SELECT tablename FROM pg_tables WHERE schemaname = 'dramatiq'") == [
            ("worker",)
        ]


def test_every_table_has_a_replica_identity(database):
    # Without one, a publication of all tables makes PostgreSQL refuse its updates and deletes.
    assert not database.query(
        """
        SELECT relname FROM pg_class
        WHERE relnamespace = 'dramatiq'::regnamespace AND relkind = 'r' AND relreplident NOT IN ('f', 'i')
            AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = pg_class.oid AND indisprimary)
        """
    )


def test_every_routine_compiles(database):
    checked = database.query(
        """
        SELECT CASE lanname WHEN 'sql' THEN fmgr_sql_validator(p.oid) ELSE plpgsql_validator(p.oid) END
        FROM pg_proc AS p JOIN pg_language ON pg_language.oid = prolang
        WHERE pronamespace = 'dramatiq'::regnamespace
        """
    )
    assert len(checked) > 30


def test_no_migration_would_hold_up_a_large_table():
    large = r"dramatiq\.(queue|attempt|dependency|duplicate)\b"
    slow = [
        rf"CREATE (UNIQUE )?INDEX (?!CONCURRENTLY).* ON {large}",
        rf"(UPDATE|DELETE FROM) {large}",
        rf"ALTER TABLE {large}.*( TYPE |SET NOT NULL|serial|nextval|STORED|IDENTITY|UNIQUE|PRIMARY KEY)",
        rf"ALTER TABLE {large}(?!.*NOT VALID).*(CHECK|REFERENCES)",
    ]
    steps = [step for step in scripts.read(scripts.SQL, schema.VERSION).steps if step.version > 1]
    assert steps
    assert not [step.sql for step in steps if re.search("|".join(slow), " ".join(step.sql.split()))]
