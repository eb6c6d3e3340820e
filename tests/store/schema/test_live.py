"""A deploy from the last release to this one, with the last release's processes at work throughout."""

import itertools
import shutil
import signal
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.support import COMMAND, App, count_states, wait_until

# By the end, each of these has run once, beside the live sender's jobs.
RAN = [
    *("done", "doomed", "flaky 1", "flaky 2", "sleepy", "within the rate"),
    *("in a paused queue", "of a paused kind", "in an open transaction"),
    *("unique", "child of a duplicate", "holds a key", "waits for a key", "child of the running"),
    *("in a group", "also in a group", "callback", "first of a pipeline", "piped"),
]
NEVER_DONE = [
    ("doomed", None, "dead"),
    ("rated", "over the rate", "ready"),
    ("work", "cancelled", "cancelled"),
    ("work", "child of the dead", "blocked"),
]


@pytest.fixture
def app(tmp_path, empty_url):
    shutil.copy(Path(__file__).with_name("live_app.py"), tmp_path / "app.py")
    app = App(tmp_path, empty_url)
    yield app
    app.close()


def noted(app, word):
    return [note.partition(" ")[2] for note in app.notes if note.startswith(f"{word} ")]


def see_jobs_flow(app):
    """Wait until a job that has yet to be sent has run, and every group has beaten again."""
    [(began,)] = app.database.query("SELECT now()")
    sql = """
        SELECT (SELECT max(sent_at) FROM dramatiq.job WHERE kind = 'work' AND state = 'done') > %(began)s
            AND (SELECT min(heartbeat_at) FROM dramatiq.worker) > %(began)s
    """
    wait_until(lambda: app.database.query(sql, {"began": began})[0][0], what="jobs to flow")


def stop(worker):
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0


def test_every_job_ends_as_it_would_have_without_the_upgrade(app, released_env, released_folder):
    query = app.database.query

    def old_command(*arguments):
        done = app.run(*arguments, **released_env)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def old_process(call):
        return app.start([sys.executable, "-c", f"import app; app.{call}()"], **released_env)

    def old_worker():
        worker = app.start([*COMMAND, "worker"], **released_env)
        worker.wait_for_log("Working on")
        return worker

    old_command("migrate")
    source, with_result = app.python(
        "import mainline_jobs; print(mainline_jobs.__file__); fill()", **released_env
    ).splitlines()
    assert Path(source).is_relative_to(released_folder)
    first = old_worker()
    every_state = {"scheduled", "blocked", "ready", "running", "retrying", "done", "dead", "cancelled"}
    wait_until(
        lambda: set(count_states(app.database)) == every_state, what=lambda: count_states(app.database)
    )
    wait_until(lambda: {"holds a key", "in a group", "within the rate"} <= set(noted(app, "ran")))
    sender, transaction = old_process("keep_sending"), old_process("send_and_stay_open")
    session = transaction.wait_for_log(r"session (\d+)\.")[1]

    upgrade = app.start([*COMMAND, "migrate"], MAINLINE_APP="")
    upgrade.wait_for_log(rf"Waiting for session {session} .*idle in transaction")
    see_jobs_flow(app)
    (app.folder / "commit").touch()
    assert (transaction.wait(), upgrade.wait(60)) == (0, 0)
    see_jobs_flow(app)

    # The old worker records the jobs that it has held all along, and another can take its place.
    assert "waits for a key" not in noted(app, "ran")
    (app.folder / "gate").touch()
    wait_until(lambda: {"callback", "child of the running", "waits for a key"} <= set(noted(app, "ran")))
    stop(first)
    assert "up to date" in old_command("migrate")
    assert (
        app.run("pause", "--tenant", "main").returncode == 0
    )  # The old code must not take it for the queue.
    second = old_worker()
    see_jobs_flow(app)
    old_command("pause", "slow")
    assert "paused" in old_command("status")
    assert query("SELECT scope, name FROM dramatiq.paused ORDER BY name") == [
        ("kind", "halted"),
        ("tenant", "main"),
        ("queue", "paused"),
        ("queue", "slow"),
    ]

    app.worker()
    see_jobs_flow(app)
    stop(second)
    see_jobs_flow(app)
    (app.folder / "stop").touch()
    assert sender.wait() == 0
    assert not {"in a paused queue", "of a paused kind", "unique", "flaky 2"} & set(noted(app, "ran"))
    assert query("SELECT queue_name, budget FROM dramatiq.budget_override") == [("slow", 2)]
    result = app.python(f"""
        work.send_with_options(args=["a later duplicate"], unique_key="once")
        broker.control.resume("paused")
        broker.control.resume(kind="halted")
        broker.control.retry(state="scheduled")
        broker.control.retry(state="retrying")
        print(dramatiq.Message.decode({with_result.encode()!r}).get_result())
    """)
    assert result == "42"

    unfinished = """
        SELECT kind, message #>> '{args,0}', state FROM dramatiq.job
        WHERE state <> 'done' AND kind <> 'tick' ORDER BY 1, 2
    """
    wait_until(lambda: query(unfinished) == NEVER_DONE, what=lambda: query(unfinished))
    assert Counter(noted(app, "ran")) == Counter(RAN + noted(app, "sent"))
    assert query("SELECT kind, ending FROM dramatiq.history WHERE ending <> 'done' ORDER BY 1") == [
        ("doomed", "dead"),
        ("flaky", "retry"),
        ("sleepy", "snoozed"),
    ]

    # The schedule has neither missed a tick nor sent one twice, and goes on under the new worker.
    [(now,)] = query("SELECT date_part('epoch', now())")
    wait_until(lambda: max(map(float, noted(app, "tick"))) > now)
    sent = query("SELECT date_part('epoch', scheduled_at) FROM dramatiq.job WHERE kind = 'tick' ORDER BY 1")
    assert {later - earlier for (earlier,), (later,) in itertools.pairwise(sent)} == {0.25}
    assert set(Counter(noted(app, "tick")).values()) == {1}
