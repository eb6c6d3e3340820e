import functools
import json
import re

import pytest

from mainline_jobs import OptionError, actor, step
from mainline_jobs.secret import looks_secret
from mainline_jobs.store import Database
from mainline_jobs.web.app import build
from tests.support import wait_for_state, wait_until

CARD, PASSWORD, TOKEN, INSIDE = SECRETS = ("4111-1111", "hunter'two", "tok/9 z", "dbpass1")


def test_names_that_look_secret():
    assert all(map(looks_secret, ("password", "apiKey", "X-Auth", "ssh_key", "Authorization", "API_TOKEN")))
    assert not any(map(looks_secret, ("author", "keyword", "passenger", "capital", "order")))


def test_secrets_are_in_no_list_page_or_search_until_they_are_revealed(
    routed, start_worker, database, run, url
):
    @routed(max_retries=0, secret=["card"])
    def charge(order, card, password, **more):
        raise ValueError(f"declined {card} with {password!r} and {more}")

    more = {"headers": [{"X-Token": TOKEN}], "source": f"postgres://me:{INSIDE}@db/shop"}
    id = charge.send_with_options(
        args=("order-5", CARD, PASSWORD), kwargs=more, concurrency_key=f"card:{CARD}"
    ).message_id
    start_worker()
    wait_for_state(database, id, "dead")

    client = build(Database(url), None, None, "river").test_client()
    shown = [client.get(path).text for path in ("/jobs", f"/jobs/{id}", "/failures")]
    shown += [run("list"), run("show", id), json.dumps([run("list", "--json"), run("show", id, "--json")])]
    for text in shown:
        assert "********" in text
        assert [part for part in ("4111-", "hunter", "tok/9", INSIDE) if part in text] == []
    for secret in SECRETS:
        assert run("list", "--search", secret, "--json") == []
        assert secret in run("show", id, "--reveal")
    for text in ("ORDER-5", "declined"):
        assert [job["id"] for job in run("list", "--search", text, "--json")] == [id]
        assert id in client.get(f"/jobs?search={text}").text


def test_a_job_is_masked_before_any_worker_has_run_and_so_are_its_next_steps(routed, run):
    first = routed(actor_name="first", secret=["card"])(lambda order, card: None)
    second = routed(actor_name="second")(lambda password, result: None)
    pipeline = (first.message(1, CARD) | second.message(PASSWORD)).run()
    job = run("show", pipeline.messages[0].message_id, "--json")

    assert job["args"] == [1, "********"]
    assert job["options"]["pipe_target"]["args"] == ["********"]


def test_declaring_a_secret_masks_the_jobs_that_were_sent_before(routed, broker, database, run):
    id = routed(actor_name="job")(lambda order, card: None).send(1, CARD).message_id
    for secret, card in ((["card"], "********"), ([], CARD)):
        del broker.actors["job"]
        actor(lambda order, card: None, broker=broker, actor_name="job", secret=secret)
        database.retrying(broker.publish)
        assert run("show", id, "--json")["args"] == [1, card]


def test_a_decorator_that_shifts_the_arguments_does_not_expose_one(routed, run):
    def with_session(fn):
        return functools.wraps(fn)(lambda *args: fn("session", *args))

    job = routed(actor_name="job")(with_session(lambda session, password: None))
    assert run("show", job.send(PASSWORD).message_id, "--json")["args"] == ["********"]


@pytest.mark.parametrize(("secret", "fix"), [("card", "a list of names"), (["cards"], "Did you mean 'card'")])
def test_a_slip_in_the_option_is_refused(routed, secret, fix):
    with pytest.raises(OptionError, match=fix):
        routed(actor_name="job", secret=secret)(lambda card: None)


@pytest.mark.parametrize("hook", ["on_failure", "on_retry_exhausted", "on_success"])
def test_a_callback_shows_no_secret_of_the_job_that_it_is_about(
    routed, broker, start_worker, database, run, url, hook
):
    routed(actor_name="last")(lambda message, outcome: None)

    @routed(max_retries=0, on_failure="last")
    def report(message, outcome):
        raise RuntimeError(f"cannot report {outcome} after {message['options'].get('traceback')}")

    @routed(max_retries=1, min_backoff=1, max_backoff=1, secret=["card", "pin"], **{hook: "report"})
    def charge():
        token, card = step.run("token", lambda: "sesame-" + str(5678)), step.run("card", lambda: CARD)
        if hook == "on_success":
            return {"note": f"refused {token} for {card}", "pin": INSIDE}
        raise ValueError(f"refused {token} for {card}")

    subject = charge.send()
    worker = start_worker()
    wait_for_state(database, subject, "done" if hook == "on_success" else "dead")
    wait_until(lambda: run("list", "--kind", "last", "--state", "done", "--json"))
    worker.stop()
    ids = [job["id"] for job in run("list", "--json") if job["kind"] != "charge"]
    client = build(Database(url), None, None, "river").test_client()

    def everything():
        assert [run("list", "--search", secret, "--json") for secret in ("sesame-5", CARD)] == [[], []]
        pages = [client.get(path).text for path in ("/jobs", "/failures", *(f"/jobs/{id}" for id in ids))]
        return json.dumps([pages, run("list", "--json"), [run("show", id, "--json") for id in ids]])

    shown = everything()
    assert not re.search(f"sesame-5|{CARD}|{INSIDE}", shown)
    assert "refused ******** for ********" in shown

    broker.enqueue(subject)  # It starts afresh, without the steps that alone tell what is secret.
    assert not re.search(f"sesame-5|{CARD}|{INSIDE}", everything())
    broker.control.discard(subject)
    assert not re.search(f"sesame-5|{CARD}|{INSIDE}", everything())
    assert "sesame-5678" in run("show", ids[0], "--reveal")


@pytest.mark.parametrize("name", ["idempotency_key", "cache_key"])
def test_an_order_that_is_also_a_key_can_be_found_and_signalled(routed, start_worker, database, run, name):
    charge = routed(actor_name="charge")(lambda order, **more: step.wait_for(f"approval-{order}"))
    id = charge.send_with_options(
        kwargs={"order": "ORD-1", name: "ORD-1"}, idempotency_key="ORD-1"
    ).message_id
    start_worker()
    wait_for_state(database, id, "scheduled")
    assert [job["id"] for job in run("list", "--search", "ORD-1", "--json")] == [id]
    assert ("********" in run("show", id)) == (name == "cache_key")
    assert "approval-ORD-1" in build(database, None, None, "river").test_client().get(f"/jobs/{id}").text
