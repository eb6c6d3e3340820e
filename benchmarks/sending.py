"""Sends that ask for more than a plain one does, where commits take as long as on a network's disk."""

from benchmarks.compare import Figures, send_together
from benchmarks.harness import MAINLINE, Servers
from mainline_jobs.store import Database

SENDERS = 8
COMMIT_MS = 3


def terms(servers: Servers) -> Figures:
    rates = {}
    for term in (None, "delay", "unique_key", "concurrency_key", "tenant"):
        with servers.scratch() as target:
            MAINLINE.call("setup", target)
            with Database(target.dsn) as database:
                # The server then sleeps before each flush, which is what a slow disk comes to.
                database.query(f"ALTER DATABASE {target.namespace} SET commit_delay = {COMMIT_MS * 1000}")
                database.query(f"ALTER DATABASE {target.namespace} SET commit_siblings = 0")
            rates[term] = send_together(MAINLINE, target, SENDERS, term=term)
    plain, load = rates.pop(None), f"{SENDERS} senders, {COMMIT_MS} ms commits"
    shares = {f"{load}: with {term}, % of plain": rate / plain * 100 for term, rate in rates.items()}
    return {f"{load}: plain sends/s": plain} | shares
