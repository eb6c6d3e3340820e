"""The senders and the operator. They work through the storm, and write down what they were promised."""

import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from random import Random
from threading import Lock

import dramatiq
import psycopg2

from mainline_jobs.errors import DatabaseUnavailable
from tests.support import state_of, wait_until

FAN_IN = 1000
FULL_SIZE = 100_000
MARKERS = "CREATE TABLE committed (marker uuid PRIMARY KEY)"


def persist(call, *arguments, **options):
    """Try until the database answers, as an application that must not lose a send would."""
    deadline = time.monotonic() + 120
    while True:
        try:
            return call(*arguments, **options)
        except (DatabaseUnavailable, psycopg2.OperationalError, psycopg2.InterfaceError):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


class Load:
    """An errand is a method that takes a source of random numbers, and sends a known number of jobs."""

    def __init__(self, broker, url, ledger):
        self._broker, self._url, self._ledger = broker, url, ledger
        self._one_pause = Lock()

    def plan(self, random, jobs):
        """Errands that come to `jobs` jobs, or to the least that uses every feature."""
        # Each errand, its jobs, and how often it comes in a run of full size.
        mix = [
            (self.singles, 20, 100),
            (self.slow, 3, 120),
            (self.delayed, 20, 50),
            (self.flaky, 20, 50),
            (self.doomed, 2, 20),
            (self.snoozers, 10, 30),
            (self.pipeline, 4, 250),
            (self.group, 21, 40),
            (self.capped, 40, 40),
            (self.keyed, 30, 60),
            (self.rated, 75, 8),
            (self.unique_race, 1, 30),
            (self.unique_stream, 1, 60),
            (self.commit, 10, 100),
            (self.roll_back, 0, 100),
            (self.pause, 20, 12),
            (self.cancel_waiting, 1, 30),
            (self.cancel_running, 1, 30),
        ]
        errands = []
        left = jobs - FAN_IN - 1
        for errand, size, times in mix:
            times = max(times * jobs // FULL_SIZE, 1)
            errands += [errand] * times
            left -= size * times
        while left > 0:
            size = min(left, random.choice([50, 100, 250, 400]))  # The largest takes several statements.
            errands.append(partial(self.plain, size))
            left -= size
        random.shuffle(errands)
        # In order, and all through the storm: the child has parents that are done, and some yet to be sent.
        fan_in = self._fan_in(random)
        for place, errand in enumerate(fan_in):
            errands.insert(len(errands) * place // (len(fan_in) + 1), errand)
        return [partial(errand, Random(random.random())) for errand in errands]

    def send(self, errands, progress, stopped):
        with ThreadPoolExecutor(8) as senders:
            futures = []
            for number, errand in enumerate(errands):
                while progress() < number / len(errands) and not stopped.wait(0.02):
                    pass
                if stopped.is_set():
                    senders.shutdown(cancel_futures=True)
                    return
                futures.append(senders.submit(errand))
        for future in futures:
            future.result()

    def _message(self, kind, options=(), **kwargs):
        return self._broker.actors[kind].message_with_options(kwargs=kwargs, **dict(options))

    def _note(self, message, **promises):
        fails = message.kwargs.get("fails", 0)
        self._ledger.write("sent", id=message.message_id, kind=message.actor_name, fails=fails, **promises)

    def _send(self, message, **promises):
        persist(self._broker.enqueue, message)
        self._note(message, **promises)

    def _send_many(self, messages, **promises):
        persist(self._broker.enqueue_many, messages)
        for message in messages:
            self._note(message, **promises)

    def _commit(self, send):
        """Send in a transaction exactly once. A marker shows whether a try that lost its reply committed."""
        marker = str(uuid.uuid4())

        def attempt():
            with closing(psycopg2.connect(self._url)) as connection, connection.cursor() as cursor:
                try:
                    cursor.execute("INSERT INTO committed VALUES (%s) ON CONFLICT DO NOTHING", [marker])
                    if cursor.rowcount:
                        with self._broker.using(connection):
                            send()
                    connection.commit()
                except psycopg2.DatabaseError as error:
                    # libpq gives a session that ends in mid-statement no SQLSTATE, and so no finer class.
                    raise (error if error.pgcode else psycopg2.OperationalError(error)) from None

        persist(attempt)

    def plain(self, size, random):
        options = {"priority": random.randrange(3)}
        self._send_many([self._message("plain", options) for _ in range(size)])

    def singles(self, random):
        for _ in range(20):
            self._send(self._message("plain", seconds=random.uniform(0, 0.02)))

    def slow(self, random):
        self._send_many([self._message("slow", seconds=random.uniform(0.2, 4)) for _ in range(3)])

    def delayed(self, random):
        delay = random.randrange(100, 8000)
        messages = [self._message("delayed", {"delay": delay}) for _ in range(20)]
        self._send_many(messages, not_before=time.time() + delay / 1000)

    def flaky(self, random):
        self._send_many([self._message("flaky", fails=random.randint(1, 3)) for _ in range(20)])

    def doomed(self, random):
        self._send_many([self._message("doomed", fails=99) for _ in range(2)], expect="dead")

    def snoozers(self, random):
        until = time.time() + random.uniform(1, 5)
        self._send_many([self._message("snoozer", snooze_until=until) for _ in range(10)])

    def pipeline(self, random):
        steps = [self._message("step", seconds=0.02, fails=int(random.random() < 0.1)) for _ in range(4)]
        persist(dramatiq.pipeline(steps, broker=self._broker).run)
        for number, step in enumerate(steps):
            self._note(step, after=[earlier.message_id for earlier in steps[:number]])

    def group(self, random):
        members = [self._message("member", seconds=0.03, fails=int(random.random() < 0.1)) for _ in range(20)]
        group = dramatiq.group(members, broker=self._broker)
        group.add_completion_callback(callback := self._message("callback"))
        self._commit(group.run)
        for member in members:
            self._note(member)
        self._note(callback, after=[member.message_id for member in members])

    def _fan_in(self, random):
        parents = [
            self._message("fan_in_parent", seconds=0.05, fails=int(random.random() < 0.05))
            for _ in range(FAN_IN)
        ]
        child = self._message("fan_in_child", {"after": parents})
        errands = [lambda _, n=n: self._send_many(parents[n : n + 25]) for n in range(0, FAN_IN, 25)]
        errands.insert(10, lambda _: self._send(child, after=[parent.message_id for parent in parents]))
        return errands

    def capped(self, random):
        self._send_many([self._message("capped", seconds=random.uniform(0.05, 0.25)) for _ in range(40)])

    def keyed(self, random):
        for key in random.sample("abcde", 3):
            messages = [
                self._message(
                    "keyed", {"concurrency_key": key}, seconds=0.08, fails=int(random.random() < 0.1)
                )
                for _ in range(10)
            ]
            self._send_many(messages, key=key)

    def rated(self, random):
        self._send_many([self._message("rated") for _ in range(75)])

    def _send_unique(self, key, delay):
        began = time.time()
        message = self._message("unique", {"unique_key": key, "delay": delay * 1000}, seconds=0.1)
        job = persist(self._broker.enqueue, message)
        self._ledger.write("asked", id=job.message_id, key=key, began=began)
        if job.message_id == message.message_id:
            self._note(message, unique_key=key, not_before=began + delay)

    def unique_race(self, random):
        key = f"race-{random.random()}"
        with ThreadPoolExecutor(4) as racers:
            list(racers.map(self._send_unique, [key] * 40, [3] * 40))

    def unique_stream(self, random):
        """Sends that arrive while the key's job waits, starts and runs."""
        for _ in range(8):
            self._send_unique("stream", 0)
            time.sleep(random.uniform(0, 0.02))

    def commit(self, random):
        messages = [self._message("committed") for _ in range(10)]
        last_moment = []

        def send():
            self._broker.enqueue_many(messages)
            time.sleep(random.uniform(0, 0.3))
            last_moment.append(time.time())

        self._commit(send)
        for message in messages:
            self._note(message, not_before=last_moment[-1])

    def roll_back(self, random):
        message = self._message("rolled_back")
        self._note(message, expect=None)
        try:
            with closing(psycopg2.connect(self._url)) as connection, self._broker.using(connection):
                self._broker.enqueue(message)
                time.sleep(random.uniform(0, 0.3))
                connection.rollback()
        except psycopg2.Error:
            pass  # The storm has rolled it back.

    def pause(self, random):
        target = random.choice([{"queue": "gate"}, {"kind": "paused"}])
        messages = [self._message("paused") for _ in range(20)]
        with self._one_pause:
            persist(self._broker.control.pause, **target)
            persist(self._broker.enqueue_many, messages)
            time.sleep(random.uniform(1, 4))
            for message in messages:
                self._note(message, not_before=time.time())
            persist(self._broker.control.resume, **target)

    def cancel_waiting(self, random):
        message = self._message("endless", {"delay": 2000}, seconds=500)
        self._send(message, expect="cancelled", not_before=time.time() + 2)
        self._cancel(message)

    def cancel_running(self, random):
        message = self._message("endless", {"priority": -1}, seconds=500)
        self._send(message, expect="cancelled")
        wait_until(lambda: persist(state_of, self._broker.database, message) != "ready", 120)
        time.sleep(random.uniform(0, 1))
        self._cancel(message)

    def _cancel(self, message):
        persist(self._broker.control.cancel, message)
        self._ledger.write("cancelled", id=message.message_id)
