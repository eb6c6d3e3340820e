"""dramatiq-postgres, with its default pool of up to 16 connections."""

from collections.abc import Iterable
from itertools import chain

import psycopg
from dramatiq_postgres import PostgresBroker, generate_init_sql

from benchmarks.adapters import Target, _dramatiq


def _broker(target: Target) -> PostgresBroker:
    return PostgresBroker(url=_dramatiq.url(target), results=False, middleware=_dramatiq.middleware())


def setup(target: Target) -> None:
    with psycopg.connect(target.dsn) as conn:
        conn.execute(generate_init_sql())


def fill(target: Target, batches: Iterable[list[int]]) -> None:
    send(target, chain.from_iterable(batches))


def send(target: Target, values: Iterable[int]) -> None:
    _dramatiq.send(_broker(target), values)


def work(target: Target, concurrency: int) -> None:
    _dramatiq.work(_broker(target), concurrency)
