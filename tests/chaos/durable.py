"""Jobs with transactional steps, some of which wait for signals and call children, and their errands.

Each step inserts a row in a transaction of its own. Half of the jobs try a failed transaction again by
themselves, and the others fail and are retried.
"""

import time
from contextlib import suppress
from datetime import timedelta
from functools import partial

from mainline_jobs import current_job, step
from mainline_jobs.errors import JobFinished
from tests.chaos import settings
from tests.chaos.client import persist
from tests.chaos.connections import Connections

# With no unique index, a step that commits twice leaves two rows.
TABLE = "CREATE TABLE entry (job uuid NOT NULL, step integer NOT NULL)"
SIGNALS = 3
CHILDREN = 5


def insert(connection, number):
    with connection.cursor() as cursor:
        cursor.execute("INSERT INTO entry VALUES (%s, %s)", [current_job().id, number])
    return number


class Workflow:
    def __init__(self, broker, url):
        self._broker, self._connections = broker, Connections(url)

    def __call__(self, run, *, persistent, linger=0.0, signals=0, children=0):
        """A `persistent` job tries a failed transaction again by itself. Any other fails, and is retried."""
        values, taken, results = [], [], []
        for number in range(settings.STEPS):
            write = (self._write, number, linger)
            values.append(persist(*write) if persistent else self._write(*write[1:]))
            if number == 1 and signals:
                taken = [step.wait_for("next") for _ in range(signals - 1)] + [step.wait_for("last")]
            if number == 2 and children:
                results = step.call("children", map(self._child, range(children)))
                step.sleep("rest", timedelta(seconds=0.2))
        run.write("stepped", id=current_job().id, values=values, signals=taken, results=results)

    def _write(self, number, linger):
        with self._connections.transaction() as connection, self._broker.using(connection):
            value = step.run("write", insert, connection, number)
            if linger:
                time.sleep(linger)  # So that faults find the step recorded, and not yet committed.
            return value

    def _child(self, position):
        """Each run makes new ids, so children that were sent twice would be told apart."""
        labels = {"caller": current_job().id, "position": position}
        return self._broker.actors["called"].message(labels=labels, seconds=0.01, returns=position)


def _message(client, random, **arguments):
    linger = 0.05 if random.random() < 0.05 else 0
    return client.message("durable", persistent=random.random() < 0.5, linger=linger, **arguments)


def send_plain(client, random):
    client.send_many([_message(client, random) for _ in range(47)], steps=settings.STEPS)


def send_callers(client, random):
    messages = [_message(client, random, children=CHILDREN) for _ in range(2)]
    client.send_many(messages, steps=settings.STEPS, children=CHILDREN)


def send_and_signal(client, random):
    """Its signals come before it starts, while it runs, and while it waits."""
    message = _message(client, random, signals=SIGNALS)
    client.send(message, steps=settings.STEPS, signals=SIGNALS)
    for number in range(SIGNALS):
        time.sleep(random.choice([0, 0.005, 0.02, 0.3]))
        if number < SIGNALS - 1:
            client.commit(partial(client.broker.signal, message, "next", number))
        else:
            # Outside a transaction a second try may be a second signal, which only the last can afford.
            with suppress(JobFinished):
                persist(client.broker.signal, message, "last", number)
