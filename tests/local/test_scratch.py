import psycopg2
import pytest

from mainline_jobs.errors import MainlineError
from mainline_jobs.local import scratch_database, temporary_postgres
from tests.local.test_server import query

TABLES = "SELECT tablename FROM pg_tables WHERE schemaname NOT IN ('pg_catalog', 'information_schema')"


@pytest.fixture(scope="module")
def own_server():
    with temporary_postgres() as server:
        yield server


def test_without_database_url_the_scratch_database_has_a_server_of_its_own(monkeypatch):
    monkeypatch.delenv("DATABASE_URL", raising=False)
    with scratch_database() as url:
        assert query(url, TABLES) == []
    with pytest.raises(psycopg2.OperationalError):
        psycopg2.connect(url)


def test_with_database_url_existing_tables_are_left_alone(own_server, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", own_server.url)
    query(own_server.url, "CREATE TABLE precious ()")
    databases = query(own_server.url, "SELECT datname FROM pg_database")

    with scratch_database() as url:
        assert query(url, TABLES) == []
        query(url, "CREATE TABLE scribble ()")

    assert query(own_server.url, TABLES) == [("precious",)]
    assert query(own_server.url, "SELECT datname FROM pg_database") == databases


def test_a_role_that_cannot_create_databases_is_told_so(own_server, monkeypatch):
    query(own_server.url, "CREATE ROLE humble LOGIN")
    monkeypatch.setenv("DATABASE_URL", own_server.url.replace("postgres@", "humble@"))
    with pytest.raises(MainlineError, match="CREATEDB"), scratch_database():
        pass
