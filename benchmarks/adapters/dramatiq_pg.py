"""dramatiq-pg. Its pool raises when empty, so it is sized to the thread count."""

from collections.abc import Iterable
from itertools import chain

import psycopg2
from dramatiq_pg import PostgresBroker, generate_init_sql
from dramatiq_pg.utils import make_pool

from benchmarks.adapters import Target, _dramatiq


def _broker(target: Target, connections: int) -> PostgresBroker:
    pool = make_pool(_dramatiq.url(target), maxconn=connections)
    return PostgresBroker(pool=pool, results=False, middleware=_dramatiq.middleware())


def setup(target: Target) -> None:
    with psycopg2.connect(target.dsn) as conn, conn.cursor() as cursor:
        cursor.execute(generate_init_sql())


def fill(target: Target, batches: Iterable[list[int]]) -> None:
    send(target, chain.from_iterable(batches))


def send(target: Target, values: Iterable[int]) -> None:
    _dramatiq.send(_broker(target, 1), values)


def work(target: Target, concurrency: int) -> None:
    _dramatiq.work(_broker(target, concurrency + 6), concurrency)
