"""Everything that knows SQL or psycopg2. The logic that must be atomic is in sql/functions."""

from mainline_jobs.store.connection import Connection
from mainline_jobs.store.database import Database
from mainline_jobs.store.schema import migrate

__all__ = ["Connection", "Database", "migrate"]
