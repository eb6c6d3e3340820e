"""Dramatiq's own Redis broker."""

from collections.abc import Iterable
from itertools import chain

import redis
from dramatiq.brokers.redis import RedisBroker

from benchmarks.adapters import Target, _dramatiq


def _broker(target: Target) -> RedisBroker:
    client = redis.Redis.from_url(target.redis, client_name=target.namespace, max_connections=1000)
    return RedisBroker(client=client, namespace=target.namespace, middleware=_dramatiq.middleware())


def setup(target: Target) -> None:
    """Redis needs no schema."""


def fill(target: Target, batches: Iterable[list[int]]) -> None:
    send(target, chain.from_iterable(batches))


def send(target: Target, values: Iterable[int]) -> None:
    _dramatiq.send(_broker(target), values)


def work(target: Target, concurrency: int) -> None:
    _dramatiq.work(_broker(target), concurrency)
