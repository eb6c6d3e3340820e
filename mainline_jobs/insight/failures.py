"""What jobs have died of or are retrying after, and what else has failed lately."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from mainline_jobs.insight.lists import listed
from mainline_jobs.store import Database
from mainline_jobs.store.reading import failures
from mainline_jobs.store.reading.failures import FailureGroup, RecentFailure, Variant

_VARIANTS = 3


@dataclass(frozen=True)
class Failures:
    groups: Sequence[tuple[FailureGroup, Sequence[Variant]]]  # Each with its commonest messages.
    messages: Mapping[str, str | None]  # Each variant's, by its example, with that job's secrets masked.
    past: Sequence[RecentFailure]  # Those of which no job is dead or retrying now.


def read_failures(database: Database) -> Failures:
    groups = failures.groups(database)
    variants, current = failures.variants(database, groups, _VARIANTS), set(map(_group_of, groups))
    return Failures(
        [(groups[place], list(some)) for place, some in groupby(variants, lambda variant: variant.group)],
        {job.id: job.error for job in listed(database, [variant.example for variant in variants])},
        [failure for failure in failures.recent(database) if _group_of(failure) not in current],
    )


def _group_of(failure: FailureGroup | RecentFailure) -> tuple[str, str]:
    return failure.kind, failure.error_type.lower()
