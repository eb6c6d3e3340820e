"""What jobs have died of or are retrying after, and what else has failed lately."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from mainline_jobs.insight.lists import listed
from mainline_jobs.store import Database
from mainline_jobs.store.reading import failures
from mainline_jobs.store.reading.failures import RecentFailure, Variant

_VARIANTS = 3


@dataclass(frozen=True)
class Failures:
    groups: Sequence[Sequence[Variant]]  # Each kind and type of error, by its commonest messages.
    messages: Mapping[str, str | None]  # Each variant's, by its example, with that job's secrets masked.
    past: Sequence[RecentFailure]  # Those of which no job is dead or retrying now.


def read_failures(database: Database) -> Failures:
    variants = failures.variants(database, _VARIANTS)
    groups = {key: list(group) for key, group in groupby(variants, key=_group_of)}
    return Failures(
        list(groups.values()),
        {job.id: job.error for job in listed(database, [variant.example for variant in variants])},
        [failure for failure in failures.recent(database) if _group_of(failure) not in groups],
    )


def _group_of(failure: Variant | RecentFailure) -> tuple[str, str]:
    return failure.kind, failure.error_type.lower()
