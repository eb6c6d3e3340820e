"""Assertions about an app's routing. They need no database."""

from mainline_jobs.broker import Broker


def assert_routing(broker: Broker, *, total_budget: int) -> None:
    """Make all of this module's other checks of the routing, and report every problem at once.

    Args:
        broker: The app's broker, with all of its actors imported.
        total_budget: What the queues' budgets should add up to.

    Raises:
        AssertionError: With a line for each problem.
    """
    _fail_if_any(
        broker.registry.problems(broker) + _small_budgets(broker) + _other_total(broker, total_budget)
    )


def assert_every_kind_resolves(broker: Broker) -> None:
    """Raise `AssertionError` if one of the broker's actors is not routed to a declared queue."""
    _fail_if_any(broker.registry.boot_check(broker).unresolved())


def assert_no_dead_routes(broker: Broker) -> None:
    """Raise `AssertionError` if a route names a kind that has no actor on the broker."""
    _fail_if_any(broker.registry.boot_check(broker).dead_routes())


def assert_every_queue_has_a_kind(broker: Broker) -> None:
    """Raise `AssertionError` if nothing is routed to one of the broker's queues."""
    _fail_if_any(broker.registry.boot_check(broker).empty_queues())


def assert_no_kind_is_routed_twice(broker: Broker) -> None:
    """Raise `AssertionError` if the broker's registry has two routes for one kind."""
    _fail_if_any(broker.registry.duplicates)


def assert_budgets_are_positive(broker: Broker) -> None:
    """Raise `AssertionError` if one of the broker's queues has a budget below 1."""
    _fail_if_any(_small_budgets(broker))


def assert_total_budget(broker: Broker, expected: int) -> None:
    """Raise `AssertionError` unless the budgets add up to `expected`.

    Whoever adds threads then has to change the test too, which brings the change to a reviewer's notice.
    """
    _fail_if_any(_other_total(broker, expected))


def _small_budgets(broker: Broker) -> list[str]:
    queues = broker.registry.queues.values()
    return [f"queue {queue.name!r} has a budget of {queue.budget}." for queue in queues if queue.budget < 1]


def _other_total(broker: Broker, expected: int) -> list[str]:
    budgets = {name: queue.budget for name, queue in broker.registry.queues.items()}
    if (total := sum(budgets.values())) == expected:
        return []
    listed = ", ".join(f"{name} {budget}" for name, budget in budgets.items())
    return [f"the budgets come to {total}, not {expected} ({listed}). If that is meant, change the test."]


def _fail_if_any(problems: list[str]) -> None:
    __tracebackhide__ = True
    if problems:
        raise AssertionError("\n".join(problems))
