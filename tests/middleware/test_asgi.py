import asyncio
from contextlib import suppress

import fastapi
import pytest
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.routing import Host, Mount, Route, Router
from starlette.staticfiles import StaticFiles
from starlette.testclient import TestClient

from mainline_middleware import AsgiMetrics, asgi_metrics_app
from tests.middleware.support import page, requests, unique


def hello(request: fastapi.Request):
    return PlainTextResponse("hello")


@pytest.fixture(params=["added", "wrapped"])
def measured(request):
    """Gives a client for an app, with the middleware inside it or around it."""

    def client(web, **options):
        if request.param == "added":
            web.add_middleware(AsgiMetrics)
        return TestClient(web if request.param == "added" else AsgiMetrics(web), **options)

    return client


@pytest.fixture
def base():
    return f"/{unique()}"


def test_fastapi_routes_have_the_prefixes_of_their_routers_and_mounts(measured, base):
    web, admin = fastapi.FastAPI(), fastapi.FastAPI()
    shops, widgets = fastapi.APIRouter(prefix="/shops/{shop}"), fastapi.APIRouter()
    widgets.get("/{id}")(hello)
    shops.include_router(widgets, prefix="/widgets")
    web.include_router(shops, prefix=base)
    admin.include_router(widgets, prefix="/all")
    web.mount(base + "/admin/{tenant}", admin)
    web.get(base)(hello)
    with measured(web) as client:
        for path in ("", "/shops/acme/widgets/7", "/shops/zenith/widgets/8", "/admin/acme/all/7"):
            assert client.get(base + path).text == "hello"
        client.post(base + "/shops/acme/widgets/7")
    assert requests(base, 200) == 1
    assert requests(base + "/shops/{shop}/widgets/{id}", 200) == 2
    assert requests(base + "/shops/{shop}/widgets/{id}", 405, "POST") == 1
    assert requests(base + "/admin/{tenant}/all/{id}", 200) == 1
    assert "/acme/" not in page()


def test_starlette_routes_have_the_prefixes_of_their_mounts(measured, base, tmp_path):
    (tmp_path / "logo.txt").write_text("hello")
    users = Mount("/users/{user}", routes=[Route("/posts/{id:int}", hello)])
    web = Starlette(
        routes=[
            Host("{shop}.example.test", Router([Route(base + "/front", hello)])),
            Mount(base + "/static", StaticFiles(directory=tmp_path)),
            Mount(base, routes=[users]),
        ]
    )
    client, before = measured(web, root_path="/behind-a-proxy"), requests("unmatched", 404)
    for path in ("/users/ann/posts/7", "/static/logo.txt"):
        assert client.get("/behind-a-proxy" + base + path).text == "hello"
    assert client.get(base + "/front", headers={"host": "acme.example.test"}).text == "hello"
    for path in (base + "/users/ann/nothing", "/nothing"):
        client.get(path)
    for template in ("/users/{user}/posts/{id:int}", "/static/{path}", "/front"):
        assert requests(base + template, 200) == 1
    assert requests("unmatched", 404) == before + 2


def test_an_endpoint_or_a_stream_that_raises_is_a_500_on_its_route(measured, base):
    web = fastapi.FastAPI()
    web.get(base + "/endpoint")(lambda: 1 / 0)
    web.get(base + "/stream")(lambda: StreamingResponse(str(1 / n) for n in (1, 0)))
    client = measured(web)
    for path in ("/endpoint", "/stream"):
        with pytest.raises(ZeroDivisionError):
            client.get(base + path)
        assert (requests(base + path, 500), requests(base + path, 200)) == (1, 0)


def test_a_request_ends_with_its_body_and_not_with_its_background_tasks(measured, base):
    web, counted = fastapi.FastAPI(), []

    @web.get(base)
    def view(background: fastapi.BackgroundTasks):
        background.add_task(lambda: counted.append(requests(base, 200)))
        return StreamingResponse(counted.append(requests(base, 200)) or "x" for _ in range(2))

    measured(web).get(base)
    assert counted == [0, 0, 1]


def test_a_client_that_leaves_before_the_answer_is_not_a_server_error(base):
    async def waits(scope, receive, send):
        await receive()

    async def leave():
        return {"type": "http.disconnect"}

    asyncio.run(AsgiMetrics(waits, route=lambda scope: base)({"type": "http", "method": "GET"}, leave, None))
    assert (requests(base, 499), requests(base, 500)) == (1, 0)


@pytest.mark.parametrize("path", ["/stream", "/form", "/download"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_so_is_one_that_abandons_an_upload_or_a_download(base, path, wrapped):
    web, arriving = fastapi.FastAPI(), [{"type": "http.request", "body": b"{", "more_body": True}]

    @web.post(base + "/stream")
    async def stream(request: fastapi.Request):
        await request.body()

    @web.post(base + "/form")
    async def form(body: dict):
        pass

    web.post(base + "/download")(lambda: StreamingResponse(iter("ab")))

    async def receive():
        return arriving.pop() if arriving else {"type": "http.disconnect"}

    async def send(event):
        if path == "/download" and event["type"] == "http.response.body":
            raise BrokenPipeError

    if not wrapped:
        web.add_middleware(AsgiMetrics)
    scope = {"type": "http", "method": "POST", "path": base + path, "headers": [], "query_string": b""}
    with suppress(ClientDisconnect):
        asyncio.run(
            (AsgiMetrics(web) if wrapped else web)(scope | {"asgi": {"spec_version": "2.4"}}, receive, send)
        )
    assert [requests(base + path, status, "POST") for status in (499, 400, 500)] == [1, 0, 0]


def test_the_page_can_be_a_route_or_a_mount(base):
    web = fastapi.FastAPI()
    web.add_middleware(AsgiMetrics)
    web.get(base)(hello)
    web.add_route("/metrics", asgi_metrics_app())
    web.mount("/mounted", asgi_metrics_app())
    client = TestClient(web, follow_redirects=False)
    client.get(base)
    for path in ("/metrics", "/mounted/"):
        response = client.get(path)
        assert f'http_route="{base}"' in response.text
        assert response.headers["content-type"].startswith("text/plain; version=0.0.4")


def test_django_routes_are_found_under_wsgi_and_asgi_and_nothing_is_imported_unused(script):
    script("""
        import asyncio, sys
        HttpMetrics(None), AsgiMetrics(None), asgi_metrics_app(), App()
        assert not {"django", "starlette", "fastapi"} & set(sys.modules)

        import httpx2
        from django.conf import settings
        from django.core.asgi import get_asgi_application
        from django.core.wsgi import get_wsgi_application
        from django.http import HttpResponse
        from django.urls import include, path, re_path

        def view(request, **_):
            return HttpResponse("hello")

        def by_host(get_response):
            def choose(request):
                if "x-partner" in request.headers:
                    request.urlconf = (path("partner/<int:id>", view),)
                return get_response(request)
            return choose

        urlpatterns = [
            path("shops/<slug:shop>/", include([path("café/<int:id>", view)])),
            re_path(r"^years/(?P<year>[0-9]+)$", view),
            path("broken", lambda request: 1 / 0),
        ]
        settings.configure(
            ROOT_URLCONF="__main__", ALLOWED_HOSTS=["*"], SECRET_KEY="test", MIDDLEWARE=["__main__.by_host"]
        )
        visits = [(url, {}) for url in ("/shops/acme/café/7", "/years/2024", "/broken", "/nothing")]
        visits.append(("/partner/7", {"x-partner": "yes"}))

        def check(times):
            for route, status in [
                ("/shops/<slug:shop>/café/<int:id>", 200), ("/years/(?P<year>[0-9]+)", 200),
                ("/broken", 500), ("unmatched", 404), ("/partner/<int:id>", 200),
            ]:
                assert requests(route, status) == times, route

        from werkzeug.test import Client
        for url, headers in visits:
            Client(HttpMetrics(get_wsgi_application())).get(url, headers=headers, buffered=True)
        check(1)

        async def visit():
            transport = httpx2.ASGITransport(AsgiMetrics(get_asgi_application()))
            async with httpx2.AsyncClient(transport=transport, base_url="http://shop.test") as client:
                for url, headers in visits:
                    await client.get(url, headers=headers)

        asyncio.run(visit())
        check(2)
    """)
