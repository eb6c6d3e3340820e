"""A private PostgreSQL, made with the machine's own server programs."""

from mainline_jobs.local.programs import LocalPostgresError
from mainline_jobs.local.scratch import scratch_database, temporary_postgres
from mainline_jobs.local.server import LocalPostgres

__all__ = ["LocalPostgres", "LocalPostgresError", "scratch_database", "temporary_postgres"]
