"""Running our statements, which are written for psycopg2, on a psycopg 3 connection."""

from typing import Any

import psycopg
from psycopg.adapt import Dumper
from psycopg.rows import tuple_row
from psycopg.sql import Literal
from psycopg.types.datetime import TimestamptzLoader
from psycopg.types.json import JsonbLoader
from psycopg.types.string import TextLoader

from mainline_jobs.store.connection import Parameters, Row


def query(connection: psycopg.Connection[Any], sql: str, parameters: Parameters) -> list[Row]:
    with psycopg.ClientCursor(connection, row_factory=tuple_row) as cursor:
        cursor.adapters.register_dumper(list, _SpeltOut)
        cursor.adapters.register_dumper(tuple, _SpeltOut)
        cursor.adapters.register_loader("uuid", TextLoader)
        cursor.adapters.register_loader("jsonb", JsonbLoader)
        cursor.adapters.register_loader("timestamptz", TimestamptzLoader)
        cursor.execute(sql, parameters)
        while cursor.nextset():  # Return the last statement's rows, as psycopg2 does.
            pass
        return cursor.fetchall() if cursor.description else []


class _SpeltOut(Dumper):
    """Writes a list as ARRAY['a'], as psycopg2 does. psycopg 3's own '{a}' would have no type."""

    def dump(self, obj: Any) -> bytes:
        items = b",".join(
            self.dump(item) if isinstance(item, list | tuple) else Literal(item).as_bytes(self.connection)
            for item in obj
        )
        if isinstance(obj, tuple):
            return b"(%s)" % items
        return b"ARRAY[%s]" % items if obj else b"'{}'"

    quote = dump
