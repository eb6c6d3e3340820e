"""`worker`: run jobs."""

import io
import math
import os
import sys
from typing import Any, NamedTuple, NoReturn

import click

from mainline_jobs.cli.naming import app_name, app_option
from mainline_jobs.supervisor.launch import Assignment, become_supervisor, inherited_assignment


class WorkerOptions(NamedTuple):
    queues: tuple[str, ...]
    gevent: bool
    metrics_port: int | None
    metrics_host: str
    grace: float
    processes: int | None
    max_memory: int | None


_WORKER_DETAILS = """
\b
Environment variables:
  OTEL_EXPORTER_PROMETHEUS_HOST  The default for --metrics-host.

With --processes, the metrics' ports count up from --metrics-port, queue by queue. It is an error if a port
that you chose is taken.

For --max-memory, a MB is 1,048,576 bytes, and the programs that jobs start are not counted. A worker that is
already past the limit as it boots refuses to start.

--reload watches the Python files under the current folder and in the app's package. At a change, new
processes start and the old ones stop as on SIGTERM. If the new code does not boot, the command prints the
error and waits for the next change.

A successor that fails to boot is tried again every few seconds, and a worker with stuck threads works on
meanwhile. One that hangs as it boots is killed after 30 s, or three times as long as the last boot if that is
more, and gets twice as long at the next try. A first boot gets ten minutes.

A second SIGTERM does not end the grace, since platforms often send two. Ctrl-Z suspends the workers too, and
SIGKILL ends them and their jobs' programs. Outside Linux, a program with a process group of its own outlives
its worker.

If fewer than two connections are free for each process, one process logs an error and starts. Several wait
3 s for room, and then refuse to start.

The command ends within 5 s of the grace, so set your platform's stop timeout at least that far above --grace.

\b
Exit codes:
  0  SIGTERM, SIGINT, SIGHUP or SIGQUIT stopped it.
  1  A worker failed its first boot, as with wrong routing or no database.
     An app that exits as it is imported gives its own code.
"""


@click.command(epilog=_WORKER_DETAILS)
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
    help="The address for /metrics and /healthz.",
)
@click.option("--gevent", is_flag=True, help="Run jobs as gevent's greenlets, and not as threads.")
@click.option(
    "--grace",
    type=click.FloatRange(min=0),
    default=25.0,
    show_default=True,
    metavar="S",
    help="Seconds that running jobs get to finish after SIGTERM.",
)
@click.option(
    "--processes",
    type=click.IntRange(min=1),
    metavar="N",
    help="Give each queue N processes of its own, each with the queue's budget. [default: one for all]",
)
@click.option(
    "--max-memory",
    type=click.IntRange(min=1),
    metavar="MB",
    help="Replace a process whose resident memory passes this, once its jobs have finished.",
)
@click.option("--reload", is_flag=True, help="Restart when a Python file changes. For development.")
def worker(reload: bool, **given: Any) -> None:
    """Run the jobs of each QUEUE, or of every queue.

    Each queue gets threads of its own, up to its budget. The worker checks the app's routing and the schema
    before it claims a job. Once it is running, it waits out any outage of the database.
    """
    options = WorkerOptions(**given)
    if math.isnan(options.grace):
        raise click.BadParameter("it must be a number of seconds.", param_hint="'--grace'")
    if (assignment := inherited_assignment()) is None:
        watch = (app_name() or "") if reload else None
        become_supervisor(grace=options.grace, gevent=options.gevent, watch=watch)
    _work(options, assignment)


def _work(options: WorkerOptions, assignment: Assignment) -> NoReturn:
    # We import these only in a worker process. The supervisor has no use for them.
    from dramatiq.threading import is_gevent_active

    from mainline_jobs.cli.app import load_broker
    from mainline_jobs.errors import ConfigurationError
    from mainline_jobs.supervisor.link import WorkerStatus
    from mainline_jobs.supervisor.patched import replace_gevent_hub
    from mainline_jobs.worker.process.main import run
    from mainline_jobs.worker.process.signals import drop_unhandled_signals
    from mainline_jobs.worker.process.supervisor_client import SupervisorClient
    from mainline_jobs.worker.process.worker import Worker, log_to_stderr

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # Or what jobs print would reach a log only at exit.
    drop_unhandled_signals()
    broker = load_broker()
    if is_gevent_active() and not options.gevent:  # The app has patched the standard library itself.
        os.register_at_fork(after_in_child=replace_gevent_hub)
    log_to_stderr()
    broker.registry.check(broker)
    names = dict.fromkeys(options.queues or broker.registry.queues)
    queues, report = [broker.registry.declared(name).name for name in names], WorkerStatus()
    if options.processes and queues:
        queue = assignment.queue or queues[assignment.slot // options.processes % len(queues)]
        queues, report = [queue], WorkerStatus(queue=queue, slots=len(queues) * options.processes)
    port = options.metrics_port
    if port and port + report.slots - 1 > 65535:
        raise ConfigurationError(f"{report.slots} processes need as many ports. Lower --metrics-port.")

    is_first = assignment.slot == 0 and not assignment.queue  # The others start once it has booted.
    worker, grace = Worker(broker, queues, processes=report.slots if is_first else 1), options.grace
    signals: list[int] = []
    client = SupervisorClient(
        worker, assignment.link, report, signals, grace=grace, max_memory=options.max_memory
    )
    port = port and port + assignment.slot
    run(worker, client, signals, grace=grace, metrics_port=port, metrics_host=options.metrics_host)
