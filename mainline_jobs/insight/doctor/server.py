"""Checks of PostgreSQL itself."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta

from mainline_jobs.insight.doctor.finding import Finding
from mainline_jobs.insight.text import counted, duration, listed
from mainline_jobs.store import Database, schema
from mainline_jobs.store.reading import doctor

_ROW_OVERHEAD = 32  # Bytes: a row's header and its pointer.
_BLOAT_FACTOR = 5  # A table this many times the size of its rows is mostly empty space.


@dataclass(frozen=True)
class Limits:
    """The thresholds above which a check reports a finding."""

    connection_share: float = 0.8
    notification: timedelta = timedelta(seconds=2)
    transaction: timedelta = timedelta(minutes=5)
    transactions_since: int = 100_000  # Used instead when we cannot see when a transaction began.
    dead_rows: int = 50_000
    table_bytes: int = 256 * 2**20


def writable(database: Database) -> Iterator[Finding]:
    if doctor.in_recovery(database):
        problem = "The database is a standby, on which no job can be sent or claimed."
        yield Finding("database", "error", problem, "Point DATABASE_URL at the primary.")


def schema_version(database: Database) -> Iterator[Finding]:
    installed = database.retrying(schema.state.read)
    found = installed.version
    if installed.serves_from > schema.VERSION:
        problem = f"The schema is at version {found}, and no longer serves this release's {schema.VERSION}."
        yield Finding("schema", "error", problem, "Upgrade mainline-jobs to the release that migrated it.")
    elif found < schema.VERSION:
        state = f"at version {found}, and this release needs {schema.VERSION}" if found else "missing"
        yield Finding(
            "schema", "error", f"The Mainline Jobs schema is {state}.", "Run `mainline-jobs migrate`."
        )


def connections(database: Database, processes: int, unserved: bool, limits: Limits) -> Iterator[Finding]:
    # Behind a pooler, a new worker takes no connection of its own.
    each = 0 if doctor.pooled(database) else doctor.PROCESS_CONNECTIONS
    for slots in doctor.slots(database):
        scope, _, used, limit = slots
        free = max(limit - used, 0)
        problem = f"{used} of the {scope}'s {limit} connections are in use."
        if free < each and unserved:
            problem += f" A worker for the queues that have none needs {each} more."
        elif free < each * processes:
            problem += f" A deploy that starts new workers beside the old needs {each * processes} more."
        elif used < limit * limits.connection_share:
            continue
        exhausted = free < max(each * unserved, 1)
        fix = f"{slots.how_to_raise}, close idle sessions, or put the app's own connections behind a pooler."
        yield Finding("connections", "error" if exhausted else "warning", problem, fix)


def notifications(database: Database, pooled: Mapping[str, bool], limits: Limits) -> Iterator[Finding]:
    """`pooled` says, for each queue that has workers, whether any is behind a pooler."""
    cost = "poll instead, so an idle queue starts a job later, and a crashed worker's jobs are rescued later."
    fix = "Give the workers a DATABASE_URL that leads straight to PostgreSQL. Senders can stay as they are."
    if queues := [queue for queue, behind in pooled.items() if behind]:
        problem = f"LISTEN cannot reach the workers of {listed(queues)}, which connect through a pooler."
        yield Finding("listen", "warning", f"{problem} They {cost}", fix)
    elif doctor.pooled(database):
        # We send no test here, since the LISTEN would stay on a server connection that other clients go on to
        # use.
        if not pooled:
            problem = "LISTEN cannot arrive at this address, which is a pooler's."
            yield Finding("listen", "warning", f"{problem} Workers that use it {cost}", fix)
    elif not doctor.notification_arrives(database, limits.notification.total_seconds()):
        problem = (
            f"A test notification did not arrive within {duration(limits.notification)}, so something on "
            "the way drops them. An idle queue starts a job only at its next poll."
        )
        yield Finding("listen", "warning", problem, fix)


def transactions(database: Database, limits: Limits) -> Iterator[Finding]:
    for sort, name, who, age, since in doctor.holders(
        database, limits.transaction, limits.transactions_since
    ):
        what, fix = {
            "session": (
                f"Session {name} ({who}) has had a transaction open",
                f"Let it finish, or run SELECT pg_terminate_backend({name}). "
                "Setting idle_in_transaction_session_timeout ends forgotten ones.",
            ),
            "prepared": (
                f"Transaction {name} {who} has been prepared",
                f"There, run COMMIT PREPARED {name} or ROLLBACK PREPARED {name}.",
            ),
            "slot": (
                f"Replication slot {name} has kept old rows",
                f"Let its standby catch up or, if that is gone, run SELECT pg_drop_replication_slot({name}).",
            ),
        }[sort]
        span = counted(since, "transaction") if age is None else duration(age)
        problem = (
            f"{what} for {span}. Vacuum cannot remove the rows that have died since, and claims slow down."
        )
        yield Finding("transactions", "warning", problem, fix)


def bloat(database: Database, limits: Limits) -> Iterator[Finding]:
    tables = doctor.tables(database)
    if unvacuumed := [table.name for table in tables if not table.autovacuum]:
        fix = (
            "Set autovacuum = on in the server's configuration."
            if len(unvacuumed) == len(tables)
            else " ".join(f"Run ALTER TABLE {name} RESET (autovacuum_enabled)." for name in unvacuumed)
        )
        yield Finding("bloat", "warning", f"Autovacuum is off for {listed(unvacuumed)}.", fix)
    for name, live, dead, size, row_size, _ in tables:
        needed = live * ((row_size or 0) + _ROW_OVERHEAD)
        if dead > max(limits.dead_rows, live / 2):
            problem = f"{name} has {dead:,} dead rows beside {live:,} live ones."
            yield Finding("bloat", "warning", problem, f"End any old transaction, then run VACUUM {name}.")
        elif row_size and size > max(limits.table_bytes, _BLOAT_FACTOR * needed):
            problem = f"{name} takes {size / 1e6:,.0f} MB for about {needed / 1e6:,.0f} MB of rows."
            fix = (
                "New rows will reuse the space. To get it back, use pg_repack, or stop the workers and run "
                f"VACUUM FULL {name}, which blocks senders while it runs."
            )
            yield Finding("bloat", "warning", problem, fix)
