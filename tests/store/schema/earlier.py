"""An earlier release's processes, and what becomes of the jobs that `first_app.fill` sends."""

import itertools
import signal
import sys
from collections import Counter

from mainline_jobs.model import STATES
from tests import released
from tests.support import COMMAND, count_states, wait_until

# By the end, each of these has run once.
RAN = [
    *("done", "doomed", "flaky 1", "flaky 2", "sleepy", "within the rate"),
    *("in a paused queue", "of a paused kind"),
    *("unique", "child of a duplicate", "holds a key", "waits for a key", "child of the running"),
    *("in a group", "also in a group", "callback", "first of a pipeline", "piped"),
]
NEVER_DONE = [
    ("doomed", None, "dead"),
    ("rated", "over the rate", "ready"),
    ("work", "cancelled", "cancelled"),
    ("work", "child of the dead", "blocked"),
]


class Earlier:
    def __init__(self, folder, commit):
        self.folder = folder
        self.env = released.unpack(folder, commit)

    def command(self, app, *arguments, **env):
        done = app.run(*arguments, **self.env, **env)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def python(self, app, code):
        source, _, printed = app.python(
            f"import mainline_jobs; print(mainline_jobs.__file__); {code}", **self.env
        ).partition("\n")
        assert source.startswith(str(self.folder))
        return printed

    def process(self, app, code):
        return app.start([sys.executable, "-c", f"from app import *; {code}"], **self.env)

    def worker(self, app):
        worker = app.start([*COMMAND, "worker"], **self.env)
        worker.wait_for_log("Working on")
        return worker


def noted(app, word):
    return [note.partition(" ")[2] for note in app.notes if note.startswith(f"{word} ")]


def stop(worker):
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0


def wait_for_every_state(app):
    wait_until(
        lambda: set(count_states(app.database)) == set(STATES), what=lambda: count_states(app.database)
    )
    started = {"holds a key", "in a group", "also in a group", "within the rate", "doomed", "flaky 1"}
    wait_until(lambda: started <= set(noted(app, "ran")))
    running = "SELECT count(*) FROM dramatiq.job WHERE state = 'running' AND kind <> 'gated'"
    wait_until(lambda: app.database.query(running) == [(0,)])


def wait_until_only(app, unfinished):
    sql = """
        SELECT kind, message #>> '{args,0}', state FROM dramatiq.job
        WHERE state <> 'done' AND kind NOT LIKE '%tick' ORDER BY 1, 2
    """
    wait_until(lambda: app.database.query(sql) == unfinished, what=lambda: app.database.query(sql))


def check_schedule(app, kind, word):
    """It goes on, and has neither missed a tick nor sent one twice."""
    [(now,)] = app.database.query("SELECT date_part('epoch', now())")
    wait_until(lambda: max(map(float, noted(app, word))) > now)
    sql = "SELECT date_part('epoch', scheduled_at) FROM dramatiq.job WHERE kind = %s ORDER BY 1"
    sent = app.database.query(sql, [kind])
    assert {later - earlier for (earlier,), (later,) in itertools.pairwise(sent)} == {0.25}
    assert set(Counter(noted(app, word)).values()) == {1}
