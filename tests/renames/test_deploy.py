"""A rolling deploy of a rename and its rollback, with real processes and a steady stream of jobs."""

import signal
from collections import Counter
from itertools import pairwise

import pytest

from tests import released
from tests.support import COMMAND, count_states, wait_until

APP = """
registry.add_queue("mail", budget=3)
registry.add_kind({name!r}, queue="mail"{formerly})

@actor(actor_name={name!r})
def receipt(label, *_):
    if isinstance(label, dict):
        return note("callback", {name!r}, label["args"][0])
    note("began", {name!r}, label)
    time.sleep(0.005)
    note("ended", {name!r}, label)

def keep_sending():
    for n in range(10**6):
        label = f"{name}-{{n}}"
        receipt.send_with_options(args=[label], concurrency_key="one", on_success=receipt)
        note("sent", {name!r}, label)
        if os.path.exists("enough"):
            return
        time.sleep(0.08)
"""


@pytest.mark.parametrize("old_release", [None, released.LAST], ids=["this release", "the last release"])
def test_every_job_runs_once_and_in_turn_through_a_rolling_deploy_and_a_rollback(app, tmp_path, old_release):
    app.write(APP.format(name="old", formerly=""), name="old")
    app.write(APP.format(name="new", formerly=", formerly=['old']"), name="new")
    (folder := tmp_path / "release").mkdir()
    old = {"MAINLINE_APP": "old"} | (released.unpack(folder) if old_release else {})

    def notes(*words):
        return [line.split() for line in app.notes if line.startswith(" ".join(words))]

    def runs_more(name, label):
        seen = len(notes("ended", name, label))
        wait_until(lambda: len(notes("ended", name, label)) > seen, what=f"{name} to run a job of {label}")

    def stored_as(name):
        wait_until(lambda: app.database.query("SELECT kind FROM dramatiq.route") == [(name,)])

    def stop(worker):
        worker.signal(signal.SIGTERM)
        assert worker.wait() == 0

    first = app.worker(**old)
    senders = [
        app.start([COMMAND[0], "-c", f"import {name}; {name}.keep_sending()"], **env)
        for name, env in (("old", old), ("new", {}))
    ]
    runs_more("old", "new")
    second = app.worker(MAINLINE_APP="new")
    stop(first)
    stored_as("new")
    runs_more("new", "old")
    runs_more("new", "new")

    app.worker(**old)
    stored_as("old")
    stop(second)
    runs_more("old", "new")
    (tmp_path / "enough").touch()
    assert [sender.wait() for sender in senders] == [0, 0]
    wait_until(lambda: set(count_states(app.database)) == {"done"}, what=lambda: count_states(app.database))

    sent = Counter(label for *_, label in notes("sent"))
    for event in ("ended", "callback"):
        assert Counter(label for *_, label in notes(event)) == sent
    turns = [event for event, *_ in notes() if event in ("began", "ended")]
    assert all(one != next for one, next in pairwise(turns)), "two jobs had the concurrency key at once"
