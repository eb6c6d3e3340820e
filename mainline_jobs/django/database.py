"""The jobs' database, as Django's settings for one alias describe it at the moment."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

from django.db import connections

from mainline_jobs.django.test_state import in_test_case_transaction, is_testing
from mainline_jobs.errors import ConfigurationError
from mainline_jobs.store import Connection, Database, address
from mainline_jobs.store.database import PATIENCE
from mainline_jobs.store.test_connection import ConnectionOfTest

T = TypeVar("T")

# Options of psycopg 3 that libpq does not know. Its other options are objects, which `_is_for_libpq` drops.
_DRIVER_OPTIONS = ("autocommit", "prepare_threshold")


class DjangoDatabase(Database):
    def __init__(self, alias: str) -> None:
        super().__init__()
        self.alias = alias
        self._configured_name = connections.settings[alias]["NAME"]

    @property
    def problem(self) -> str | None:
        """Why this database cannot hold jobs, or None if it can."""
        if (connection := connections[self.alias]).vendor == "postgresql":
            return None
        return (
            f"jobs need PostgreSQL, but the ENGINE of DATABASES[{self.alias!r}] is "
            f"{connection.settings_dict['ENGINE']!r}. Change it, or name a PostgreSQL database "
            'with MAINLINE_JOBS = {"DATABASE": alias}.'
        )

    @property
    def made_for_tests(self) -> bool:
        return is_testing() and connections.settings[self.alias]["NAME"] != self._configured_name

    @property
    def only_for_tests(self) -> bool:
        """Whether the settings say that tests use this very database."""
        settings = connections.settings[self.alias]
        return bool(settings["TEST"]["NAME"] == settings["NAME"])

    @property
    def role(self) -> str | None:
        role = connections.settings[self.alias]["OPTIONS"].get("assume_role")
        return str(role) if role else None

    @property
    def url(self) -> str:
        """A URL for a test's own connections."""
        given = self.parameters
        if role := self.role:
            escaped = role.replace("\\", "\\\\").replace(" ", "\\ ")
            given["options"] = f"{given.get('options', '')} -c role={escaped}"
        return _url_of(given)

    @property
    def parameters(self) -> dict[str, str]:
        """Asked of Django each time: tests rename the database, and some engines renew their password."""
        if problem := self.problem:
            raise ConfigurationError(problem)
        given = connections[self.alias].get_connection_params()
        return address.resolve(
            _url_of({name: str(value) for name, value in given.items() if _is_for_libpq(name, value)})
        )

    @parameters.setter
    def parameters(self, elsewhere: dict[str, str]) -> None:
        """Read from Django each time, since tests rename the database and some engines renew passwords."""
        raise ConfigurationError(
            "Django chooses this broker's database. For a sandbox on Django's test database, use "
            "mainline_jobs.django.testing.SandboxMixin, or mainline_sandbox with pytest-django."
        )

    def connect(self) -> Connection:
        if is_testing():
            if self.problem is None and (connection_of_test := in_test_case_transaction().get(self.alias)):
                return ConnectionOfTest(connection_of_test.connection)
            # On a thread, because Django refuses to connect from one that runs an event loop.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(self._check_test_may_connect).result()
            self.refuse_real_database_in_test()
        return Connection(self.parameters, role=self.role)

    def refuse_real_database_in_test(self) -> None:
        """Keep a test off the real database. For plain unittest.TestCases, Django itself does not."""
        if not is_testing() or self.made_for_tests or self.alias in in_test_case_transaction():
            return
        if not self.only_for_tests:
            raise ConfigurationError(
                f"no test database has been made for {self.alias!r}, so this test would reach the real jobs. "
                "Make it a django.test.TestCase, or mark it django_db. If the database is only for tests, "
                f"say so by giving DATABASES[{self.alias!r}]['TEST']['NAME'] the same name."
            )

    def _check_test_may_connect(self) -> None:
        """Connect through Django, which raises if the current test may not use the database."""
        connection = connections[self.alias]
        connection.ensure_connection()
        connection.close()

    def borrow(self, work: Callable[[Connection], T], wait: float = PATIENCE) -> T:
        if not is_testing():
            return super().borrow(work, wait)
        # No connection is kept, since Django can neither clone nor drop a test database that has a session.
        with self.connect() as connection:
            return work(connection)


def _is_for_libpq(name: str, value: Any) -> bool:
    if value is None or name in _DRIVER_OPTIONS:
        return False
    # An unknown string or number is passed on, to be refused by name. It may be a misspelt security option,
    # which must not be dropped silently.
    return isinstance(value, str | int) or address.is_parameter(name)


def _url_of(parameters: dict[str, str]) -> str:
    return f"postgresql://?{urlencode(parameters, quote_via=quote)}"
