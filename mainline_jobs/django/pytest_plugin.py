"""What our pytest plugin adds in a Django project: `mainline_sandbox` is on Django's test database."""

from collections.abc import Iterator

import pytest
from django.db import DEFAULT_DB_ALIAS

from mainline_jobs.django.testing import open_django_sandbox
from mainline_jobs.django.wiring import project_databases
from mainline_jobs.testing import Sandbox


@pytest.fixture
def mainline_sandbox() -> Iterator[Sandbox]:
    """A `Sandbox` for the project's broker on Django's test database, with no jobs in it."""
    with open_django_sandbox() as sandbox:
        yield sandbox


def pytest_itemcollected(item: pytest.Item) -> None:
    """Mark the sandbox's tests as `django_db`, since pytest-django chooses its databases at collection."""
    wanted = "mainline_sandbox" in getattr(item, "fixturenames", ())
    if wanted and item.config.pluginmanager.has_plugin("django") and not item.get_closest_marker("django_db"):
        item.add_marker(pytest.mark.django_db(databases={DEFAULT_DB_ALIAS, *project_databases()}))
