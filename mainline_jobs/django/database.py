"""The jobs' database, which is whatever one of Django's aliases names at the moment."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

from django.db import connections

from mainline_jobs.django.runner import held_by_test, is_testing
from mainline_jobs.errors import ConfigurationError
from mainline_jobs.store import Connection, Database, address
from mainline_jobs.store.database import PATIENCE
from mainline_jobs.store.lent import LentConnection

T = TypeVar("T")

# Options of psycopg 3 that libpq does not know. Its others are objects.
_DRIVER_OPTIONS = ("autocommit", "prepare_threshold")


class DjangoDatabase(Database):
    def __init__(self, alias: str) -> None:
        super().__init__()
        self.alias = alias
        self._configured_name = connections.settings[alias]["NAME"]

    @property
    def problem(self) -> str | None:
        """Why it cannot hold jobs."""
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
    def url(self) -> str:
        """Asked of Django each time: tests rename the database, and some engines renew their password."""
        if problem := self.problem:
            raise ConfigurationError(problem)
        connection = connections[self.alias]
        given: dict[str, Any] = {
            name: value
            for name, value in connection.get_connection_params().items()
            if isinstance(value, str | int | os.PathLike) and name not in _DRIVER_OPTIONS
        }
        if role := connection.settings_dict["OPTIONS"].get("assume_role"):
            escaped = role.replace("\\", "\\\\").replace(" ", "\\ ")
            given["options"] = f"{given.get('options', '')} -c role={escaped}"
        return f"postgresql://?{urlencode(given, quote_via=quote)}"

    @property
    def parameters(self) -> dict[str, str]:
        return address.resolve(self.url)

    @parameters.setter
    def parameters(self, elsewhere: dict[str, str]) -> None:
        raise ConfigurationError(
            "Django chooses this broker's database. For a sandbox on Django's test database, use "
            "mainline_jobs.django.testing.SandboxMixin, or mainline_sandbox with pytest-django."
        )

    def connect(self) -> Connection:
        if is_testing():
            if self.problem is None and (held := held_by_test().get(self.alias)):
                return LentConnection(held.connection)
            # On a thread, because Django refuses to connect from one that runs an event loop.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(self._ask_the_test).result()
        return super().connect()

    def _ask_the_test(self) -> None:
        """Let Django refuse a test that may not use the database, whose name may still be the real one."""
        connection = connections[self.alias]
        connection.ensure_connection()
        connection.close()

    def borrow(self, work: Callable[[Connection], T], wait: float = PATIENCE) -> T:
        if not is_testing():
            return super().borrow(work, wait)
        # None is kept, since Django can neither clone nor drop a test database that has a session.
        with self.connect() as connection:
            return work(connection)
