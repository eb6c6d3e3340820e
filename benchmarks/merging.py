"""Batches from a backlog, and jobs with idempotency keys against plain ones."""

from benchmarks.compare import Figures
from benchmarks.harness import Servers
from benchmarks.loads import LOADS, drain, prepared
from benchmarks.run import run_on

ITEMS = 200_000


def items_a_second(servers: Servers, items_a_send: int) -> float:
    """From a worker's arrival to its last outcome, so that joining the sends is counted too."""
    with run_on(servers) as run:
        prepared(run, f"(tally.message([n] * {items_a_send}) for n in range({ITEMS // items_a_send}))")
        run.database.query("DELETE FROM dramatiq.paused")
        run.worker("bench")
        while run.draining():
            pass
        assert run.value("SELECT sum(items) FROM dramatiq.queue WHERE state = 'done'") == ITEMS
        return ITEMS / run.value(
            "SELECT date_part('epoch', max(mtime) - (SELECT min(started_at) FROM dramatiq.worker)) "
            "FROM dramatiq.queue"
        )


def merging(servers: Servers) -> Figures:
    keyed = drain(servers, "each(60_000, idempotency_key=str)")
    return {
        "batches of 500, one item a send: items/s": items_a_second(servers, 1),
        "batches of 500, ten items a send: items/s": items_a_second(servers, 10),
        "distinct idempotency keys: % of plain": 100 * keyed / drain(servers, *LOADS["plain"]),
    }
