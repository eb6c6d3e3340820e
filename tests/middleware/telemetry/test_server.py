import pytest

from mainline_middleware import TelemetryError, add_health_check, serve_metrics
from tests.middleware.support import get, total


def test_a_process_serves_one_page(app):
    app.run(app.job(app.actor(lambda: None, actor_name="work")))
    address = serve_metrics(0)
    assert serve_metrics() == serve_metrics(address[1]) == ("127.0.0.1", address[1])
    assert total("river_job_count_total", get(address, "/metrics")[1], queue=app.queue) == 1
    assert get(address, "/other")[0] == 404
    with pytest.raises(TelemetryError, match="already serves"):
        serve_metrics(address[1] - 1)


def test_healthz_gives_every_reason_and_recovers(monkeypatch):
    # An earlier test of this process may have left a group that is still stopping.
    monkeypatch.setattr("mainline_middleware.telemetry.server._checks", {})
    address = serve_metrics(0)
    removals = [add_health_check(check) for check in (lambda: None, lambda: "media stopped", lambda: 1 / 0)]
    status, text = get(address, "/healthz")
    for remove in removals:
        remove()
    assert status == 503
    assert "media stopped\n" in text
    assert "ZeroDivisionError" in text
    assert get(address, "/healthz") == (200, "ok\n")


def test_a_port_that_cannot_be_had_is_an_error(script):
    script("""
        import socket
        taken = socket.create_server(("127.0.0.1", 0))
        for port in (taken.getsockname()[1], 70_000):
            try:
                serve_metrics(port)
            except TelemetryError as error:
                assert f"port {port}" in str(error)
            else:
                raise AssertionError(port)
    """)


def test_the_standard_variable_gives_the_first_port_to_try(script):
    script("""
        import os, socket
        os.environ["OTEL_EXPORTER_PROMETHEUS_PORT"] = "ninety"
        try:
            serve_metrics()
        except TelemetryError as error:
            assert "OTEL_EXPORTER_PROMETHEUS_PORT must be a port" in str(error)
        else:
            raise AssertionError

        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        os.environ["OTEL_EXPORTER_PROMETHEUS_PORT"] = f" {port} "
        assert serve_metrics() == ("127.0.0.1", port)
        if os.fork() == 0:
            os._exit(0 if port < serve_metrics()[1] < port + 1000 else 1)
        assert os.wait()[1] == 0
    """)


def test_nine_processes_booting_at_once_serve_nine_pages(script):
    script("""
        import multiprocessing, os

        def worker():
            watch_queues(lambda: [QueueReading(str(os.getpid()), 1, {}, None)])
            barrier.wait(PATIENCE)
            app.broker.emit_after("process_boot")
            from mainline_middleware.telemetry import server
            booted.put((os.getpid(), server._server.address))
            scraped.wait(PATIENCE)

        app, forking = App(), multiprocessing.get_context("fork")
        barrier, booted, scraped = forking.Barrier(9), forking.Queue(), forking.Event()
        for _ in range(9):
            forking.Process(target=worker).start()
        try:
            for pid, address in [booted.get(timeout=PATIENCE) for _ in range(9)]:
                assert address[1] >= 9464
                assert total("river_queue_budget", get(address, "/metrics")[1], queue=str(pid)) == 1
        finally:
            scraped.set()
    """)
