"""A server that counts what each statement costs, including those inside routines."""

from contextlib import contextmanager
from dataclasses import dataclass

from mainline_jobs.local import temporary_postgres
from mainline_jobs.store import Database
from tests.support import wait_until

_SETTINGS = {
    "shared_preload_libraries": "pg_stat_statements",
    "fsync": "off",
    "autovacuum": "off",  # The tests decide what the planner knows.
}
_COSTS = """
    SELECT queryid, min(query), NOT bool_or(toplevel), sum(calls)::int,
        sum(shared_blks_hit + shared_blks_read)::int, sum(plans)::int,
        sum((to_jsonb(s) ->> 'jit_functions')::int)  -- PostgreSQL 14 does not count the last.
    FROM pg_stat_statements AS s
    WHERE calls > 0 AND dbid <> (SELECT oid FROM pg_database WHERE datname = current_database())
        AND query NOT LIKE '%not measured%'
    GROUP BY queryid
"""


@dataclass
class Cost:
    statement: str
    nested: bool  # Whether it is inside a routine.
    calls: int
    buffers: int  # Those of the routines that it calls too.
    plans: int
    compiled: int | None  # Expressions that JIT compiled.

    @property
    def each(self):
        return self.buffers / self.calls

    def __str__(self):
        return " ".join(self.statement.split())[:300]


class Meter:
    def __init__(self, url):
        self.url = url
        self._database = Database(url)
        self._database.query("CREATE EXTENSION pg_stat_statements")

    def set_for_every_session(self, name, value):
        with self._database.connect() as connection:
            connection.query_alone(f"ALTER SYSTEM SET {name} = {value}")
        self._database.query("SELECT pg_reload_conf()")
        wait_until(lambda: self._database.query(f"SHOW {name}") == [(value,)])

    def measure(self, work, *arguments):
        """The cost of each statement that runs in the server's other databases meanwhile, by its id."""
        self._database.query("SELECT pg_stat_statements_reset()")
        work(*arguments)
        return {id: Cost(*cost) for id, *cost in self._database.query(_COSTS)}


def lasting(find, *arguments):
    """Of the faults that `find` gives by statement, those that it gives three times in a row.

    Now and then a write tidies an index page, which reads as much as a bad plan does every time.
    """
    faults = find(*arguments)
    for _ in range(2):
        if faults:
            faults = {id: fault for id, fault in find(*arguments).items() if id in faults}
    return faults.values()


@contextmanager
def metered_server():
    with temporary_postgres() as server:
        with (server.data_dir / "postgresql.auto.conf").open("a") as settings:
            settings.writelines(f"{name} = '{value}'\n" for name, value in _SETTINGS.items())
            settings.write("pg_stat_statements.track = all\npg_stat_statements.track_planning = on\n")
        server.stop()
        server.start()
        yield Meter(server.url)
