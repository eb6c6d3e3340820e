import functools
import json

import pytest

from mainline_jobs import OptionError, actor
from mainline_jobs.secret import looks_secret
from mainline_jobs.store import Database
from mainline_jobs.web.app import build
from tests.support import wait_for_state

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
