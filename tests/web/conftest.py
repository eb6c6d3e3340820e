import shutil
import threading

import pytest
from playwright.sync_api import expect, sync_playwright
from werkzeug.serving import make_server

from mainline_jobs.store import Database
from mainline_jobs.web.app import build

expect.set_options(timeout=30_000)


@pytest.fixture
def site(url):
    """The dashboard as `mainline-jobs web` builds it with no password."""
    return build(Database(url), None, None, "river")


@pytest.fixture
def serve():
    """Serve a WSGI app on a free loopback port, and return its URL."""
    servers = []

    def serve(app):
        servers.append(make_server("127.0.0.1", 0, app, threaded=True))
        threading.Thread(target=servers[-1].serve_forever, args=[0.02], daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].port}"

    yield serve
    for server in servers:
        server.shutdown()


# Not for the session: while Playwright is open, no other test could start an event loop in this thread.
@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "These tests need Chromium on the PATH."
    with sync_playwright() as playwright:
        rules = "--host-resolver-rules=MAP rebound.test 127.0.0.1"
        yield playwright.chromium.launch(executable_path=chromium, args=[rules, "--no-proxy-server"])


@pytest.fixture
def base(serve, site):
    return serve(site)


@pytest.fixture
def page(browser, base):
    problems = []
    with browser.new_context(base_url=base, has_touch=True) as context:
        page = context.new_page()
        page.clock.install()
        page.on("pageerror", problems.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
        yield page
    assert problems == []
