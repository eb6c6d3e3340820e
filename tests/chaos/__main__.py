"""`make chaos`: storm a fleet, audit its ledger, and give a verdict for each seed."""

import itertools
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import click

from tests.chaos import audit, ledger, settings
from tests.chaos.audit import limits, sagas, ticks, workers
from tests.chaos.history import History
from tests.chaos.load import FULL_SIZE
from tests.chaos.mixed import audit as mixed_audit
from tests.chaos.mixed.run import run as run_mixed
from tests.chaos.run import run


def tally(words):
    counts = Counter(words)
    parts = ", ".join(f"{count:,} {word}" for word, count in sorted(counts.items()))
    return f"{counts.total():,} ({parts})" if counts else "0"


def fullest(history, runs):
    return max((running for _, running in limits.crowds(history, runs)), default=0)


def figures(history):
    calm = history.events["calm"][0]["at"]
    in_storm = len({run.id for run in history.runs if run.how == "ok" and run.end < calm})
    sorts = ("long freeze" if fault in history.long_freezes else fault["name"] for fault in history.faults)
    hostile = (job["kind"] for job in history.sent.values() if job["kind"] in settings.KINDS["hostile"][1:])
    tenants = limits.by_tenant(history, *settings.KINDS["tenants"])
    busiest = max(fullest(history, runs) for runs in tenants.values())
    capped = fullest(history, history.of_kind("capped"))
    longest = max(done - job["at"] for job, done in workers.waits(history))
    stepped = [job for job in history.sent.values() if "steps" in job]
    cut_off = sum(run.how not in ("ok", "snoozed") for run in history.of_kind("durable"))
    stored = sum(
        len(of_one) for name, of_one in ticks.ticks_of(history).items() if name in settings.STORED_SCHEDULES
    )
    parents = len({run.id for run in history.of_kind("fan_in_parent")})
    orders = sagas.orders(history)
    return {
        "faults": tally(sorts),
        "commands": tally(
            history.deploys[command] for command in set(map(ledger.command_of, history.booted))
        ),
        "processes": f"{len(history.booted)}; {len(workers.replaced(history))} had a stuck job",
        "jobs": f"{tally(history.states.values())}; {in_storm:,} done during the storm",
        "repeats": tally(excuse or "unexplained" for _, excuse in history.repeats()),
        "three crashes": f"{len(history.crashed_out)} dead by design, with the poison",
        "fan-in": f"{parents:,} parents; runs of the child: {len(history.of_kind('fan_in_child'))}",
        "fleet limit": f"at most {capped} of {settings.FLEET_LIMIT} at once",
        "missed ticks": tally(excuse or "unexplained" for _, excuse in ticks.gaps(history, "tick_latest")),
        "stored ticks": f"{stored:,}",
        "tenants": f"{len(tenants)}; at most {busiest} at once",
        "async runs": tally(run.labels["async"] for run in history.runs if "async" in run.labels),
        "hostile jobs": tally(hostile),
        "beside them": f"waits up to {longest:.1f} s; {len(history.events['unhealthy'])} unhealthy reports",
        "steps": f"{len(stepped):,} jobs, {sum(job.get('signals', 0) for job in stepped):,} signals, "
        f"{sum(job.get('children', 0) for job in stepped):,} children; {cut_off:,} runs cut off",
        "orders": f"{tally(entries[-1] if entries else 'nothing' for _, entries in orders)} by last entry; "
        f"{sum(job['id'] in history.called_off for job, _ in orders):,} were sent a cancel",
    }


def main_storm(seed, jobs, faults, folder):
    run(seed, jobs, faults, folder)
    history = History(ledger.read(folder))
    return figures(history), audit.audit(history), audit.CHECKS


def mixed_storm(seed, jobs, faults, folder):
    run_mixed(seed, max(faults // 3, 1), folder)
    record = mixed_audit.Record(ledger.read(folder))
    return mixed_audit.figures(record), mixed_audit.audit(record), mixed_audit.CHECKS


STORMS = {"main": main_storm, "mixed": mixed_storm}


@click.command()
@click.option("--seed", "seeds", type=int, multiple=True, default=(1, 2, 3), help="Repeat it for several.")
@click.option("--jobs", type=click.IntRange(min=1), default=FULL_SIZE, show_default=True)
@click.option("--faults", type=click.IntRange(min=1), default=60, show_default=True)
@click.option("--only", type=click.Choice(list(STORMS)), help="Run one of each seed's two storms.")
def main(seeds, jobs, faults, only):
    """Run three workers through a storm of faults on a private PostgreSQL, and audit what their jobs did."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the workers are stopped too.
    click.echo(
        f"Timings are the defaults, but silent is {settings.SILENT:g} s instead of 90 s. "
        f"Workers have a grace of {settings.GRACE:g} s."
    )
    failed = False
    for seed, storm in itertools.product(seeds, [only] if only else STORMS):
        folder = Path(tempfile.mkdtemp(prefix=f"mainline-chaos-{seed}-"))
        click.echo(f"\nSeed {seed}, {storm} storm: running, with its ledger and logs in {folder}")
        began = time.monotonic()
        summary, violations, checks = STORMS[storm](seed, jobs, faults, folder)
        for name, figure in summary.items():
            click.echo(f"  {name:<14} {figure}")
        for check, lines in violations.items():
            click.echo(f"  VIOLATED {check}, {len(lines):,} times:")
            click.echo("\n".join(f"    {line}" for line in lines[:5]))
        verdict = "FAILED" if violations else f"passed all {len(checks)} checks"
        click.echo(f"Seed {seed}, {storm} storm: {verdict} in {time.monotonic() - began:.0f} s")
        if violations:
            failed = True
        else:
            shutil.rmtree(folder)
    sys.exit(failed)


if __name__ == "__main__":
    main()
