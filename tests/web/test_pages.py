import html
import re
import threading
import uuid
from datetime import UTC, datetime, timedelta
from urllib.parse import urlencode

import dramatiq
import pytest

from mainline_jobs.testing import open_sandbox
from tests.support import Gate, count_states, state_of, wait_for_state, wait_until

TIMES = ["soon", "\0", "2030-13-01", "0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59", "1e99"]
NUMBERS = ["many", "\0", "-1", "nan", "inf", "1e99", "9" * 5000]


def words(client, path):
    response = client.get(path)
    assert response.status_code == 200, response.text
    return " ".join(html.unescape(re.sub("<[^>]+>", "", response.text)).split())


def forms(client, path):
    """The fields of each form on a page that retries jobs."""
    found = re.findall(r'action="/retry">(.*?)</form>', client.get(path).text, re.DOTALL)
    return [dict(re.findall(r'name="(\w+)" value="(.*?)"', form)) for form in found]


def test_a_stopping_worker_shows_the_threads_that_it_still_holds(site, routed, start_worker, database):
    gate = threading.Event()
    hold = routed(budget=2, actor_name="hold")(lambda: gate.wait())
    worker = start_worker()
    hold.send()
    wait_until(
        worker.consumers["work"].running
    )  # Started, not only claimed, or the drain would hand it back.
    worker.consumers["work"].drain()
    wait_until(lambda: database.query("SELECT stopping FROM dramatiq.worker") == [(True,)])
    page = site.test_client().get("/workers").text
    overview = words(site.test_client(), "/")
    gate.set()

    assert "stopping" in page
    assert "1 of 2" in page
    assert "1 thread in use · hold" in overview
    assert "A worker that is stopping is still running 1 job" in overview


def test_the_overview_counts_threads_past_a_lowered_budget_and_jobs_that_lost_their_worker(
    site, routed, broker, start_worker, database
):
    gate, client = Gate(), site.test_client()
    hold = routed(budget=2, actor_name="hold")(lambda: gate.wait())
    start_worker()
    broker.control.set_budget("work", 6)
    broker.enqueue_many(hold.message() for _ in range(6))
    gate.wait_for_jobs(6)
    broker.control.reset_budget("work")
    wait_until(lambda: "6 of 2 threads" in words(client, "/"))
    assert "it is 4 threads over" in words(client, "/")
    gate.set()
    wait_until(lambda: count_states(database) == {"done": 6})

    database.query("UPDATE dramatiq.queue SET state = 'consumed', claim = 1, worker = 'killed'")
    assert "A worker that has gone left 6 jobs" in words(client, "/")


def test_a_form_that_is_sent_twice_retries_a_job_once(site, routed, start_worker, database):
    message = routed(actor_name="job", max_retries=0)(lambda: 1 / 0).send()
    start_worker()
    wait_for_state(database, message, "dead")
    client = site.test_client()
    [form] = forms(client, f"/jobs/{message.message_id}")
    for notice in ("Retried 1 job", "Nothing was done: the job has changed"):
        assert notice in client.post("/retry", data=form, follow_redirects=True).text
        wait_for_state(database, message, "dead")
    assert database.query("SELECT count(*) FROM dramatiq.attempt") == [(2,)]


def test_failures_are_counted_by_job_and_split_by_message(site, routed, start_worker, database, monkeypatch):
    @routed(max_retries=0)
    def fetch(status):
        raise type("HTTPError", (Exception,), {})(f"status {status}")

    gone, *busy = [fetch.send(status) for status in (410, 503, 503)]
    worker = start_worker()
    wait_until(lambda: count_states(database) == {"dead": 3})
    worker.stop(grace=0)
    database.query("""
        INSERT INTO dramatiq.queue (message_id, queue_name, kind, state, attempt, error_type, message)
        SELECT gen_random_uuid(), 'work', 'storm', 'rejected', 25, 'OSError', '{}'
        FROM generate_series(1, 1000);
        INSERT INTO dramatiq.attempt
            (message_id, claim, attempt, queue_name, kind, ended_at, error_type, error, ending)
        SELECT message_id, n, n, queue_name, kind, now(), error_type, 'full',
            CASE n WHEN 25 THEN 'dead' ELSE 'retry' END
        FROM dramatiq.queue, generate_series(1, 25) AS n WHERE kind = 'storm'
    """)
    client = site.test_client()
    page = words(client, "/failures")
    assert "storm OSError full 25,000 0 1,000" in page
    assert re.search("HTTPError mixed 2 different messages 2 \xd7 status 503 .* 1 \xd7 status 410", page)

    # What the small group does not need goes to the large one.
    monkeypatch.setattr("mainline_jobs.store.reading.failures._SAMPLE", 1003)
    assert "sample" not in words(client, "/failures")
    monkeypatch.setattr("mainline_jobs.store.reading.failures._SAMPLE", 200)
    assert re.search(r"OSError full \(in a sample of \d+\) 25,000 0 1,000", words(client, "/failures"))

    [form] = [form for form in forms(client, "/failures") if form["count"] == "2"]
    client.post("/retry", data=form)
    assert [state_of(database, job) for job in (gone, *busy)] == ["dead", "ready", "ready"]


def test_a_group_is_retried_by_its_exact_type_of_error(site, broker, routed, url, database):
    @routed(max_retries=0)
    def call(error):
        raise type(error, (Exception,), {})("late")

    with open_sandbox(broker, url) as jobs:
        dotted, plain = call.send("Gateway.Timeout"), call.send("Timeout")
        jobs.drain(raise_errors=False)
    client = site.test_client()
    for typed, found in {
        "Gateway.Timeout": dotted,
        "shop.gateway.timeout: late": dotted,
        "socket.Timeout: late": plain,
    }.items():
        listed = re.findall('href="/jobs/(.*?)"', client.get("/jobs?" + urlencode({"error": typed})).text)
        assert listed == [found.message_id], typed
    [form] = [form for form in forms(client, "/failures") if form["error"] == "Gateway.Timeout"]
    client.post("/retry", data=form)
    assert [state_of(database, job) for job in (dotted, plain)] == ["ready", "dead"]


def test_jobs_that_pass_their_backoff_in_a_pause_are_still_failing(site, broker, routed, url):
    with open_sandbox(broker, url) as jobs:
        routed(actor_name="call")(lambda: 1 / 0).send()
        jobs.drain(raise_errors=False)
        broker.control.pause(kind="call")
        jobs.drain(ahead=timedelta(days=1))
    page = words(site.test_client(), "/failures")
    assert re.search("call kind paused ZeroDivisionError division by zero 1 1 ready", page)
    assert "moved on" not in page


@pytest.mark.parametrize("catch_up", ["latest", "all", "none"])
def test_a_paused_schedule_shows_when_it_last_ran_and_leads_to_that_job(site, broker, routed, url, catch_up):
    digest = routed(actor_name="digest")(lambda: None)
    with open_sandbox(broker, url) as jobs:
        jobs.now = datetime(2030, 1, 1, tzinfo=UTC)
        broker.schedules.set(
            "daily", digest.message(), cron="0 8 * * *", timezone="Asia/Tokyo", catch_up=catch_up
        )
        [run] = jobs.drain(ahead=timedelta(days=1))
        broker.control.pause(kind="digest")
        jobs.drain(ahead=timedelta(days=3))
    client = site.test_client()
    assert re.search("Wed 2030-01-02 08:00 JST done .* kind paused", words(client, "/schedules"))
    assert re.findall('href="/jobs/(.*?)"', client.get("/schedules").text) == [run.id]


def test_a_filter_finds_what_was_meant_and_keeps_apart_names_that_both_exist(site, broker, routed):
    job = routed(actor_name="job")(lambda town: None)
    ids = {
        name: job.send_with_options(args=[name], tenant=name).message_id
        for name in ("Öresund AB", "x", "x ", "X")
    }
    broker.schedules.set("ferry-Öresund", job.message("here"), every=timedelta(days=1))
    client = site.test_client()

    def found(**fields):
        return re.findall('href="/jobs/(.*?)"', client.get("/jobs?" + urlencode(fields)).text)

    for typed in ("Öresund AB ", "\xa0öresund\xa0ab", "O\u0308resund AB\u200b"):
        assert found(tenant=typed, kind="Job ") == [ids["Öresund AB"]], typed
    assert found(search="öresund\xa0ab\xa0") == [ids["Öresund AB"]]
    assert [found(tenant=name) for name in ("x", "x ", "X")] == [[ids["x"]], [ids["x "]], [ids["X"]]]
    assert "ferry-Öresund" in words(client, "/schedules?" + urlencode({"search": "öresund ", "kind": "job "}))
    assert client.get(f"/jobs?search=+{ids['x'].upper()}").location == f"/jobs/{ids['x']}"


def test_a_blocked_job_leads_to_its_dead_ancestor_however_far_back(site, routed, start_worker, database):
    job = routed(actor_name="job", max_retries=0)(lambda: 1 / 0)
    root = last = job.send()
    for _ in range(30):
        last = job.send_with_options(after=[last])
    start_worker()
    wait_for_state(database, root, "dead")
    page = site.test_client().get(f"/jobs/{last.message_id}").text

    assert f"further back, job {root.message_id} is dead" in page
    assert f"mainline-jobs retry {root.message_id}" in page
    assert f'href="/jobs/{root.message_id}">See the dead job' in page


def test_a_scheduled_row_says_when_it_is_due(site, routed):
    routed(actor_name="job")(lambda: None).send_with_options(delay=timedelta(hours=3))
    assert "scheduled due in 3 h" in words(site.test_client(), "/jobs")


def test_a_budget_that_the_dramatiq_command_cannot_apply_is_not_confirmed(
    site, routed, broker, start_either_worker, database
):
    routed(actor_name="job")(lambda: None)
    limited = isinstance(start_either_worker(), dramatiq.Worker)
    wait_until(lambda: database.query("SELECT 1 FROM dramatiq.worker"))
    client = site.test_client()
    client.get("/")
    form = {"csrf_token": client.get_cookie("mainline_csrf").value, "queue": "work"}

    page = client.post("/budget", data=form | {"threads": 6}, follow_redirects=True).text
    assert ("work has a budget of 6" in page) != limited
    assert ("but 1 worker cannot go above 2" in page) == limited
    assert ("1 worker cannot go above 2" in words(client, "/")) == limited
    lower = form | {"threads": "1.0", "shown": 6}
    assert "has a budget of 1" in client.post("/budget", data=lower, follow_redirects=True).text


def test_schedules_give_the_clock_time_the_exact_period_and_a_paused_queue(
    site, routed, broker, start_worker, database
):
    routed(actor_name="digest", cron="30 8 * * 1", timezone="Asia/Tokyo")(lambda: None)
    routed(actor_name="sweep", every=timedelta(hours=10, minutes=30))(lambda: None)
    start_worker()
    wait_until(lambda: len(database.query("SELECT 1 FROM dramatiq.schedule")) == 2)
    page = words(site.test_client(), "/schedules")
    assert "paused" not in page
    assert re.search(r"Mon [-\d]+ 08:30 JST in ", page)
    broker.control.pause("work")
    assert "every 10 h 30 min catch-up latest not yet queue paused" in words(site.test_client(), "/schedules")


def test_the_schedules_page_finds_stored_schedules_and_shows_no_arguments(site, broker, routed):
    digest = routed(actor_name="digest")(lambda card: None)
    for n in range(60):
        message = digest.message_with_options(args=("4242",), tenant=f"t{n}")
        broker.schedules.set(f"<b>weekly-{n:02}", message, cron="0 8 * * 1", timezone="Asia/Tokyo")
    broker.control.pause(tenant="t7")
    client = site.test_client()
    first, second = words(client, "/schedules"), words(client, "/schedules?page=2")
    assert (first.count("<b>weekly"), second.count("<b>weekly")) == (50, 10)
    assert "4242" not in first
    assert re.search("for t7 .* tenant paused", words(client, "/schedules?tenant=t7"))
    assert words(client, "/schedules?search=WEEKLY-1").count("<b>weekly") == 10
    assert "No schedules match" in words(client, "/schedules?only=failing")
    assert client.get("/schedules?search=%00").status_code == 400


@pytest.mark.parametrize(
    ("address", "name", "values"),
    [
        (f"/jobs?id={uuid.uuid4()}&", "before", TIMES),
        (f"/jobs?id={uuid.uuid4()}&search=x&", "after", TIMES),
        ("/jobs?", "before", ["2030-01-01"]),
        ("/jobs?", "id", [uuid.uuid4()]),
        (f"/jobs?id={uuid.uuid4()}&before=2030-01-01&", "after", ["2030-01-01"]),
        ("/jobs?before=2030-01-01&", "id", ["x", "\0"]),
        ("/jobs?", "state", ["x", "\0"]),
        ("/jobs?", "search", ["x" * 500, "\0x"]),
        ("/timeline?", "span", NUMBERS),
        ("/timeline?", "until", NUMBERS),
        ("/schedules?", "page", NUMBERS),
        ("/schedules?", "only", ["x", "\0"]),
    ],
    ids=lambda value: value[:7] if isinstance(value, str) else "",
)
def test_an_unusable_value_in_an_address_is_refused_by_name(site, broker, address, name, values):
    for value in values:
        answer = site.test_client().get(address + urlencode({name: value}))
        assert answer.status_code == 400, value
        assert name in answer.text.partition('id="problem">')[2].partition("</p>")[0].lower()


def test_a_time_in_an_address_may_be_in_any_zone(site, routed):
    id = routed(actor_name="job")(lambda: None).send().message_id
    for time in ("8000-01-01T00:00:00+23:59", "8000-01-01", "8000-01-01T00:00:00-00:00:01.5"):
        assert id in site.test_client().get("/jobs?" + urlencode({"before": time, "id": uuid.uuid4()})).text


def test_the_overview_has_each_named_limits_use_and_its_pause(site, broker, database, routed, start_worker):
    broker.registry.add_limit("api", rate=(100, timedelta(hours=1)), concurrency=3)
    call = routed(actor_name="call", limit="api")(lambda: None)
    start_worker()
    wait_for_state(database, call.send_with_options(cost=70), "done")
    waiting = call.send_with_options(cost=40)
    client = site.test_client()
    wait_until(lambda: "this job costs 40" in words(client, f"/jobs/{waiting.message_id}"))
    broker.control.pause(limit="api", until=timedelta(hours=1))
    assert re.search(r"api paused.* call 70 of 100 .* 0 of 3 1 ", words(client, "/"))
