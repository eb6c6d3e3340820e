"""One step in a peer's own environment. It takes a JSON request and prints a JSON reply."""

import asyncio
import importlib
import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NoReturn

from benchmarks import probe
from benchmarks.adapters import Target

BATCH = 1000
REPLY = "reply: "


def reply(result: object) -> NoReturn:
    print(REPLY + json.dumps(result), flush=True)
    os._exit(0)


def setup(adapter: ModuleType, target: Target) -> None:
    adapter.setup(target)
    reply(None)


def fill(adapter: ModuleType, target: Target, count: int) -> None:
    adapter.fill(target, (list(range(first, min(first + BATCH, count))) for first in range(0, count, BATCH)))
    reply(None)


def enqueue(
    adapter: ModuleType, target: Target, bulk: bool, seconds: float, together: bool = False, **options: object
) -> None:
    """Send for `seconds` after one untimed call, and reply with jobs a second."""
    size = BATCH if bulk else 1

    def items() -> Iterator[Any]:
        yield [0] if bulk else 0
        if together:
            print("ready", flush=True)
            sys.stdin.readline()
        began, sent = time.monotonic(), 0
        while (elapsed := time.monotonic() - began) < seconds:
            yield list(range(sent, sent + size)) if bulk else sent
            sent += size
        if together:
            time.sleep(0.3)  # Keeps this process's exit away from the others' last sends.
        reply(sent / elapsed)

    (adapter.fill if bulk else adapter.send)(target, items(), **options)


def await_sends(adapter: ModuleType, target: Target, tasks: int, seconds: float) -> None:
    """Send from so many tasks on one loop, after one untimed call, and reply with jobs a second."""
    send = adapter.asend(target)

    async def keep_sending(until: float) -> int:
        sent = 0
        while time.monotonic() < until:
            await send(sent)
            sent += 1
        return sent

    async def main() -> None:
        await send(0)
        began = time.monotonic()
        counts = await asyncio.gather(*(keep_sending(began + seconds) for _ in range(tasks)))
        reply(sum(counts) / (time.monotonic() - began))

    asyncio.run(main())


def trickle(adapter: ModuleType, target: Target, count: int, gap: float) -> None:
    """Send jobs `gap` seconds apart, and reply with the time just before each send."""
    stamps: list[float] = []

    def values() -> Iterator[int]:
        for n in range(count):
            stamps.append(time.monotonic())
            yield n
            time.sleep(gap)

    adapter.send(target, values())
    reply(stamps)


def work(adapter: ModuleType, target: Target, concurrency: int, count: int, cap: float) -> None:
    probe.expect(count)
    threading.Thread(target=lambda: reply(probe.starts(cap)), daemon=True).start()
    adapter.work(target, concurrency)


if __name__ == "__main__":
    request = json.loads(sys.argv[1])
    step = {step.__name__: step for step in (setup, fill, enqueue, await_sends, trickle, work)}[
        request["step"]
    ]
    module = importlib.import_module(f"benchmarks.adapters.{request['adapter']}")
    step(module, Target(**request["target"]), **request["arguments"])
