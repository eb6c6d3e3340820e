"""The app under test. Each job writes down its start and end, and between them does as its arguments say.

Async jobs hold no thread in one command, a thread in another that has a blocking layer, and a greenlet in the
third.
"""

import asyncio
import inspect
import itertools
import time
from contextlib import contextmanager
from datetime import timedelta

from dramatiq.middleware import Interrupt

from mainline_jobs import Broker, Cancelled, Registry, Snooze, actor, current_job
from mainline_middleware import Suspend
from tests.chaos import durable, hostile, sagas, settings


class PlannedFailure(Exception):
    pass


def behave(run, *, seconds=0.0, **ending):
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(left, 0.05))  # An interrupt only arrives between sleeps.
    return end_as_told(**ending)


async def behave_async(run, *, seconds=0.0, **ending):
    await asyncio.sleep(seconds)
    return end_as_told(**ending)


def end_as_told(*, fails=0, snooze_until=0.0, returns=None):
    if current_job().attempt <= fails:
        raise PlannedFailure
    if (left := snooze_until - time.time()) > 0:
        raise Snooze(timedelta(seconds=left))
    return returns


def recorded(body, ledger, numbers):
    """`labels` go into the entry for the start. The body gets the ledger, with its run's number filled in."""

    @contextmanager
    def recording(labels):
        job = current_job()
        run = ledger.with_fields(worker=ledger.writer, run=next(numbers))
        fields = {"id": job.id, "kind": job.kind, "attempt": job.attempt}
        if job.tenant:
            fields["tenant"] = job.tenant
        if job.is_async:
            fields["async"] = "with no thread" if job.message.on_loop else "with a thread"
        if job.kind.startswith("tick_"):
            fields["tick"] = job.scheduled_at.timestamp()
        how = "failed"
        try:
            run.write("start", **fields | dict(labels))
            yield run
            how = "ok"
        except (Snooze, Suspend):
            how = "snoozed"
            raise
        except (Interrupt, Cancelled, asyncio.CancelledError):
            how = "interrupted"
            raise
        finally:
            run.write("end", how=how)

    def work(piped=None, *, labels=(), **arguments):
        with recording(labels) as run:
            return body(run, **arguments)

    async def awaited(piped=None, *, labels=(), **arguments):
        with recording(labels) as run:
            return await body(run, **arguments)

    return awaited if inspect.iscoroutinefunction(body) else work


def options_of(deploy):
    def limit(rate):
        return rate.starts, timedelta(seconds=rate.seconds)

    options = {
        "doomed": {"max_retries": settings.DOOMED_ATTEMPTS - 1},
        "tenant_rated": {"tenant_rate_limit": limit(settings.TENANT_RATE)},
        "poison": {"rate_limit": limit(settings.POISON_RATE)},
        "durable": {"max_retries": 1000},
        "refused": {"store_results": True},
    }
    options |= {kind: {"limit": "api"} for kind in settings.SHARING}
    for kind, rate in settings.rates(deploy).items():
        options[kind] = {"rate_limit": limit(rate)}
    for kind, seconds in settings.periods(deploy).items():
        catch_up = "latest" if kind == "tick_latest" else "all"
        options[kind] = {"every": timedelta(seconds=seconds), "catch_up": catch_up}
    return options


def make_broker(url, ledger, deploy):
    broker = Broker(url, registry=Registry(), timings=settings.TIMINGS)
    limits = {
        "fleet": {"fleet_limit": settings.DEPLOYS[deploy].fleet_limit},
        "tenants": {"tenant_limit": settings.TENANT_LIMIT},
    }
    for queue, budget in settings.BUDGETS.items():
        broker.registry.add_queue(queue, budget=budget, **limits.get(queue, {}))
    rate = settings.SHARED_RATE.starts, timedelta(seconds=settings.SHARED_RATE.seconds)
    broker.registry.add_limit("api", rate=rate, concurrency=settings.SHARED_CONCURRENCY)
    orders = sagas.Sagas(broker, url)
    bodies = hostile.BODIES | {"durable": durable.Workflow(broker, url)}
    bodies |= {"saga": orders.blocking, "async_saga": orders.awaited}
    bodies |= dict.fromkeys(settings.DEPLOYS[deploy].async_kinds, behave_async)
    numbers, options = itertools.count(), options_of(deploy)
    for kind, queue in settings.routes(deploy).items():
        broker.registry.add_kind(kind, queue=queue)
        work = recorded(bodies.get(kind, behave), ledger, numbers)
        actor(
            work, actor_name=kind, broker=broker, min_backoff=200, max_backoff=1000, **options.get(kind, {})
        )
    return broker
