"""The demo's command and what it prints."""

import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack

import click
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table

from mainline_actors.demo.layouts import ARRIVAL, ISOLATED, LAYOUTS, Layout
from mainline_actors.demo.phase import CRON_JOBS, SCAN_SECONDS, SCANS, Measured, run_phase
from mainline_jobs import MainlineError
from mainline_jobs.local import scratch_database

INTRODUCTION = f"""\
At 02:00 the rank scan fans out to {SCANS} jobs, and {CRON_JOBS} short cron jobs arrive
while they run. The workers and PostgreSQL are real. The App Store is a loopback
stand-in, and a scan takes {SCAN_SECONDS} s instead of minutes.
"""


@click.command("mainline-demo", context_settings={"help_option_names": ["-h", "--help"]})
def demo() -> None:
    """Replay a burst of slow jobs beside short ones: in one pool, in a fair pool, and in nine queues.

    It works in scratch databases, on DATABASE_URL's server if that is set, and removes them.
    """
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # So that it cleans up.
    console = Console(highlight=False, markup=False)
    console.print(INTRODUCTION)
    try:
        with ExitStack() as stack:
            urls = [stack.enter_context(scratch_database()) for _ in LAYOUTS]
            report(console, *(_replay(console, *run) for run in zip(LAYOUTS, urls, strict=True)))
    except MainlineError as error:
        raise click.ClickException(str(error)) from None


def _replay(console: Console, layout: Layout, url: str) -> Measured:
    threads = sum(queue.budget for queue in layout.registry.queues.values())
    columns = (f"{layout.title}, {threads} threads".ljust(32), BarColumn(20), MofNCompleteColumn(), "jobs")
    with Progress(*columns, TimeElapsedColumn(), console=console, refresh_per_second=5) as bar:
        task = bar.add_task("", total=SCANS + CRON_JOBS)
        return run_phase(layout, url, progress=lambda done: bar.update(task, completed=done))


def report(console: Console, arrival: Measured, fair: Measured, isolated: Measured) -> None:
    for layout, measured in ((ARRIVAL, arrival), (ISOLATED, isolated)):
        for url, lines in measured.metrics.items():
            console.print(f"\n{layout.title}: read from {url} mid-burst", style="bold")
            console.print("\n".join(f"  {line}" for line in lines), style="dim", soft_wrap=True)

    rows: dict[str, Callable[[Measured], str]] = {
        "Cron wait, p50": lambda measured: f"{measured.cron_wait(50) * 1000:,.1f} ms",
        "Cron wait, p95": lambda measured: f"{measured.cron_wait(95) * 1000:,.1f} ms",
        "Scans at once, peak": lambda measured: str(measured.peak_scans),
        "Whole scan": lambda measured: f"{measured.scan_time:.1f} s",
    }
    table = Table("", box=box.SIMPLE_HEAD)
    for layout in LAYOUTS:
        table.add_column(layout.title, justify="right")
    for label, show in rows.items():
        table.add_row(label, show(arrival), show(fair), show(isolated))
    console.print(table)
    p95 = rows["Cron wait, p95"]
    console.print(
        f"Fairness took cron's p95 wait from {p95(arrival)} to {p95(fair)}: cron gets the next\n"
        "free thread, but has to wait for a scan to end before there is one.\n"
        f"With threads of its own, cron waited {p95(isolated)}. The price: held to {isolated.peak_scans} "
        f"threads,\nthe scan took {isolated.scan_time / arrival.scan_time:.1f} times as long."
    )
