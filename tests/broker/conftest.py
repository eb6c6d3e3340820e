import dramatiq
import pytest


@pytest.fixture(params=["ours", "dramatiq"])
def start_either_worker(request, broker, start_worker):
    """Start our worker, and in a second run of the test Dramatiq's own."""

    def start():
        if request.param == "ours":
            return start_worker()
        threads = sum(queue.budget for queue in broker.registry.queues.values())
        worker = dramatiq.Worker(broker, worker_threads=threads, worker_timeout=20)
        worker.start()
        request.addfinalizer(worker.stop)
        return worker

    return start


@pytest.fixture
def ran():
    return []
