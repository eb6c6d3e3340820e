"""Which of an app's databases a call goes to.

The rule is that every call goes to the current shard. That is the one named by the innermost `broker.shard`
block, or else the process's own. Nothing is guessed, and nothing coordinates the shards. A broker with no
shards has one database, which is always the current one.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property

from mainline_jobs.errors import ConfigurationError, MainlineError, NoSuchJob, nearest
from mainline_jobs.store.connection import Connection
from mainline_jobs.store.database import Database

# A query whose answer tells one database from any other, even from its replicas and copies. URLs cannot,
# because of poolers, and a stored id would be copied with the database. Any role may run it. The answer
# changes when the server restarts.
IDENTITY = "SELECT extract(epoch FROM pg_postmaster_start_time())::text || ' ' || current_database()"

_KNOWN_JOBS = """
    SELECT message_id FROM dramatiq.queue WHERE message_id = ANY (%(ids)s::uuid[])
    UNION SELECT message_id FROM dramatiq.duplicate WHERE message_id = ANY (%(ids)s::uuid[])
"""


def process_shard() -> str | None:
    """The shard whose jobs this process runs, and whose database its commands use."""
    return os.environ.get("MAINLINE_SHARD", "").strip() or None


class _NoShard(Database):
    """The database of a process that has no shard of its own. There is no default shard to fall back on."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self._names = names

    @cached_property
    def parameters(self) -> dict[str, str]:
        raise no_shard_chosen(self._names)


def no_shard_chosen(names: Sequence[str]) -> ConfigurationError:
    return ConfigurationError(
        f"no shard is chosen, of {', '.join(names)}. Set MAINLINE_SHARD for a worker or a command. "
        "In the app, put the call inside `with broker.shard(name):`."
    )


class Shards:
    """A broker's databases.

    `home` is the process's own, which workers and commands use. `current` is that of the innermost
    `broker.shard` block, or else `home`. Whatever an app calls uses `current`.
    """

    def __init__(
        self, url: str | Database | None, shards: Mapping[str, str | Database] | None = None
    ) -> None:
        self.databases = {} if shards is None else _databases_of(shards, url)
        self._block: ContextVar[str | None] = ContextVar("shard", default=None)
        self._identities: dict[Database, str] = {}
        self.home_name = process_shard() if self.databases else None
        if self.home_name is not None:
            self.home = self.databases[self.known(self.home_name, "MAINLINE_SHARD")]
        elif self.databases:
            self.home = _NoShard(list(self.databases))
        else:
            self.home = url if isinstance(url, Database) else Database(url)

    @property
    def name(self) -> str | None:
        """The current shard's name."""
        return self._block.get() or self.home_name

    @property
    def current(self) -> Database:
        return self.home if (name := self._block.get()) is None else self.databases[name]

    @property
    def away(self) -> bool:
        """Whether a `broker.shard` block has chosen a shard other than the process's own."""
        return self._block.get() is not None and self.current is not self.home

    @contextmanager
    def choose(self, name: str) -> Iterator[None]:
        token = self._block.set(self.known(name, "broker.shard"))
        try:
            yield
        finally:
            self._block.reset(token)

    def known(self, name: object, source: str) -> str:
        """Return `name` if it is a shard's, and otherwise raise an error that says it came from `source`."""
        if not self.databases:
            raise ConfigurationError(
                f"{source} names a shard, but the broker has none. Use Broker(shards={{name: url}})."
            )
        if not isinstance(name, str) or name not in self.databases:
            # Do not quote anything but a plain name: it may be a URL with a password.
            shown = repr(name) if isinstance(name, str) and _is_name(name) else "something else"
            fix = nearest(name, self.databases) if shown == repr(name) else ""
            raise ConfigurationError(
                f"{source} takes a shard's name, and was given {shown}."
                + (fix or f" The shards are {', '.join(self.databases)}.")
            )
        return name

    def is_known_as(self, database: Database, identity: str) -> bool:
        return self._identities.get(database) == identity

    def check_connection(self, name: str | None, database: Database, identity: str) -> None:
        """Raise unless the app's connection, whose answer to IDENTITY was `identity`, is to `database`."""
        if not self.is_known_as(database, identity):
            [(self._identities[database],)] = database.query(IDENTITY)
        if not self.is_known_as(database, identity):
            raise ConfigurationError(
                f"broker.using was given a connection that is not to shard {name!r}, which is the current "
                "one. Choose the connection's shard first: `with broker.shard(name), broker.using(...):`."
            )

    def check_jobs(self, database: Database, ids: Sequence[str]) -> None:
        """Raise NoSuchJob, naming the right shard, if one of these jobs is on another shard.

        `database` alone would take such a job for one that was never sent.
        """
        others = {name: other for name, other in self.databases.items() if other is not database}
        if not (others and ids):
            return
        if not (missing := set(ids) - {id for (id,) in database.query(_KNOWN_JOBS, {"ids": list(ids)})}):
            return

        def look(connection: Connection) -> list[str]:
            return [id for (id,) in connection.query(_KNOWN_JOBS, {"ids": list(missing)}, timeout=1)]

        for name, other in others.items():
            found = []
            # Try only once, since a shard that is down must not fail another shard's calls.
            with suppress(MainlineError):
                found = other.borrow(look, wait=0)
            if found:
                raise NoSuchJob(
                    f"job {found[0]} is on shard {name!r}, and not on the current one. "
                    f"Put the call inside `with broker.shard({name!r}):`."
                )

    def close(self, idle_for: float = 0.0) -> None:
        for database in (self.home, *self.databases.values()):
            database.close(idle_for)


def _is_name(name: object) -> bool:
    return isinstance(name, str) and name.replace("-", "").replace("_", "").replace(".", "").isalnum()


def _databases_of(shards: Mapping[str, str | Database], url: object) -> dict[str, Database]:
    if url is not None:
        raise ConfigurationError(
            "the broker has both a URL and shards. Make that database one of the shards."
        )
    if not (isinstance(shards, Mapping) and shards and all(map(_is_name, shards))):
        raise ConfigurationError(
            'shards is a dict such as {"eu": url, "us": url}. A name has letters, digits, "-", "_" and ".".'
        )
    for name, given in shards.items():
        # Database would take None for DATABASE_URL, which is some other shard's.
        if not isinstance(given, str | Database) or given == "":
            raise ConfigurationError(f"shard {name!r} has no database. Give its URL as a string.")
    return {name: given if isinstance(given, Database) else Database(given) for name, given in shards.items()}
