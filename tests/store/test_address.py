import socket
import traceback
from urllib.parse import quote, urlencode

import pytest
from psycopg2.extensions import make_dsn, parse_dsn

from mainline_jobs import ConfigurationError, DatabaseError, DatabaseUnavailable
from mainline_jobs.store import Database, address


@pytest.fixture
def server(server_url):
    """The test server's parameters, with the ones that libpq would fill in."""
    with Database(server_url) as database, database.connect() as connection:
        info = connection._raw.info
        found = {"host": info.host, "port": str(info.port), "user": info.user, "dbname": info.dbname}
    return parse_dsn(server_url) | found


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def reaches(url):
    with Database(url) as database:
        return database.query("SELECT current_database()")[0][0]


def test_every_form_that_libpq_takes_connects(server, closed_port, tmp_path, monkeypatch):
    (tmp_path / "services").write_text("[jobs]\n" + "".join(f"{k}={v}\n" for k, v in server.items()))
    monkeypatch.setenv("PGSERVICEFILE", str(tmp_path / "services"))
    rest = {key: value for key, value in server.items() if key not in ("host", "port", "dbname")}
    address = f"{quote(server['host'], safe='')}:{server['port']}"
    tail = f"/{server['dbname']}?{urlencode(rest, quote_via=quote)}"
    several = {"host": f"127.0.0.1,{server['host']}", "port": f"{closed_port},{server['port']}"}
    for url in (
        f"postgresql://{address}{tail}",
        f"postgres://{address}{tail}",
        f"postgresql://?{urlencode(server, quote_via=quote)}",
        f"postgresql://127.0.0.1:{closed_port},{address}{tail}&target_session_attrs=read-write",
        make_dsn(**server),
        f"  {make_dsn(**server | several)}\n",
        "service=jobs",
        "postgresql://?service=jobs",
    ):
        assert reaches(url) == server["dbname"]


def test_a_silent_host_is_passed_over(server):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        several = {
            "host": f"127.0.0.1,{server['host']}",
            "port": f"{silent.getsockname()[1]},{server['port']}",
        }
        assert reaches(make_dsn(**server | several, connect_timeout=2)) == server["dbname"]


def test_database_url_is_read_at_first_use_and_a_given_url_wins(server, monkeypatch):
    database = Database()
    monkeypatch.setenv("DATABASE_URL", make_dsn(**server))
    assert database.parameters == server
    assert Database("dbname=given").parameters == {"dbname": "given"}


@pytest.mark.parametrize("url", [None, "", "  "])
def test_without_a_url_nothing_falls_back_to_a_default_database(server, monkeypatch, url):
    for variable, key in ("PGHOST", "host"), ("PGPORT", "port"), ("PGUSER", "user"):
        monkeypatch.setenv(variable, server[key])
    with pytest.raises(ConfigurationError, match=r"no database is given\. Set DATABASE_URL"):
        reaches(url)


@pytest.mark.parametrize(
    ("url", "fix"),
    [
        ("postgresql+psycopg2://app:hunter2@127.0.0.1/jobs", r"Remove '\+psycopg2'"),
        ("postgresql://app:hunter2@127.0.0.1/jobs?maxconn=8", "Remove 'maxconn'"),
        ("redis://app:hunter2@127.0.0.1/0", "Give postgresql://"),
        ("postgresql://app:a@hunter2@127.0.0.1/jobs", "percent-encode"),
        ("postgresql://app:hunter2/a@127.0.0.1/jobs", "percent-encode"),
        ("postgresql://app:1/hunter2@127.0.0.1/jobs", "percent-encode"),
        ("postgresql://app:1/?hunter2=a@127.0.0.1/jobs", "percent-encode"),
        ("postgresql://app:hunter2%zz@127.0.0.1/jobs", "percent-encode"),
        ("postgresql://app:hunter2@[::1/jobs", "Give postgresql://"),
        ("postgresql://127.0.0.1/jobs?password=a&hunter2=b", "percent-encode"),
        ("host=127.0.0.1 password=a hunter2", "key=value"),
        ("host=127.0.0.1 password='hunter2", "key=value"),
        ({"password": "hunter2"}, "a dict, not a string"),
    ],
)
def test_an_unreadable_url_gets_a_fix_and_never_shows_its_password(url, fix):
    with pytest.raises(ConfigurationError, match=fix) as error:
        _ = Database(url).parameters
    assert "hunter2" not in "".join(traceback.format_exception(error.value))


def test_an_unreachable_database_is_named_without_its_password(closed_port):
    url = f"postgresql://app:hunter2@127.0.0.1:{closed_port}/jobs"
    with pytest.raises(DatabaseUnavailable, match=f"port {closed_port}") as error:
        Database(url).connect()
    assert "hunter2" not in "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize(
    "parameter",
    [
        {"channel_binding": "require", "sslmode": "disable"},
        {"require_auth": "gss"},
        {"require_auth": "password,!md5"},
        {"options": "bogus"},
        {"options": "-c no_such_setting=1"},
        {"options": "-c work_mem"},
        {"options": "-c work_mem=1"},
        {"options": "-c shared_buffers=1GB"},
    ],
    ids=str,
)
def test_a_connection_that_can_never_succeed_is_a_refusal_and_not_an_outage(server_url, parameter):
    with pytest.raises(DatabaseError, match="refused"):
        Database(make_dsn(server_url, **parameter)).query("SELECT 1")


def test_a_number_that_libpq_would_trip_over_is_refused():
    with pytest.raises(ConfigurationError, match="keepalives is not a whole number"):
        address.resolve("dbname=jobs keepalives=yes")
