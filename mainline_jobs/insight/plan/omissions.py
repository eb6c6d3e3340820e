"""Notes on the features that the recorded jobs used and a replay does not model. It makes no queries."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from mainline_jobs.insight.queues import QueueFacts
from mainline_jobs.insight.text import listed
from mainline_jobs.store.reading.plan import Recorded

_MOST_NAMED = 12


def not_modelled(
    recorded: Sequence[Recorded],
    sharing: Collection[str],
    queues: Mapping[str, QueueFacts],
    rate_limited: Collection[str],
) -> Iterator[str]:
    """Yield a note for each such feature.

    `sharing` has the kinds that are under a named limit, and `rate_limited` has those with a rate limit of
    their own.
    """
    warning = "may wait longer than predicted, whatever the budget"
    for names, note in (
        (
            {one.kind for one in recorded if one.kind in sharing},
            f"Named limits are not modelled, so jobs of {{}} {warning}.",
        ),
        (
            {one.kind for one in recorded if one.has_costs and one.kind in rate_limited},
            f"Costs are not modelled: each start counts as 1, so jobs of {{}} {warning}.",
        ),
        (
            {one.queue for one in recorded if one.queue in queues and queues[one.queue].settings.own_limits},
            "Tenants' own limits are not modelled: every tenant has the queue's tenant_limit in {}.",
        ),
        (
            {one.kind for one in recorded if one.has_merges},
            "Batching and debouncing are not modelled: jobs of {} are replayed as they were merged, "
            "though longer waits would merge more sends into each.",
        ),
    ):
        if names:
            yield note.format(listed(sorted(names), _MOST_NAMED))
