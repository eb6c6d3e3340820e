"""How many more connections a server would accept, asked on one of the app's own connections."""

from typing import Any, NamedTuple

_LIMITS = """
    -- Another role's backend_type is hidden, but only a client has both a database and a role.
    WITH client AS (SELECT datid, usesysid FROM pg_stat_activity WHERE datid > 0 AND usesysid > 0),
        me AS (SELECT oid, rolsuper, rolconnlimit FROM pg_roles WHERE rolname = session_user)
    SELECT pg_backend_pid(), allowed, allowed - used
    FROM (
        SELECT current_setting('max_connections')::integer
                - current_setting('superuser_reserved_connections')::integer
                - coalesce(current_setting('reserved_connections', true)::integer, 0),
            (SELECT count(*) FROM client)
        UNION ALL
        SELECT datconnlimit, (SELECT count(*) FROM client WHERE datid = pg_database.oid)
        FROM pg_database, me WHERE datname = current_database() AND datconnlimit >= 0 AND NOT rolsuper
        UNION ALL
        SELECT rolconnlimit, (SELECT count(*) FROM client WHERE usesysid = me.oid)
        FROM me WHERE rolconnlimit >= 0 AND NOT rolsuper
    ) AS limits (allowed, used)
"""
# libpq gives no SQLSTATE for a failed connect. The last is PgBouncer's.
_FULL = ("too many clients", "too many connections", "remaining connection slots", "no more connections")


class ConnectionLimit(NamedTuple):
    allowed: int
    free: int


def limits(connection: Any) -> list[ConnectionLimit]:
    """Those of the server, the database and the role. `connection` is psycopg's or psycopg2's.

    Behind a pooler there are none: its clients share the sessions that it has opened already.
    """
    with connection.cursor() as cursor:
        cursor.execute(_LIMITS)
        rows = cursor.fetchall()
    # A pooler makes up the pid in its handshake.
    return [
        ConnectionLimit(allowed, free) for pid, allowed, free in rows if pid == connection.info.backend_pid
    ]


def is_refusal_for_room(error: Exception) -> bool:
    """Whether a connect failed only because a limit on connections has been reached."""
    return any(words in str(error) for words in _FULL)
