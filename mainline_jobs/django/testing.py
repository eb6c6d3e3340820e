"""The sandbox on Django's test database, inside a TestCase's transaction too."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from mainline_jobs.django.runner import is_testing
from mainline_jobs.django.wiring import project_broker, project_database
from mainline_jobs.errors import ConfigurationError
from mainline_jobs.testing.sandbox import Sandbox, sandbox_in_place

if TYPE_CHECKING:
    from django.test import TransactionTestCase as _Test
else:
    _Test = object


@contextmanager
def open_django_sandbox() -> Iterator[Sandbox]:
    if not is_testing():
        raise ConfigurationError(
            "the sandbox needs Django's test database. Run `manage.py test`, or install pytest-django."
        )
    if project_broker().shards.away:
        raise ConfigurationError(
            "the sandbox runs the jobs of this process's own shard. Set MAINLINE_SHARD for the tests, "
            "and open the sandbox outside broker.shard."
        )
    database = project_database()
    with sandbox_in_place(project_broker(), database.url, disposable=database.made_for_tests) as sandbox:
        yield sandbox


class SandboxMixin(_Test):
    """Put it before TestCase or TransactionTestCase, and each test has `self.jobs`."""

    jobs: Sandbox

    def setUp(self) -> None:
        self.jobs = self.enterContext(open_django_sandbox())
        super().setUp()
