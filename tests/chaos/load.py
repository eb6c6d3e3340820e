"""The senders and the operator. They work through the storm, and write down what they were promised.

They send at the pace of the storm, so the work lasts as long as it does, and they repeat a send until it is
acknowledged. One job is the child of 1,000 parents, of which a quarter are sent before it. An innocent job
that the storm catches in three crashes is dead by design, so the run counts it and retries it as an operator
would.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial
from random import Random
from threading import Lock

import dramatiq
import psycopg2

from tests.chaos import durable, hostile, sagas, settings
from tests.chaos.client import persist

FAN_IN = 1000
FULL_SIZE = 100_000


class Load:
    """An errand takes a source of random numbers, and sends a known number of jobs."""

    def __init__(self, clients):
        self._clients = clients
        self._client = clients[settings.LAST_DEPLOY]
        self._broker = self._client.broker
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
            (self.pause_for_a_while, 10, 8),
            (self.share_a_limit, 33, 12),
            (self.cancel_waiting, 1, 30),
            (self.cancel_running, 1, 30),
            (self.tenant_capped, 20, 100),
            (self.tenant_rated, 40, 20),
            (self.disputed, 40, 10),
            (self.moved, 11, 60),
            (self.store_schedules, 0, 30),
        ]
        mix += [
            (partial(errand, self._client), size, times)
            for errand, size, times in [
                (hostile.send_bystanders, 2, 300),
                (hostile.send_chatters, 4, 25),
                (hostile.send_lockers, 4, 4),
                (hostile.send_odd_errors, len(hostile.ODD_ERRORS), 10),
                (hostile.send_refused, 2, 25),
                (hostile.send_programs, 2, 60),
                (hostile.cancel_program, 1, 15),
                (hostile.send_poison, 1, 2),
                (durable.send_plain, 47, 200),
                (durable.send_callers, 2 * (1 + durable.CHILDREN), 150),
                (durable.send_and_signal, 1, 300),
                (sagas.send_orders, 5 * (1 + sagas.PARCELS), 150),
            ]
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
        with ThreadPoolExecutor(12) as senders:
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

    def plain(self, size, random):
        options = {"priority": random.randrange(3)}
        self._client.send_many([self._client.message("plain", options) for _ in range(size)])

    def singles(self, random):
        for _ in range(20):
            self._client.send(self._client.message("plain", seconds=random.uniform(0, 0.02)))

    def slow(self, random):
        self._client.send_many(
            [self._client.message("slow", seconds=random.uniform(0.2, 4)) for _ in range(3)]
        )

    def delayed(self, random):
        delay = random.randrange(100, 8000)
        messages = [self._client.message("delayed", {"delay": delay}) for _ in range(20)]
        self._client.send_many(messages, not_before=time.time() + delay / 1000)

    def flaky(self, random):
        self._client.send_many([self._client.message("flaky", fails=random.randint(1, 3)) for _ in range(20)])

    def doomed(self, random):
        self._client.send_many(
            [self._client.message("doomed", fails=99) for _ in range(2)],
            expect="dead",
            error="PlannedFailure",
            attempts=settings.DOOMED_ATTEMPTS,
        )

    def snoozers(self, random):
        until = time.time() + random.uniform(1, 5)
        self._client.send_many([self._client.message("snoozer", snooze_until=until) for _ in range(10)])

    def pipeline(self, random):
        steps = [
            self._client.message("step", seconds=0.02, fails=int(random.random() < 0.1)) for _ in range(4)
        ]
        persist(dramatiq.pipeline(steps, broker=self._broker).run)
        for number, step in enumerate(steps):
            self._client.note(step, after=[earlier.message_id for earlier in steps[:number]])

    def group(self, random):
        members = [
            self._client.message("member", seconds=0.03, fails=int(random.random() < 0.1)) for _ in range(20)
        ]
        group = dramatiq.group(members, broker=self._broker)
        callback = self._client.message("callback", labels={})
        callback.kwargs["labels"]["id"] = callback.message_id
        group.add_completion_callback(callback)
        self._client.commit(group.run)
        for member in members:
            self._client.note(member)
        self._client.note(callback, after=[member.message_id for member in members])

    def _fan_in(self, random):
        parents = [
            self._client.message("fan_in_parent", seconds=0.05, fails=int(random.random() < 0.05))
            for _ in range(FAN_IN)
        ]
        child = self._client.message("fan_in_child", {"after": parents})
        errands = [lambda _, n=n: self._client.send_many(parents[n : n + 25]) for n in range(0, FAN_IN, 25)]
        errands.insert(
            10, lambda _: self._client.send(child, after=[parent.message_id for parent in parents])
        )
        return errands

    def capped(self, random):
        self._client.send_many(
            [self._client.message("capped", seconds=random.uniform(0.05, 0.25)) for _ in range(40)]
        )

    def keyed(self, random):
        for key in random.sample("abcde", 3):
            messages = [
                self._client.message(
                    "keyed", {"concurrency_key": key}, seconds=0.08, fails=int(random.random() < 0.1)
                )
                for _ in range(10)
            ]
            self._client.send_many(messages, key=key)

    def rated(self, random):
        self._client.send_many([self._client.message("rated") for _ in range(75)])

    def _send_unique(self, key, delay):
        began = time.time()
        message = self._client.message("unique", {"unique_key": key, "delay": delay * 1000}, seconds=0.1)
        job = persist(self._broker.enqueue, message)
        self._client.ledger.write("asked", id=job.message_id, key=key, began=began)
        if job.message_id == message.message_id:
            self._client.note(message, unique_key=key, not_before=began + delay)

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
        messages = [self._client.message("committed") for _ in range(10)]
        last_moment = []

        def send():
            self._broker.enqueue_many(messages)
            time.sleep(random.uniform(0, 0.3))
            last_moment.append(time.time())

        self._client.commit(send)
        for message in messages:
            self._client.note(message, not_before=last_moment[-1])

    def roll_back(self, random):
        message = self._client.message("rolled_back")
        self._client.note(message, expect=None)
        try:
            with closing(psycopg2.connect(self._client.url)) as connection, self._broker.using(connection):
                self._broker.enqueue(message)
                time.sleep(random.uniform(0, 0.3))
                connection.rollback()
        except psycopg2.Error:
            pass  # The storm has rolled it back.

    def pause(self, random):
        target = random.choice([{"queue": "gate"}, {"kind": "paused"}])
        messages = [self._client.message("paused") for _ in range(20)]
        with self._one_pause:
            persist(self._broker.control.pause, **target)
            persist(self._broker.enqueue_many, messages)
            time.sleep(random.uniform(1, 4))
            for message in messages:
                self._client.note(message, not_before=time.time())
            persist(self._broker.control.resume, **target)

    def pause_for_a_while(self, random):
        target, kind = random.choice([({"queue": "gate"}, "paused"), ({"limit": "api"}, "cheap_call")])
        with self._one_pause:  # Or another errand's resume would end it.
            end = time.time() + random.uniform(1, 3)
            persist(self._broker.control.pause, **target, until=datetime.fromtimestamp(end, UTC))
            self._client.send_many([self._client.message(kind) for _ in range(10)], not_before=end)
            time.sleep(max(end - time.time(), 0))

    def share_a_limit(self, random):
        for kind, count, costs in (("cheap_call", 30, (1, 10)), ("costly_call", 3, (50, 150))):
            message = partial(self._client.message, kind, seconds=0.05)
            self._client.send_many([message({"cost": random.randint(*costs)}) for _ in range(count)])

    def cancel_waiting(self, random):
        message = self._client.message("endless", {"delay": 2000}, seconds=500)
        self._client.send(message, expect="cancelled", not_before=time.time() + 2)
        self._client.cancel(message)

    def cancel_running(self, random):
        message = self._client.message("endless", {"priority": -1}, seconds=500)
        self._client.cancel_once_running(message, random.uniform(0, 1))

    def tenant_capped(self, random):
        """One tenant has a backlog, and the others come and go."""
        for tenant, most in settings.OWN_TENANT_LIMITS.items():
            persist(self._broker.control.set_tenant_limit, "tenants", tenant, most)
        for tenant, count in [("big", 10), (random.choice("abc"), 6), (random.getrandbits(32), 4)]:
            message = partial(self._client.message, "tenant_capped", {"tenant": tenant})
            self._client.send_many([message(seconds=random.uniform(0.02, 0.15)) for _ in range(count)])

    def tenant_rated(self, random):
        tenants = random.sample(["big", "c", "d", "e"], 2) * 20
        self._client.send_many(
            [self._client.message("tenant_rated", {"tenant": tenant}) for tenant in tenants]
        )

    def disputed(self, random):
        self._client.send_many([self._client.message("disputed") for _ in range(40)])

    def moved(self, random):
        """Each deploy sends the kind to its own queue, and only one knows the added kind."""
        for client in self._clients.values():
            client.send_many([client.message("moved") for _ in range(5)])
        self._client.send(self._client.message("added"))

    def store_schedules(self, random=None):
        """An app may set them at every start, and they keep their next ticks."""
        for name in settings.STORED_SCHEDULES:
            message = self._client.message("tick_stored", {"tenant": name}, labels={"schedule": name})
            every = timedelta(seconds=settings.TICK)
            persist(self._broker.schedules.set, name, message, every=every, catch_up="all")
