from pathlib import Path

import pytest

from mainline_actors import broker
from mainline_jobs.testing import assert_routing
from tests.support import App

ROOT = Path(__file__).parents[2]


@pytest.mark.dramatiq
def test_the_routing_is_sound_and_the_budgets_come_to_36():
    assert_routing(broker, total_budget=36)


def test_the_failing_refresh_loop_can_take_two_threads_and_starve_nobody():
    routes = broker.registry.routes.values()
    assert [route.kind for route in routes if route.queue == "signing_refresh"] == ["profile_auto_refresh"]
    assert broker.registry.queues["signing_refresh"].fleet_limit == 2


def test_the_procfile_is_current():
    done = App(ROOT, "").run("procfile", "--check", "--app", "mainline_actors")
    assert done.returncode == 0, done.stderr
