from contextlib import contextmanager

from mainline_jobs.store import Database, migrate, schema
from mainline_jobs.store.databases import scratch_database_on

SEND = "CALL dramatiq.send_one(gen_random_uuid(), 'work', 'work', 0, '{}', 0, false)"

_PARTS = """
    WITH relation AS (SELECT * FROM pg_class WHERE relnamespace = 'dramatiq'::regnamespace)
    SELECT concat_ws(' ', relname, relkind, relreplident, relpersistence, reloptions, relacl) FROM relation
    UNION ALL
    SELECT concat_ws(
        ' ', relname, rank() OVER (PARTITION BY relname ORDER BY attnum), attname,
        format_type(atttypid, atttypmod), attcollation::regcollation, attnotnull, attidentity, attstorage,
        pg_get_expr(adbin, adrelid)
    )
    FROM relation JOIN pg_attribute ON attrelid = relation.oid AND attnum > 0 AND NOT attisdropped
    LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    UNION ALL
    SELECT pg_get_indexdef(indexrelid) || indisvalid FROM relation JOIN pg_index ON indrelid = relation.oid
    UNION ALL
    SELECT conname || pg_get_constraintdef(oid) FROM pg_constraint
    WHERE connamespace = 'dramatiq'::regnamespace
    UNION ALL
    SELECT pg_get_triggerdef(pg_trigger.oid) FROM relation JOIN pg_trigger ON tgrelid = relation.oid
    WHERE NOT tgisinternal
    UNION ALL
    SELECT relname || pg_get_viewdef(oid) FROM relation WHERE relkind = 'v'
    UNION ALL
    SELECT concat(pg_get_functiondef(oid), coalesce(proacl, acldefault('f', proowner)), obj_description(oid))
    FROM pg_proc WHERE pronamespace = 'dramatiq'::regnamespace
    UNION ALL
    SELECT concat(typname, ARRAY(
        SELECT enumlabel FROM pg_enum WHERE enumtypid = pg_type.oid ORDER BY enumsortorder
    ))
    FROM pg_type WHERE typnamespace = 'dramatiq'::regnamespace
    UNION ALL
    SELECT version::text FROM dramatiq.migration
"""


def parts(database):
    """Everything in the schema, as text."""
    state = database.retrying(schema.state.read)
    record = [f"version {state.version}", *state.applied, *map(" ".join, state.definitions.items())]
    return {part for (part,) in database.query(_PARTS)} | set(record)


def parts_when_new(server_url):
    with scratch_database_on(server_url) as url, Database(url) as database:
        migrate(database)
        return parts(database)


@contextmanager
def open_transaction(database, sql=SEND):
    """A transaction that has run `sql`, and commits at the end of the block. It gives its session's pid."""
    with database.connect() as connection:
        connection.query(f"BEGIN; {sql}")
        yield connection.session
        connection.query("COMMIT")
