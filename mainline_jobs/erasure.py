"""Erases a tenant while workers run.

The tenant is paused first. Each pass then removes all of its rows that can go, and checks what is left.

A running job keeps its row until it has stopped, so that a later pass finds whatever it still stores or
sends. We cannot refuse such late sends instead, because nothing may remember an erased tenant's name.
"""

import time
from datetime import timedelta

from mainline_jobs.errors import ErasureIncomplete, OptionError
from mainline_jobs.store import Database, audit
from mainline_jobs.store.erasure import Eraser, Left
from mainline_middleware import current_job

TIMEOUT = timedelta(minutes=1)
_NAMED = 5  # How many jobs an error names.


def erase(database: Database, tenant: str, timeout: timedelta) -> int:
    """Return how many jobs were removed. `timeout` limits the waiting that follows the first pass."""
    if not isinstance(timeout, timedelta) or timeout < timedelta(0):
        raise OptionError(f"timeout is a timedelta of zero or more, not {timeout!r:.80}.")
    if (job := current_job()) and job.tenant == tenant:
        raise OptionError(
            "a job cannot erase its own tenant, since that would stop the job itself. "
            "Send it with tenant=None."
        )
    eraser = Eraser(database, tenant, audit.entry("erase"))
    left = _make_pass(eraser)
    deadline, pause = time.monotonic() + timeout.total_seconds(), 0.05
    while any(left):
        if time.monotonic() >= deadline:
            raise ErasureIncomplete(_explain(left, eraser.jobs))
        time.sleep(pause)
        pause = min(2 * pause, 2.0)
        left = _make_pass(eraser)
    eraser.forget_name()
    return eraser.jobs


def _make_pass(eraser: Eraser) -> Left:
    eraser.stop_work()
    eraser.remove_jobs()
    eraser.remove_records()
    left = eraser.left()
    eraser.remove_traces()
    return left


def _explain(left: Left, removed: int) -> str:
    """Say what is in the way. The text leaves out the tenant's name, since it may be stored as an error."""
    sentences = [f"the tenant is not yet erased, and stays paused. Jobs removed so far: {removed:,}."]
    if left.running:
        sentences.append(
            f"These have been told to stop, and are still running: {_some(left.running)}. "
            "If their worker has died, another must run to rescue them."
        )
    if left.holders:
        sentences.append(
            f"These are not the tenant's, but need one of its results or events: {_some(left.holders)}. "
            "Let them finish, or discard them."
        )
    if left.more:
        sentences.append(
            "Some of its rows are new, or are locked by an open transaction. Stop sending for it."
        )
    return " ".join([*sentences, "Then erase it again."])


def _some(ids: list[str]) -> str:
    return ", ".join(sorted(ids)[:_NAMED]) + (f" and {len(ids) - _NAMED:,} more" if len(ids) > _NAMED else "")
