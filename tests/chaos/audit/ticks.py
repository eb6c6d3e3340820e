"""Each tick of a schedule makes one job."""

from collections import defaultdict
from math import inf

from tests.chaos import settings
from tests.chaos.history import LEEWAY

# The others start afresh, or stop, as the deploys come and go.
UNBROKEN = ("tick_all", "tick_latest", "tick_moved", *settings.STORED_SCHEDULES)


def ticks_of(history):
    """The runs, by schedule and by tick."""
    ticks = defaultdict(lambda: defaultdict(list))
    for run in history.runs:
        if "tick" in run.labels:
            ticks[run.labels.get("schedule", run.kind)][run.labels["tick"]].append(run)
    return ticks


def double_tick(history):
    """No tick of a declared or stored schedule makes two jobs."""
    for schedule, ticks in ticks_of(history).items():
        for tick, runs in ticks.items():
            if len(jobs := {run.id for run in runs}) > 1:
                yield f"{schedule} has {len(jobs)} jobs for {tick:.0f}"


def _watched(history, moment):
    """Whether any worker was up, thawed and able to reach the database from then until the next tick."""
    until = moment + settings.TICK
    return any(
        booted + LEEWAY < moment
        and min(history.signalled(worker), history.exited.get(worker, inf)) > until
        and not any(
            fault["began"] < until and fault["at"] + LEEWAY > moment
            for fault in history.befell(worker, "crash", "freeze")
        )
        for worker, booted in history.booted.items()
    )


def gaps(history, schedule):
    """Each tick of the storm that made no job, with the excuse for it or None."""
    ticks = ticks_of(history)[schedule]
    first = int(min(history.booted.values()) + LEEWAY) // settings.TICK * settings.TICK + settings.TICK
    for tick in range(first, int(history.events["calm"][0]["at"]), settings.TICK):
        if tick in ticks:
            continue
        previous = max((earlier for earlier in ticks if earlier < tick), default=None)
        if schedule != "tick_latest":
            yield tick, None
        elif previous is not None and ticks[previous][0].start > tick:
            yield tick, "skip rule"
        else:
            yield tick, None if _watched(history, tick) else "downtime"


def missed_tick(history):
    """With `catch_up="all"` there is no gap, even as the kind moves between queues.

    Otherwise a gap needs downtime, or a previous tick that had not started.
    """
    for schedule in UNBROKEN:
        for tick, excuse in gaps(history, schedule):
            if excuse is None:
                yield f"{schedule} has no job for {tick}"


CHECKS = (double_tick, missed_tick)
