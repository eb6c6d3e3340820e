"""Whether the database has connections for a worker's groups."""

from mainline_jobs.errors import ConfigurationError
from mainline_jobs.store import Database
from mainline_jobs.store.reading import doctor
from mainline_middleware import safe_logger

logger = safe_logger("mainline_jobs.worker")


def check_connections(database: Database, groups: int) -> None:
    """Refuse a worker that could never connect them all, and warn of one that must wait for some."""
    needed = groups * doctor.GROUP_CONNECTIONS
    with database:
        limits = [] if doctor.pooled(database) else doctor.slots(database)
    for slots in limits:
        want = f"this worker needs {needed} connections, {doctor.GROUP_CONNECTIONS} for each of its queues"
        fix = f"{slots.how_to_raise}, give it fewer queues, or connect through a pooler."
        if slots.limit < needed:
            raise ConfigurationError(f"{want}, and the {slots.scope} allows {slots.limit}. {fix}")
        # The connection that asked has been closed since.
        if (free := max(slots.limit - slots.used + 1, 0)) < needed:
            logger.error(
                "Too few connections: %s, and %d of the %s's %d are free. Some queues must wait for one. %s",
                *(want, free, slots.scope, slots.limit, fix),
            )
