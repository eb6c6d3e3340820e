"""Reading a schema's version, and how far an upgrade of it has got."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from mainline_jobs.store.connection import Connection


@dataclass(frozen=True)
class SchemaState:
    version: int = 0  # An empty database and one with only dramatiq-pg's table are both at 0.
    serves_from: int = 0  # The oldest version whose code still works on it.
    has_queue_table: bool = False
    recorded: bool = False  # Whether it has the table schema_state, which version 1 lacks.
    applied: frozenset[str] = frozenset()
    definitions: Mapping[str, str] = field(default_factory=dict)
    has_retired: bool = False  # Whether replaced routines or types have yet to be dropped.


def read(connection: Connection) -> SchemaState:
    # Query pg_tables, since the catalog cache may be stale after waiting for another migration.
    rows = connection.query("SELECT tablename FROM pg_tables WHERE schemaname = 'dramatiq'")
    tables = {name for (name,) in rows}
    if "migration" not in tables:
        return SchemaState(has_queue_table="queue" in tables)
    [(serves_from,)] = connection.query("SELECT coalesce(max(version), 1) FROM dramatiq.migration")
    if "schema_state" not in tables:
        return SchemaState(1, serves_from)
    [(version, applied, definitions, has_retired)] = connection.query(
        """
        SELECT version, applied, definitions,
            EXISTS (SELECT FROM pg_description WHERE description = 'Retired by mainline-jobs migrate')
        FROM dramatiq.schema_state
        """
    )
    return SchemaState(
        version,
        serves_from,
        recorded=True,
        applied=frozenset(applied),
        definitions=definitions,
        has_retired=has_retired,
    )
