import json
from datetime import timedelta

import pytest
from click.testing import CliRunner

from mainline_jobs import DatabaseError, OptionError, step
from mainline_jobs.cli import main
from mainline_jobs.store import control
from mainline_jobs.testing.sandbox import open_sandbox
from tests.support import count_states, wait_until


@pytest.fixture
def jobs(broker, url):
    with open_sandbox(broker, url) as sandbox:
        yield sandbox


@pytest.fixture
def work(routed, broker, database):
    routed("other", actor_name="elsewhere")(lambda: None)
    work = routed(actor_name="work", secret=["card"])(lambda card=None: step.wait_for(f"ok {card}"))
    database.retrying(broker.publish)
    return work


@pytest.fixture
def run(url):
    def run(*words):
        env = {"DATABASE_URL": url, "MAINLINE_USER": "ann"}
        result = CliRunner().invoke(main, words, env=env, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    return run


@pytest.fixture
def audit(run):
    """These fields of each entry, the earliest first."""

    def audit(fields, *words):
        found = json.loads(run("audit", "--json", *words))
        return [tuple(entry[field] for field in fields.split()) for entry in reversed(found)]

    return audit


def test_each_command_is_recorded_with_no_argument_or_payload(jobs, work, broker, run, audit, database):
    id = run("send", "work", "4111-2222", "--tenant", "acme", "--app", "json").strip()
    broker.schedules.set("nightly", work.message_with_options(tenant="acme"), every=timedelta(days=1))
    jobs.drain()
    for line in (
        f"show {id}",
        f"show {id} --reveal",
        f"retry {id} --from ok_******** --yes",
        f"signal {id} ok_4111-2222 987654",
        "event paid 987654",
        "event paid 987654",
        "pause --tenant acme",
        "resume --tenant acme",
        "budget work 5",
        "budget work --reset",
        "move --kind work --to other",
        f"cancel {id}",
        "retry --queue other --state dead",
        f"discard {id}",
        "schedules --remove nightly",
    ):
        run(*(word.replace("_", " ") for word in line.split()))

    assert audit("action name queue kind tenant value jobs") == [
        ("send", None, None, "work", "acme", None, 1),
        ("reveal", None, None, None, "acme", None, 1),
        ("retry from step", "ok ********", None, None, "acme", None, 1),
        ("signal", "ok ********", None, None, "acme", None, 1),
        ("set event", "paid", None, None, None, None, None),
        ("pause", None, None, None, "acme", None, None),
        ("resume", None, None, None, "acme", None, None),
        ("set budget", None, "work", None, None, "5", None),
        ("reset budget", None, "work", None, None, None, None),
        ("move", None, None, "work", None, "other", 1),
        ("cancel", None, None, None, "acme", None, 1),
        ("retry", None, "other", None, None, None, 0),
        ("discard", None, None, None, "acme", None, 1),
        ("remove schedule", "nightly", None, None, "acme", None, None),
    ]
    assert set(audit("who via")) == {("ann", "command")}
    assert [action for (action,) in audit("action", "--job", id)][-3:] == ["move", "cancel", "discard"]
    assert "queue other, state dead" in run("audit", "--action", "retry")
    stored = str(database.query("SELECT name, filter, value FROM dramatiq.audit"))
    assert "4111" not in stored
    assert "987654" not in stored


def test_a_job_shows_only_the_changes_that_reached_it(work, broker, run):
    first = work.send().message_id
    with broker.control.acting_as("bob"):
        broker.control.cancel(first)
    second = work.send().message_id
    with broker.control.acting_as("eve"):
        assert broker.control.cancel(kind="work") == 1
    shown = [
        [entry["who"] for entry in json.loads(run("show", id, "--json"))["audit"]] for id in (first, second)
    ]
    assert shown == [["bob"], ["eve"]]
    assert "kind work" in run("show", second)
    with pytest.raises(OptionError, match="named by a string"), broker.control.acting_as(None):
        pass


def test_a_change_that_is_cut_short_has_the_true_count(work, broker, database, audit, monkeypatch):
    broker.enqueue_many(work.message() for _ in range(10))
    monkeypatch.setattr(control, "BATCH", 3)
    database.query("ALTER TABLE dramatiq.audit ADD CHECK (jobs < 9)")  # The third batch cannot be recorded.
    with pytest.raises(DatabaseError), broker.control.acting_as("bob"):
        broker.control.cancel(queue="work")
    assert count_states(database) == {"cancelled": 6, "ready": 4}
    assert audit("action jobs times") == [("cancel", 6, 1)]


def test_an_action_that_cannot_be_recorded_is_not_done(work, broker, database, url):
    id = work.send("4111-2222").message_id
    database.query("ALTER TABLE dramatiq.audit ADD CHECK (false)")
    with pytest.raises(DatabaseError):
        broker.control.pause("work")
    assert database.query("SELECT * FROM dramatiq.paused") == []
    for words in (["show", id, "--reveal"], ["signal", id, "go"], ["send", "work", "--app", "json"]):
        result = CliRunner().invoke(main, words, env={"DATABASE_URL": url})
        assert (result.exit_code, result.stdout) == (1, ""), words
    assert database.query("SELECT * FROM dramatiq.signal") == []
    assert count_states(database) == {"ready": 1}


def test_a_programs_repeats_share_an_entry_and_a_persons_do_not(jobs, routed, work, broker, run, audit):
    throttled = routed(actor_name="throttled")(lambda: broker.control.pause(kind="work"))
    broker.enqueue_many(throttled.message() for _ in range(20))
    jobs.drain()
    run("pause", "--kind", "work")
    run("pause", "--kind", "work")
    *by_jobs, one, two = audit("who via times")
    assert one == two == ("ann", "command", 1)
    assert len(by_jobs) <= 2  # The hour may have turned.
    assert ({entry[:2] for entry in by_jobs}, sum(entry[2] for entry in by_jobs)) == (
        {("throttled", "job")},
        20,
    )


def test_erasing_a_tenant_keeps_what_was_done_without_its_name(work, broker, database, run, audit):
    tenant = "a.c (me)"
    broker.control.pause(tenant=tenant)
    run("signal", work.send_with_options(tenant=tenant).message_id, "order 7")
    run("event", f"paid:{tenant}")
    run("event", "paid:abc (me)")
    run("pause", "--tenant", "other")
    database.query("SELECT dramatiq.erase_from_audit(%s)", [tenant])
    assert audit("action name tenant job erased") == [
        ("pause", None, None, None, True),
        ("signal", None, None, None, True),
        ("set event", None, None, None, True),
        ("set event", "paid:abc (me)", None, None, False),
        ("pause", None, "other", None, False),
    ]
    assert run("audit").count("an erased tenant") == 3


def test_a_discarded_job_and_an_event_are_found_and_erased_by_their_tenant(work, database, run, audit):
    job = work.send_with_options(tenant="acme").message_id
    run("discard", job)
    run("event", "paid:INV-77", "--tenant", "acme")
    assert audit("action", "--tenant", "acme") == [("discard",), ("set event",)]
    run("signal", (other := work.send().message_id), "merge acme")
    run("erase", "--tenant", "acme", "--yes")
    assert audit("name tenant job")[:3] == [(None, None, None), (None, None, None), (None, None, other)]
    assert database.query("SELECT job::text FROM dramatiq.audit_job") == [(other,)]


def test_workers_remove_entries_after_400_days(work, broker, database, run, start_worker):
    for _ in range(2):
        run("cancel", work.send().message_id)
    for table in ("audit", "audit_job"):
        database.query(
            f"UPDATE dramatiq.{table} SET at = at - interval '1 day' "
            f"* CASE WHEN at = (SELECT min(at) FROM dramatiq.{table}) THEN 401 ELSE 399 END"
        )
    start_worker()
    left = "SELECT now() - at < '400 days' FROM dramatiq.{}"
    wait_until(
        lambda: database.query(left.format("audit")) == database.query(left.format("audit_job")) == [(True,)]
    )
