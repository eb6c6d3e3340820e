"""Whether the database has connections for a command's worker processes."""

import time

from mainline_jobs.errors import ConfigurationError
from mainline_jobs.store import Database
from mainline_jobs.store.reading import doctor
from mainline_middleware import safe_logger

logger = safe_logger("mainline_jobs.worker")

# Several processes wait this many seconds for room, since idle connections close after two.
_PATIENCE = 3.0


def check_connections(database: Database, processes: int = 1) -> None:
    """Raise ConfigurationError if the database has too few connections for this many processes.

    `processes` counts this one, and those that start once it has booted. A single process only logs an error
    when the connections are merely in use, since it can wait for one.
    """
    each = doctor.PROCESS_CONNECTIONS
    needed = processes * each
    deadline = time.monotonic() + (_PATIENCE if processes > 1 else 0)
    with database:
        limits = [] if doctor.pooled(database) else doctor.slots(database)
        while time.monotonic() < deadline and any(_free(slots) < needed <= slots.limit for slots in limits):
            time.sleep(0.2)
            limits = doctor.slots(database)
    for slots in limits:
        want, fewer = f"this worker needs {needed} connections", ""
        if processes > 1:
            want, fewer = f"{want}, {each} for each of its {processes} processes", ", lower --processes"
        fix = f"{slots.how_to_raise}{fewer}, or connect through a pooler."
        if slots.limit < needed:
            raise ConfigurationError(f"{want}, and the {slots.scope} allows {slots.limit}. {fix}")
        if (free := _free(slots)) < needed:
            problem = f"{want}, and only {free} of the {slots.scope}'s {slots.limit} are free. {fix}"
            if processes > 1:  # The last process would fail to boot, which would stop all of them.
                raise ConfigurationError(problem)
            logger.error("Too few connections: %s", problem)


def _free(slots: doctor.Slots) -> int:
    return max(slots.limit - slots.used + 1, 0)  # The connection that asked is closed afterwards.
