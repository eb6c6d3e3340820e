"""`worker`: run jobs."""

import io
import os
import sys

import click
from dramatiq.threading import is_gevent_active

from mainline_jobs.cli.app import app_option, load_broker
from mainline_jobs.worker.main import run
from mainline_jobs.worker.process import GRACE, Worker, log_to_stderr


@click.command()
@click.argument("queues", nargs=-1, metavar="[QUEUE]...")
@app_option
@click.option(
    "--metrics-port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help="The port for /metrics and /healthz. [default: the first free one from 9464]",
)
@click.option(
    "--metrics-host",
    default="127.0.0.1",
    envvar="OTEL_EXPORTER_PROMETHEUS_HOST",
    show_default=True,
    metavar="ADDRESS",
    help="The address that they listen on.",
)
@click.option("--gevent", is_flag=True, help="Run jobs as greenlets.")
@click.option(
    "--grace",
    type=click.FloatRange(min=0),
    default=GRACE,
    show_default=True,
    metavar="S",
    help="Seconds that running jobs get to finish after SIGTERM.",
)
def worker(
    queues: tuple[str, ...], metrics_port: int | None, metrics_host: str, gevent: bool, grace: float
) -> None:
    """Run a group for each QUEUE, or for every queue, each with its own budget."""
    if gevent and not is_gevent_active():
        # gevent must patch before anything is imported, and much has been.
        patched = ["-m", "gevent.monkey", "--module", "mainline_jobs", *sys.argv[1:]]
        os.execv(sys.executable, [sys.executable, *patched])
    if is_gevent_active():
        from mainline_jobs.worker import hub

        # This must come before the hooks of the app's libraries. OpenTelemetry's yields to the hub.
        os.register_at_fork(after_in_child=hub.leave_behind)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # Or what jobs print would reach a log only at exit.
    broker = load_broker()
    log_to_stderr()
    broker.registry.check(broker)
    run(Worker(broker, queues), grace=grace, metrics_port=metrics_port, metrics_host=metrics_host)
