"""`status`, `list` and `show`."""

import json
import pickle
import signal
import threading
import time
from datetime import timedelta

import dramatiq
import pytest

from mainline_jobs import current_job
from tests.faults.support import send, start, wait_for_note, write
from tests.support import COMMAND, count_states, wait_for_state, wait_until

HOSTILE = "[bold]x[/bold] :smile: \x1b]0;title\x07\x1b[2J \x9b31m \u202e"


def queue_status(run, name="work"):
    return next(queue for queue in run("status", "--json")["queues"] if queue["name"] == name)


def test_an_empty_database_says_what_to_do(run):
    assert "Start a worker" in run("status", "--check")
    assert run("list") == "There are no jobs.\n"
    assert run("list", "--json") == run("status", "--json")["queues"] == []


def test_status_counts_threads_jobs_and_errors(routed, broker, start_worker, database, run):
    gate = threading.Event()
    divide = routed(budget=2, actor_name="divide", max_retries=0)(lambda by: 1 / by)
    hold = routed(actor_name="hold")(lambda: gate.wait())
    began = time.monotonic()
    start_worker()
    for by in (0, 1, 1, 1):
        divide.send(by)
    wait_until(lambda: count_states(database) == {"done": 3, "dead": 1})
    for delay in (None, None, None, 3_600_000):
        hold.send_with_options(delay=delay)
    expected = {"done": 3, "dead": 1, "running": 2, "ready": 1, "scheduled": 1}
    queue = wait_until(lambda: (q := queue_status(run))["jobs"].items() >= expected.items() and q)
    table = run("status")
    gate.set()

    assert (queue["threads_in_use"], queue["threads"], queue["workers"]) == (2, 2, 1)
    assert queue["held_by"] == {"hold": 2}
    assert queue["error_rate"] == 0.25
    assert 3 * 60 / max(time.monotonic() - began, 1) <= queue["done_per_minute"] <= 3 * 60
    assert queue["oldest_ready_age"] > 0
    assert table.splitlines()[2].split()[:7] == ["work", "2/2", "1", "1", "1", "3", "1"]


def test_a_missed_max_wait_is_blamed_on_the_holders_during_and_after(routed, start_worker, database, run):
    gate = threading.Event()
    scan = routed(budget=1, max_wait=timedelta(seconds=1), actor_name="scan")(lambda: gate.wait())
    cron = routed(actor_name="cron")(lambda: None)
    start_worker()
    wait_for_state(database, scan.send(), "running")
    starved = cron.send()

    missed = wait_until(lambda: (miss := queue_status(run)["missed"]) and miss["ongoing"] and miss)
    assert missed["held_by"] == {"scan": 1.0}
    assert [(cause["kind"], cause["share"]) for cause in missed["causes"]] == [("scan", 1)]
    assert "work is missing its max_wait of 1 s: cron has waited" in run("status", "--check", exit_code=3)

    gate.set()
    wait_for_state(database, starved, "done")
    assert not queue_status(run)["missed"]["ongoing"]
    # How much of the wait was left once the scan had ended depends on the machine.
    assert "its threads were held by scan (" in run("status", "--check")


def test_a_job_that_the_last_worker_left_running_needs_attention(app, run):
    send(write(app), "gated", "a")
    worker = start(app)
    wait_for_note(app, "start a")
    worker.signal(signal.SIGTERM)
    wait_until(lambda: queue_status(run)["workers"] == 0)
    assert not queue_status(run)["needs_attention"]

    worker.kill()
    wait_until(lambda: queue_status(run)["needs_attention"])
    assert "work: a worker that has gone left 1 job running" in run("status", "--check", exit_code=3)


def test_a_job_sent_with_a_past_run_at_has_only_waited_since_its_sending(routed, database, run):
    job = routed(actor_name="job")(lambda: None)
    waiting = job.send()
    database.query(
        "UPDATE dramatiq.queue SET sent_at = now() - interval '1 h', run_at = now() - interval '1 h' "
        "WHERE message_id = %s",
        [waiting.message_id],
    )
    job.send_with_options(run_at="2020-01-01T00:00:00+00:00")
    assert queue_status(run)["oldest_ready_age"] == pytest.approx(3600, abs=120)


def test_watch_prints_a_line_of_json_each_time_until_interrupted(app):
    watcher = app.start([*COMMAND, "status", "--watch", "--json"])
    wait_until(lambda: watcher.log.count("\n") >= 2)
    watcher.signal(signal.SIGINT)

    assert watcher.wait() == 0
    first, second = map(json.loads, watcher.log.splitlines()[:2])
    assert first["at"] < second["at"]


def test_an_error_finds_a_job_until_something_else_happens_to_it(routed, broker, start_worker, database, run):
    @routed(min_backoff=3_600_000, max_retries=1)
    def flaky(failures):
        if current_job().attempt <= failures:
            raise LookupError

    def found(*filters):
        return {job["id"] for job in run("list", "--json", "--error", "LookupError", *filters)}

    routed("elsewhere", actor_name="other")(lambda: None)
    ids = mends, dies, cancelled = [flaky.send(failures).message_id for failures in (1, 9, 9)]
    start_worker("work")
    wait_until(lambda: count_states(database) == {"retrying": 3})
    assert found() == set(ids)

    broker.control.cancel(cancelled)
    broker.control.retry(mends, dies)
    wait_until(lambda: count_states(database) == {"done": 1, "dead": 1, "cancelled": 1})
    broker.control.move(dies, to="elsewhere")
    assert found() == found("--queue", "elsewhere") == {dies}
    assert found("--state", "done") == set()
    broker.control.retry(dies)
    assert found() == set()


@pytest.mark.parametrize(
    ("state", "hold"), [("rejected", None), *(("queued", hold) for hold in (None, "time", "key", "route"))]
)
def test_a_typed_tenant_or_error_finds_its_job_wherever_it_waits(routed, database, run, state, hold):
    id = routed(actor_name="job")(lambda: None).send_with_options(tenant="Acme").message_id
    database.query(
        "UPDATE dramatiq.queue SET state = %(state)s, hold = %(hold)s, error_type = 'LookupError'",
        {"state": state, "hold": hold},
    )

    def found(*filters):
        return [job["id"] for job in run("list", "--json", *filters)]

    assert found("--error", "LookupError") == found("--error", "builtins.lookuperror: 7") == [id]
    assert found("--tenant", "Acme") == found("--tenant", " acme") == [id]
    assert found("--error", "Lookup") == found("--tenant", "Acm") == []
    assert found("--tenant", "Acme", "--error", "Lookup") == found("--tenant", "Acm", "--search", "job") == []


def test_list_filters_and_puts_the_latest_first(routed, start_worker, database, run):
    divide = routed("maths", actor_name="divide", max_retries=0)(lambda by: 1 / by)
    wait = routed("idle", actor_name="wait")(lambda **names: None)
    start_worker("maths")
    ids = []
    for by, state in ((1, "done"), (0, "dead"), ("x", "dead")):
        ids.append(divide.send(by).message_id)
        wait_for_state(database, ids[-1], state)
    ids.append(wait.send(name="é").message_id)

    def listed(*filters):
        return [ids.index(job["id"]) for job in run("list", "--json", *filters)]

    assert listed() == [3, 2, 1, 0]
    assert listed("--limit", "2") == [3, 2]
    assert listed("--state", "dead") == [2, 1]
    assert listed("--queue", "idle") == listed("--kind", "wait") == listed("--state", "ready") == [3]
    assert listed("--error", "ZeroDivisionError") == [1]
    for typed in (" typeerror ", "builtins.TypeError", "shop.f.<locals>.TypeError: no. such: thing"):
        assert listed("--error", typed) == [2]
    assert (
        run("list", "--error", "Type") == "No jobs match.\nRecent errors: TypeError and ZeroDivisionError.\n"
    )
    assert 'name="é"' in run("list")
    assert run("list", "--kind", "wait", "--state", "dead") == "No jobs match.\n"
    for option, typo, meant in (
        ("--state", "ded", "dead"),
        ("--queue", "math", "maths"),
        ("--kind", "wat", "wait"),
    ):
        assert f"Did you mean {meant!r}?" in run("list", option, typo, exit_code=1)


def test_show_has_the_arguments_and_every_attempt(routed, start_worker, database, run):
    @routed(max_retries=1, min_backoff=1, max_backoff=1)
    def fragile(widget, colour):
        raise LookupError(f"no widget {widget}")

    id = fragile.send(7, colour="red").message_id
    start_worker()
    wait_for_state(database, id, "dead")

    job = run("show", id, "--json")
    assert (job["args"], job["kwargs"], job["why"]["reason"]) == ([7], {"colour": "red"}, "dead")
    assert [attempt["ending"] for attempt in job["attempts"]] == ["retry", "dead"]
    assert run("show", id).count('raise LookupError(f"no widget {widget}")') == 2
    assert "is not a job's id" in run("show", "7", exit_code=1)


def test_users_text_reaches_the_terminal_as_text(routed, start_worker, database, run):
    @routed(max_retries=0)
    def echo(words):
        raise ValueError(words)

    id = echo.send_with_options(args=(HOSTILE + "\0\ud800",), concurrency_key="[red]key").message_id
    start_worker()
    wait_for_state(database, id, "dead")
    stock = dramatiq.Message("\x1b[2Jqueue", HOSTILE, (), {}, {})
    database.query(
        "INSERT INTO dramatiq.queue (message_id, queue_name, message) VALUES (%s, %s, %s)",
        (stock.message_id, stock.queue_name, stock.encode().decode()),
    )

    for command in (
        ["show", id],
        ["show", stock.message_id],
        ["why", stock.message_id],
        ["list"],
        ["status"],
    ):
        output = run(*command)
        assert "[bold]x[/bold] :smile:" in output
        assert not set(output) & set("\x1b\x07\x9b\u202e\0")
    assert run("show", id, "--json")["args"] == [HOSTILE + "\0\ud800"]


def test_show_reads_a_nan_and_never_unpickles(routed, run, monkeypatch):
    job = routed(actor_name="job")(lambda value: None)
    assert run("show", job.send(float("nan")).message_id, "--json")["args"] == ["NaN"]

    monkeypatch.setattr(dramatiq.message, "global_encoder", dramatiq.PickleEncoder())
    id = job.send(time.gmtime(0)).message_id
    monkeypatch.setattr(pickle, "loads", pytest.fail)
    monkeypatch.setattr(dramatiq.PickleEncoder, "decode", pytest.fail)
    assert run("show", id, "--json")["args"] is None
    assert "the app's own encoder" in run("show", id)
    assert "base64" not in run("show", id)
    assert "base64" in run("show", id, "--reveal")
    assert id in run("list")


def test_a_large_message_is_cut_for_reading_and_whole_in_json(routed, run):
    id = routed(actor_name="job")(lambda value: None).send("x" * 2_000_000).message_id

    assert len(run("show", id)) < 10_000 > len(run("list"))
    assert run("show", id, "--json")["args"] == ["x" * 2_000_000]


def test_a_search_that_stops_short_says_how_to_go_on(routed, run, monkeypatch):
    job = routed(actor_name="job")(lambda text: None)
    ids = [job.send(text).message_id for text in ("needle", "hay", "hay")]
    monkeypatch.setattr("mainline_jobs.store.reading.lists.MOST_SEARCHED", 2)
    assert f"go on with --before {ids[1]}" in run("list", "--search", "needle")
    assert ids[0] in run("list", "--search", "needle", "--before", ids[1])
