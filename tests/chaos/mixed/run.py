"""One seed from start to finish, which leaves its ledger in a folder."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from random import Random

from mainline_jobs.store.reading import invariants
from tests.chaos import storm
from tests.chaos.fleet import SLOTS, Fleet
from tests.chaos.mixed.stage import Stage
from tests.chaos.mixed.users import INTERRUPTIONS, User
from tests.chaos.run import PATIENCE, set_up
from tests.lifecycle import app
from tests.lifecycle.operations import SCHEDULES, TENANTS
from tests.lifecycle.programs import EVENTS

USERS = 4
# Triggers note each change of a job's state and each fold, in the transaction that makes it.
RECORD = """
CREATE TABLE written (job text, step text);
CREATE TABLE move (
    id uuid, kind text, queue text, tenant text, key text,
    was text, becomes text, by_worker boolean, at float8
);
CREATE FUNCTION note_move() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    job dramatiq.queue := CASE TG_OP WHEN 'DELETE' THEN OLD ELSE NEW END;
BEGIN
    INSERT INTO public.move VALUES (
        job.message_id, job.kind, job.queue_name, job.tenant, job.concurrency_key, OLD.state, NEW.state,
        current_setting('application_name') ~ '^(threads|gevent)', date_part('epoch', clock_timestamp())
    );
    RETURN NULL;
END
$$;
CREATE TRIGGER note_move AFTER UPDATE ON dramatiq.queue FOR EACH ROW
WHEN (OLD.state <> NEW.state) EXECUTE FUNCTION note_move();
CREATE TRIGGER note_coming_and_going AFTER INSERT OR DELETE ON dramatiq.queue FOR EACH ROW
EXECUTE FUNCTION note_move();

CREATE TABLE fold (id uuid, job uuid);
CREATE FUNCTION note_fold() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO public.fold VALUES (NEW.message_id, NEW.job);
    RETURN NULL;
END
$$;
CREATE TRIGGER note_fold AFTER INSERT OR UPDATE OF job ON dramatiq.duplicate FOR EACH ROW
EXECUTE FUNCTION note_fold();
"""
# The declared schedule goes on for ever.
_UNFINISHED = "stored_state IN ('queued', 'consumed') AND kind <> 'tick'"


def run(seed, faults, folder):
    (folder / "firsts").mkdir()
    with ExitStack() as stack:
        enter = stack.enter_context
        ledger, server, database = set_up(stack, folder)
        database.query(RECORD)
        broker = enter(closing(Stage(server.url, ledger).broker))
        fleet = enter(Fleet(server.url, folder, ledger, Random(seed), app="tests.chaos.mixed.app"))
        for slot in SLOTS:
            fleet.working(slot)

        numbers, calm, ended = itertools.count(1), threading.Event(), threading.Event()
        users = [User(broker, server.url, ledger, Random(f"user {seed} {n}"), numbers) for n in range(USERS)]
        threads = enter(ThreadPoolExecutor(USERS + 1))
        stack.callback(lambda: (calm.set(), ended.set()))
        examining = threads.submit(_keep_examining, database, ledger, ended)
        acting = [threads.submit(user.act, calm) for user in users]
        storm.Storm(storm.plan(Random(f"mixed {seed}"), faults), server, database, fleet, ledger).blow()
        calm.set()
        for future in acting:
            future.result()
        _drain(broker, users[0].new_client())
        ended.set()
        examining.result()
        _collect(database, ledger)


def _keep_examining(database, ledger, ended):
    """Whenever `doctor` looks, and whatever is in flight, it must find no job that nothing will wake."""
    while not ended.wait(0.25):
        with suppress(*INTERRUPTIONS):
            ledger.write("examined", stuck=invariants.stuck(database))


def _drain(broker, client):
    """Lift every pause, and give jobs what only the app or an operator can. Nothing else gets any help."""
    scopes = {"queue": app.QUEUES, "kind": app.KINDS, "tenant": TENANTS, "limit": [app.LIMIT]}
    for scope, names in scopes.items():
        for name in names:
            broker.control.resume(**{scope: name})
    for queue in app.QUEUES:
        broker.control.reset_budget(queue)
    for name in SCHEDULES:
        client.remove_schedule(name)
    last, deadline = None, 0.0
    while left := broker.database.query(f"SELECT id FROM dramatiq.job WHERE {_UNFINISHED} ORDER BY id"):
        if left != last:
            last, deadline = left, time.monotonic() + PATIENCE
        if time.monotonic() > deadline:
            return
        for name in EVENTS:
            client.set_event(name)
        for id, name in broker.database.query(
            """
            SELECT job::text, coalesce(signals[1], name) FROM dramatiq.step
            WHERE ending IS NULL AND sort IN ('wait_for', 'wait_for_any')
                AND (SELECT state IN ('scheduled', 'retrying') FROM dramatiq.job WHERE id = job)
                AND NOT EXISTS (SELECT FROM dramatiq.signal WHERE signal.job = step.job AND NOT taken
                    AND signal.name = ANY (coalesce(signals, ARRAY[step.name])))
            """
        ):
            client.signal(id, name)
        for (id,) in broker.database.query(
            """
            SELECT DISTINCT parent::text FROM dramatiq.dependency, dramatiq.fate(parent)
            WHERE status = 'wait' AND NOT called
                AND child IN (SELECT id FROM dramatiq.job WHERE state = 'blocked')
                AND (fate = 'unknown' OR dramatiq.stands_for(parent) IN (
                    SELECT id FROM dramatiq.job WHERE stored_state = 'rejected'
                ))
            """
        ):
            client.change("discard", id)
        time.sleep(0.5)


def _collect(database, ledger):
    for (move,) in database.query("SELECT to_json(move) FROM move"):
        ledger.write("move", **move)
    ledger.write("folds", folds=database.query("SELECT id::text, job::text FROM fold"))
    ledger.write("rows", rows=database.query("SELECT job, step, count(*) FROM written GROUP BY 1, 2"))
    ledger.write("left", jobs=database.query(f"SELECT id::text, state FROM dramatiq.job WHERE {_UNFINISHED}"))
    # The database goes with the run, so keep what it knew about any job that is stuck.
    rows = database.query(
        f"SELECT job::text FROM dramatiq.job WHERE {_UNFINISHED} "
        "UNION ALL SELECT edge::text FROM dramatiq.dependency AS edge WHERE status <> 'met' "
        "UNION ALL SELECT step::text FROM dramatiq.step WHERE ending IS NULL"
    )
    (ledger.folder / "unfinished.txt").write_text("".join(f"{row}\n" for (row,) in rows))
