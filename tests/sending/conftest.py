from unittest import mock

import dramatiq
import pytest

from mainline_jobs import Broker, Registry, actor


@pytest.fixture
def work(routed, ran):
    return routed(actor_name="work")(lambda value: ran.append(value))


@pytest.fixture
def unconnected():
    """Declares an actor on a broker with no database, for what is refused before anything is written."""
    broker = Broker(registry=Registry())
    broker.registry.add_queue("work", budget=1)
    broker.registry.add_kind("work", queue="work")
    with mock.patch.object(dramatiq.broker, "global_broker", broker):
        yield lambda fn, **options: actor(fn, actor_name="work", broker=broker, **options)
