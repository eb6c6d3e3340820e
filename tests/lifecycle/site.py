"""What one run leaves to the next, since it is dear to make: the schema, the connections and the brokers."""

from datetime import timedelta

from mainline_jobs import Broker, Registry
from mainline_jobs.model import Timings
from mainline_jobs.store import Database, migrate
from mainline_jobs.store.reading import invariants
from tests.lifecycle import app, clock
from tests.lifecycle.locks import Connections, LockWatch
from tests.lifecycle.rules.records import ROWS, Violation

TIMINGS = Timings(
    poll=timedelta(seconds=1),
    heartbeat=timedelta(seconds=2),
    stale=timedelta(seconds=4),
    silent=timedelta(seconds=10),
    keep=timedelta(seconds=15),
)


class Stage:
    """The brokers' actors outlast each world."""

    world = None

    def __getattr__(self, name):
        return getattr(self.world, name)


class Site:
    def __init__(self, empty_url):
        self.database = Database(empty_url)
        with self.database.connect() as connection:
            clock.install(connection)
        migrate(self.database)
        self._named, self._brokers = {}, {}
        self.own = self.connection("own")
        self.own.query("CREATE TABLE public.written (job text, step text)")
        self.own.query(f"SET jit = off; PREPARE stuck AS {invariants.STUCK}")
        self.stage = Stage()
        self.connections = Connections(empty_url)
        self.watch = LockWatch(self.connection("watch"))
        tables = self.own.query(
            """
            SELECT oid::regclass::text FROM pg_class
            WHERE relnamespace = 'dramatiq'::regnamespace AND relkind = 'r'
                AND relname NOT IN ('migration', 'schema_state')
            ORDER BY relname <> 'queue', relname
            """
        )
        self._tables = [*(name for (name,) in tables), "written"]
        # A vacuum would reorder the rows, and so make a run depend on when it came.
        self.own.query(
            "; ".join(f"ALTER TABLE {name} SET (autovacuum_enabled = off)" for name in self._tables)
        )

    def connection(self, name):
        if name not in self._named or self._named[name]._raw.closed:
            self._named[name] = self.database.connect()
            self._named[name].query(f"PREPARE rows AS {ROWS}")
        return self._named[name]

    def broker(self, **settings):
        if (key := repr(settings)) not in self._brokers:
            self._brokers[key] = Broker(self.database, registry=Registry(), timings=TIMINGS)
            app.declare(self._brokers[key], self.stage, **settings)
        return self._brokers[key]

    def terminate(self, pid):
        self.connection("terminator").query("SELECT pg_terminate_backend(%s, 5000)", [pid])

    def check_invariants(self, records):
        """`doctor`'s own query, planned only once."""
        for sort, _, (id, *_) in self.own.query("EXECUTE stuck"):
            raise Violation(f"doctor says that nothing will wake {records.jobs[id]} ({sort})")

    def empty(self):
        # Twice, since triggers note some removals in other tables.
        self.own.query("; ".join(f"DELETE FROM {name}" for name in self._tables * 2))

    def vacuum(self):
        self.own.query_alone(f"VACUUM {', '.join(self._tables)}")

    def close(self):
        self.watch.stop()
        self.connections.close()
        for connection in self._named.values():
            connection.close()
        self.database.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()
