from functools import partial

import dramatiq
import pytest

from mainline_jobs import Broker, Registry, RoutingError, actor, testing
from mainline_jobs.routing import Queue


@pytest.fixture
def broker():
    broker = Broker(registry=Registry())
    broker.registry.add_queue("media", budget=3)
    broker.registry.add_kind("resize", queue="media")
    actor(lambda: None, actor_name="resize", broker=broker)
    return broker


def unrouted_actor(broker):
    dramatiq.actor(lambda: None, actor_name="culprit", broker=broker)


def dead_route(broker):
    broker.registry.add_kind("culprit", queue="media")


def empty_queue(broker):
    broker.registry.add_queue("culprit", budget=1)


def swallowed_duplicate(broker):
    dead_route(broker)
    with pytest.raises(RoutingError):
        dead_route(broker)


def no_budget(broker):
    # add_queue refuses this, so the guard is a second line.
    broker.registry._queues["culprit"] = Queue("culprit", 0)


GUARDS = [
    (testing.assert_every_kind_resolves, unrouted_actor),
    (testing.assert_no_dead_routes, dead_route),
    (testing.assert_every_queue_has_a_kind, empty_queue),
    (testing.assert_no_kind_is_routed_twice, swallowed_duplicate),
    (testing.assert_budgets_are_positive, no_budget),
    (partial(testing.assert_total_budget, expected=3), empty_queue),
]


@pytest.mark.parametrize(("guard", "spoil"), GUARDS)
def test_a_guard_passes_a_sound_app_and_names_the_culprit_in_a_spoilt_one(broker, guard, spoil):
    guard(broker)
    spoil(broker)
    with pytest.raises(AssertionError, match="culprit"):
        guard(broker)


@pytest.mark.parametrize("spoil", [unrouted_actor, dead_route, empty_queue, swallowed_duplicate, no_budget])
def test_assert_routing_is_every_guard(broker, spoil):
    testing.assert_routing(broker, total_budget=3)
    spoil(broker)
    total = sum(queue.budget for queue in broker.registry.queues.values())
    with pytest.raises(AssertionError, match="culprit"):
        testing.assert_routing(broker, total_budget=total)


@pytest.mark.parametrize("stated", [2, 4])
def test_the_total_budget_must_be_exactly_the_stated_one(broker, stated):
    with pytest.raises(AssertionError, match=rf"come to 3, not {stated} \(media 3\)"):
        testing.assert_routing(broker, total_budget=stated)
