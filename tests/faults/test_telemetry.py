import signal
import socket

from tests.faults.support import send, start, write
from tests.support import COMMAND, wait_for_state, wait_until


def test_a_silent_collector_holds_up_neither_jobs_nor_metrics_nor_exit(app, mode):
    write(app)
    with socket.create_server(("127.0.0.1", 0)) as collector:
        worker = start(
            app,
            *mode,
            OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{collector.getsockname()[1]}",
            # An exit that waited for the export would wait this long.
            OTEL_EXPORTER_OTLP_TIMEOUT="3600",
            no_proxy="127.0.0.1",
        )
        wait_for_state(app.database, send(app, "quick", "a"), "done")
        assert worker.metric("river_job_count_total", status="ok") == 1
        worker.signal(signal.SIGTERM)
        assert worker.wait(timeout=20) == 0
        collector.settimeout(5)
        collector.accept()[0].close()  # It did try.


def test_nine_workers_on_one_host_serve_nine_pages(app):
    write(app, budget=1)
    workers = [app.start([*COMMAND, "worker"]) for _ in range(9)]
    for n in range(9):
        send(app, "gated", n)
    wait_until(lambda: len(app.notes) == 9, timeout=90)
    assert [worker.metric("river_job_active", queue="work") for worker in workers] == [1] * 9
    published = app.database.query("SELECT DISTINCT 'http://' || metrics_address FROM dramatiq.worker")
    assert sorted(published) == sorted((worker.address,) for worker in workers)
