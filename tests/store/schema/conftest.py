import itertools
import shutil

import pytest
from dramatiq_pg import generate_init_sql

from mainline_jobs.store import Database, schema
from mainline_jobs.store.schema import scripts
from tests import released


@pytest.fixture(scope="session")
def released_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("released")


@pytest.fixture(scope="session")
def released_env(released_folder):
    return released.unpack(released_folder)


@pytest.fixture
def old(empty_url, released_folder, released_env):
    """A database built by the last release's own SQL."""
    files = sorted(released_folder.glob("mainline_jobs/store/migrations/0001/*.sql"))
    with Database(empty_url) as database:
        database.query("\n".join([generate_init_sql(), *(file.read_text() for file in files)]))
        database.query("INSERT INTO dramatiq.migration VALUES (1)")
        yield database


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
