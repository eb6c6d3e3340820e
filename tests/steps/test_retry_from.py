import asyncio
import threading
from contextlib import closing
from datetime import timedelta

import psycopg2
import pytest

from mainline_jobs import Cancelled, step
from mainline_jobs.errors import NoSuchJob, OptionError, StepError
from tests.steps.operating import Operator
from tests.support import wait_for_state


class Declined(Exception):
    pass


@pytest.fixture
def operator(url, database):
    return Operator(url, database)


@pytest.fixture
def declined(routed, jobs, ran):
    """A job that is dead of its second charge, and has refunded the first. That charge works next time."""

    def charge(number):
        ran.append(f"charge {number}")
        if number == 2 and ran.count("charge 2") == 1:
            raise Declined("no funds")

    @routed()
    def pay():
        step.run("reserve", lambda: ran.append("reserve"))
        step.run("charge", charge, 1)
        try:
            step.run("charge", charge, 2)
        except Declined:
            step.run("apologise", lambda: ran.append("apologise"))
            raise

    id = pay.send().message_id
    jobs.drain(raise_errors=False)
    assert ran == ["reserve", "charge 1", "charge 2", "apologise"]
    return id


def test_the_fix_for_a_final_failure_says_what_runs_again_and_runs_only_that(operator, jobs, declined, ran):
    why = operator.json("why", declined)
    assert (why["state"], why["retry_from"]) == ("dead", "charge #2")
    assert operator.follow(why["fix"]).exit_code == 1  # Nobody has answered its question.
    assert operator.json("why", declined)["state"] == "dead"
    assert operator("retry", declined, "--from", why["retry_from"], "--yes").output.splitlines()[1:] == [
        "  charge #2: runs again",
        "  apologise: runs again, though it was done",
        "If one of these undid an earlier step, as a refund undoes a charge, that stays undone.",
        "Retried 1 job from step charge #2.",
    ]
    jobs.drain()
    assert ran[4:] == ["charge 2"]
    assert operator.json("why", declined)["state"] == "done"


def test_a_plain_retry_says_that_it_will_meet_the_same_failure(operator, jobs, declined, ran):
    assert "stored failure of step 'charge #2' again" in operator("retry", declined).output
    jobs.drain(raise_errors=False)
    assert ran[4:] == []
    assert operator.json("why", declined)["retry_from"] == "charge #2"


def test_a_retry_from_a_step_in_its_backoff_tries_it_now_and_keeps_the_earlier_steps(
    operator, routed, jobs, ran
):
    @routed()
    def pay():
        step.run("charge", lambda: ran.append("charge"))
        retry_in_outage = step.with_options(max_retries=5, min_backoff=timedelta(hours=1))
        retry_in_outage.run("ship", lambda: ran.append("ship") or 1 / 0)

    id = pay.send().message_id
    jobs.drain()
    assert [one["label"] for one in operator.steps(id)] == ["charge", "ship"]
    assert operator("retry", id, "--from", "ship", "--yes").output.splitlines()[1:-1] == [
        "  ship: runs again"
    ]
    jobs.drain()
    assert ran == ["charge", "ship", "ship"]


def test_an_app_can_retry_from_a_step(broker, jobs, declined, ran):
    with pytest.raises(StepError, match=r"no step 'chrage #2'\. Did you mean 'charge #2'"):
        broker.control.retry(declined, from_step="chrage #2")
    with pytest.raises(OptionError, match="one job"):
        broker.control.retry(kind="pay", from_step="charge")
    assert broker.control.retry(declined, from_step="charge") == 1
    jobs.drain()
    assert ran[4:] == ["charge 1", "charge 2"]
    with pytest.raises(StepError, match="it is done"):
        broker.control.retry(declined, from_step="charge")
    broker.control.discard(declined)
    with pytest.raises(NoSuchJob):
        broker.control.retry(declined, from_step="charge")


def test_the_page_retries_only_the_job_that_it_described(operator, broker, jobs, declined, ran):
    path = f"/jobs/{declined}/retry?from=charge"
    stale = operator.form(path, "/retry-from")
    broker.control.retry(declined)
    jobs.drain(raise_errors=False)
    assert operator.submit("/retry-from", stale).startswith("Nothing was done: the job has changed")
    fresh = operator.form(path, "/retry-from")
    assert operator.submit("/retry-from", fresh) == "Retried 1 job from step charge."
    assert operator.submit("/retry-from", fresh).startswith("Nothing was done")
    jobs.drain()
    assert ran[4:] == ["charge 1", "charge 2"]


@pytest.mark.parametrize("ending", ["raised from", "timeout", "not final"])
def test_only_a_death_of_a_final_failure_is_sent_back_to_its_step(operator, routed, jobs, ending):
    def decline():
        raise Declined("no funds")

    @routed(max_retries=0)
    def pay():
        if ending == "timeout":
            step.wait_for("first", timeout=timedelta(seconds=1))
        try:
            step.run("first", decline)
        except Declined as error:
            step.run("note", lambda: None)
            if ending == "raised from":
                raise ValueError("gave up") from error
        step.run("second", decline)

    id = pay.send().message_id
    jobs.drain(ahead=timedelta(minutes=1), raise_errors=False)
    why = operator.json("why", id)
    assert (why["state"], why["retry_from"]) == ("dead", None if ending == "not final" else "first")
    assert ("--from first" in why["fix"]) == (ending != "not final")


def test_a_final_failure_is_found_in_a_task_groups_error(operator, routed, jobs):
    def decline():
        raise Declined("no funds")

    @routed()
    async def pay():
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(step.arun("charge", decline))
        finally:
            await step.arun("note", lambda: None)

    id = pay.send().message_id
    jobs.drain(raise_errors=False)
    assert operator.json("why", id)["retry_from"] == "charge"


def test_a_failed_call_that_the_job_went_on_from_is_sent_again(operator, routed, jobs, ran):
    label = routed("labels", actor_name="label", max_retries=0)(lambda: ran.append(1) or 1 / (len(ran) - 1))

    @routed()
    def ship():
        try:
            step.call("labels", [label.message()])
        finally:
            step.run("note", lambda: None)

    id = ship.send().message_id
    jobs.drain(raise_errors=False)
    assert "labels: sends its jobs again" in operator("retry", id, "--from", "labels", "--yes").output
    jobs.drain()
    assert operator.json("why", id)["state"] == "done"


def test_a_job_that_compensated_cannot_go_back_to_before_its_cancel(operator, broker, routed, jobs):
    @routed()
    def pay():
        step.run("charge", lambda: None)
        try:
            step.wait_for("approval")
        except Cancelled:
            step.run("refund", lambda: None)
            raise

    id = pay.send().message_id
    jobs.drain()
    broker.control.cancel(id)
    jobs.drain(raise_errors=False)
    result = operator("retry", id, "--from", "charge", "--yes")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "begun to compensate" in result.stderr
    with pytest.raises(StepError, match="begun to compensate"):
        broker.control.retry(id, from_step="approval")


@pytest.mark.parametrize("dies_first", [False, True])
def test_a_retry_says_what_becomes_of_a_cancel_that_came_during_clean_up(
    operator, broker, routed, jobs, ran, dies_first
):
    @routed()
    def pay():
        try:
            step.run("ship", lambda: ran.append("ship") or 1 / (len(ran) - 1))
        except ZeroDivisionError:
            step.sleep("cool off", timedelta(hours=1))
            raise

    id = pay.send().message_id
    jobs.drain()
    broker.control.cancel(id)
    jobs.drain(ahead=timedelta(hours=2 * dies_first), raise_errors=False)
    said = operator("retry", id, "--from", "ship", "--yes").output
    assert "withdraws the job's cancellation" in said
    jobs.drain(raise_errors=False)
    assert broker.job(id).state == "done"


def test_a_running_job_and_one_with_no_steps_are_refused(
    operator, broker, routed, database, url, start_worker
):
    stored, finish = threading.Event(), threading.Event()

    @routed()
    def pay():
        step.run("reserve", lambda: None)
        # The open transaction has a lock on the job, for which the refusal must not wait.
        with closing(psycopg2.connect(url)) as connection, connection, broker.using(connection):
            step.run("charge", lambda: None)
            stored.set()
            finish.wait(30)

    id = pay.send().message_id
    assert "has no steps" in operator("retry", id, "--from", "charge").stderr
    assert operator("retry", "--kind", "pay", "--from", "charge").exit_code == 2
    start_worker()
    assert stored.wait(30)
    try:
        assert "it is running" in operator("retry", id, "--from", "reserve").stderr
        with pytest.raises(StepError, match="it is running"):
            broker.control.retry(id, from_step="reserve")
    finally:
        finish.set()
    wait_for_state(database, id, "done")


def test_every_label_that_is_shown_names_one_step_and_gives_away_no_secret(operator, routed, jobs):
    @routed(secret=["card"])
    def pay(card):
        for name in ("a", "a", "a #2", f"charge {card}"):
            step.run(name, lambda: None)
        step.wait_for("go")

    id = pay.send("4242-4242").message_id
    jobs.drain()
    labels = [one["label"] for one in operator.steps(id)]
    assert labels == ["a", "a #2", "a #2 #1", "charge ********", "go"]
    assert "Did you mean 'charge ********'?" in operator("retry", id, "--from", "charge *****").stderr
    for place, label in enumerate(labels):
        lines = operator("retry", id, "--from", label, "--yes").output.splitlines()
        assert [line.partition(":")[0].strip() for line in lines if line.startswith(" ")] == labels[place:]
        jobs.drain()
