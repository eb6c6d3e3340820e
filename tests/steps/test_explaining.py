"""What operators are told about failures, waits and cancellation in steps."""

import asyncio
from contextlib import suppress
from datetime import timedelta

import pytest

from mainline_jobs import Cancelled, current_job, step
from tests.steps.operating import Operator
from tests.support import wait_for_state

HOUR = timedelta(hours=1)


@pytest.fixture
def operator(url, database):
    return Operator(url, database)


def fail(text):
    raise ValueError(text)


def test_each_steps_failures_are_shown_and_masked_even_if_it_has_no_row(operator, routed, jobs):
    @routed(max_retries=1)
    def pay():
        token = step.run("token", lambda: "sesame-" + str(5678))
        with suppress(ValueError):
            step.run("reserve", fail, f"no stock for {token}")
        step.run("charge", fail, f"<b>refused</b> {token}")

    id = pay.send().message_id
    jobs.drain(ahead=HOUR, raise_errors=False)
    assert [
        (one["label"], one["state"], [failure["error"] for failure in one["failures"]])
        for one in operator.steps(id)
    ] == [
        ("token", "done", []),
        ("reserve", "failed", ["no stock for ********"]),
        ("charge", "unfinished", ["<b>refused</b> ********"] * 2),
    ]
    page = operator.site.get(f"/jobs/{id}").text
    assert "<b>refused" not in page
    for shown in page, operator("show", id).output, operator("show", id, "--json").output:
        assert "no stock for ********" in shown
        assert "sesame-5678" not in shown
    assert "no stock for sesame-5678" in operator("show", id, "--reveal").output


def test_a_backoff_is_shown_as_part_of_its_step(operator, broker, routed, jobs, ran):
    def charge():
        ran.append("try")
        if len(ran) < 3:
            raise ValueError("busy")

    @routed()
    def pay():
        step.with_options(max_retries=5, min_backoff=HOUR, max_backoff=HOUR).run("charge", charge)

    id = pay.send().message_id
    jobs.drain()
    why = operator.json("why", id)
    assert (why["state"], why["reason"], broker.job(id).step) == ("scheduled", "backoff", "charge")
    assert "step 'charge' has had 1 failure, the last with ValueError, and is tried again in" in why["text"]
    [shown] = operator.steps(id)
    assert (shown["sort"], shown["state"], len(shown["failures"])) == ("run", "retrying", 1)
    jobs.drain(ahead=3 * HOUR)
    [shown] = operator.steps(id)
    assert (shown["sort"], shown["state"], len(shown["failures"])) == ("run", "done", 2)


def test_a_wait_for_any_names_each_signal_and_the_form_chooses_none(operator, routed, jobs):
    @routed()
    def ask():
        step.wait_for_any("decision", ["approve", "password"])
        step.wait_for("end")

    id = ask.send().message_id
    jobs.drain()
    why = operator.json("why", id)
    assert (why["reason"], why["step"], why["signals"]) == ("signal", "decision", ["approve", "password"])
    assert "for the signal 'approve' or 'password'" in why["text"]
    assert [job["id"] for job in operator.json("list", "--search", "passw")] == [id]
    assert operator.form(f"/jobs/{id}", "/signal")["name"] == ""
    assert "waits for something else" in operator("signal", id, "decision").output
    assert operator("signal", id, "password", '"open-sesame"').output == "Sent 'password'.\n"
    assert "a signal that it waits for has come" in operator("why", id).output
    jobs.drain()
    assert operator.steps(id)[0]["value"]["value"] == ["password", "********"]


def test_an_event_is_named_found_and_set_once(operator, routed, jobs, ran):
    id = routed(actor_name="pay")(lambda: ran.append(step.wait_for_event("paid:ch 1"))).send().message_id
    jobs.drain()
    why = operator.json("why", id)
    assert (why["reason"], why["events"], why["signal"]) == ("event", ["paid:ch 1"], None)
    assert "waits for event 'paid:ch 1'" in operator("list", "--search", "paid:ch").output
    assert "not JSON" in operator("event", "paid:ch 1", "yes").stderr
    assert operator.follow(why["fix"].replace("PAYLOAD", "-1")).output == "Set the event 'paid:ch 1'.\n"
    assert "was set already" in operator("event", "paid:ch 1", "2").output
    assert "an event that it waits for has come" in operator("why", id).output
    jobs.drain()
    assert ran == [-1]


def test_a_call_under_a_timeout_is_explained_as_both(operator, broker, routed, jobs):
    label = routed("labels", actor_name="label")(lambda: None)

    @routed(max_retries=0)
    async def ship():
        async with asyncio.timeout(3600):
            await step.arun("quick", lambda: None)
        async with asyncio.timeout(60):
            await step.acall("labels", [label.message()])

    id = ship.send().message_id
    jobs.drain("ship")
    why = operator.json("why", id)
    assert (why["reason"], why["starts_in"], broker.job(id).step) == ("children", None, "labels")
    assert "for 1 job that it called: 1 ready; also, a timeout in its code runs out in" in why["text"]
    jobs.drain("ship", ahead=timedelta(minutes=2), raise_errors=False)
    assert sorted((one["label"], one["state"]) for one in operator.steps(id) if one["state"] != "left")[
        0
    ] == (
        "(timeout)",
        "timeout",
    )
    assert operator.json("why", id)["retry_from"] == "labels"


def test_a_job_that_failed_once_and_now_waits_for_a_signal_is_not_retrying(operator, broker, routed, jobs):
    @routed(min_backoff=1000, max_backoff=1000)
    def ask():
        if current_job().attempt == 1:
            raise ValueError("old news")
        step.wait_for("approval")

    id = ask.send().message_id
    jobs.drain(ahead=timedelta(minutes=1), raise_errors=False)
    [job] = operator.json("list")
    assert (job["state"], job["attempt"], job["error"], job["signal"]) == ("scheduled", 2, None, "approval")
    assert (broker.job(id).state, broker.job(id).error_type) == ("scheduled", None)
    assert operator.json("list", "--search", "old news") == []
    assert not any(queue["jobs"]["retrying"] for queue in operator.json("status")["queues"])


def test_a_queue_counts_what_its_suspended_jobs_wait_for(operator, routed, database, start_worker):
    later = routed("labels", actor_name="later")(lambda: None)

    @routed()
    async def ship():
        async with asyncio.timeout(3600):
            await step.acall("labels", [later.message_with_options(delay=HOUR)])

    sent = [
        routed(actor_name="nap")(lambda: step.sleep("nap", HOUR)).send(),
        routed(actor_name="ask")(lambda: step.wait_for_any("decision", ["yes", "no"])).send(),
        routed(actor_name="pay")(lambda: step.wait_for_event("paid")).send(),
        ship.send(),
    ]
    start_worker()
    for message in sent:
        wait_for_state(database, message, "scheduled")
    counts = "1 scheduled, 1 waiting for a signal, 1 waiting for an event and 1 waiting for called jobs"
    assert counts in operator("why", "work").output
    assert counts in operator.page("/")


def test_a_dead_job_is_said_to_keep_its_signals(operator, routed, jobs):
    id = routed(actor_name="ask", max_retries=0)(lambda: step.run("charge", fail, "no")).send().message_id
    jobs.drain(raise_errors=False)
    assert "keeps it for its retry" in operator("signal", id, "approval").output
    form = operator.form(f"/jobs/{id}", "/signal") | {"name": "other", "payload": "1"}
    assert "keeps it for its retry" in operator.submit("/signal", form)
    assert "keeps the signal 'approval' and 'other' for its retry" in operator("why", id).output


def test_a_cancel_is_explained_at_each_stage_of_its_compensation(operator, routed, jobs):
    @routed()
    def pay():
        try:
            step.wait_for("approval")
        except Cancelled:
            step.wait_for("refunded")
            raise

    plain = routed(actor_name="plain")(lambda: None).send_with_options(delay=HOUR).message_id
    id, other = pay.send().message_id, pay.send().message_id
    jobs.drain()
    path = f"/jobs/{id}"
    assert operator("cancel", plain).output == "Cancelled 1 job.\n"
    assert operator("cancel", other).output.startswith("Cancelling 1 job. It has steps")
    assert operator.submit("/cancel", operator.form(path, "/cancel")).startswith("Cancelling 1 job. It has")
    assert "is to get Cancelled at its next step" in operator("why", id).output

    jobs.drain()
    assert "is compensating; waiting in step 'refunded'" in operator("why", id).output
    assert "cancelling, waits for signal 'refunded'" in operator("list").output
    assert operator.form(path, "/cancel") == {}
    again = operator("cancel", id)
    assert (again.exit_code, "1 job had been cancelled already" in again.output) == (0, True)
    assert operator("discard", other).output == "Discarded 1 job.\n"

    jobs.signal(id, "refunded")
    jobs.drain(raise_errors=False)
    why = operator.json("why", id)
    assert (why["state"], "has compensated" in why["text"], "retry" in why["fix"]) == (
        "cancelled",
        True,
        False,
    )
    assert operator.form(path, "/retry") == {}
    assert "only get Cancelled again" in operator("retry", id).output
