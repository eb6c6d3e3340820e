import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
from jinja2 import FileSystemBytecodeCache
from playwright.sync_api import Error, expect
from werkzeug.serving import make_server
from werkzeug.wrappers import Response

from mainline_jobs.store import Database
from mainline_jobs.web.app import build
from tests.support import wait_until

expect.set_options(timeout=30_000)

BLANK = Response("", mimetype="text/html")
WINDOW = {"width": 1280, "height": 720}


@pytest.fixture(scope="session")
def compiled_templates(tmp_path_factory):
    return FileSystemBytecodeCache(tmp_path_factory.mktemp("templates"))


@pytest.fixture
def site(url, compiled_templates):
    """The dashboard as `mainline-jobs web` builds it with no password."""
    site = build(Database(url), None, None, "river")
    site.jinja_env.bytecode_cache = compiled_templates
    return site


@contextmanager
def serving(app):
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    yield f"http://127.0.0.1:{server.port}"
    server.shutdown()


@pytest.fixture
def serve():
    """Serve a WSGI app on a free loopback port, and return its URL."""
    with ExitStack() as servers:
        yield lambda app: servers.enter_context(serving(app))


@pytest.fixture(scope="module")
def tab(browser):
    """One tab and one address for a module's tests, since opening a window costs more than most of them."""
    tab = SimpleNamespace(app=BLANK, problems=[])
    with serving(lambda *request: tab.app(*request)) as tab.base:
        tab.page = page = browser.new_context(base_url=tab.base, has_touch=True).new_page()
        page.clock.install()
        page.on("pageerror", lambda error: tab.problems.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and tab.problems.append(line))
        yield tab


@pytest.fixture
def base(tab):
    return tab.base


def leave(page):
    """Go to the blank page. Returns False if a navigation that the test left under way got in first."""
    try:
        page.goto("/")
    except Error as error:
        if "interrupted by another navigation" in error.message or "ERR_ABORTED" in error.message:
            return False
        raise
    return True


@pytest.fixture
def page(tab, site):
    """The tab, on this test's dashboard. Whatever a test may change of it is put back."""
    tab.app, tab.problems, page = site, [], tab.page
    yield page
    tab.app = BLANK
    page.context.set_offline(False)
    wait_until(lambda: leave(page))
    page.context.clear_cookies()
    page.set_viewport_size(WINDOW)
    page.emulate_media(color_scheme="light")
    page.mouse.move(0, 0)
    assert tab.problems == []
