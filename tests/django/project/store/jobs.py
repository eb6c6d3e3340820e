import asyncio
import multiprocessing
import os
import threading
import time
from contextlib import suppress
from datetime import timedelta

from asgiref.sync import sync_to_async
from django.db import IntegrityError, connection, connections, transaction

from mainline_jobs import actor, current_job, registry, step
from store.models import Line

registry.add_queue("quick", budget=1)
registry.add_queue("slow", budget=3)
for kind in "write", "awrite", "flaky", "relay", "nightly", "leave_open", "overrun", "plain_coroutine":
    registry.add_kind(kind, queue="quick")
for kind in "stepwise", "compensating", "count_threads", "thread_write", "forks":
    registry.add_kind(kind, queue="quick")
for kind in "hold", "ahold":
    registry.add_kind(kind, queue="slow")
registry.add_kind("write_all", queue="quick")
registry.add_kind("spend", queue="quick")
registry.add_limit("api", rate=(10, timedelta(minutes=1)))
registry.add_kind("store.elsewhere.hidden", queue="quick")


@actor(store_results=True, max_retries=0)
def write(text):
    return Line.objects.create(text=text).text


@actor(batch=(2, timedelta(minutes=1)))
def write_all(texts: list[str]):
    Line.objects.create(text=" ".join(texts))


@actor(limit="api")
def spend(text):
    Line.objects.create(text=text)


@actor(max_retries=0)
async def awrite(text):
    await Line.objects.acreate(text=f"{text} after {await Line.objects.acount()}")


@actor(max_retries=0)
async def thread_write(text):
    await asyncio.to_thread(Line.objects.create, text=text)


def session(_=None):
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()")
        return cursor.fetchone()[0]


def childs_session(_):
    with transaction.atomic():
        found = session()
    connections.close_all()
    return found


@actor(max_retries=0)
def forks():
    with transaction.atomic():
        own = session()
        with multiprocessing.get_context("fork").Pool(3) as children:
            theirs = children.map(childs_session, range(3))
        Line.objects.create(text=f"{len({own, *theirs, session()})} sessions")


@actor(max_retries=3)
def flaky():
    Line.objects.create(text=f"attempt {current_job().attempt}")
    if current_job().attempt < 4:
        raise KeyError("not yet")


@actor
async def relay():
    await write.asend("awaited")
    write.send("blocking")


@actor(cron="0 3 * * *")
def nightly():
    pass


@actor
def leave_open():
    transaction.atomic().__enter__()
    Line.objects.create(text="never committed")


@actor(time_limit=timedelta(seconds=0.3), max_retries=0)
def overrun():
    with connection.cursor() as cursor:
        cursor.execute("BEGIN")
        while True:
            time.sleep(0.01)


@actor
async def plain_coroutine():
    await write.asend("from a coroutine")


def wait_for_lock():
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_advisory_xact_lock_shared(1)")
    return os.getpid()


@actor(max_retries=0)
def hold():
    wait_for_lock()


@actor(max_retries=0)
async def ahold():
    await sync_to_async(wait_for_lock)()


@actor
def compensating():
    def twice():
        Line.objects.create(text="undone")
        Line.objects.create(text=None)

    with transaction.atomic():
        with suppress(IntegrityError):
            step.run("twice", twice)
        step.run("after", lambda: Line.objects.create(text="after").pk)
    with suppress(KeyError), transaction.atomic():
        step.run("line", lambda: Line.objects.create(text="rolled back").pk)
        step.run("failing", {}.pop, "missing")
    step.sleep("nap", timedelta(hours=1))


@actor
def stepwise(storable=True):
    if not storable:
        step.run("object", object)
    with transaction.atomic():
        step.run("line", lambda: Line.objects.create(text="once").pk)
        if current_job().attempt == 1:
            raise KeyError("rolled back")
    step.sleep("nap", timedelta(hours=1))
    step.call("child", [write.message(step.wait_for("text"))])


def orm_threads():
    return sum(thread.name.startswith("ThreadPoolExecutor") for thread in threading.enumerate())


@actor(max_retries=0, store_results=True)
async def count_threads():
    await write.asend("awaited")
    await step.arun("nothing", lambda: None)
    before = orm_threads()
    await Line.objects.acount()
    return [current_job().message.on_loop, before, orm_threads()]
