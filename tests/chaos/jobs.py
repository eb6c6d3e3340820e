"""The jobs under test. Every kind has the same body, which does as its arguments say and writes it down."""

import itertools
import time
from datetime import timedelta

from dramatiq.middleware import Interrupt

from mainline_jobs import Broker, Registry, Snooze, actor, current_job
from tests.chaos import settings

OPTIONS = {
    "doomed": {"max_retries": settings.DOOMED_ATTEMPTS - 1},
    "rated": {"rate_limit": (settings.RATE, timedelta(seconds=settings.RATE_PERIOD))},
    "tick_all": {"every": timedelta(seconds=settings.TICK), "catch_up": "all"},
    "tick_latest": {"every": timedelta(seconds=settings.TICK)},
}


class PlannedFailure(Exception):
    pass


def make_broker(url, ledger):
    numbers = itertools.count()

    def work(piped=None, *, seconds=0.0, fails=0, snooze_until=0.0):
        job = current_job()
        run = {"worker": ledger.writer, "run": next(numbers)}
        tick = {"tick": job.scheduled_at.timestamp()} if job.queue == "clock" else {}
        how = "ok"
        try:
            ledger.write("start", id=job.id, kind=job.kind, attempt=job.attempt, **run, **tick)
            end = time.monotonic() + seconds
            while (left := end - time.monotonic()) > 0:
                time.sleep(min(left, 0.05))  # An interrupt only arrives between sleeps.
            if job.attempt <= fails:
                how = "failed"
                raise PlannedFailure
            if (left := snooze_until - time.time()) > 0:
                how = "snoozed"
                raise Snooze(timedelta(seconds=left))
        except Interrupt:
            how = "interrupted"
            raise
        finally:
            ledger.write("end", how=how, **run)

    broker = Broker(url, registry=Registry(), timings=settings.TIMINGS)
    for queue, kinds in settings.KINDS.items():
        fleet_limit = settings.FLEET_LIMIT if queue == "fleet" else None
        broker.registry.add_queue(queue, budget=settings.BUDGETS[queue], fleet_limit=fleet_limit)
        for kind in kinds:
            broker.registry.add_kind(kind, queue=queue)
            options = {"min_backoff": 200, "max_backoff": 1000} | OPTIONS.get(kind, {})
            actor(work, actor_name=kind, broker=broker, **options)
    return broker
