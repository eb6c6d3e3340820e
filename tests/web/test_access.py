import pytest

from mainline_jobs import ConfigurationError
from mainline_jobs.web import Access, dashboard


@pytest.fixture
def client(site, routed):
    routed(actor_name="job")(lambda: None).send()
    client = site.test_client()
    client.get("/")
    return client


def post(client, path, headers=None, **fields):
    return client.post(
        path, data={"csrf_token": client.get_cookie("mainline_csrf").value} | fields, headers=headers
    )


@pytest.mark.parametrize("password", [None, ""])
def test_mounting_needs_a_password_or_a_hook(password):
    with pytest.raises(ConfigurationError, match="password="):
        dashboard(password=password)


def test_a_password_guards_every_route(url):
    site = dashboard(url, password="sesame")
    client = site.test_client()
    for path in ("/", "/metrics", "/discovery", "/static/page.css", "/nowhere"):
        assert client.get(path).status_code == 401
        assert client.get(path, auth=("prometheus", "wrong")).status_code == 401
    for path in ("/", "/metrics", "/discovery"):
        assert client.get(path, auth=("prometheus", "sesame"), base_url="http://jobs.test").status_code == 200


def test_a_hook_must_return_true_itself(url):
    answers = {"admin": True, "guest": False, "careless": "please log in"}
    client = dashboard(url, authorize=lambda request: answers[request.args["user"]]).test_client()
    assert [client.get(f"/?user={user}").status_code for user in answers] == [200, 403, 403]


def test_with_no_password_other_hosts_and_proxies_are_refused(client):
    for host in ("localhost:8642", "127.0.0.1", "[::1]:8642"):
        assert client.get("/workers", headers={"Host": host}).status_code == 200
    for host in ("jobs.test", "localhost.jobs.test", "127.0.0.1.jobs.test", "jobs.test@localhost", "[", ""):
        assert client.get("/workers", headers={"Host": host}).status_code in (400, 403), host
    assert client.get("/workers", headers={"X-Forwarded-For": "192.0.2.1"}).status_code == 403


def test_a_change_needs_a_post_with_the_token(client, site, database):
    assert client.get("/pause?queue=work").status_code == 405
    assert post(client, "/pause", queue="work", csrf_token="guess").status_code == 403
    assert site.test_client().post("/pause", data={"queue": "work", "csrf_token": ""}).status_code == 403
    assert database.query("SELECT 1 FROM dramatiq.paused") == []
    assert post(client, "/pause", queue="work").status_code == 303


def test_a_change_never_leads_to_another_site(client):
    for referrer in ("http://other.test/jobs?state=dead", "http://localhost//jobs?state=dead"):
        assert post(client, "/pause", {"Referer": referrer}, queue="work").location == "/jobs?state=dead"


def test_bad_input_is_explained(client):
    for path in (
        "/jobs/7",
        "/jobs?state=ded",
        "/jobs?kind=%00",
        "/jobs?before=2030-01-01",
        "/audit?job=7",
        "/audit?who=%00",
        "/audit?before=x",
        "/timeline?span=nan",
        "/timeline?span=-1",
        "/timeline?until=1e99",
    ):
        assert client.get(path).status_code == 400, path
    for path, fields in (
        ("/cancel", {}),
        ("/retry", {"error": "\0"}),
        ("/pause", {"queue": "nowhere"}),
        ("/budget", {"queue": "work", "threads": "0"}),
        ("/budget", {"queue": "work", "threads": "many"}),
    ):
        assert post(client, path, **fields).status_code == 400, fields


def test_a_missing_schema_is_explained_with_its_fix(empty_url):
    response = dashboard(empty_url, authorize=lambda request: True).test_client().get("/")
    assert response.status_code == 503
    assert "mainline-jobs migrate" in response.text


def test_a_hook_names_the_user_and_may_make_them_read_only(url, routed, broker, database):
    routed(actor_name="job")(lambda: None).send()
    site = dashboard(
        url, authorize=lambda request: Access(request.args["user"], "guest" in request.args["user"])
    )
    client = site.test_client()
    assert 'method="post"' not in client.get("/?user=guest").text
    assert 'method="post"' in client.get("/?user=ann").text
    assert post(client, "/pause?user=guest", queue="work").status_code == 403
    assert post(client, "/pause?user=<b>ann%00", queue="work").status_code == 303
    broker.control.resume("work")
    assert database.query("SELECT via FROM dramatiq.audit ORDER BY id") == [("dashboard",), ("code",)]
    assert "&lt;b&gt;ann?" in client.get("/audit?user=guest").text


@pytest.mark.parametrize("arguments", [(None,), ("",), ("ann", None)])
def test_a_missing_user_or_right_is_an_error_and_not_an_operator(arguments):
    with pytest.raises(TypeError):
        Access(*arguments)


def test_a_name_given_with_the_shared_password_is_marked_and_the_password_is_never_recorded(
    url, routed, database
):
    routed(actor_name="job")(lambda: None).send()
    client = dashboard(url, password="sesame").test_client()
    client.set_cookie("mainline_csrf", "token")
    for scope, name in (({"queue": "work"}, "ann"), ({"kind": "job"}, "sesame")):
        client.post("/pause", data={"csrf_token": "token"} | scope, auth=(name, "sesame"))
    assert database.query("SELECT who FROM dramatiq.audit ORDER BY id") == [
        ("ann (shared password)",),
        ("anonymous (shared password)",),
    ]
