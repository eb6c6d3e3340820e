"""The check at boot that a worker's shard does not hold copies of another shard's jobs."""

from contextlib import suppress

from mainline_jobs.errors import ConfigurationError, MainlineError
from mainline_jobs.store import copied_jobs
from mainline_jobs.store.shards import Shards


def check_for_copied_jobs(shards: Shards) -> None:
    """Raise ConfigurationError if a job would run on two shards. Nothing shows which one is the copy."""
    for name, other in shards.databases.items():
        job = None
        if other is not shards.home:
            with suppress(MainlineError):  # A shard that is down must not stop another shard's workers.
                job = copied_jobs.find_one(shards.home, other)
            other.close()
        if job:
            raise ConfigurationError(
                f"shards {shards.home_name!r} and {name!r} both have job {job}, so one is a copy of the "
                "other and the waiting jobs would run twice. On the copy, discard the copied jobs, or drop "
                "the schema dramatiq and run `mainline-jobs migrate`."
            )
