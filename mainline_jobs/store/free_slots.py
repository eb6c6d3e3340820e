"""How many more connections the server would accept."""

from typing import Any, NamedTuple

# A row for each limit on connections that applies to this session: its scope, name, use and size.
SLOTS = """
    -- Another role's backend_type is hidden, but only a client has both a database and a role.
    WITH client AS (SELECT datid, usesysid FROM pg_stat_activity WHERE datid > 0 AND usesysid > 0)
    SELECT 'server', '', (SELECT count(*) FROM client),
        current_setting('max_connections')::integer
            - current_setting('superuser_reserved_connections')::integer
            -- From PostgreSQL 16. Even a role that may use them should leave them for an emergency.
            - coalesce(current_setting('reserved_connections', true)::integer, 0)
    UNION ALL
    SELECT 'database', quote_ident(datname), (SELECT count(*) FROM client WHERE datid = oid), datconnlimit
    FROM pg_database
    WHERE datname = current_database() AND datconnlimit >= 0 AND current_setting('is_superuser') = 'off'
    UNION ALL
    SELECT 'role', quote_ident(rolname), (SELECT count(*) FROM client WHERE usesysid = oid), rolconnlimit
    FROM pg_roles WHERE rolname = session_user AND rolconnlimit >= 0 AND NOT rolsuper
"""
# Matched as text, since libpq gives no SQLSTATE for a failed connect. The last is PgBouncer's.
_FULL = ("too many clients", "too many connections", "remaining connection slots", "no more connections")


class ConnectionLimit(NamedTuple):
    allowed: int
    free: int


def limits(connection: Any) -> list[ConnectionLimit]:
    """The limits of the server, the database and the role, asked on a psycopg or psycopg2 connection.

    Behind a pooler the list is empty, since its clients share the sessions that it has opened already.
    """
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT pg_backend_pid(), allowed, allowed - used "
            f"FROM ({SLOTS}) AS slots (scope, name, used, allowed)"
        )
        rows = cursor.fetchall()
    # A pooler is recognised by the made-up pid in its handshake.
    return [
        ConnectionLimit(allowed, free) for pid, allowed, free in rows if pid == connection.info.backend_pid
    ]


def is_refusal_for_room(error: Exception) -> bool:
    """Whether a connect failed only because a limit on connections has been reached."""
    return any(words in str(error) for words in _FULL)
