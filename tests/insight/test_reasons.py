"""Each reason, brought about with real workers and read back through the command."""

import json
import threading
import time
import uuid
from datetime import timedelta

import dramatiq
import psycopg
import pytest
from click.testing import CliRunner

from mainline_jobs import MainlineError, Registry, Snooze
from mainline_jobs.cli import main
from mainline_jobs.insight.jobs import find_job
from mainline_jobs.insight.plan import Changes, read_plan
from mainline_jobs.insight.status import read_status
from mainline_jobs.store.control import has_unfinished
from mainline_jobs.web.app import build
from mainline_jobs.worker.claiming import tuning
from tests.support import count_states, job_row, wait_for_state, wait_until


@pytest.fixture
def why(url):
    def why(subject):
        arguments = ["why", getattr(subject, "message_id", subject), "--json"]
        result = CliRunner().invoke(main, arguments, env={"DATABASE_URL": url}, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    return why


@pytest.fixture
def start_worker(start_worker, database, broker):
    """Returns only once the worker can be seen in the database."""
    started = []

    def start():
        started.append(start_worker())
        wait_until(
            lambda: (
                database.query("SELECT count(*) FROM dramatiq.worker")
                == [(len(started) * len(broker.registry.queues),)]
            )
        )

    return start


@pytest.fixture
def gate(start_worker):
    """Holds jobs until the test is over, and opens before the workers stop."""
    gate = threading.Event()
    yield gate
    gate.set()


def send_as_stock_producer(database, queue, kind):
    message = dramatiq.Message(queue, kind, (), {}, {})
    database.query(
        "INSERT INTO dramatiq.queue (message_id, queue_name, state, message) VALUES (%s, %s, 'queued', %s)",
        (message.message_id, queue, message.encode().decode()),
    )
    return message


def test_budget_full_names_the_holders_and_the_place_in_line(routed, start_worker, database, gate, why):
    @routed("scans", budget=2)
    def scan(hold):
        if hold:
            gate.wait()

    start_worker()
    wait_for_state(database, scan.send(False), "done")
    running = [scan.send(True) for _ in range(2)]
    waiting = [scan.send(True) for _ in range(4)]
    wait_until(lambda: count_states(database) == {"done": 1, "running": 2, "ready": 4})

    answer = wait_until(lambda: (found := why(waiting[3]))["ahead"] == 3 and found)
    assert answer["reason"] == "budget_full"
    assert "all 2 threads of scans are held by scan; 3 jobs are ahead; expected to start in" in answer["text"]
    assert why("scans")["reason"] == "budget_full"
    assert why(running[0])["reason"] == "running"


def test_an_override_is_the_budget_that_is_full(routed, broker, start_worker, database, gate, why):
    hold = routed(budget=3, actor_name="hold")(lambda: gate.wait())
    start_worker()
    broker.control.set_budget("work", 1)
    wait_until(lambda: database.query("SELECT budget FROM dramatiq.worker") == [(1,)])
    wait_for_state(database, hold.send(), "running")

    answer = why(hold.send())
    assert answer["reason"] == "budget_full"
    assert "the only thread of work is held by hold (its budget is overridden to 1)" in answer["text"]


def test_no_worker_before_one_starts(routed, why):
    message = routed(actor_name="lonely")(lambda: None).send()
    assert why(message)["reason"] == why("work")["reason"] == "no_worker"
    assert why(message)["fix"] == "Run `mainline-jobs worker work --app MODULE`."


def test_no_worker_once_it_is_killed_though_its_row_remains(app, why):
    app.write("""
        registry.add_queue("work", budget=1)
        registry.add_kind("nap", queue="work")

        @actor
        def nap():
            time.sleep(600)

        first, second = nap.message(), nap.message()
    """)
    worker = app.worker()
    first, second = app.python("for m in first, second: print(broker.enqueue(m).message_id)").split()
    wait_for_state(app.database, first, "running")
    worker.kill()

    wait_until(lambda: why(second)["reason"] == "no_worker")
    assert app.database.query("SELECT count(*) FROM dramatiq.worker") == [(1,)]
    assert "its worker is gone" in why(first)["text"]
    assert why(first)["fix"] == "Run `mainline-jobs worker work --app MODULE`, which will take it back."


@pytest.mark.parametrize("queue", ["work", "default"])
def test_unknown_kind_in_a_served_queue_or_an_undeclared_one(routed, start_worker, database, why, queue):
    routed(actor_name="known")(lambda: None)
    start_worker()
    message = send_as_stock_producer(database, queue, "stranger")

    assert why(message)["reason"] == why(queue)["reason"] == "unknown_kind"
    assert "stranger" in why(message)["text"]


@pytest.mark.parametrize(
    ("paused", "text"), [({"queue": "work"}, "queue work"), ({"kind": "job"}, "kind job")]
)
def test_paused_by_queue_or_by_kind(routed, broker, start_worker, why, paused, text):
    job = routed(actor_name="job")(lambda: None)
    start_worker()
    broker.control.pause(**paused)

    answer = why(job.send())
    assert answer["reason"] == why("work")["reason"] == "paused"
    assert f"{text} is paused" in answer["text"]


def test_scheduled_by_its_sender_or_by_a_snooze(routed, start_worker, database, why):
    @routed()
    def later():
        raise Snooze(timedelta(hours=1))

    start_worker()
    delayed, snoozed = later.send_with_options(delay=timedelta(hours=3)), later.send()
    wait_for_state(database, snoozed, "scheduled")

    assert why(delayed)["reason"] == why(snoozed)["reason"] == why("work")["reason"] == "scheduled"
    assert why(delayed)["starts_in"] == pytest.approx(3 * 3600, abs=120)
    assert "snoozed" in why(snoozed)["text"]


def test_retrying_names_the_error(routed, start_worker, database, why):
    message = routed(actor_name="divide", min_backoff=3_600_000)(lambda: 1 / 0).send()
    start_worker()
    wait_for_state(database, message, "retrying")

    assert why(message)["reason"] == why("work")["reason"] == "retrying"
    assert "attempt 1 failed with ZeroDivisionError; attempt 2 is due in" in why(message)["text"]


def test_blocked_names_the_parents_that_will_not_finish(routed, broker, start_worker, database, why):
    step = routed(actor_name="step", max_retries=0)(lambda divisor: 1 / divisor)
    done, dead, unsent = step.send(1), step.send(0), step.message(1)
    cancelled = step.send_with_options(args=(1,), delay=3_600_000)
    broker.control.cancel(cancelled)
    child = step.send_with_options(args=(1,), after=[done, dead, cancelled, unsent])
    start_worker()
    wait_for_state(database, dead, "dead")

    answer = wait_until(lambda: "for 3 parents" in (found := why(child))["text"] and found)
    assert answer["reason"] == why("work")["reason"] == "blocked"
    assert f"step {dead.message_id} is dead" in answer["text"]
    assert f"step {cancelled.message_id} is cancelled" in answer["text"]
    assert f"job {unsent.message_id} has not been sent yet" in answer["text"]
    assert set(answer["waits_for"]) == {dead.message_id, cancelled.message_id, unsent.message_id}
    assert [why(job)["reason"] for job in (done, dead, cancelled)] == ["done", "dead", "cancelled"]


def test_fleet_limit_while_threads_are_free(routed, start_worker, database, gate, why):
    hold = routed(budget=2, fleet_limit=3, actor_name="hold")(lambda: gate.wait())
    start_worker()
    start_worker()
    for message in [hold.send() for _ in range(3)]:
        wait_for_state(database, message, "running")

    answer = why(hold.send())
    assert answer["reason"] == why("work")["reason"] == "fleet_limit"
    assert "fleet limit of 3, held by hold" in answer["text"]


def test_rate_limit_says_when_the_turn_comes(routed, start_worker, database, why):
    call = routed(actor_name="call", rate_limit=(1, timedelta(hours=1)))(lambda: None)
    first, second, third = call.send(), call.send(), call.send()
    start_worker()
    wait_for_state(database, first, "done")

    assert why(second)["reason"] == why("work")["reason"] == "rate_limit"
    assert why(second)["starts_in"] == pytest.approx(3600, abs=120)
    assert why(third)["starts_in"] == pytest.approx(7200, abs=120)


def test_concurrency_key_names_the_job_that_has_it(routed, start_worker, database, gate, why):
    hold = routed(actor_name="hold")(lambda: gate.wait())
    first, second = (hold.send_with_options(concurrency_key="account-7") for _ in range(2))
    start_worker()
    wait_for_state(database, first, "running")

    answer = why(second)
    assert answer["reason"] == "concurrency_key"
    wait_until(lambda: why("work")["reason"] == "concurrency_key")
    assert answer["waits_for"] == [first.message_id]
    assert "'account-7'" in answer["text"]


def test_a_key_is_the_reason_before_any_claim_has_parked_the_job(routed, start_worker, database, gate, why):
    hold = routed(budget=1, actor_name="hold")(lambda: gate.wait())
    first, second = (hold.send_with_options(concurrency_key="a") for _ in range(2))
    third, fourth = (hold.send_with_options(concurrency_key="b") for _ in range(2))
    start_worker()
    wait_for_state(database, first, "running")

    assert why(second)["waits_for"] == [first.message_id]
    assert why(third)["reason"] == "budget_full"
    assert f"job {third.message_id} comes before it at its concurrency key" in why(fourth)["text"]


@pytest.mark.parametrize("fair", [True, False])
def test_the_place_in_line_is_the_order_in_which_the_jobs_then_start(
    routed, broker, start_worker, database, gate, why, fair
):
    broker.registry.add_queue("work", budget=1, fair=fair)
    ran = []

    def work(number):
        gate.wait()
        time.sleep(tuning.PREFETCH_SECONDS)  # Shorter jobs are claimed several at a time.
        ran.append(number)

    export, mail = (routed(actor_name=kind)(lambda number: work(number)) for kind in ("export", "mail"))
    start_worker()
    wait_for_state(database, export.send_with_options(args=[-1], tenant="large"), "running")
    broker.control.pause(tenant="unpaid")
    for _ in range(3):
        export.send_with_options(args=[-2], tenant="unpaid", priority=-1)
    sends = [(export, "large")] * 4 + [(export, "small")] * 2 + [(mail, None)] * 2 + [(export, None)]
    jobs = [actor.send_with_options(args=[n], tenant=tenant) for n, (actor, tenant) in enumerate(sends)]

    answers = [why(job) for job in jobs]
    assert "is held by export, for tenant large" in answers[0]["text"]
    text = why("work")["text"]
    assert (
        "9 for tenants large (4), unpaid (3) and small (2); 3 cannot start because tenant unpaid is paused"
        in text
    )
    gate.set()
    wait_until(lambda: len(ran) == len(jobs) + 1)
    assert [answer["ahead"] for answer in answers] == [ran[1:].index(n) for n in range(len(jobs))]
    assert (ran == sorted(ran)) != fair
    assert why("work")["fix"] == "Run `mainline-jobs resume --tenant unpaid`."


def test_a_limit_is_not_blamed_alone_while_every_thread_is_held(
    routed, broker, start_worker, database, gate, why
):
    broker.registry.add_queue("work", budget=2, tenant_limit=2)
    hold = routed(actor_name="hold")(lambda: gate.wait())
    start_worker()
    *_, last = [hold.send_with_options(tenant="large") for _ in range(3)]
    wait_until(lambda: count_states(database) == {"running": 2, "ready": 1})

    for answer in (why(last), why("work")):
        assert answer["reason"] == "tenant_limit"
        assert "also, all 2 threads of work are held by hold, for tenant large" in answer["text"]
        assert "tenant-limit work large" in answer["fix"]
        assert "budget work THREADS" in answer["fix"]


def test_tenant_limit_while_threads_are_free(routed, broker, start_worker, database, gate, why, url):
    broker.registry.add_queue("work", budget=5, tenant_limit=2)
    hold = routed(actor_name="hold")(lambda: gate.wait())
    start_worker()
    *_, last = [hold.send_with_options(tenant=tenant) for tenant in ("small", *["large"] * 4)]
    wait_until(lambda: count_states(database) == {"running": 3, "ready": 2})

    assert why(last)["reason"] == why("work")["reason"] == "tenant_limit"
    assert (
        "tenant large is at its limit of 2 in work, with 2 jobs running; 1 job is ahead" in why(last)["text"]
    )
    [queue] = read_status(database).queues
    assert (queue.held_by_tenants, queue.awaited_by_tenants) == ({"large": 2, "small": 1}, {"large": 2})
    printed = CliRunner().invoke(main, ["status"], env={"DATABASE_URL": url}).output
    assert "work is running jobs for tenants large (2) and small (1)." in printed
    page = " ".join(build(database, None, None, "river").test_client().get("/").text.split())
    assert "tenant limit 2" in page
    assert 'tenant=large">large</a> (2) and <a' in page

    gate.set()
    wait_until(lambda: count_states(database) == {"done": 5})
    unlimited = Registry()
    unlimited.add_queue("work", budget=5)
    unlimited.add_kind("hold", queue="work")
    as_it_ran, without = (read_plan(database, Changes(one)).queues[0] for one in (None, unlimited))
    assert as_it_ran.predicted_wait.max > without.predicted_wait.max


def test_tenant_rate_limit_holds_one_tenant_and_puts_none_of_its_jobs_ahead(
    routed, start_worker, database, gate, why
):
    call = routed(budget=1, actor_name="call", tenant_rate_limit=(1, timedelta(hours=1)))(lambda: None)
    hold = routed(actor_name="hold")(lambda: gate.wait())
    first, second, third = (call.send_with_options(tenant="large", priority=-1) for _ in range(3))
    start_worker()
    wait_for_state(database, first, "done")

    assert why(second)["reason"] == why("work")["reason"] == "tenant_rate_limit"
    assert why(third)["starts_in"] == pytest.approx(7200, abs=120)
    wait_for_state(database, hold.send(), "running")
    answer = why(call.send_with_options(tenant="small"))
    assert (answer["reason"], answer["ahead"]) == ("budget_full", 0)


def test_a_parent_that_was_done_and_removed_is_not_to_be_sent_again(
    routed, broker, start_worker, database, why
):
    parent = routed(actor_name="parent")(lambda: None).send()
    child = routed(actor_name="child")(lambda: None)
    start_worker()
    wait_for_state(database, parent, "done")
    broker.control.discard(parent)

    # In a queue with no worker, so that nothing has looked at the parent yet.
    broker.registry.add_queue("unserved", budget=1)
    assert "its parents are done" in why(child.send_with_options(after=[parent], queue="unserved"))["text"]
    with pytest.raises(MainlineError, match="It was done"):
        find_job(database, parent.message_id)


def test_a_groups_callback_is_explained_by_its_own_id_also_as_a_parent(routed, broker, why):
    job = routed(actor_name="job")(lambda: None)
    member, callback = job.message(), job.message()
    group = dramatiq.group([member])
    group.add_completion_callback(callback)
    group.run()

    stored = why(callback)
    assert (stored["reason"], stored["waits_for"]) == ("blocked", [member.message_id])
    child = job.send_with_options(after=[callback])
    assert (why(child)["waits_for"], why(child)["fix"]) == ([stored["id"]], None)
    broker.control.cancel(member)
    assert [one["id"] for one in why(child)["stalled_by"]] == [member.message_id]


def test_a_step_whose_message_is_in_an_open_transaction_is_postponed(
    routed, broker, start_worker, database, why, url
):
    first = routed(actor_name="first")(lambda: None).message()
    then = routed("other", actor_name="then")(lambda _: None)
    step = then.message()
    child = then.send_with_options(args=[1], after=[step], queue="work")
    with psycopg.connect(url) as connection:
        with broker.using(connection):
            broker.enqueue(step.copy(args=(1,)))
        start_worker()
        (first | step).run()
        wait_for_state(database, first, "done")

        assert why(step)["reason"] == "postponed"
        assert has_unfinished(database, "other")
        assert has_unfinished(database, "work")
        assert (why(child)["reason"], why(child)["fix"]) == ("blocked", None)


def test_a_job_that_expired_says_that_a_retry_runs_it(routed, start_worker, database, why):
    message = routed(actor_name="job", max_age=1)(lambda: None).send()
    start_worker()
    wait_for_state(database, message, "dead")
    assert "past its max_age" in why(message)["text"]
    assert "run it all the same" in why(message)["fix"]


def test_a_send_that_matched_a_unique_key_is_explained_as_that_job(routed, broker, database, why):
    job = routed(actor_name="job")(lambda: None)
    first, repeat = job.send_with_options(unique_key="k"), job.message_with_options(unique_key="k")
    broker.enqueue(repeat)

    assert job_row(database, repeat) is None
    assert why(repeat)["id"] == first.message_id


def test_an_unknown_subject_is_an_error_with_the_nearest_queue(routed, start_worker, url, why):
    routed("publish", actor_name="job")(lambda: None)
    start_worker()
    assert why("publish")["reason"] == "idle"

    for subject, error in (
        ("publsh", "Did you mean 'publish'?"),
        ("job", "is a kind. Ask about its queue with `mainline-jobs why publish`"),
        (str(uuid.uuid4()), "there is no job"),
    ):
        result = CliRunner().invoke(main, ["why", subject], env={"DATABASE_URL": url})
        assert result.exit_code == 1
        assert error in result.stderr
