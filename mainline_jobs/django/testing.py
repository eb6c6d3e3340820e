"""The sandbox on Django's test database, inside a TestCase's transaction too."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from mainline_jobs.django.test_state import is_testing
from mainline_jobs.django.wiring import project_broker, project_database
from mainline_jobs.errors import ConfigurationError
from mainline_jobs.testing.sandbox import Sandbox, sandbox_in_place

if TYPE_CHECKING:
    from django.test import TransactionTestCase as _Test
else:
    _Test = object


@contextmanager
def open_django_sandbox() -> Iterator[Sandbox]:
    """Yield a `Sandbox` on Django's test database, for a `with` block.

    Raises:
        ConfigurationError: Django is not running tests, or the current shard is not this process's own.
    """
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
    """Gives each test an empty `Sandbox` as `self.jobs`. List it before `TestCase` or `TransactionTestCase`.

    The sandbox is inside the test's transaction, if there is one, so it sees jobs that are not committed.
    There a job's `on_commit` callbacks need `captureOnCommitCallbacks`, and a job that raises a database
    error has all of its writes rolled back. The flush after a `TransactionTestCase` removes its jobs, also
    under `serialized_rollback`.

    With or without a sandbox, a test that may not use the database may not send. Nor may any test in a run
    for which Django made no test database, as when it has only plain `unittest.TestCase`s. If your tests use
    an existing database, give its name as `TEST["NAME"]` too.
    """

    jobs: Sandbox

    def setUp(self) -> None:
        self.jobs = self.enterContext(open_django_sandbox())
        super().setUp()
