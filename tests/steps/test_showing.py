import html
import json
import re
import shlex
from datetime import timedelta

import pytest
from click.testing import CliRunner

from mainline_jobs import Snooze, current_job, step
from mainline_jobs.cli import main
from mainline_jobs.web.app import build
from tests.support import wait_for_state


@pytest.fixture
def command(url):
    return lambda *words: CliRunner().invoke(main, words, env={"DATABASE_URL": url}, catch_exceptions=False)


@pytest.fixture
def order(routed, jobs, ran):
    @routed("labels")
    def label():
        pass

    @routed(secret=["card"])
    def fulfil(card):
        step.run("charge", lambda: {"id": "<b>ch_1</b>", "with": card, "api_key": "key-1234"})
        step.run("token", lambda: "token-5678")
        current_job().progress(1, 3, f"charged {card} with token-5678")
        step.sleep("cool-off", timedelta(hours=1))
        ran.append(step.wait_for("approval", timeout=timedelta(days=3)))
        step.call("labels", [label.message(), label.message()])

    message = fulfil.send("4242-4242")
    jobs.drain()
    return message.message_id


def test_why_names_the_step_and_what_it_waits_for(command, jobs, order, ran):
    assert re.search(r"sleeping in step 'cool-off', and wakes in (59|60) min", command("why", order).output)
    jobs.drain(ahead=timedelta(hours=1))
    answer = command("why", order).output
    assert "waiting in step 'approval' for that signal, and times out in" in answer
    assert f"mainline-jobs signal {order} approval" in answer
    assert "not JSON" in command("signal", order, "approval", "yes").output
    assert "something else: waiting in step 'approval'" in command("signal", order, "aproval").output
    answer = command("why", order).output
    assert "has come" not in answer
    assert "no step has taken its signal 'aproval'" in answer
    assert command("signal", order, "approval", "-1").output == "Sent 'approval'.\n"
    answer = command("why", order).output
    assert "a signal that it waits for has come" in answer
    assert "mainline-jobs signal" not in answer
    jobs.drain("fulfil")
    assert ran == [-1]
    assert "waiting in step 'labels' for 2 jobs that it called: 2 ready" in command("why", order).output
    shown = command("show", order).output
    assert (shown.count("\nChild "), shown.count("\nParent ")) == (2, 0)
    jobs.drain()
    assert "is done" in command("signal", order, "approval").output


def test_the_jobs_that_wait_for_a_signal_are_listed_as_such_and_can_be_found(command, database, jobs, order):
    assert json.loads(command("list", "--search", "approval", "--json").output) == []
    jobs.drain(ahead=timedelta(hours=1))
    [found] = json.loads(command("list", "--search", "approval", "--json").output)
    assert (found["id"], found["signal"]) == (order, "approval")
    assert "'approval'" in command("list").output
    assert "waits for signal approval" in build(database, None, None, "river").test_client().get("/jobs").text


@pytest.mark.parametrize("retries", [0, 1])
def test_why_names_a_callers_dead_child_and_its_fix_works(command, routed, jobs, ran, retries):
    @routed("labels", max_retries=0)
    def label(n):
        assert n or ran
        return n

    @routed(max_retries=retries)
    def fulfil():
        ran.append(step.call("labels", [label.message(1), label.message(0)]))

    caller = fulfil.send().message_id
    jobs.drain(raise_errors=False)
    why = json.loads(command("why", caller, "--json").output)
    child = jobs.assert_sent(label, 0).id
    assert f"of the jobs that it called, label {child} is dead" in why["text"]
    ran.append("mended")
    command(*shlex.split(why["fix"].split("`")[1])[1:])
    jobs.drain()
    assert ran == ["mended", [1, 0]]


def test_a_job_that_took_a_bad_payload_goes_on_once_its_code_waits_again(broker, routed, jobs, ran):
    deployed = []

    @routed(max_retries=1)
    def fulfil():
        answer = step.wait_for("approval")
        while deployed and answer is None:
            answer = step.wait_for("approval")
        ran.append(answer["ok"])

    broker.signal(message := fulfil.send(), "approval")
    jobs.drain(raise_errors=False)
    broker.signal(message, "approval", {"ok": True})
    deployed.append(True)
    jobs.drain(ahead=timedelta(hours=1))
    assert ran == [True]


def test_steps_are_listed_with_their_secrets_masked(command, database, order):
    page = build(database, None, None, "river").test_client().get(f"/jobs/{order}").text
    assert "&lt;b&gt;ch_1" in page
    for shown in (page, command("show", order).output, command("show", order, "--json").output):
        assert "cool-off" in shown
        assert "ch_1" in shown
        assert not re.search("4242-4242|key-1234|token-5678", shown)
    course = json.loads(command("show", order, "--json", "--reveal").output)["course"]
    assert [(one["name"], one["state"]) for one in course["steps"]] == [
        ("charge", "done"),
        ("token", "done"),
        ("cool-off", "waiting"),
    ]
    assert course["steps"][1]["value"]["value"] == "token-5678"


def test_the_page_sends_a_signal_once_however_often_its_form_is_sent(database, jobs, order, ran):
    jobs.drain(ahead=timedelta(hours=1))
    client = build(database, None, None, "river").test_client()
    form = client.get(f"/jobs/{order}").text.partition('action="/signal"')[2].partition("</form>")[0]
    fields = dict(re.findall(r'name="(\w+)" value="([^"]*)"', form))
    for payload in ("not json", '{"ok": true}', '{"ok": true}'):
        assert client.post("/signal", data=fields | {"payload": payload}).status_code == 303
    assert database.query("SELECT name FROM dramatiq.signal") == [("approval",)]
    jobs.drain("fulfil")
    assert ran == [{"ok": True}]


def test_one_sight_of_a_job_sends_one_signal_whatever_is_typed_next(database, order):
    client = build(database, None, None, "river").test_client()
    form = client.get(f"/jobs/{order}").text.partition('action="/signal"')[2].partition("</form>")[0]
    fields = dict(re.findall(r'name="(\w+)" value="([^"]*)"', form))
    for name, payload in (("a", "1"), ("a", "2"), ("b", "2"), ("b", "2")):
        client.post("/signal", data=fields | {"name": name, "payload": payload})
    assert database.query("SELECT name, payload FROM dramatiq.signal") == [("a", 1)]


@pytest.mark.parametrize("later_steps", [0, 1001])
def test_a_secret_from_a_step_is_masked_wherever_an_error_quotes_it(
    routed, command, database, start_worker, later_steps
):
    @routed(min_backoff=timedelta(hours=1), max_backoff=timedelta(hours=1))
    def fetch():
        token = step.run("token", lambda: "sesame-" + str(5678))
        raise ValueError(f"refused {token}")

    id = fetch.send().message_id
    start_worker()
    wait_for_state(database, id, "retrying")
    database.query(
        "INSERT INTO dramatiq.step (job, sort, name, occurrence, claim, started_at, ending, value) "
        "SELECT %s, 'run', 'row', n, 1, now(), 'done', '1' FROM generate_series(1, %s) AS n",
        [id, later_steps],
    )
    client = build(database, None, None, "river").test_client()
    whole = [client.get(f"/jobs/{id}").text, command("show", id).output, command("show", id, "--json").output]
    lists = [client.get("/jobs").text, client.get("/failures").text, command("list", "--json").output]
    assert not any("sesame-5678" in shown for shown in whole + lists)
    assert all("refused ********" in shown for shown in whole + ([] if later_steps else lists))
    assert id not in command("list", "--search", "sesame-5").output
    assert (id in command("list", "--search", "refused").output) == (not later_steps)
    assert "refused sesame-5678" in command("show", id, "--reveal").output


def test_a_wait_with_no_timeout_is_not_said_to_be_due(routed, command, database, start_worker):
    message = routed(actor_name="job")(lambda: step.wait_for("go")).send()
    start_worker()
    wait_for_state(database, message, "scheduled")
    client = build(database, None, None, "river").test_client()
    pages = [client.get(path).text for path in ("/", "/jobs")]
    for shown in (*pages, command("list").output, command("why", "work").output):
        assert re.search("(waits|waiting) for (a )?signal", shown)
        assert not re.search(r"36,\d{3} days", shown)


def test_a_name_stays_text_in_the_command_that_a_page_offers(routed, command, database, start_worker):
    tenant = "it's `b` \x1b[2J"
    assert "it's `b` \\x1b[2J" in command("pause", "--tenant", tenant).output
    message = routed(actor_name="job")(lambda: None).send_with_options(tenant=tenant)
    start_worker()
    page = build(database, None, None, "river").test_client().get(f"/jobs/{message.message_id}").text
    [offered] = re.findall("<code>(.*?)</code>", page)
    assert shlex.split(html.unescape(offered))[1:] == ["resume", "--tenant", "it's `b` \\x1b[2J"]


def test_a_wait_in_a_step_is_told_from_a_snooze(routed, command, database, start_worker):
    snoozes = []

    @routed()
    def job():
        step.sleep("nap", timedelta(milliseconds=200))
        if not snoozes:
            snoozes.append(1)
            raise Snooze(timedelta(milliseconds=1))

    id = job.send().message_id
    start_worker()
    wait_for_state(database, id, "done")
    attempts = json.loads(command("show", id, "--json").output)["attempts"]
    assert [one["ending"] for one in attempts] == ["suspended", "snoozed", "done"]
    page = build(database, None, None, "river").test_client().get(f"/jobs/{id}").text
    for shown in page, command("show", id).output:
        assert shown.count("suspended in a step") == 1


def test_why_says_when_only_an_older_release_serves_a_job_that_must_compensate(
    command, broker, database, jobs, order
):
    database.query(
        "INSERT INTO dramatiq.worker (id, queue_name, host, pid, budget, routes) "
        "SELECT 'old', queue, 'host', 1, 1, jsonb_build_object(kind, queue) FROM dramatiq.job WHERE id = %s",
        [order],
    )
    broker.control.cancel(order)
    assert "are of an older release" in command("why", order).output
