import json
import threading
from contextlib import closing
from datetime import timedelta

import dramatiq
import psycopg2
import pytest
from click.testing import CliRunner
from dramatiq.results import ResultFailure

from mainline_jobs import ErasureIncomplete, OptionError, step
from mainline_jobs.cli import main
from mainline_jobs.model import Failure, Outcome
from mainline_jobs.store import erasure, workers
from mainline_jobs.testing import open_sandbox
from tests.erasure import trial
from tests.erasure.trial import DATA, DAY, NAME, OTHER
from tests.support import count_states, state_of

AT_ONCE = timedelta(0)


@pytest.fixture
def jobs(broker, url):
    with open_sandbox(broker, url) as sandbox:
        yield sandbox


@pytest.fixture
def echo(routed):
    return routed(actor_name="echo")(lambda data=None: data)


def theirs(actor, **options):
    return actor.message_with_options(args=[DATA], tenant=NAME, **options)


def leaks(database):
    """As a dump would show them, and much sooner."""
    tables = database.query("SELECT tablename FROM pg_tables WHERE schemaname = 'dramatiq'")
    rows = [
        f"SELECT '{name}', coalesce(string_agg(t::text, ''), '') FROM dramatiq.{name} t" for (name,) in tables
    ]
    return set(trial.leaks(dict(database.query(" UNION ALL ".join(rows)))))


def test_a_dump_has_nothing_of_a_tenant_that_was_erased_under_load(broker, url, monkeypatch):
    """`python -m tests.erasure` runs this with 100,000 jobs. Small batches stand for that here."""
    monkeypatch.setattr(erasure, "BATCH", 20)
    monkeypatch.setattr(erasure, "PAGE", 100)
    trial.run(broker, url, jobs=300)


def test_others_jobs_that_wait_for_erased_ones_are_cancelled_unless_those_were_done(
    broker, echo, jobs, database
):
    done = echo.send_with_options(tenant=NAME, unique_key=1)
    broker.enqueue(merged := theirs(echo, unique_key=1))
    jobs.drain()
    broker.enqueue(waiting := theirs(echo, delay=DAY))
    steps = [echo.message_with_options(args=["\0"], tenant=NAME, delay=10**7), echo.message(), echo.message()]
    pipeline = dramatiq.pipeline(steps).run()
    children = [
        echo.send_with_options(tenant=OTHER, after=[one]) for one in (done, merged, waiting, pipeline)
    ]
    assert broker.control.erase(tenant=NAME) == 3
    jobs.drain()
    assert [state_of(database, child) for child in children] == ["done", "done", "cancelled", "cancelled"]


def test_a_child_that_commits_after_the_erasure_is_cancelled_too(broker, echo, jobs, database, url):
    broker.enqueue(parent := theirs(echo, unique_key=1))
    broker.enqueue(merged := theirs(echo, unique_key=1))
    with closing(psycopg2.connect(url)) as caller:
        with broker.using(caller):
            children = [echo.send_with_options(after=[one]) for one in (parent, merged, echo.message())]
        broker.control.erase(tenant=NAME)
        caller.commit()
    jobs.drain()
    assert [state_of(database, child) for child in children] == ["cancelled", "cancelled", "blocked"]


def test_a_child_that_found_its_parent_just_before_it_went_is_cancelled_too(
    broker, echo, jobs, database, url
):
    broker.enqueue(parent := theirs(echo, delay=DAY))
    with closing(psycopg2.connect(url)) as batch:
        batch.cursor().execute(
            "SELECT dramatiq.erase_jobs(%s, %s::uuid[], NULL)", (NAME, [parent.message_id])
        )
        child = echo.send_with_options(after=[parent])
        database.query("SELECT dramatiq.release_held('work', '-infinity')")
        batch.commit()
    assert database.query("SELECT status FROM dramatiq.dependency") == [("wait",)]
    broker.control.erase(tenant=NAME)
    assert state_of(database, child) == "cancelled"


def test_a_caller_sees_erased_children_as_discarded(broker, routed, echo, jobs, database, ran):
    @routed()
    def caller():
        children = [theirs(echo), theirs(echo, delay=DAY), echo.message_with_options(args=[1], tenant=OTHER)]
        ran.extend(step.call("all", children, return_exceptions=True))

    caller.send()
    jobs.drain()
    assert broker.control.erase(tenant=NAME) == 2
    assert leaks(database) == set()
    jobs.drain()
    assert [type(result) for result in ran] == [ResultFailure, ResultFailure, int]


def test_a_result_that_another_job_has_read_goes_only_once_that_job_is_done(
    broker, routed, echo, jobs, database, ran
):
    @routed()
    def caller():
        results = step.call("one", [theirs(echo)])
        step.sleep("rest", DAY)
        ran.extend(results)

    message = caller.send()
    jobs.drain()
    database.query("SELECT dramatiq.prune('work', '0', 100)")
    with pytest.raises(ErasureIncomplete, match=f"need one of its results or events: {message.message_id}"):
        broker.control.erase(tenant=NAME, timeout=AT_ONCE)
    jobs.drain(ahead=2 * DAY)
    assert ran == [DATA]
    broker.control.erase(tenant=NAME)
    assert (leaks(database), state_of(database, message)) == (set(), "done")


def test_an_event_goes_only_once_others_jobs_have_woken_for_it(broker, routed, jobs, database, ran):
    routed(actor_name="waiter")(lambda: ran.append(step.wait_for_event("ready"))).send()
    jobs.drain()
    broker.set_event("ready", DATA, tenant=NAME)
    with pytest.raises(ErasureIncomplete, match="results or events"):
        broker.control.erase(tenant=NAME, timeout=AT_ONCE)
    jobs.drain()
    broker.control.erase(tenant=NAME)
    assert ran == [DATA]
    assert leaks(database) == {"step"}  # The waiter's own copy.


def test_a_job_that_will_not_stop_is_named_and_what_it_sends_late_goes_in_the_next_run(
    broker, routed, echo, start_worker, database
):
    began, may_end = threading.Event(), threading.Event()

    @routed()
    def stubborn(data):
        try:
            began.set()
            may_end.wait(30)
        finally:
            may_end.wait(30)
            echo.send(data)

    broker.enqueue(message := theirs(stubborn))
    start_worker()
    assert began.wait(30)
    with pytest.raises(ErasureIncomplete, match=f"still running: {message.message_id}") as raised:
        broker.control.erase(tenant=NAME, timeout=AT_ONCE)
    assert NAME not in str(raised.value)
    assert "paused" in leaks(database)
    may_end.set()
    assert broker.control.erase(tenant=NAME) >= 1
    assert (leaks(database), count_states(database)) == (set(), {})


def test_a_row_that_an_open_transaction_has_locked_is_never_passed_off_as_erased(broker, echo, database, url):
    broker.schedules.set("digest", theirs(echo), every=DAY)
    with closing(psycopg2.connect(url)) as caller, broker.using(caller):
        broker.schedules.set("digest", theirs(echo), every=2 * DAY)
        with pytest.raises(ErasureIncomplete, match="locked by an open transaction"):
            broker.control.erase(tenant=NAME, timeout=AT_ONCE)
        caller.commit()
    assert broker.control.erase(tenant=NAME) == 0
    assert leaks(database) == set()


def test_workers_own_records_are_erased_with_no_worker_running(broker, echo, database):
    for key in (NAME, "shared"):
        broker.enqueue(gone := theirs(echo, concurrency_key=key))
    kept = echo.send_with_options(tenant=OTHER, concurrency_key="shared")
    late = [theirs(echo), echo.message_with_options(tenant=OTHER)]
    child = echo.send_with_options(after=late[:1])
    sends = [{"id": one.message_id, "tenant": one.options["tenant"], "message": "{}"} for one in late]
    database.query(
        "INSERT INTO dramatiq.postponed (queue_name, jobs) VALUES ('work', %s)", [json.dumps(sends)]
    )
    with database.connect() as connection:
        workers.enter(connection, me := workers.Identity("work"), epoch=0, budget=1, routes={})
        errors = [(gone, Failure("Error", f"{DATA}\0")), (kept, Failure("Error", "kept"))]
        outcomes = [Outcome(one.message_id, 1, "dead", failure=error) for one, error in errors]
        workers.leave_running(connection, me, outcomes)
    broker.control.cancel(tenant=NAME)
    broker.control.pause(tenant=NAME)
    assert leaks(database) >= trial.FLEETING

    assert broker.control.erase(tenant=NAME) == 2
    assert leaks(database) == set()
    assert state_of(database, child) == "cancelled"
    assert database.query("SELECT DISTINCT key FROM dramatiq.changed_key") == [("shared",)]
    assert database.query("SELECT jobs -> 0 ->> 'tenant' FROM dramatiq.postponed") == [(OTHER,)]
    assert database.query("SELECT last_outcomes -> 0 ->> 'error' FROM dramatiq.worker") == [("kept",)]


def test_a_tenant_is_matched_whole_and_may_come_back(broker, routed, jobs, database):
    metered = routed(actor_name="metered", tenant_rate_limit=(1, DAY))(lambda: None)
    for tenant in (7, 77, "%", None):
        metered.send_with_options(tenant=tenant)
    jobs.drain()
    assert [broker.control.erase(tenant=tenant) for tenant in (7, "%", 7)] == [1, 1, 0]
    again = [metered.send_with_options(tenant=tenant) for tenant in (7, 77)]
    jobs.drain()
    assert [state_of(database, one) for one in again] == ["done", "ready"]


def test_erasure_refuses_no_tenant_a_bare_timeout_and_the_running_jobs_own_tenant(broker, routed, jobs):
    for wrong in ({"tenant": None}, {"tenant": ""}, {"tenant": NAME, "timeout": 5}):
        with pytest.raises(OptionError):
            broker.control.erase(**wrong)
    routed(actor_name="close")(lambda: broker.control.erase(tenant=NAME)).send_with_options(tenant=NAME)
    with pytest.raises(OptionError, match="cannot erase its own tenant"):
        jobs.drain()


def test_the_command_asks_first_and_is_recorded_without_the_name(broker, echo, database, url):
    def erase(answer):
        return CliRunner().invoke(main, ["erase", "--tenant", NAME], input=answer, env={"DATABASE_URL": url})

    broker.enqueue(theirs(echo))
    broker.schedules.set(f"digest of {NAME}", theirs(echo), every=DAY)
    broker.control.cancel(tenant=NAME)
    refused = erase("n\n")
    assert refused.exit_code == 1
    assert "1 job (0 running) and 1 schedule" in refused.output
    assert count_states(database) == {"cancelled": 1}
    assert "Erased the tenant, with 1 job." in erase("y\n").output
    assert leaks(database) == set()
    assert database.query("SELECT action, via, jobs FROM dramatiq.audit ORDER BY id") == [
        ("cancel", "code", 1),
        ("erase", "command", 1),
    ]
