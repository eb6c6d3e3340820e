"""Guard tests for an app's routing. They need no database."""

from mainline_jobs.broker import Broker


def assert_routing(broker: Broker, *, total_budget: int) -> None:
    """All of the guards, with every problem in one report."""
    _refuse(broker.registry.problems(broker) + _small_budgets(broker) + _other_total(broker, total_budget))


def assert_every_kind_resolves(broker: Broker) -> None:
    _refuse(broker.registry.unresolved(broker))


def assert_no_dead_routes(broker: Broker) -> None:
    _refuse(broker.registry.dead_routes(broker))


def assert_every_queue_has_a_kind(broker: Broker) -> None:
    _refuse(broker.registry.empty_queues())


def assert_no_kind_is_routed_twice(broker: Broker) -> None:
    _refuse(broker.registry.duplicates)


def assert_budgets_are_positive(broker: Broker) -> None:
    _refuse(_small_budgets(broker))


def assert_total_budget(broker: Broker, expected: int) -> None:
    """A review gate: whoever adds threads must also change the number in the test."""
    _refuse(_other_total(broker, expected))


def _small_budgets(broker: Broker) -> list[str]:
    queues = broker.registry.queues.values()
    return [f"queue {queue.name!r} has a budget of {queue.budget}." for queue in queues if queue.budget < 1]


def _other_total(broker: Broker, expected: int) -> list[str]:
    budgets = {name: queue.budget for name, queue in broker.registry.queues.items()}
    if (total := sum(budgets.values())) == expected:
        return []
    listed = ", ".join(f"{name} {budget}" for name, budget in budgets.items())
    return [f"the budgets come to {total}, not {expected} ({listed}). If that is meant, change the test."]


def _refuse(problems: list[str]) -> None:
    __tracebackhide__ = True
    if problems:
        raise AssertionError("\n".join(problems))
