import pytest

from mainline_actors import web


@pytest.fixture
def client(mainline):
    return web.app.test_client()


def test_a_product_is_served_and_measured_by_its_route(client):
    product = client.get("/api/v1/products/app-2").json
    assert product == {"id": "app-2", "name": "Sample app 2", "price": "1.99"}
    for missing in ("nothing", "%00"):
        assert client.get(f"/api/v1/products/{missing}", buffered=True).status_code == 404

    page = client.get("/metrics").text
    assert 'http_route="/api/v1/products/<id>"' in page
    assert "app-2" not in page


def test_a_publish_sends_its_workflow_and_an_unknown_widget_sends_nothing(client, database):
    assert client.post(f"/api/v1/widgets/{10**30}/publish").status_code == 404
    response = client.post("/api/v1/widgets/1/publish")

    assert (response.status_code, response.json) == (202, {"release_id": 1})
    assert database.query("SELECT kind, queue, state FROM dramatiq.job ORDER BY run_at") == [
        ("widget_publish", "publish", "ready"),
        ("media_process_asset", "media", "blocked"),
        ("media_process_asset", "media", "blocked"),
        ("release_submit", "release", "blocked"),
        ("release_status_poll", "cron_short", "blocked"),
        ("widget_go_live", "publish", "blocked"),
    ]


def test_a_request_that_fails_after_its_sends_leaves_no_job(client, database):
    database.query("ALTER TABLE mainline.publishes ADD CHECK (false)")
    assert client.post("/api/v1/widgets/1/publish").status_code == 500
    assert database.query("SELECT count(*) FROM dramatiq.job") == [(0,)]


def test_without_a_collector_messages_carry_no_trace_context(client, database):
    traceparent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    client.post("/api/v1/widgets/1/publish", headers={"traceparent": traceparent})
    options = {
        name for (name,) in database.query("SELECT json_object_keys(message -> 'options') FROM dramatiq.job")
    }
    assert options == {"after"}


def test_a_malformed_database_url_keeps_its_password_out_of_the_log(client, monkeypatch, caplog):
    monkeypatch.setenv("DATABASE_URL", "postgresql://app:open%zzsesame@/app")
    assert client.get("/api/v1/products/app-2").status_code == 500
    assert "percent-encode" in caplog.text
    assert "sesame" not in caplog.text
