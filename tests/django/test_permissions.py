"""Three staff users in Chromium, on every route that the dashboard has."""

import json
import re
import socket
import sys

import pytest
from playwright.sync_api import expect

from mainline_jobs.web.app import build
from tests.support import wait_until
from tests.web.browsing import follow

MOUNT = "/staff/jobs"
# It gives every control something to act on.
SETUP = """
import json, time
from datetime import timedelta
from django.contrib.auth.models import Permission, User
from django.test import Client
from mainline_jobs import actor, registry, step
from mainline_jobs.django import broker
from mainline_jobs.worker import Worker

registry.add_kind("approve", queue="quick")

@actor(max_retries=0)
def approve(divisor):
    step.run("check", lambda: 1 / divisor)
    step.wait_for("approval")

waiting, dead = (approve.send_with_options(args=[n], tenant="acme").message_id for n in (1, 0))
broker.schedules.set("report", approve.message_with_options(args=[1], tenant="acme"), every=timedelta(days=1))
worker = Worker(broker, ["quick"])
worker.start()
while [broker.job(id).state for id in (waiting, dead)] != ["scheduled", "dead"]:
    time.sleep(0.02)
worker.stop()
broker.control.pause(tenant="other")

sessions = {}
for name, codename in (("intern", None), ("reader", "view_job"), ("operator", "change_job")):
    user, client = User.objects.create(username=name, is_staff=True), Client()
    user.user_permissions.set(Permission.objects.filter(codename=codename))
    client.force_login(user)
    sessions[name] = client.cookies["sessionid"].value
print(json.dumps([waiting, dead, sessions]))
"""
CONTROLS = "main form[method=post], main summary.button, main a[href*='/retry?']"


def serve(project):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    project.start([sys.executable, "manage.py", "runserver", "--noreload", "--skip-checks", str(port)])

    def accepts():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    wait_until(accepts)
    return f"http://127.0.0.1:{port}"


def routes(method):
    return [
        rule.rule for rule in build(None, None, None, "river").url_map.iter_rules() if method in rule.methods
    ]


def post_from(page, path):
    """As the page's own form would, with a token that the dashboard accepts."""
    return page.evaluate(
        """async path => {
            const body = new URLSearchParams({csrf_token: "token", queue: "quick"});
            const response = await fetch(path, {method: "POST", body});
            return [response.status, await response.text()];
        }""",
        MOUNT + path,
    )


def press(page, path, seen):
    """Fill in and send a form that leads to this path. `seen` has each page's text when it was last read."""
    action = f'action="{MOUNT}{path}"'
    for address in sorted(seen, key=lambda address: action not in seen[address]):
        seen[address] = page.request.get(address).text()
        if action in seen[address]:
            break
    else:
        pytest.fail(f"No page has a form for {path}. Give it something to act on in SETUP.")
    page.goto(address)
    form = page.locator(f"form[{action}]").first
    for menu in form.locator("xpath=parent::details/summary").all():
        menu.click()
    for field in form.locator("input[required]").all():
        field.fill(field.input_value() or "1")
    follow(form.locator("button").first)


def test_each_user_has_exactly_their_rights_and_the_audit_shows_what_the_operator_did(project, browser):
    project.configure("ALLOWED_HOSTS = ['127.0.0.1']").manage("migrate")
    waiting, dead, sessions = json.loads(project.manage("shell", "-v0", "-c", SETUP).split("\n")[0])
    base = serve(project)

    def log_in(user):
        # The page that refuses the intern allows no fetch, which `post_from` needs.
        context = browser.new_context(base_url=base, bypass_csp=user == "intern")
        cookies = {"sessionid": sessions[user], "mainline_csrf": "token"}
        context.add_cookies([{"name": name, "value": value, "url": base} for name, value in cookies.items()])
        # Fetching the styles and scripts through Django for each page would be most of this test's time.
        context.route(re.compile(r"/static/[\w.]+$"), lambda route: route.abort())
        return context.new_page()

    paths = {
        route.replace("<id>", id).replace("<path:filename>", "page.css?itself")
        + "?from=check" * route.endswith("/retry")
        for route in routes("GET")
        for id in (waiting, dead)
    }
    pages = [MOUNT + path for path in sorted({*paths, "/jobs?tenant=acme&queue=quick&state=dead"})]
    changes = routes("POST")
    assert len(changes) >= 7

    def entries():
        return project.database.query("SELECT who, via, action FROM dramatiq.audit ORDER BY id DESC")

    before = entries()
    intern = log_in("intern")
    assert {intern.goto(pages[0]).status} | {intern.request.get(address).status for address in pages} == {403}
    assert {post_from(intern, path)[0] for path in changes} == {403}

    reader = log_in("reader")
    for address in pages:
        assert reader.goto(address).status == 200, address
        assert reader.locator(CONTROLS).count() == 0, address
    reader.goto(f"{MOUNT}/audit")
    for path in changes:
        status, text = post_from(reader, path)
        assert (status, "not change anything" in text) == (403, True), path
    assert entries() == before
    assert project.database.query("SELECT name FROM dramatiq.paused") == [("other",)]

    operator = log_in("operator")
    answers = {address: operator.request.get(address) for address in pages}
    assert {answer.status for answer in answers.values()} == {200}
    seen = {address: answer.text() for address, answer in answers.items()}
    # A cancel would take the other controls' job away.
    for done, path in enumerate(sorted(changes, key=lambda path: (path == "/cancel", path)), 1):
        press(operator, path, seen)
        found = entries()
        assert (len(found) - len(before), found[0][:2]) == (done, ("operator", "dashboard")), path

    reader.goto(f"{MOUNT}/audit?who=operator")
    rows = reader.locator("tbody tr")
    expect(rows).to_contain_text([action for _, _, action in entries()[: len(changes)]])
    expect(rows).to_have_count(len(changes))
    follow(rows.first.get_by_role("link"))
    expect(reader.locator("#audit tbody tr").first).to_contain_text(
        re.compile(r"cancel\s+this job.*\s+operator")
    )
