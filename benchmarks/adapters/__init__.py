"""One module per peer. Each runs in the peer's own venv and defines:

setup(target)              install the schema
fill(target, batches)      enqueue each batch, with the peer's bulk call if it has one
send(target, values)       enqueue each value on its own, from one thread
asend(target)              optionally, return a coroutine function that enqueues one value
work(target, concurrency)  run one worker for ever; its job calls `probe`

`batches` and `values` are lazy and hold the stopwatch: connect first, then iterate.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """Where one run takes place."""

    dsn: str
    redis: str
    namespace: str
