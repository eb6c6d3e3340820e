"""Orders that are charged, reserved and shipped, or else compensated, and the errands that send them.

An order's `fate` decides how far it gets:

    shipped       it is paid and approved
    declined      its charge fails, for good at the first try
    out of stock  its reservation fails
    unpaid        its wait for an event times out
    rejected      it gets the other signal
    undelivered   its shipping fails until the step has no tries left
    forgotten     it waits until it is cancelled

Many are also cancelled, at any moment.
"""

import asyncio
import time
import uuid
from contextlib import suppress
from datetime import timedelta

import psycopg

from mainline_jobs import Cancelled, current_job, step
from mainline_jobs.errors import DatabaseUnavailable, JobFinished
from tests.chaos.client import persist
from tests.chaos.connections import Connections

# With no unique index, a step that commits twice leaves two rows.
TABLE = "CREATE TABLE booking (number bigserial, job uuid NOT NULL, entry text NOT NULL)"
_BOOK = "INSERT INTO booking (job, entry) VALUES (%s, %s)"
KINDS = ("saga", "async_saga")
PARCELS = 2
# The error that ends each fate's order.
FATES = {
    "shipped": None,
    "declined": "Declined",
    "out of stock": "OutOfStock",
    "unpaid": "TimeoutError",
    "rejected": "Rejected",
    "undelivered": "CarrierDown",
    "forgotten": "Cancelled",
}
_PAYMENT_TIME = timedelta(seconds=0.5)


class Setback(Exception):
    pass


class Declined(Setback):
    pass


class OutOfStock(Setback):
    pass


class Rejected(Setback):
    pass


class CarrierDown(Setback):
    pass


def quote(fails):
    """Nothing catches this, so it fails the attempt, and the next one runs the step again."""
    if current_job().attempt <= fails:
        raise ConnectionError("no quote yet")


def authorise(fate):
    if fate == "declined":
        raise Declined(fate)


def check(decision):
    if decision != "approve":
        raise Rejected(decision)


def find_carrier(fate, busy_until):
    if fate == "undelivered" or time.time() < busy_until:
        raise CarrierDown(fate)


def book(connection, entry, fails):
    """It fails after its write, which must then leave nothing."""
    with connection.cursor() as cursor:
        cursor.execute(_BOOK, [current_job().id, entry])
    if fails:
        raise OutOfStock(entry)


async def abook(connection, entry, fails):
    await connection.execute(_BOOK, [current_job().id, entry])
    if fails:
        raise OutOfStock(entry)


def _retried(times, **options):
    backoff = {"min_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=0.3)}
    return step.with_options(max_retries=times, **backoff, **options)


class Sagas:
    """The same saga twice. One that `gives_up` raises its error again once it has compensated."""

    def __init__(self, broker, url):
        self._broker, self._connections = broker, Connections(url)

    def blocking(self, run, *, order, fate, gives_up, fails, busy_until, linger):
        def enter(entry, fails=False):
            persist(self._enter, entry, fails, linger)

        step.run("quote", quote, fails)
        charged = reserved = shipped = False
        try:
            _retried(3, throws=Declined).run("authorise", authorise, fate)
            enter("charge")
            charged = True
            enter("reserve", fails=fate == "out of stock")
            reserved = True
            step.wait_for_event(f"paid:{order}", timeout=_PAYMENT_TIME if fate == "unpaid" else None)
            step.call("pack", self._parcels(), return_exceptions=True)
            decision, _ = step.wait_for_any("decision", ["approve", "reject"])
            step.run("check", check, decision)
            _retried(2 if fate == "undelivered" else 100).run("carrier", find_carrier, fate, busy_until)
            enter("ship")
            shipped = True
        except (Setback, TimeoutError, Cancelled):
            if charged:
                step.sleep("cool off", timedelta(seconds=0.1))
                enter("refund")
            if gives_up:
                raise
        finally:
            if reserved and not shipped:
                enter("release")

    async def awaited(self, run, *, order, fate, gives_up, fails, busy_until, linger):
        async def enter(entry, fails=False):
            while True:
                try:
                    return await self._aenter(entry, fails, linger)
                except (DatabaseUnavailable, psycopg.OperationalError):
                    await asyncio.sleep(0.1)

        await step.arun("quote", quote, fails)
        charged = reserved = shipped = False
        try:
            await _retried(3, throws=Declined).arun("authorise", authorise, fate)
            await enter("charge")
            charged = True
            await enter("reserve", fails=fate == "out of stock")
            reserved = True
            async with asyncio.timeout(_PAYMENT_TIME.total_seconds() if fate == "unpaid" else None):
                _, _, (decision, _) = await asyncio.gather(
                    step.await_for_event(f"paid:{order}"),
                    step.acall("pack", self._parcels(), return_exceptions=True),
                    step.await_for_any("decision", ["approve", "reject"]),
                )
            await step.arun("check", check, decision)
            carrier = _retried(2 if fate == "undelivered" else 100)
            await carrier.arun("carrier", find_carrier, fate, busy_until)
            await enter("ship")
            shipped = True
        except (Setback, TimeoutError, Cancelled):
            if charged:
                await step.asleep("cool off", timedelta(seconds=0.1))
                await enter("refund")
            if gives_up:
                raise
        finally:
            if reserved and not shipped:
                await enter("release")

    def _enter(self, entry, fails, linger):
        with self._connections.transaction() as connection, self._broker.using(connection):
            step.run(entry, book, connection, entry, fails)
            time.sleep(linger)  # So that faults find the step recorded, and not yet committed.

    async def _aenter(self, entry, fails, linger):
        async with self._connections.atransaction() as connection, self._broker.using(connection):
            await step.arun(entry, abook, connection, entry, fails)
            await asyncio.sleep(linger)

    def _parcels(self):
        parcel = self._broker.actors["parcel"]
        return [parcel.message(labels={"order": current_job().id}, seconds=0.05) for _ in range(PARCELS)]


def send_orders(client, random):
    """Five orders, whose events, signals and cancels come in any order and at any time."""
    errands = [errand for _ in range(5) for errand in _order(client, random)]
    began = time.monotonic()
    for moment, errand in sorted(errands, key=lambda errand: errand[0]):
        time.sleep(max(began + moment - time.monotonic(), 0))
        errand()


def _order(client, random):
    """What is done for one order, each with its time."""
    fate = random.choice([*FATES, "shipped", "shipped", "shipped"])
    order, gives_up = str(uuid.UUID(int=random.getrandbits(128))), random.random() < 0.5
    message = client.message(
        random.choice(KINDS),
        order=order,
        fate=fate,
        gives_up=gives_up,
        fails=int(random.random() < 0.15),
        busy_until=time.time() + random.choice([0, 0, 1.5]),
        linger=0.05 if random.random() < 0.2 else 0,
    )
    promises = {"fate": fate}
    if gives_up and FATES[fate]:
        promises |= {"expect": "cancelled" if fate == "forgotten" else "dead", "error": FATES[fate]}

    def pay():
        client.broker.set_event(f"paid:{order}", order)

    def decide():
        with suppress(JobFinished):
            persist(client.broker.signal, message, "reject" if fate == "rejected" else "approve")

    def cancel():
        client.ledger.write("called_off", id=message.message_id)
        if not persist(client.broker.control.cancel, message) and fate == "forgotten":
            client.revive()  # A cancel passes over a job that three crashes have caught.
            persist(client.broker.control.cancel, message)

    sent = 0.1
    yield sent, lambda: client.send(message, **promises)
    if fate != "unpaid":  # The event may come before its job is sent, and comes twice.
        yield random.uniform(0, 0.8), lambda: client.commit(pay)
        yield random.uniform(0, 0.8), lambda: persist(pay)
    if fate != "forgotten":
        yield sent + random.uniform(0, 1), decide
    if fate == "forgotten" or random.random() < 0.4:
        for _ in range(random.choice([1, 1, 2])):
            yield sent + random.choice([0.03, 0.3, 1.2]) * random.random(), cancel
