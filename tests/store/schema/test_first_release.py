"""What the first release stored opens whole, once its processes have stopped."""

from collections import Counter

import pytest

from mainline_jobs.errors import DatabaseError, SchemaError
from mainline_jobs.store import migrate, schema
from tests.store.schema.earlier import (
    NEVER_DONE,
    RAN,
    check_schedule,
    noted,
    wait_for_every_state,
    wait_until_only,
)
from tests.store.schema.support import SEND, parts
from tests.support import wait_until

RAN_AFTERWARDS = [
    *("ready", "keyed 1", "keyed 2", "parent", "child of the ready"),
    *("unstarted 1", "unstarted 2", "unstarted 3", "callback of the unstarted", "second callback é"),
    *("child of the pruned", "late", "child of the pruned and the paused"),
    *("holds a key", "in a group"),  # Again, since their worker was killed.
]
STORED = {
    "job": "id, queue, kind, state, attempt, priority, run_at, message::text, result::text",
    "history": "id, attempt, ending, error",
    "declared_queue": "name, budget",
    "route": "kind, queue_name, rate_count, rate_period",
    "schedule": "kind, spec::text, next_tick, last_tick",
    "paused": "scope, name",
    "budget_override": "queue_name, budget",
}
WORKER = """
    INSERT INTO dramatiq.worker (id, queue_name, host, pid, budget, routes, heartbeat_at, sessions)
    VALUES ('old', 'main', 'web-1', 77, 1, '{}', now() - %s::interval, %s::integer[])
"""


def stored(database):
    return {
        (name, *row)
        for name, columns in STORED.items()
        for row in database.query(f"SELECT {columns} FROM dramatiq.{name}")
    }


def test_every_job_finishes_after_an_upgrade_that_waited_for_its_processes_to_stop(
    app, oldest, first_release
):
    (app.folder / "app.py").write_text("from first_app import *")
    with_result = first_release.python(app, "fill()")
    worker = first_release.worker(app)
    wait_for_every_state(app)
    wait_until(lambda: noted(app, "tick"))

    before = parts(oldest)
    refused = app.run("migrate", MAINLINE_APP="")
    assert refused.returncode == 1
    assert f"the worker with pid {worker.pid} " in refused.stderr
    assert "Stop that release's workers and senders" in refused.stderr
    assert schema.pending_sql(oldest).startswith("-- `migrate` would refuse now: processes of the release")
    assert parts(oldest) == before

    worker.kill()
    first_release.python(app, "fill_without_workers()")
    oldest.query("UPDATE dramatiq.worker SET heartbeat_at = heartbeat_at - interval '5 s'")
    wait_until(lambda: "would refuse" not in schema.pending_sql(oldest))
    assert sorted(oldest.query("SELECT remaining FROM dramatiq.barrier")) == [(1,), (2,)]
    # The third is that of the duplicate's child, whose parent is still there.
    assert oldest.query("SELECT count(*) FROM dramatiq.dependency WHERE maybe_pruned") == [(3,)]
    before = stored(oldest)
    assert migrate(oldest) == 1
    assert not before - stored(oldest)
    too_old = app.run("worker", **first_release.env)
    assert too_old.returncode == 1
    assert "Upgrade" in too_old.stderr

    app.worker()
    wait_until(lambda: {"child of the pruned", "unstarted 1"} <= set(noted(app, "ran")))
    wait_until(lambda: noted(app, "ran").count("in a group") == 2)
    early = {
        "callback",
        "callback of the unstarted",
        "waits for a key",
        "child of the pruned and the paused",
        "of a paused kind",
        "unique",
    }
    assert not early & set(noted(app, "ran"))
    (app.folder / "gate").touch()
    result = app.python(f"""
        let_everything_run()
        print(dramatiq.Message.decode({with_result.encode()!r}).get_result())
    """)
    assert result == "42"
    wait_until_only(app, [*NEVER_DONE, ("work", "child of the unsent", "blocked")])
    assert Counter(noted(app, "ran")) == Counter(RAN + RAN_AFTERWARDS)
    assert {row for row in before if row[:2] == ("schedule", "yearly")} < stored(oldest)
    check_schedule(app, "tick", "tick")


def test_a_group_whose_callback_cannot_be_read_stops_the_upgrade_and_can_still_finish(
    app, oldest, first_release
):
    (app.folder / "app.py").write_text(
        "from first_app import *\ndramatiq.set_encoder(dramatiq.PickleEncoder())"
    )
    first_release.python(
        app,
        "group = dramatiq.group([work.message('member')]); "
        "group.add_completion_callback(work.message('callback')); group.run()",
    )
    with pytest.raises(DatabaseError, match="Let the group finish or discard the job"):
        migrate(oldest)
    first_release.worker(app)
    wait_until(lambda: noted(app, "ran") == ["member", "callback"])


@pytest.mark.parametrize("schema_is", ["oldest", "old"])
def test_a_worker_is_in_the_way_for_as_long_as_a_rescue_would_take_it_for_alive(request, schema_is):
    database = request.getfixturevalue(schema_is)
    [(ended_session,)] = database.query("SELECT max(pid) + 1 FROM pg_stat_activity")

    def is_in_the_way(quiet, sessions):
        database.query(f"DELETE FROM dramatiq.worker; {WORKER}", (quiet, sessions))
        return "the worker with pid 77 on web-1." in schema.pending_sql(database).splitlines()[0]

    with database.connect() as its_own:
        assert is_in_the_way("0 s", [its_own.session])
    assert is_in_the_way("0 s", [ended_session])
    assert not is_in_the_way("5 s", [ended_session])
    assert is_in_the_way("60 s", None)  # Behind a pooler.
    assert not is_in_the_way("91 s", None)


def test_a_sender_is_in_the_way_until_it_disconnects(oldest):
    with oldest.connect() as sender:
        sender.query(SEND)
        with pytest.raises(SchemaError, match=f"the sender in session {sender.session}. Stop"):
            migrate(oldest)
    wait_until(lambda: "would refuse" not in schema.pending_sql(oldest))


def test_a_worker_that_starts_during_the_upgrade_stops_it(oldest):
    def start_a_worker(line):
        if line.startswith("[2/"):
            oldest.query(WORKER, ("0 s", None))

    with pytest.raises(SchemaError, match="the worker with pid 77"):
        migrate(oldest, start_a_worker)
    assert len(oldest.retrying(schema.state.read).applied) == 1
