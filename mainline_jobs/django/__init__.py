"""The Django app. With `"mainline_jobs.django"` in `INSTALLED_APPS`, `broker` here is the project's broker.

`manage.py migrate` builds and upgrades the jobs' schema, and its `--plan` and `--check` include that.

**Settings.** `MAINLINE_JOBS` is an optional dict:

| Key | Default | Meaning |
|---|---|---|
| `DATABASE` | `"default"` | The alias of the jobs' PostgreSQL database. Migrate it with `--database` |
| `SHARDS` | | In place of `DATABASE`, the aliases of several that each hold their own jobs |
| `METRIC_PREFIX` | `"river"` | The start of each metric's name |
| `TIMINGS` | `Timings()` | The workers' intervals, such as `Timings(keep=timedelta(days=1))` |

The broker's connections use that alias's settings, including `assume_role` and a lazy password. Behind
PgBouncer in transaction mode, the role is taken in each transaction. An upgrade builds its indexes outside
any transaction, so if that is refused, run `migrate` on a direct connection.

A `cron` with no `timezone` ticks in UTC, whatever `TIME_ZONE` says. If the two differ, `manage.py check`
(`mainline_jobs.W001`) and `schedules.set` warn of it.

**A job's connection.** A job connects at its first query, and gives the connection back when it ends:

| Your setting | After a job, its connection |
|---|---|
| `CONN_MAX_AGE = 0`, the default | Is closed |
| Any other `CONN_MAX_AGE` | Serves the next job on any thread, until that age or 2 idle seconds |
| `OPTIONS["pool"]` | The same, with `max_lifetime` as the age. Workers do not use Django's pool |

A kept connection is checked before it is used, so a database restart fails only the jobs that were using it.
`connection_created` is sent each time that a job gets one. Connections to other engines stay with their
thread until that has been idle for 10 seconds, with `CONN_HEALTH_CHECKS` on. A process that a job forks opens
its own connection, outside the job's transaction.

An async job's ORM calls all run on one thread. If the job holds a thread for your layers, or is a Django
task, the calls share that thread's connection and transaction. A function that it passes to
`asyncio.to_thread` has a connection of its own until it returns.

**When connections are short.** Each worker goes by the tightest of the limits of the server, the database and
the role. A job waits unless it would leave two connections free for each that its process's jobs hold, up to
a third of the limit and 20 at most.

- The queue that holds the fewest connections goes first, and one that holds none leaves half as many free.
- A job that PostgreSQL refuses for lack of room waits too. Behind PgBouncer, only those jobs wait.
- Layers and middleware have no time limit, so a query there waits 5 seconds at most, and then tries anyway.
- Threads that a job starts do not wait, except for those of `sync_to_async` and `asyncio.to_thread`.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mainline_jobs.broker import Broker

    broker: Broker  # Set when Django loads the app.
else:

    def __getattr__(name: str) -> object:
        if name != "broker":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from mainline_jobs.errors import ConfigurationError

        raise ConfigurationError(
            'there is no broker yet. Add "mainline_jobs.django" to INSTALLED_APPS, '
            "and import this after django.setup(), as from an app's jobs.py."
        )
