"""`make chaos`: storm a fleet, audit its ledger, and give a verdict for each seed."""

import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import click

from tests.chaos import audit, ledger, settings
from tests.chaos.history import History
from tests.chaos.load import FULL_SIZE
from tests.chaos.run import run


def tally(words):
    counts = Counter(words)
    parts = ", ".join(f"{count:,} {word}" for word, count in sorted(counts.items()))
    return f"{counts.total():,} ({parts})" if counts else "0"


def figures(history):
    calm = history.events["calm"][0]["at"]
    in_storm = len({run.id for run in history.runs if run.how == "ok" and run.end < calm})
    busy = sum(
        any(
            run.start < fault["began"] < run.end and fault["worker"] in (run.worker, None)
            for run in history.runs
        )
        for fault in history.faults
    )
    sorts = ("long freeze" if fault in history.long_freezes else fault["sort"] for fault in history.faults)
    fullest = max((running for _, running in audit.crowds(history, history.of_kind("capped"))), default=0)
    parents = len({run.id for run in history.of_kind("fan_in_parent")})
    return {
        "faults": f"{tally(sorts)}; {busy} struck running jobs",
        "jobs": f"{tally(history.states.values())}; {in_storm:,} done during the storm",
        "repeats": tally(excuse or "unexplained" for _, excuse in history.repeats()),
        "three crashes": f"{len(history.crashed_out)} dead by design, then retried",
        "fan-in": f"{parents:,} parents; runs of the child: {len(history.of_kind('fan_in_child'))}",
        "fleet limit": f"at most {fullest} of {settings.FLEET_LIMIT} at once",
        "missed ticks": tally(excuse or "unexplained" for _, excuse in audit.gaps(history, "tick_latest")),
    }


@click.command()
@click.option("--seed", "seeds", type=int, multiple=True, default=(1, 2, 3), help="Repeat it for several.")
@click.option("--jobs", type=click.IntRange(min=1), default=FULL_SIZE, show_default=True)
@click.option("--faults", type=click.IntRange(min=1), default=60, show_default=True)
def main(seeds, jobs, faults):
    """Run three workers through a storm of faults on a private PostgreSQL, and audit what their jobs did."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the workers are stopped too.
    click.echo(
        f"Timings are the defaults, but silent is {settings.SILENT:g} s instead of 90 s. "
        f"Workers have a grace of {settings.GRACE:g} s."
    )
    failed = False
    for seed in seeds:
        folder = Path(tempfile.mkdtemp(prefix=f"mainline-chaos-{seed}-"))
        click.echo(f"\nSeed {seed}: running, with its ledger and logs in {folder}")
        began = time.monotonic()
        run(seed, jobs, faults, folder)
        history = History(ledger.read(folder))
        for name, figure in figures(history).items():
            click.echo(f"  {name:<14} {figure}")
        violations = audit.audit(history)
        for check, lines in violations.items():
            click.echo(f"  VIOLATED {check}, {len(lines):,} times:")
            click.echo("\n".join(f"    {line}" for line in lines[:5]))
        verdict = "FAILED" if violations else f"passed all {len(audit.CHECKS)} checks"
        click.echo(f"Seed {seed}: {verdict} in {time.monotonic() - began:.0f} s")
        if violations:
            failed = True
        else:
            shutil.rmtree(folder)
    sys.exit(failed)


if __name__ == "__main__":
    main()
