"""Help for an application's own tests: checks of its routing, and a sandbox that runs its jobs."""

from mainline_jobs.testing.guards import (
    assert_budgets_are_positive,
    assert_every_kind_resolves,
    assert_every_queue_has_a_kind,
    assert_no_dead_routes,
    assert_no_kind_is_routed_twice,
    assert_routing,
    assert_total_budget,
)
from mainline_jobs.testing.inline import Run
from mainline_jobs.testing.sandbox import Sandbox, SeenStep, SentJob, open_sandbox

__all__ = [
    "Run",
    "Sandbox",
    "SeenStep",
    "SentJob",
    "assert_budgets_are_positive",
    "assert_every_kind_resolves",
    "assert_every_queue_has_a_kind",
    "assert_no_dead_routes",
    "assert_no_kind_is_routed_twice",
    "assert_routing",
    "assert_total_budget",
    "open_sandbox",
]
