import itertools
import shutil
from pathlib import Path

import pytest
from dramatiq_pg import generate_init_sql

from mainline_jobs.store import Database, schema
from mainline_jobs.store.databases import scratch_database_on
from mainline_jobs.store.schema import scripts
from tests import released
from tests.store.schema.earlier import Earlier
from tests.support import App


@pytest.fixture(scope="session")
def last_release(tmp_path_factory):
    return Earlier(tmp_path_factory.mktemp("last"), released.LAST)


@pytest.fixture(scope="session")
def first_release(tmp_path_factory):
    return Earlier(tmp_path_factory.mktemp("first"), released.FIRST)


@pytest.fixture(scope="session")
def last_schema(last_release, server_url, tmp_path_factory):
    with scratch_database_on(server_url) as url:
        app = App(tmp_path_factory.mktemp("dry-run"), url)
        return last_release.command(app, "migrate", "--dry-run", MAINLINE_APP="")


@pytest.fixture
def old(empty_url, last_schema):
    """A database built by the last release's own SQL."""
    with Database(empty_url) as database:
        database.query(last_schema)
        yield database


@pytest.fixture
def oldest(empty_url, first_release):
    """A database built by the first release's own SQL."""
    files = sorted(first_release.folder.glob("mainline_jobs/store/migrations/0001/*.sql"))
    with Database(empty_url) as database:
        database.query("\n".join([generate_init_sql(), *(file.read_text() for file in files)]))
        database.query("INSERT INTO dramatiq.migration VALUES (1)")
        yield database


@pytest.fixture
def app(tmp_path, empty_url):
    for name in ("first_app.py", "last_app.py"):
        shutil.copy(Path(__file__).with_name(name), tmp_path)
    app = App(tmp_path, empty_url)
    yield app
    app.close()


@pytest.fixture
def release_with(tmp_path, monkeypatch):
    """Make this process a release that has more definitions, or a further migration."""
    source, version, numbers = scripts.SQL, schema.VERSION, itertools.count()

    def release_with(functions="", migration=None):
        folder = shutil.copytree(source, tmp_path / f"sql-{next(numbers)}")
        (folder / "functions" / "zz_more.sql").write_text(functions)
        if migration is not None:
            (folder / "migrations" / f"{version + 1:04}").mkdir()
            (folder / "migrations" / f"{version + 1:04}" / "more.sql").write_text(migration)
        monkeypatch.setattr(scripts, "SQL", folder)
        monkeypatch.setattr(schema, "VERSION", version + (migration is not None))

    return release_with
