"""How the senders and the operator reach the database through the storm, and note what it promised."""

import time
import uuid
from contextlib import closing, contextmanager
from threading import Lock

import psycopg2

from mainline_jobs.errors import DatabaseUnavailable
from tests.support import state_of, wait_until

MARKERS = "CREATE TABLE committed (marker uuid PRIMARY KEY)"
# A group's callback gets an id of its own, so the ledger knows it by that of the message it was copied from.
LEDGER_ID = "CASE kind WHEN 'callback' THEN message -> 'kwargs' -> 'labels' ->> 'id' ELSE id::text END"
CRASHED_OUT = "stored_state = 'rejected' AND state = 'dead' AND error_type = 'WorkerCrashed'"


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


@contextmanager
def session_errors():
    """libpq gives a session that ends in mid-statement no SQLSTATE, and so no finer class."""
    try:
        yield
    except psycopg2.DatabaseError as error:
        raise (error if error.pgcode else psycopg2.OperationalError(error)) from None


class Client:
    def __init__(self, broker, url, ledger):
        self.broker, self.url, self.ledger = broker, url, ledger
        self._one_revival = Lock()

    def message(self, kind, options=(), **kwargs):
        return self.broker.actors[kind].message_with_options(kwargs=kwargs, **dict(options))

    def note(self, message, **promises):
        fails = message.kwargs.get("fails", 0)
        self.ledger.write("sent", id=message.message_id, kind=message.actor_name, fails=fails, **promises)

    def send(self, message, **promises):
        persist(self.broker.enqueue, message)
        self.note(message, **promises)

    def send_many(self, messages, **promises):
        persist(self.broker.enqueue_many, messages)
        for message in messages:
            self.note(message, **promises)

    def commit(self, send):
        """Send in a transaction exactly once. A marker shows whether a try that lost its reply committed."""
        marker = str(uuid.uuid4())

        def attempt():
            with closing(psycopg2.connect(self.url)) as connection, session_errors():
                cursor = connection.cursor()
                cursor.execute("INSERT INTO committed VALUES (%s) ON CONFLICT DO NOTHING", [marker])
                if cursor.rowcount:
                    with self.broker.using(connection):
                        send()
                connection.commit()

        persist(attempt)

    def cancel(self, message):
        persist(self.broker.control.cancel, message)
        self.ledger.write("cancelled", id=message.message_id)

    def cancel_once_running(self, message, after):
        self.send(message, expect="cancelled")
        wait_until(lambda: persist(state_of, self.broker.database, message) != "ready", 120)
        time.sleep(after)
        self.cancel(message)

    def revive(self):
        """Retry the jobs that three crashes caught, as an operator would, so that what follows them runs."""
        with self._one_revival:
            for id, name, endings in self.crashed_out("kind <> 'poison'"):
                self.ledger.write("crashed_out", id=name, endings=endings)
                persist(self.broker.control.retry, id)

    def crashed_out(self, condition):
        """Each with how its attempts ended, and the pid that had them."""
        return persist(
            self.broker.database.query,
            f"""
            SELECT id::text, {LEDGER_ID}, (
                SELECT json_agg(ARRAY[ending, split_part(worker, ':', -2)] ORDER BY ended_at)
                FROM dramatiq.history WHERE id = job.id
            )
            FROM dramatiq.job WHERE {CRASHED_OUT} AND {condition}
            """,
        )
