"""An app and its operators, who do what they like and write down what was acknowledged."""

import time
from contextlib import closing, suppress
from functools import partial
from types import SimpleNamespace

import psycopg2

from mainline_jobs.errors import DatabaseUnavailable
from tests.chaos.client import session_errors
from tests.lifecycle import app
from tests.lifecycle.operations import FEATURES, Client, some

# The storm takes the database away, and a user then goes on to something else.
INTERRUPTIONS = (DatabaseUnavailable, psycopg2.OperationalError, psycopg2.InterfaceError)


class User:
    """It is its clients' witness."""

    def __init__(self, broker, url, ledger, random, numbers):
        self._broker, self._url, self._ledger = broker, url, ledger
        self._random, self._numbers = random, numbers
        self._uncommitted = None
        self._began = 0.0

    def act(self, stopped):
        while not stopped.is_set():
            client = self.new_client()
            mix = [client.send] * 6 + some(self._random, self._operations(client), 0.7)
            for operation in self._random.choices(mix, k=40):
                with suppress(*INTERRUPTIONS):
                    operation()
                # Sending more than the limits let through would only make the end long.
                if stopped.wait(self._random.uniform(0, 0.5 if operation == client.send else 0.1)):
                    break
            for target in sorted(client.paused):
                with suppress(*INTERRUPTIONS):
                    client.pause_or_resume(target)

    def new_client(self):
        random = self._random
        return Client(
            self._broker,
            random,
            self,
            queues=list(app.QUEUES),
            # The kinds with a rate limit are slow to drain, so they come seldom.
            kinds=random.sample([*app.KINDS, *"abcd" * 4], 3),
            features=some(random, FEATURES, random.choice([0.2, 0.5])),
            jobs=self._jobs,
            now=time.time,
            numbers=self._numbers,
        )

    def _operations(self, client):
        return [
            *(partial(client.change, action) for action in ("cancel", "retry", "retry", "discard", "move")),
            partial(client.change, self._random.choice(["cancel", "retry", "move"]), by_filter=True),
            *(client.signal, client.signal, client.set_event, client.retry_from),
            *(client.send_again, client.send_awaited_parent, client.set_schedule, client.remove_schedule),
            *(client.pause_or_resume, client.pause_or_resume_schedule, client.set_budget),
            client.pause_for_a_while,
            *[partial(self._transact, client)] * 2,
            partial(self._erase, client),
        ]

    def _erase(self, client):
        """Seldom, and only the smaller tenant, so that most jobs live long enough to meet other things."""
        if self._random.random() < 0.25:
            client.erase(["t"], seconds=2)

    def _jobs(self):
        rows = self._broker.database.query(
            "SELECT id::text, state, queue, kind, tenant FROM dramatiq.job ORDER BY id DESC LIMIT 100"
        )
        return [SimpleNamespace(id=i, state=s, queue=q, kind=k, tenant=t) for i, s, q, k, t in rows]

    def _transact(self, client):
        self._uncommitted = sent = []
        try:
            with closing(psycopg2.connect(self._url)) as connection, session_errors():
                with self._broker.using(connection):
                    for operation in self._random.choices([client.send, client.send, client.signal], k=2):
                        operation()
                        time.sleep(self._random.uniform(0, 0.3))
                if self._random.random() < 0.2:
                    return self._ledger.write("rolled_back", ids=sent)
                began = time.time()
                connection.commit()
                self._ledger.write("sent", ids=sent, began=began)
        finally:
            self._uncommitted = None

    def intends(self, action, *details):
        self._began = time.time()
        if action in ("send", "send group"):
            self._ledger.write("sending", ids=[message.message_id for message in details[0]])
        elif action == "signal":
            self._ledger.write("signalling", id=details[0], payload=details[2])
        elif action == "discard":
            self._ledger.write("discarding", id=details[0])
        elif action == "erase":
            self._ledger.write("erasing", tenant=details[0])
        elif "from" in details:
            self._ledger.write("rewinding", id=details[0])

    def sent(self, messages, callback=None):
        ids = [message.message_id for message in messages]
        for message in messages:
            if parents := [parent.message_id for parent in message.options.get("after", ())]:
                self._ledger.write("after", id=message.message_id, parents=parents)
            if (key := message.options.get("idempotency_key")) is not None:
                self._ledger.write("once", id=message.message_id, key=f"{message.actor_name} {key}")
            elif "debounce" in message.options:
                self._ledger.write(
                    "debounced", id=message.message_id, label=message.args[0], began=self._began
                )
            elif message.actor_name == "bulk":
                self._ledger.write("batched", id=message.message_id, items=message.args[0])
        if self._uncommitted is None:
            self._ledger.write("sent", ids=ids, began=self._began)
        else:
            self._uncommitted += ids

    def erased(self, tenant, count):
        if count is not None:
            self._ledger.write("erased", tenant=tenant, began=self._began)

    def may_write(self, name):
        return True

    def _ignore(self, *details, **more):
        """With several users at once, the answer to one says little. The record of moves has the rest."""

    signalled = signal_refused = event_set = schedule_set = schedule_paused = changed = rewound = _ignore
