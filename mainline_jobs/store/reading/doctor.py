"""The queries of `doctor`: about PostgreSQL itself, and about how each worker is set up."""

import secrets
from datetime import timedelta
from typing import NamedTuple

from mainline_jobs.store.database import Database
from mainline_jobs.store.free_slots import SLOTS
from mainline_jobs.store.reading import fleet
from mainline_jobs.store.reading.rows import read, read_one

# The connections that a worker always keeps open: one for LISTEN and heartbeats, and one for claims.
PROCESS_CONNECTIONS = 2


class GroupSetup(NamedTuple):
    routes: dict[str, str]
    pooled: bool


class Waiting(NamedTuple):
    queue: str
    kind: str
    state: str
    jobs: int


class Slots(NamedTuple):
    """A limit on connections, and how many are in use under it."""

    scope: str  # server, database or role.
    name: str
    used: int
    limit: int

    @property
    def how_to_raise(self) -> str:
        if self.scope == "server":
            return "Raise max_connections"
        return f"Raise the limit (ALTER {self.scope.upper()} {self.name} CONNECTION LIMIT n)"


class Holder(NamedTuple):
    """Something that stops vacuum from removing the rows that have died since it began."""

    sort: str  # session, prepared or slot.
    name: str
    who: str
    age: float | None  # Seconds. Hidden for another role's session, and unknown for a slot.
    transactions: int  # How many transactions have begun since.


class TableHealth(NamedTuple):
    name: str
    live: int
    dead: int
    size: int
    row_size: int | None  # Unknown until the table has been analysed.
    autovacuum: bool


def in_recovery(database: Database) -> bool:
    return read_one(database, bool, "SELECT pg_is_in_recovery()")


def pooled(database: Database) -> bool:
    return database.retrying(lambda connection: connection.session is None)


def notification_arrives(database: Database, patience: float) -> bool:
    channel = f"dramatiq.doctor.{secrets.token_hex(8)}"
    with database.connect() as listener:
        listener.listen(channel)
        database.query("SELECT pg_notify(%s, '')", [channel])
        return channel in listener.notifications(patience)


def groups(database: Database) -> dict[str, GroupSetup]:
    """Return each group's setup, by the group's id."""
    rows = database.query("SELECT id, sessions IS NULL FROM dramatiq.worker")
    routes = fleet.declared_routes(database)
    return {group: GroupSetup(routes[group], pooled) for group, pooled in rows if group in routes}


def waiting(database: Database) -> list[Waiting]:
    sql = """
        SELECT queue_name, kind, 'ready', count(*) FROM dramatiq.queue
        WHERE state = 'queued' AND hold IS NULL GROUP BY queue_name, kind
        UNION ALL
        SELECT queue, kind, state, count(*) FROM dramatiq.job
        WHERE hold IS NOT NULL GROUP BY queue, kind, state
    """
    return sorted(read(database, Waiting, sql))


def slots(database: Database) -> list[Slots]:
    """Each limit on connections that applies to ours."""
    return [Slots(*row) for row in database.query(SLOTS)]


def holders(database: Database, older_than: timedelta, transactions: int) -> list[Holder]:
    """Find what has held off vacuum for longer than `older_than`.

    Where the age in seconds is not known, it must be older than so many `transactions`.
    """
    rows = database.query(
        """
        SELECT * FROM (
            -- Not the session's query, which may hold secrets. In another database, only a writer counts.
            SELECT 'session', pid::text, concat_ws(', ', usename, nullif(application_name, ''), state),
                date_part('epoch', now() - xact_start), greatest(age(backend_xid), age(backend_xmin))
            FROM pg_stat_activity
            WHERE usesysid > 0 AND pid <> pg_backend_pid()
                AND (backend_xid IS NOT NULL OR backend_xmin IS NOT NULL)
                AND (backend_xid IS NOT NULL OR datname IS NULL OR datname = current_database())
            UNION ALL
            SELECT 'prepared', quote_literal(gid), 'in database ' || database,
                date_part('epoch', now() - prepared), age(transaction)
            FROM pg_prepared_xacts
            UNION ALL
            SELECT 'slot', quote_literal(slot_name), slot_type, NULL, age(xmin)
            FROM pg_replication_slots WHERE xmin IS NOT NULL
        ) AS holder (sort, name, who, seconds, transactions)
        WHERE coalesce(seconds > %s, transactions > %s)
        ORDER BY transactions DESC LIMIT 10
        """,
        (older_than.total_seconds(), transactions),
    )
    return [Holder(*row) for row in rows]


def tables(database: Database) -> list[TableHealth]:
    rows = database.query(
        """
        SELECT 'dramatiq.' || quote_ident(t.relname), greatest(n_live_tup, reltuples::bigint), n_dead_tup,
            pg_relation_size(relid),
            (
                SELECT sum(avg_width * (1 - null_frac))::integer FROM pg_stats
                WHERE schemaname = 'dramatiq' AND tablename = t.relname
            ),
            current_setting('autovacuum')::boolean AND NOT EXISTS (
                SELECT FROM pg_options_to_table(reloptions)
                WHERE CASE option_name WHEN 'autovacuum_enabled' THEN NOT option_value::boolean END
            )
        FROM pg_stat_user_tables AS t JOIN pg_class ON pg_class.oid = relid
        WHERE schemaname = 'dramatiq' ORDER BY 1
        """
    )
    return [TableHealth(*row) for row in rows]
