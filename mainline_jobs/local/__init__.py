"""A private PostgreSQL for development and tests, run with the machine's own server programs.

It needs PostgreSQL 14 or later, and for existing data the major version that made it. The programs are looked
for on `PATH`, then where Debian, Red Hat and Homebrew keep them, then in the conda prefix, and last by
`pg_config`.

The server has UTF8, the C locale, 300 connections and PostgreSQL's durable defaults. It listens only on a
Unix socket, in a folder with mode 0700 under `/tmp`, and asks for no password.

PostgreSQL refuses to run as root. For root, the server runs as the account `postgres`, or else `nobody`, and
that account can reach the database too. If it cannot enter the data's folder, as under `/root`, the data goes
to a new folder in `/var/lib/mainline-jobs`, and `postgres` in the given folder links to it. No permission is
loosened.
"""

from mainline_jobs.local.programs import LocalPostgresError
from mainline_jobs.local.scratch import scratch_database, temporary_postgres
from mainline_jobs.local.server import LocalPostgres

__all__ = ["LocalPostgres", "LocalPostgresError", "scratch_database", "temporary_postgres"]
