import contextlib
import time

import flask
import pytest
from werkzeug.test import Client

from mainline_middleware import HttpMetrics
from tests.middleware.support import page, requests, unique


@pytest.fixture
def serve():
    """Makes a Flask app with one view; gives its client, and the view's path and template."""

    def make(view, **config):
        web, base = flask.Flask("shop"), f"/{unique()}"
        web.config.update(config)
        web.wsgi_app = HttpMetrics(web.wsgi_app)
        web.add_url_rule(f"{base}/<int:id>", "view", lambda id: view())
        return web.test_client(), f"{base}/7", f"{base}/<int:id>"

    return make


def test_requests_are_keyed_on_the_route_template(serve):
    client, path, template = serve(lambda: "widget")
    assert client.get(path, buffered=True).text == client.get(f"{path}8", buffered=True).text == "widget"
    assert requests(template, 200) == 2
    assert path not in page()


def test_unmatched_paths_and_unknown_methods_share_one_value_each(serve):
    client, _, _ = serve(str)
    before = requests("unmatched", 404, "_OTHER")
    for _ in range(3):
        client.open(f"/{unique()}", method=unique(), buffered=True)
    assert requests("unmatched", 404, "_OTHER") == before + 3


@pytest.mark.parametrize("escapes", [False, True])
def test_a_view_that_raises_is_a_500_on_its_route(serve, escapes):
    client, path, template = serve(lambda: 1 / 0, PROPAGATE_EXCEPTIONS=escapes)
    with pytest.raises(ZeroDivisionError) if escapes else contextlib.nullcontext():
        client.get(path, buffered=True)
    assert requests(template, 500) == 1


def test_a_streamed_body_is_measured_to_its_end(serve):
    client, path, template = serve(lambda: (time.sleep(0.02) or "x" for _ in range(3)))
    response = client.get(path)
    assert requests(template, 200) == 0
    assert response.text == "xxx"
    response.close()
    assert requests(template, 200) == 1
    assert requests(template, 200, part="sum") >= 0.06


def test_a_stream_that_breaks_off_is_a_500(serve):
    client, path, template = serve(lambda: (str(1 / n) for n in (1, 0)))
    with pytest.raises(ZeroDivisionError):
        client.get(path, buffered=True)
    assert (requests(template, 500), requests(template, 200)) == (1, 0)


def test_a_stream_that_the_client_leaves_is_closed_and_counted(serve):
    body = (chunk for chunk in "xyz")
    client, path, template = serve(lambda: body)
    client.get(path).close()
    assert (list(body), requests(template, 200)) == ([], 1)


def test_another_framework_names_its_route():
    template = f"/{unique()}/{{id}}"

    def app(environ, start_response):
        environ["shop.route"] = template
        start_response("201 Created", [])
        yield b"made"

    Client(HttpMetrics(app, route=lambda environ: environ.get("shop.route"))).post("/7", buffered=True)
    assert requests(template, 201, "POST") == 1
