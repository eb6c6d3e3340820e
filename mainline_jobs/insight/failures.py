"""The errors of dead and retrying jobs, grouped by kind and type, and other recent failures."""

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
    groups: Sequence[tuple[FailureGroup, Sequence[Variant]]]  # Each with its most common messages.
    messages: Mapping[str, str | None]  # The masked error text of each variant's example job, by its id.
    past: Sequence[RecentFailure]  # Recent failures that no dead or retrying job has now.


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
