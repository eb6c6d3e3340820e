"""A deploy from the last release to this one, with the last release's processes at work throughout."""

import sys
from collections import Counter

from tests.store.schema.earlier import (
    NEVER_DONE,
    RAN,
    check_schedule,
    noted,
    stop,
    wait_for_every_state,
    wait_until_only,
)
from tests.support import COMMAND, wait_until


def see_jobs_flow(app):
    """Wait until a job and an order that have yet to be sent are done, and every group has beaten again."""
    [(began,)] = app.database.query("SELECT now()")
    sql = """
        SELECT count(DISTINCT kind) = 2 AND (SELECT min(heartbeat_at) FROM dramatiq.worker) > %(began)s
        FROM dramatiq.job WHERE kind IN ('work', 'order') AND state = 'done' AND sent_at > %(began)s
    """
    wait_until(lambda: app.database.query(sql, {"began": began})[0][0], what="jobs to flow")


def test_every_job_ends_as_it_would_have_without_the_upgrade(app, old, last_release):
    query = app.database.query
    (app.folder / "app.py").write_text("from first_app import *\nfrom last_app import *")
    with_result, long_order = last_release.python(app, "fill(); begin_long_jobs()").splitlines()
    first = last_release.worker(app)
    wait_for_every_state(app)
    senders = [last_release.process(app, "keep_sending('old')")]
    transaction = last_release.process(app, "send_and_stay_open()")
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
    assert "still serves" in last_release.command(app, "migrate")
    second = last_release.worker(app)
    senders.append(app.start([sys.executable, "-c", "import app; app.keep_sending('new')"]))
    wait_until(lambda: "new 0 ship [14, 2]" in noted(app, "ran"))
    last_release.command(app, "pause", "slow")
    assert "paused" in last_release.command(app, "status")
    [(child,)] = query("SELECT id FROM dramatiq.job WHERE message #>> '{args,0}' = 'child of the dead'")
    assert "doomed" in last_release.command(app, "why", child)
    assert "approval" in last_release.command(app, "show", long_order)

    app.worker()
    see_jobs_flow(app)
    stop(second)
    see_jobs_flow(app)
    (app.folder / "stop").touch()
    assert [sender.wait() for sender in senders] == [0, 0]
    assert not {"in a paused queue", "of a paused kind", "unique", "flaky 2"} & set(noted(app, "ran"))
    assert query("SELECT queue_name, budget FROM dramatiq.budget_override") == [("slow", 2)]
    result = app.python(f"""
        broker.signal({long_order!r}, "approval", 21)
        let_everything_run()
        print(dramatiq.Message.decode({with_result.encode()!r}).get_result())
    """)
    assert result == "42"

    wait_until_only(app, NEVER_DONE)
    also = ["in an open transaction", "long reserve", "long ship [42, 2]"]
    assert Counter(noted(app, "ran")) == Counter(RAN + also + noted(app, "sent"))
    for sender in ("old", "new"):
        turns = len((app.folder / f"turn-{sender}").read_text())
        assert f"{sender} {turns}" in noted(app, "reindexed"), "no run began after the last unique send"
    failures = "SELECT kind, ending FROM dramatiq.history WHERE ending NOT IN ('done', 'snoozed') ORDER BY 1"
    errors = query("SELECT kind, worker, traceback FROM dramatiq.attempt WHERE error IS NOT NULL")
    assert query(failures) == [("doomed", "dead"), ("flaky", "retry")], "\n".join(map(str, errors))
    check_schedule(app, "tick", "tick")
    check_schedule(app, "stored_tick", "stored")
