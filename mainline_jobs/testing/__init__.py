"""Help for an application's own tests."""

from mainline_jobs.testing.guards import (
    assert_budgets_are_positive,
    assert_every_kind_resolves,
    assert_every_queue_has_a_kind,
    assert_no_dead_routes,
    assert_no_kind_is_routed_twice,
    assert_routing,
    assert_total_budget,
)

__all__ = [
    "assert_budgets_are_positive",
    "assert_every_kind_resolves",
    "assert_every_queue_has_a_kind",
    "assert_no_dead_routes",
    "assert_no_kind_is_routed_twice",
    "assert_routing",
    "assert_total_budget",
]
