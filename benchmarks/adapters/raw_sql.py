"""Ceiling: a psycopg2 loop with no framework. `concurrency` is the claim size.

One prepared statement completes the previous batch and claims the next.
"""

import json
import select
from collections.abc import Iterable

import psycopg2
from psycopg2.extensions import cursor as Cursor

from benchmarks import probe
from benchmarks.adapters import Target

SCHEMA = """
CREATE TABLE job (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    state text NOT NULL DEFAULT 'queued',
    args jsonb NOT NULL,
    started_at timestamptz,
    finished_at timestamptz
);
CREATE INDEX ON job (id) WHERE state = 'queued';
"""
PUT = """
PREPARE put (jsonb) AS
WITH new AS (INSERT INTO job (args) SELECT jsonb_array_elements($1))
SELECT pg_notify('job', '')
"""
STEP = """
PREPARE step (bigint[]) AS
WITH done AS (
    UPDATE job SET state = 'completed', finished_at = now() WHERE id = ANY($1)
), c AS MATERIALIZED (
    SELECT id FROM job WHERE state = 'queued' ORDER BY id FOR UPDATE SKIP LOCKED LIMIT %s
)
UPDATE job SET state = 'running', started_at = now() FROM c WHERE job.id = c.id
RETURNING job.id, job.args
"""


def _cursor(target: Target) -> Cursor:
    conn = psycopg2.connect(target.dsn)
    conn.autocommit = True
    return conn.cursor()


def setup(target: Target) -> None:
    _cursor(target).execute(SCHEMA)


def fill(target: Target, batches: Iterable[list[int]]) -> None:
    cursor = _cursor(target)
    cursor.execute(PUT)
    for batch in batches:
        cursor.execute("EXECUTE put (%s)", [json.dumps([{"n": n} for n in batch])])


def send(target: Target, values: Iterable[int]) -> None:
    fill(target, ([n] for n in values))


def work(target: Target, concurrency: int) -> None:
    cursor = _cursor(target)
    conn = cursor.connection
    cursor.execute(STEP, [concurrency])
    cursor.execute("LISTEN job")
    rows: list[tuple[int, dict[str, int]]] = []
    while True:
        conn.notifies.clear()
        cursor.execute("EXECUTE step (%s)", ["{" + ",".join(str(row[0]) for row in rows) + "}"])
        rows = cursor.fetchall()
        for _, args in rows:
            probe.job(args["n"])
        if not rows and not conn.notifies:
            select.select([conn], [], [])
            conn.poll()
