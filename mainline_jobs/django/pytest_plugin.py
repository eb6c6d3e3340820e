"""What our pytest plugin adds in a Django project: `mainline_sandbox` is on Django's test database."""

from collections.abc import Iterator

import pytest
from django.db import DEFAULT_DB_ALIAS

from mainline_jobs.django.testing import open_django_sandbox
from mainline_jobs.django.wiring import project_databases
from mainline_jobs.testing import Sandbox


@pytest.fixture
def mainline_sandbox() -> Iterator[Sandbox]:
    """The project's broker with no jobs in it: assert on what is sent, and drain it."""
    with open_django_sandbox() as sandbox:
        yield sandbox


def pytest_itemcollected(item: pytest.Item) -> None:
    """A mark, not a request for `db`: pytest-django makes a test database only for what it sees now."""
    wanted = "mainline_sandbox" in getattr(item, "fixturenames", ())
    if wanted and item.config.pluginmanager.has_plugin("django") and not item.get_closest_marker("django_db"):
        item.add_marker(pytest.mark.django_db(databases={DEFAULT_DB_ALIAS, *project_databases()}))
