"""Which transactions a reader cannot see yet."""

from mainline_jobs.store.database import Database
from mainline_jobs.store.reading.rows import read

_MOST_LISTED = 200  # The ids are sent to the browser in a form's field.
_MOST_LOOKED_UP = 200_000


def uncommitted(database: Database) -> list[str] | None:
    """Return the ids of the open transactions in order. The last id stands for every later one too.

    Returns None inside a test's transaction, whose own rows would never count as committed.
    """
    sql = f"""
        SELECT id::xid::text FROM pg_current_snapshot() AS seen, LATERAL (
            SELECT pg_snapshot_xmin(seen)::text::bigint, pg_snapshot_xmax(seen)::text::bigint
        ) AS ends (oldest, next), LATERAL (
            SELECT pg_snapshot_xip(seen)
            -- A savepoint has an id of its own, which a snapshot does not list.
            UNION SELECT id FROM (
                SELECT generate_series(greatest(oldest, next - {_MOST_LOOKED_UP}), next - 1)::text::xid8
            ) AS recent (id)
            WHERE pg_xact_status(id) = 'in progress'
            UNION SELECT pg_snapshot_xmax(seen)
        ) AS unseen (id)
        WHERE pg_current_xact_id_if_assigned() IS NULL ORDER BY unseen.id LIMIT {_MOST_LISTED}
    """
    return read(database, str, sql) or None
