import pytest

from mainline_jobs import DatabaseError
from mainline_jobs.store import Database, migrate, schema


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
