"""The dashboard in Chromium."""

import re
import socket
import threading
import time
from datetime import timedelta

import dramatiq
import fastapi
import pytest
import uvicorn
from a2wsgi import WSGIMiddleware
from flask import Flask, redirect
from playwright.sync_api import expect
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.wrappers import Response

from mainline_jobs import step
from mainline_jobs.web import dashboard
from tests.faults.support import Proxy
from tests.insight.blame.past import Past
from tests.support import count_states, state_of, wait_for_state, wait_until
from tests.web.browsing import follow, open_without_refreshes, press, refresh

PAGES = ("/", "/timeline", "/jobs", "/failures", "/workers", "/schedules")
HOSTILE = "\"'></title></pre><img id=planted src=x><script>document.title='planted'</script>{{7*7}}"


@pytest.fixture
def divide(routed, start_worker, database):
    """An actor with a worker. It dies when given 0 or a string."""
    divide = routed(actor_name="divide", max_retries=0)(lambda by: 1 / by)
    start_worker()
    wait_until(lambda: database.query("SELECT 1 FROM dramatiq.route"))
    return divide


def tab_to(page, target):
    for _ in range(60):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return
    pytest.fail(f"Tab never reached {target}")


def test_every_page_of_an_empty_database_says_what_will_appear(page):
    for path in PAGES:
        assert page.goto(path).ok
        expect(page.locator(".empty p").first).to_be_visible()


def test_a_queue_is_paused_and_given_a_budget_by_keyboard_alone(divide, database, page):
    page.goto("/")
    page.keyboard.press("Tab")
    expect(page.get_by_role("link", name="Skip to content")).to_be_in_viewport()
    tab_to(page, page.get_by_label("Pause: work"))
    for key in ("Enter", "Tab", "Tab"):
        page.keyboard.press(key)
    with page.expect_navigation():
        page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("Paused work")
    assert database.query("SELECT scope, name FROM dramatiq.paused") == [("queue", "work")]

    tab_to(page, page.get_by_label("Budget: work"))
    for key in ("Enter", "Tab", "Escape"):
        page.keyboard.press(key)
    expect(page.get_by_label("Budget: work")).to_be_focused()
    with page.expect_navigation():
        for key in ("Enter", "Tab", "5", "Enter"):
            page.keyboard.press(key)
    expect(page.get_by_role("article", name="work")).to_contain_text("0 of 5 threads")

    press(page, "Budget: work", answer="Reset to 2")
    expect(page.get_by_role("article", name="work")).to_contain_text("0 of 2 threads")
    assert press(page, "Resume: work") == "Resumed work."
    assert database.query("SELECT 1 FROM dramatiq.paused") == []


def test_the_overview_keeps_up_without_losing_the_focus(divide, broker, page):
    broker.control.pause("work")
    page.goto("/")
    resume = page.get_by_label("Resume: work")
    resume.focus()
    divide.send(1)

    expect(page.get_by_role("article", name="work")).to_contain_text("1 job ready")
    expect(resume).to_be_focused()
    page.context.set_offline(True)
    expect(page.get_by_role("button", name="Out of date")).to_be_visible()


def test_a_job_is_found_explained_cancelled_and_retried(divide, database, page):
    message = divide.send_with_options(args=(1,), delay=timedelta(hours=1))
    page.goto("/jobs")
    page.get_by_label("Job id").fill(message.message_id)
    with page.expect_navigation():
        page.keyboard.press("Enter")
    expect(page.get_by_role("region", name="Why")).to_contain_text("Scheduled to run in")

    follow(page.get_by_role("button", name="Cancel"))
    expect(page.get_by_role("status")).to_have_text("Cancelled 1 job.")
    assert state_of(database, message) == "cancelled"
    follow(page.get_by_role("button", name="Retry"))
    expect(page.get_by_role("region", name="Why")).to_contain_text("Scheduled to run in")
    follow(page.get_by_role("button", name="Run now"))
    expect(page.get_by_role("region", name="Why")).to_contain_text("it waited")
    wait_for_state(database, message, "done")


def test_retrying_a_group_of_failures_leaves_the_others_dead(divide, broker, database, page):
    zeros, word = [divide.send(0), divide.send(0)], divide.send("x")
    wait_until(lambda: count_states(database) == {"dead": 3})
    broker.control.pause("work")
    page.goto("/failures")
    group = page.get_by_role("row").filter(has_text="ZeroDivisionError")
    group.get_by_text("Retry dead").click()
    follow(group.get_by_role("button", name="Yes, retry them"))

    expect(page.get_by_role("status")).to_have_text("Retried 2 jobs.")
    assert [state_of(database, job) for job in (*zeros, word)] == ["ready", "ready", "dead"]


def test_pages_of_jobs_neither_repeat_nor_skip_and_cancel_all_reaches_them_all(
    routed, broker, database, page
):
    job = routed(actor_name="job")(lambda n: None)
    routed("other", actor_name="bystander")(lambda: None).send()
    broker.enqueue_many(job.message(n) for n in range(70))
    page.goto("/jobs?queue=work&state=ready")
    seen = page.locator("td .mono").all_inner_texts()
    follow(page.get_by_role("link", name="Older jobs"))
    assert sorted(map(int, seen + page.locator("td .mono").all_inner_texts())) == list(range(70))

    page.get_by_text("Cancel all").click()
    follow(page.get_by_role("button", name="Yes, cancel them"))
    expect(page.get_by_role("status")).to_have_text("Cancelled 70 jobs.")
    assert count_states(database) == {"cancelled": 70, "ready": 1}


def test_cancel_all_asks_about_the_filter_that_it_will_apply(routed, broker, database, page):
    for kind, count in (("keep", 2), ("drop", 3)):
        job = routed(actor_name=kind)(lambda: None)
        broker.enqueue_many(job.message() for _ in range(count))
    broker.database.retrying(broker.publish)
    kind, question = page.get_by_role("combobox", name="Kind"), page.locator(".menu[open] p")
    page.goto("/jobs?state=ready")
    kind.select_option("drop")
    page.get_by_text("Cancel all").click()
    expect(question).to_have_text("Cancel 5 ready jobs of every kind in every queue for every tenant?")
    expect(kind).to_have_value("")

    kind.select_option("drop")
    follow(page.get_by_role("button", name="Filter"))
    page.go_back()
    expect(kind).to_have_value("")
    page.go_forward()
    job.send()  # It was not among those shown.
    page.get_by_text("Cancel all").click()
    expect(question).to_have_text("Cancel 3 ready jobs of kind drop for every tenant?")
    follow(page.get_by_role("button", name="Yes, cancel them"))
    expect(page.get_by_role("status")).to_have_text("Cancelled 3 jobs.")
    assert count_states(database) == {"cancelled": 3, "ready": 3}


def test_a_banner_that_comes_or_goes_does_not_move_the_button_under_the_pointer(
    routed, broker, database, page
):
    for name in "abc":
        routed(name, actor_name=name)(lambda: None)
    broker.database.retrying(broker.publish)
    broker.control.pause(kind="a")
    page.goto("/")
    button = page.get_by_label("Pause: b", exact=True)
    button.hover()
    box = button.bounding_box()
    for change, kinds, banners in ((broker.control.resume, "a", 0), (broker.control.pause, "ac", 2)):
        for kind in kinds:
            change(kind=kind)
        refresh(page)
        expect(page.locator("main .alert")).to_have_count(banners)
        assert button.bounding_box() == pytest.approx(box, abs=1)

    page.mouse.down()
    page.mouse.up()
    follow(page.get_by_role("button", name="Yes, pause it"))
    expect(page.get_by_role("status")).to_contain_text("Paused b")
    assert database.query("SELECT name FROM dramatiq.paused WHERE scope = 'queue'") == [("b",)]
    page.clock.fast_forward(8000)
    expect(page.get_by_role("status")).to_have_count(0)


def test_an_action_applies_once_and_only_to_the_state_that_was_shown(divide, broker, database, page):
    message = divide.send_with_options(args=(0,), delay=timedelta(hours=1))
    open_without_refreshes(page, f"/jobs/{message.message_id}")
    broker.control.cancel(message)
    follow(page.get_by_role("button", name="Run now"))
    expect(page.get_by_role("status")).to_contain_text(
        "has changed since that page was shown, and is now cancelled"
    )
    assert state_of(database, message) == "cancelled"

    follow(page.get_by_role("button", name="Retry"), click_count=2, delay=40)
    expect(page.get_by_role("status")).to_have_text("Retried 1 job.")
    assert state_of(database, message) == "scheduled"  # The second click did not run it now.
    follow(page.get_by_role("button", name="Run now"), click_count=2, delay=40)
    wait_for_state(database, message, "dead")
    assert database.query("SELECT count(*) FROM dramatiq.attempt") == [(1,)]


def test_a_page_says_when_it_is_held_or_out_of_date_and_recovers(routed, url, serve, page):
    routed(actor_name="job")(lambda: None).send()
    with Proxy(url) as proxy:
        base = serve(dashboard(proxy.url, authorize=lambda request: True))
        page.goto(base)
        page.get_by_role("heading", name="Overview").select_text()
        expect(page.locator("#live")).to_have_text("Held: text is selected")

        proxy.refusing = True
        refresh(page)
        expect(page.locator("#live")).to_have_text("Out of date")
        expect(page.get_by_role("alert")).to_contain_text(re.compile("as it was at .* UTC. The database"))
        assert page.goto(f"{base}/jobs").status == 503
        proxy.refusing = False
        refresh(page)
        expect(page.get_by_role("heading", name="Jobs")).to_be_visible()


def test_a_finger_zooms_the_timeline_and_zooming_out_stops_at_the_present(divide, database, page):
    wait_for_state(database, divide.send(1), "done")
    page.goto("/timeline?span=60")
    address = page.get_by_role("link", name="Zoom out").get_attribute("href")
    assert float(address.partition("until=")[2]) <= time.time()

    box, screen = page.locator(".plot").bounding_box(), page.context.new_cdp_session(page)
    for event, share in (("touchStart", 0.25), ("touchMove", 0.5), ("touchMove", 0.75), ("touchEnd", None)):
        points = [{"x": box["x"] + box["width"] * share, "y": box["y"] + 40}] if share else []
        screen.send("Input.dispatchTouchEvent", {"type": event, "touchPoints": points})
    expect(page).to_have_url(re.compile(r"span=(29\.9|30\.0)\d+&until="))


def test_the_workflow_graph_leads_to_parents_and_shows_steps_not_yet_sent(divide, database, page):
    root = divide.send(0)
    middle = divide.send_with_options(args=(1,), after=[root])
    last = divide.message_with_options(args=(1,), after=[root, middle])
    (last | divide.message()).run()
    wait_for_state(database, root, "dead")
    page.goto(f"/jobs/{last.message_id}")

    assert page.locator(".node .state").all_text_contents() == ["dead", "blocked", "blocked", "not sent yet"]
    expect(page.locator(".arrow")).to_have_count(3)
    follow(page.locator(".node.dead"))
    expect(page.locator(".attempt")).to_contain_text("ZeroDivisionError")


def test_starvation_is_named_on_the_overview_and_the_timeline(database, page):
    past = Past(database)
    past.enter(0, "w", 1, ["scan", "cron"])
    past.job("scan", 0, 0, 30)
    past.job("cron", 1, 30, 31)
    page.goto("/")
    expect(page.locator(".alert")).to_contain_text(re.compile("cron waited .* held by scan"))

    follow(page.get_by_role("link", name="Timeline", exact=True))
    expect(page.locator("figcaption")).to_contain_text(re.compile(r"held by scan \(.*That starved cron"))
    box = page.locator(".plot").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.25, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.75, box["y"] + 50)
    page.mouse.up()
    expect(page).to_have_url(re.compile(r"span=[\d.]+&until=[\d.]+"))


def test_hostile_text_stays_text_and_fits_a_phone(routed, start_worker, database, page):
    @routed(max_retries=0, every=timedelta(days=1))
    def echo(words=""):
        raise type(HOSTILE, (Exception,), {})(words)

    start_worker()
    failed = echo.send_with_options(args=(HOSTILE + "\0\ud800" + "x" * 300,), concurrency_key=HOSTILE)
    wait_for_state(database, failed, "dead")
    stock = dramatiq.Message(HOSTILE[:40], HOSTILE, (HOSTILE,), {}, {})
    database.query(
        "INSERT INTO dramatiq.queue (message_id, queue_name, message) VALUES (%s, %s, %s)",
        (stock.message_id, stock.queue_name, stock.encode().decode()),
    )

    page.set_viewport_size({"width": 360, "height": 700})
    for path in (*PAGES, f"/jobs/{failed.message_id}", f"/jobs/{stock.message_id}"):
        assert page.goto(path).ok
        assert page.locator("#planted, body script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path
        if path not in ("/timeline", "/workers", "/schedules"):
            expect(page.get_by_role("main")).to_contain_text("<img id=planted src=x>")


CUT_OFF = """() => {
    const isCut = (one) => {
        const box = one.getBoundingClientRect();
        const hidden = getComputedStyle(one).overflowX !== "visible" && one.scrollWidth > one.clientWidth + 1;
        return box.width && (box.left < 0 || box.right > innerWidth || hidden);
    };
    for (const menu of document.querySelectorAll(".menu")) menu.open = true;
    const parts = [...document.querySelectorAll("nav, table, p, form, .button")];
    return parts.filter(isCut).map((one) => one.outerHTML);
}"""


def test_long_names_cut_nothing_off_and_every_paused_tenant_is_named(
    routed, broker, start_worker, database, page
):
    gate, tenants = threading.Event(), [f"{number}-{'Öresundsbro' * 6}" for number in range(8)]
    hold = routed("queue_" * 7, actor_name="hold_" * 10)(lambda: gate.wait())
    ask = routed(actor_name="ask")(lambda: step.wait_for("approval_" * 8))
    start_worker()
    id = ask.send().message_id
    wait_for_state(database, id, "scheduled")
    wait_for_state(database, hold.send_with_options(tenant=tenants[0]), "running")
    for tenant in tenants[1:]:
        broker.control.pause(tenant=tenant, until=timedelta(hours=1))
    message, zone = hold.message_with_options(tenant=tenants[0]), "America/Argentina/Buenos_Aires"
    broker.schedules.set(tenants[0], message, cron="0 2 1 1 *", timezone=zone)
    try:
        for path in ("/schedules", "/jobs", f"/jobs?state=running&tenant={tenants[0]}", f"/jobs/{id}", "/"):
            page.goto(path)
            for width in (390, 900, 1280):
                page.set_viewport_size({"width": width, "height": 700})
                assert page.evaluate(CUT_OFF) == [], (path, width)
        expect(page.get_by_role("list", name="Pauses").get_by_role("link")).to_have_text(tenants[:0:-1])
    finally:
        gate.set()


def test_it_follows_the_systems_dark_mode(page):
    page.goto("/")
    brightness = {}
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        brightness[scheme] = int(re.search(r"\d+", colour)[0])
    assert brightness["dark"] < 50 < 200 < brightness["light"]


def test_another_site_cannot_make_a_change_even_with_a_planted_token(divide, database, serve, base, page):
    form = f"""<form method=post action="{base}/pause">
        <input name=queue value=work><input name=csrf_token value=planted><button>Go</button></form>"""
    page.goto(serve(Response(form, headers={"Set-Cookie": "mainline_csrf=planted"}, mimetype="text/html")))
    follow(page.get_by_role("button"))

    expect(page.get_by_role("heading")).to_have_text("Nothing was done")
    assert database.query("SELECT 1 FROM dramatiq.paused") == []


def test_another_name_for_this_machine_is_refused(base, page):
    assert page.goto(base.replace("127.0.0.1", "rebound.test")).status == 403
    assert page.goto(base.replace("127.0.0.1", "localhost")).ok


def test_it_works_mounted_under_a_path_behind_its_password(divide, url, serve, browser):
    host = serve(DispatcherMiddleware(Flask("shop"), {"/admin/jobs": dashboard(url, password="sésame")}))
    with browser.new_context(http_credentials={"username": "anyone", "password": "sésame"}) as context:
        page = context.new_page()
        page.goto(f"{host}/admin/jobs/")
        expect(page.get_by_role("button", name="Live")).to_be_visible()

        assert "Paused work" in press(page, "Pause: work")
        assert page.url == f"{host}/admin/jobs/"


def test_it_works_mounted_in_fastapi_behind_the_hosts_log_in(routed, url, page):
    routed(actor_name="job")(lambda: None).send()
    shop, sessions = fastapi.FastAPI(), set()

    @shop.middleware("http")
    async def identify(request, proceed):
        request.state.is_staff = request.cookies.get("session") in sessions
        return await proceed(request)

    @shop.get("/login")
    def log_in():
        response = fastapi.responses.HTMLResponse("<main>Welcome</main>")
        sessions.add("one")
        response.set_cookie("session", "one")
        return response

    def staff_only(request):
        return request.environ["asgi.scope"]["state"]["is_staff"] or redirect("/login")

    shop.mount("/admin/jobs", WSGIMiddleware(dashboard(url, authorize=staff_only)))
    server = uvicorn.Server(uvicorn.Config(shop, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        serving.start()
        host = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            page.goto(f"{host}/admin/jobs")
            assert page.url == f"{host}/login"
            page.goto(f"{host}/admin/jobs")
            assert "Paused work" in press(page, "Pause: work")
            assert page.url == f"{host}/admin/jobs/"
            links = page.locator("[href], [src], [action]").evaluate_all(
                "all => all.map(one => one.href ?? one.src ?? one.action)"
            )
            assert [link for link in links if not link.startswith(page.url)] == []

            sessions.clear()
            # The first request that it sees may be another, or may have left before the session ended.
            wait_until(lambda: refresh(page) or page.get_by_role("alert").is_visible())
            expect(page.get_by_role("alert")).to_contain_text("Reload it to log in again")
            expect(page.get_by_role("heading", name="Overview")).to_be_visible()
        finally:
            server.should_exit = True
            serving.join()


def test_a_tenant_is_found_paused_and_cancelled_alone(routed, database, page):
    job = routed(actor_name="job")(lambda: None)
    for tenant in (HOSTILE, HOSTILE, "other"):
        job.send_with_options(tenant=tenant)
    page.goto("/jobs?state=ready")
    follow(page.locator("td.tenant a").last)
    expect(page.get_by_label("Tenant", exact=True)).to_have_value(HOSTILE)
    press(page, f"Pause tenant: {HOSTILE}")
    expect(page.get_by_text("Resume tenant…")).to_be_visible()
    page.get_by_text("Cancel all").click()
    expect(page.locator(".menu[open] p")).to_contain_text(f"in every queue for tenant {HOSTILE}?")
    follow(page.get_by_role("button", name="Yes, cancel them"))
    expect(page.get_by_role("status")).to_have_text("Cancelled 2 jobs.")
    assert database.query("SELECT tenant FROM dramatiq.job WHERE state = 'ready'") == [("other",)]

    page.goto("/")
    assert press(page, f"Resume tenant: {HOSTILE}") == f"Resumed tenant {HOSTILE}."
    assert database.query("SELECT 1 FROM dramatiq.paused") == []


def test_a_payload_that_is_not_json_stays_in_its_field_to_be_corrected(routed, start_worker, database, page):
    answers = []
    ask = routed(actor_name="ask")(lambda: answers.append(step.wait_for("approval")))
    start_worker()
    id = ask.send().message_id
    wait_until(lambda: database.query("SELECT 1 FROM dramatiq.queue WHERE hold IS NOT NULL"))
    page.goto(f"/jobs/{id}")
    page.locator("#open-signal").click()
    payload = page.get_by_label("The signal's payload")
    payload.fill("{ok: true}")
    payload.press("Enter")
    assert "not JSON" in payload.evaluate("field => field.validationMessage")
    expect(payload).to_have_value("{ok: true}")

    payload.fill('{"ok": true}')
    with page.expect_navigation():
        payload.press("Enter")
    expect(page.get_by_role("status")).to_have_text("Sent the signal approval.")
    assert wait_until(lambda: answers) == [{"ok": True}]


def test_a_job_is_retried_from_a_step_once_the_page_has_said_what_runs_again(
    routed, start_worker, database, page
):
    ran = []

    def ship():
        ran.append("ship")
        if ran.count("ship") == 1:
            raise LookupError(HOSTILE)

    @routed()
    def fulfil():
        step.run("charge", lambda: ran.append("charge"))
        step.run(HOSTILE, lambda: ran.append("pack"))
        try:
            step.run("ship", ship)
        finally:
            step.run("log", lambda: None)

    start_worker()
    id = fulfil.send().message_id
    wait_for_state(database, id, "dead")
    page.goto(f"/jobs/{id}")
    expect(page.locator(".steps .failed")).to_contain_text(f"LookupError {HOSTILE}")
    expect(page.get_by_role("link", name="Retry from ship…")).to_be_visible()
    follow(page.get_by_label(f"Retry from here: {HOSTILE}"))
    expect(page.get_by_role("listitem")).to_have_text(
        [f"{HOSTILE} runs again, though it was done", "ship runs again", "log runs again, though it was done"]
    )
    assert state_of(database, id) == "dead"
    follow(page.get_by_role("button", name="Yes, retry it"))
    expect(page.get_by_role("status")).to_have_text(f"Retried 1 job from step {HOSTILE}.")
    expect(page).to_have_url(re.compile(f"/jobs/{id}$"))
    wait_for_state(database, id, "done")
    assert ran == ["charge", "pack", "ship", "pack", "ship"]
