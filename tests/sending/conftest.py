import pytest


@pytest.fixture
def work(routed, ran):
    return routed(actor_name="work")(lambda value: ran.append(value))
