"""The first release's app, with a load that uses what the last release added."""

import itertools
import os
import time
from datetime import timedelta

import dramatiq
import psycopg2
from first_app import broker, note, run, wait_for, work

from mainline_jobs import actor, current_job, registry, step

registry.add_queue("orders", budget=4)
for kind in ("order", "double", "reindex", "stored_tick"):
    registry.add_kind(kind, queue="orders")


@actor
def double(number):
    return 2 * number


@actor
def order(name):
    step.run("reserve", run, f"{name} reserve")
    step.sleep("cool-off", timedelta(seconds=0.05))
    approved = step.wait_for("approval")
    doubled = step.call("doubles", [double.message(approved), double.message(1)])
    step.run("ship", run, f"{name} ship {doubled}")


@actor
def reindex(sender):
    with open(f"turn-{sender}") as turns:
        note(f"reindexed {sender} {len(turns.read())}")


@actor
def stored_tick(word):
    note(f"{word} {current_job().scheduled_at.timestamp()}")


def begin_long_jobs():
    """Store a schedule, and print the id of an order that nobody approves until the upgrade is over."""
    every = timedelta(seconds=0.25)
    broker.schedules.set("stored", stored_tick.message("stored"), every=every, catch_up="all")
    print(order.send("long").message_id)


def keep_sending(sender):
    """Send in each of the ways that has a routine of its own, until told to stop. Any error ends it."""
    connection = psycopg2.connect(os.environ["DATABASE_URL"])
    unapproved = []
    for turn in itertools.count():

        def named(way, turn=turn):
            note(f"sent {sender} {turn} {way}")
            return f"{sender} {turn} {way}"

        work.send(named("alone"))
        broker.enqueue_many([work.message(named("bulk")), work.message(named("bulk too"))])
        parent = work.send_with_options(args=[named("parent")], concurrency_key="stream", tenant=turn % 3)
        work.send_with_options(args=[named("child")], after=[parent])
        group = dramatiq.group([work.message(named("member")), work.message(named("member too"))])
        group.add_completion_callback(work.message(named("callback")))
        group.run()

        with open(f"turn-{sender}", "a") as turns:
            turns.write(".")
        matched = reindex.send_with_options(args=[sender], unique_key=sender, delay=100)
        work.send_with_options(args=[named("child of a unique job")], after=[matched])
        with connection, broker.using(connection):
            work.send(named("transaction"))
            matched = reindex.send_with_options(args=[sender], unique_key=sender)
            work.send_with_options(args=[named("child of a unique job in a transaction")], after=[matched])

        named("reserve")
        named("ship [14, 2]")
        for waiting in unapproved:
            broker.signal(waiting, "approval", 7)
        unapproved = [order.send(f"{sender} {turn}")]
        if os.path.exists("stop"):
            broker.signal(unapproved[0], "approval", 7)
            return
        time.sleep(0.15)


def send_and_stay_open():
    connection = psycopg2.connect(os.environ["DATABASE_URL"])
    with connection, broker.using(connection):
        work.send_with_options(args=["in an open transaction"], unique_key="open")
        print(f"session {connection.info.backend_pid}.", flush=True)
        wait_for("commit")
