"""The rule holds when things happen at once, too."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

import psycopg
import pytest
from werkzeug.datastructures import MultiDict

from mainline_jobs import step
from mainline_jobs.errors import DatabaseUnavailable, OutcomeUnknown
from mainline_jobs.orders.jobs import ChangeJobs
from mainline_jobs.orders.order import carry_out
from mainline_jobs.orders.settings import Pause, SetTenantLimit
from mainline_jobs.orders.signals import offer_signal
from mainline_jobs.steps import signals
from mainline_jobs.store.filter import Filter
from mainline_jobs.store.reading.listening import read_listening
from mainline_jobs.testing import open_sandbox
from tests.steps.operating import Operator
from tests.support import count_states, state_of


@pytest.fixture
def jobs(broker, url):
    with open_sandbox(broker, url) as jobs:
        yield jobs


@pytest.fixture
def approval(routed, jobs, database):
    """An order that answers the first of a job's two waits of one name."""

    @routed()
    def pay():
        step.run("check", lambda: None)
        return [step.wait_for("approve") for _ in range(2)]

    id = pay.send().message_id
    jobs.drain()
    return replace(offer_signal(id, read_listening(database, id), ["approve"]).order, name="approve")


def test_of_several_operators_who_approve_at_once_one_does(approval, database):
    with ThreadPoolExecutor(6) as operators:
        effects = operators.map(lambda _: carry_out(database, approval).effect, range(6))
    assert sorted(effects) == ["none"] * 5 + ["whole"]
    assert database.query("SELECT count(*) FROM dramatiq.signal") == [(1,)]


def test_an_approval_that_the_app_overtakes_never_answers_the_next_wait(
    approval, broker, jobs, database, monkeypatch
):
    send = signals.send

    def overtaken(*arguments, **options):
        send(database.query, approval.job, "approve", None)
        jobs.drain()
        send(*arguments, **options)

    monkeypatch.setattr(signals, "send", overtaken)
    assert "but another came meanwhile" in carry_out(database, approval).text
    jobs.drain()
    assert [one.state for one in jobs.steps(approval.job)] == ["done", "done", "waiting"]


def test_a_signal_is_sent_by_the_name_that_the_page_masks(routed, jobs, url, database):
    pay = routed(actor_name="pay")(lambda password: step.wait_for(f"approve-{password}"))
    id = pay.send(password="correct-horse-battery").message_id
    jobs.drain()
    operator = Operator(url, database)
    form = operator.form(f"/jobs/{id}", "/signal")
    notice = operator.submit("/signal", form | {"payload": "true"})
    assert "horse" not in notice + str(form)
    jobs.drain()
    assert state_of(database, id) == "done"


def test_a_repeated_signal_command_never_answers_the_next_wait(approval, jobs, url, database):
    operator = Operator(url, database)

    def approve(*options):
        return operator("signal", approval.job, "approve", *options)

    assert [approve().exit_code for _ in range(2)] == [0, 1]
    jobs.drain()
    for late in approve(), approve("--step", "approve"), approve("--step", "approve #3"):
        assert (late.exit_code, "give --step 'approve #2'" in late.output) == (1, True)
    assert database.query("SELECT count(*) FROM dramatiq.signal") == [(1,)]

    advice = operator.json("why", approval.job)["fix"].replace("PAYLOAD", "true")
    assert [operator.follow(advice).exit_code for _ in range(2)] == [0, 1]
    jobs.drain()
    assert state_of(database, approval.job) == "done"


def test_only_any_wait_leaves_a_second_signal_for_a_job_that_has_not_started(routed, jobs, url, database):
    id = routed(actor_name="pay")(lambda: [step.wait_for("approve") for _ in range(2)]).send().message_id
    operator = Operator(url, database)
    codes = [operator("signal", id, "approve", *options).exit_code for options in ([], [], ["--any-wait"])]
    assert codes == [0, 1, 0]
    jobs.drain()
    assert state_of(database, id) == "done"


@pytest.mark.parametrize(("sent_for", "effect"), [("small, but loyal", "whole"), ("another", "partial")])
def test_an_orders_effect_does_not_depend_on_the_words_in_a_tenants_name(
    routed, broker, database, sent_for, effect
):
    routed(actor_name="job")(lambda: None).send_with_options(tenant=sent_for)
    database.retrying(broker.publish)
    orders = Pause("tenant", "small, but loyal", None), SetTenantLimit("small, but loyal", None, "work", 2)
    assert [carry_out(database, order).effect for order in orders] == [effect] * 2


def test_the_audit_says_how_long_a_pause_was_for(routed, broker, url, database):
    routed(actor_name="job")(lambda: None)
    database.retrying(broker.publish)
    operator = Operator(url, database)
    for until in "6s", "30d", "2999-01-31T02:00Z":
        operator("pause", "work", "--until", until)
    printed = operator("audit").output
    for action in "pause for 6 s", "pause for 30 days", "pause until 2999-01-31T02:00":
        assert action in printed


def test_a_change_stops_at_its_count_even_if_more_commit_after_its_check(routed, broker, database):
    job = routed(actor_name="job")(lambda: None)
    broker.enqueue_many(job.message() for _ in range(3))
    ChangeJobs("cancel", Filter(state="ready"), 2).act(database)
    assert count_states(database) == {"cancelled": 2, "ready": 1}


@pytest.mark.parametrize("shown", [2, 52])
def test_cancel_all_leaves_jobs_that_committed_late_though_others_made_room(
    routed, broker, url, database, shown
):
    job, operator = routed(actor_name="job")(lambda late: None), Operator(url, database)
    with psycopg.connect(url) as first, psycopg.connect(url) as last:
        with broker.using(first):
            job.send(True)
            with first.transaction():  # A savepoint.
                job.send(True)
        counted = [job.send(False) for _ in range(shown)]
        with broker.using(last):
            job.send(True)
        page = operator.site.get("/jobs?state=ready").text.partition('action="/cancel"')[2]
    form = MultiDict(re.findall(r'name="(\w+)" value="([^"]*)"', page.partition("</form>")[0]))
    broker.control.discard(counted[0])
    notice = operator.submit("/cancel", form)
    assert re.fullmatch(f"Cancelled {shown - 1} jobs?. 1 other had changed since the page was shown.", notice)
    left = database.query("SELECT message -> 'args' ->> 0 FROM dramatiq.job WHERE state = 'ready'")
    assert left == [("true",)] * 3


def test_an_outage_during_a_change_is_not_reported_as_nothing(approval, database, monkeypatch):
    def lose(*arguments, **options):
        raise DatabaseUnavailable("the database is unavailable")

    monkeypatch.setattr(signals, "send", lose)
    with pytest.raises(OutcomeUnknown, match="may have been made"):
        carry_out(database, approval)


def test_a_command_says_when_it_found_nothing_to_do(routed, broker, url, database):
    broker.schedules.set("daily", routed(actor_name="job")(lambda: None).message(), every=timedelta(days=1))
    database.retrying(broker.publish)
    operator = Operator(url, database)
    for command in (
        "pause work",
        "resume work",
        "budget work 3",
        "budget work --reset",
        "tenant-limit work ann 3",
        "schedules --pause daily",
        "schedules --resume daily",
    ):
        first, second = operator(*command.split()), operator(*command.split())
        assert (first.exit_code, second.exit_code) == (0, 0), command
        assert [one.output.startswith("Nothing was done: ") for one in (first, second)] == [False, True], (
            command
        )
    operator("schedules", "--pause", "daily")
    assert "schedule paused" in operator("schedules", "--paused").output
    assert "Paused schedules: 1." in operator("status").output
    assert "1 stored schedule is paused" in operator.page("/")


def test_an_erasure_that_was_confirmed_as_empty_leaves_jobs_that_came_since(
    routed, url, database, monkeypatch
):
    job = routed(actor_name="job")(lambda: None)
    monkeypatch.setattr("click.confirm", lambda *_, **__: job.send_with_options(tenant="ann"))
    answer = Operator(url, database)("erase", "--tenant", "ann")
    assert (answer.exit_code, answer.output.startswith("Nothing was done")) == (1, True)
    assert count_states(database) == {"ready": 1}


def test_a_command_does_nothing_if_the_job_changes_while_it_asks(
    approval, broker, jobs, url, database, monkeypatch
):
    monkeypatch.setattr(
        "click.confirm", lambda *_, **__: (broker.signal(approval.job, "approve"), jobs.drain())
    )
    answer = Operator(url, database)("retry", approval.job, "--from", "check")
    assert (answer.exit_code, "Nothing was done: the job has changed" in answer.output) == (1, True)
    assert [one.state for one in jobs.steps(approval.job)] == ["done", "done", "waiting"]
