"""The app of the loads and of the scenarios on sharing. QUEUE has the queue's options, as JSON."""

import json
import os
import random
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

import dramatiq

from mainline_jobs import Broker, actor, current_job, registry

broker = Broker()
dramatiq.set_broker(broker)
registry.add_queue(
    "bench", budget=int(os.environ.get("BUDGET", "10")), **json.loads(os.environ.get("QUEUE", "{}"))
)


def declare(name: str, fn: Callable[..., object], **options: object) -> dramatiq.Actor:
    registry.add_kind(name, queue="bench")
    return actor(fn, actor_name=name, **options)


def nothing(*arguments: object) -> None:
    pass


def count_items(items: list[int]) -> None:
    assert len(items) <= 500


def fail_once(n: int) -> None:
    if current_job().attempt == 1:
        raise ValueError(n)


def ask_once(n: int) -> None:
    if current_job().attempt == 1:
        raise dramatiq.Retry(delay=0)


def as_asked(fails: bool, answers: bool, text: str) -> dict[str, int] | None:
    if fails and current_job().attempt == 1:
        raise ValueError("as asked")
    return {"length": len(text)} if answers else None


AT_ONCE = {"min_backoff": 0, "max_backoff": 0}
noop = declare("noop", nothing)
answer = declare("answer", lambda n: n, store_results=True)
flaky = declare("flaky", fail_once, **AT_ONCE)
retrying = declare("retrying", ask_once)
rated = declare("rated", nothing, tenant_rate_limit=(1, timedelta(hours=1)))
tally = declare("tally", count_items, batch=(500, timedelta(seconds=1)))
registry.add_limit("rate", rate=(1, timedelta(hours=1)))
registry.add_limit("concurrency", concurrency=1)
spender = declare("spender", nothing, limit="rate", priority=-1)
holder = declare("holder", time.sleep, limit="concurrency", priority=-1)
nap, other_nap = declare("nap", time.sleep), declare("other_nap", time.sleep)
kinds = [declare(f"kind_{n}", nothing) for n in range(int(os.environ.get("KINDS", "0")))]
apps = [declare(f"app_{n}", as_asked, **AT_ONCE) for n in range(20)]
Messages = Iterator[dramatiq.Message]


def each(count: int, **options: Callable[[int], object]) -> Messages:
    for n in range(count):
        yield noop.message_with_options(args=[n], **{name: value(n) for name, value in options.items()})


def pipelines(count: int) -> Messages:
    for n in range(count // 4):
        yield dramatiq.pipeline([noop.message(n) for _ in range(4)]).messages[0]


def pairs(count: int) -> Messages:
    for n in range(count // 2):
        yield (parent := noop.message(n))
        yield noop.message_with_options(args=[n], after=[parent])


def siblings(count: int, **options: Callable[[int], object]) -> Messages:
    yield (parent := noop.message(0))
    yield from each(count - 1, after=lambda n: [parent], **options)


def mixed(count: int) -> Messages:
    choose = random.Random(1)
    for _ in range(count):
        answers = choose.random() < 1 / 3
        yield choose.choice(apps).message_with_options(
            args=[choose.random() < 0.02, answers, choose.randbytes(500).hex()],
            tenant=choose.randrange(1000),
            **({"store_results": True} if answers else {}),
        )
