import threading

from tests.support import wait_until


def test_a_stopping_worker_shows_the_threads_that_it_still_holds(site, routed, start_worker, database):
    gate = threading.Event()
    hold = routed(budget=2, actor_name="hold")(lambda: gate.wait())
    worker = start_worker()
    hold.send()
    wait_until(
        worker.consumers["work"].running
    )  # Started, not only claimed, or the drain would hand it back.
    worker.consumers["work"].drain()
    wait_until(lambda: database.query("SELECT stopping FROM dramatiq.worker") == [(True,)])
    page = site.test_client().get("/workers").text
    gate.set()

    assert "stopping" in page
    assert "1 of 2" in page
