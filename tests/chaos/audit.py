"""The promises. Each check takes a History, and yields a line for each time that its promise was broken."""

from collections import defaultdict
from itertools import combinations
from math import inf

from tests.chaos import settings
from tests.chaos.history import LEEWAY

# A rate limit counts claims, and the ledger sees starts, which follow them by up to this many seconds.
START_LAG = 1.0


def lost(history):
    for id, job in history.sent.items():
        expected, state = job.get("expect", "done"), history.states.get(id)
        if expected is not None and state is None:
            yield f"{job['kind']} {id} is not in the database"
        elif state == "done" and not any(run.how == "ok" for run in history.runs_of.get(id, ())):
            yield f"{job['kind']} {id} is done, but never ran to its end"


def stuck(history):
    for id, state in history.states.items():
        expected = history.sent.get(id, {}).get("expect", "done")
        if state != expected:
            yield f"{history.sent.get(id, {}).get('kind', 'job')} {id} is {state}, not {expected or 'absent'}"


def never_sent(history):
    for run in history.runs:
        if run.tick is None and run.id not in history.sent:
            yield f"{run} ran, though no send made it"
        elif history.sent.get(run.id, {}).get("expect", "done") is None:
            yield f"{run} ran, though its send was rolled back"


def overlap(history):
    for runs in history.runs_of.values():
        for first, second in combinations(runs, 2):
            if second.start < first.end and not (history.frozen_out(first) or history.frozen_out(second)):
                yield f"{second} started during its run on {first.worker}"


def repeat(history):
    for run, excuse in history.repeats():
        if excuse is None:
            yield f"{run} had run before, with no kill, interrupting shutdown or long freeze to explain it"


def attempts(history):
    """Only a job's own failure uses an attempt, and each failure is followed by the next."""
    for id, runs in history.runs_of.items():
        job = history.sent.get(id, {})
        last = settings.DOOMED_ATTEMPTS if job.get("expect") == "dead" else job.get("fails", 0) + 1
        made = sorted({run.attempt for run in runs})
        if made != list(range(1, last + 1)) and id not in history.crashed_out:
            yield f"{runs[0].kind} {id} made attempts {made}, not 1 to {last}"


def crashed_out(history):
    """A job that is caught in three crashes is dead by design, but the crashes must have been real."""
    frozen = {freeze["worker"] for freeze in history.long_freezes}
    for entry in history.events["crashed_out"]:
        real = [worker for worker in entry["workers"] if history.cut_short(worker) < inf or worker in frozen]
        if len(real) < 3:
            yield f"job {entry['id']} is dead after crashes of {entry['workers']}, of which {real} were real"


def early(history):
    """Delays, pauses and open transactions."""
    for run in history.runs:
        if (wait := history.sent.get(run.id, {}).get("not_before", 0) - run.start) > 0:
            yield f"{run} started {wait:.3f} s early"


def order(history):
    """Pipelines, group callbacks and the fan-in."""
    for id, job in history.sent.items():
        for parent in job.get("after", ()):
            done = min((run.end for run in history.runs_of.get(parent, ()) if run.how == "ok"), default=inf)
            for run in history.runs_of.get(id, ()):
                if run.start < done:
                    yield f"{run} started before {parent} was done"


def crowds(history, runs):
    """Each run, and how many were running once it had started. A rescue frees a frozen run's place."""
    ends = []
    for run in runs:
        if not history.frozen_out(run):
            ends = [end for end in ends if end > run.start] + [run.end]
            yield run, len(ends)


def fleet_limit(history):
    for run, running in crowds(history, history.of_kind("capped")):
        if running > settings.FLEET_LIMIT:
            yield f"{run} made {running} at once"


def concurrency_key(history):
    by_key = defaultdict(list)
    for run in history.of_kind("keyed"):
        by_key[history.sent.get(run.id, {}).get("key")].append(run)
    for key, runs in by_key.items():
        for run, running in crowds(history, runs):
            if running > 1:
                yield f"{run} started while another job had key {key!r}"


def rate_limit(history):
    def held_up(run):
        freezes = history.befell(run.worker, "freeze")
        return any(freeze["began"] < run.start < freeze["at"] + START_LAG for freeze in freezes)

    runs = [run for run in history.of_kind("rated") if not held_up(run)]
    for first, last in zip(runs, runs[settings.RATE :], strict=False):
        if (span := last.start - first.start) < settings.RATE_PERIOD - START_LAG:
            yield f"{last} was start {settings.RATE + 1} within {span:.3f} s"


def unique_key(history):
    by_key = defaultdict(list)
    for job in history.sent.values():
        if "unique_key" in job:
            by_key[job["unique_key"]].append(job)
    for key, jobs in by_key.items():
        for first, second in combinations(jobs, 2):
            if max(first["at"], second["at"]) < min(first["not_before"], second["not_before"]):
                yield f"{first['id']} and {second['id']} both waited with key {key!r}"
    for send in history.events["asked"]:
        if not any(run.start > send["began"] for run in history.runs_of.get(send["id"], ())):
            yield f"a send with key {send['key']!r} was given {send['id']}, which did not start after it"


def cancel(history):
    for order in history.events["cancelled"]:
        had_not_started = order["at"] < history.sent[order["id"]].get("not_before", 0)
        for run in history.runs_of.get(order["id"], ()):
            if had_not_started or run.end > history.in_touch_by(run.worker, order["at"]):
                yield f"{run} ran for {run.end - order['at']:.1f} s after it was cancelled"


def _ticks(history, kind):
    ticks = defaultdict(list)
    for run in history.of_kind(kind):
        ticks[run.tick].append(run)
    return ticks


def double_tick(history):
    for kind in settings.KINDS["clock"]:
        for tick, runs in _ticks(history, kind).items():
            if len(jobs := {run.id for run in runs}) > 1:
                yield f"{kind} has {len(jobs)} jobs for {tick:.0f}"


def _watched(history, moment):
    """Whether any worker was up, thawed and able to reach the database from then until the next tick."""
    until = moment + settings.TICK
    return any(
        booted + LEEWAY < moment
        and history.signalled.get(worker, {"began": inf})["began"] > until
        and not any(
            fault["began"] < until and fault["at"] + LEEWAY > moment
            for fault in history.befell(worker, "crash", "freeze")
        )
        for worker, booted in history.booted.items()
    )


def gaps(history, kind):
    """Each tick of the storm that made no job, with the excuse for it or None."""
    ticks = _ticks(history, kind)
    first = int(min(history.booted.values()) + LEEWAY) // settings.TICK * settings.TICK + settings.TICK
    for tick in range(first, int(history.events["calm"][0]["at"]), settings.TICK):
        if tick in ticks:
            continue
        previous = max((earlier for earlier in ticks if earlier < tick), default=None)
        if kind == "tick_all":
            yield tick, None
        elif previous is not None and ticks[previous][0].start > tick:
            yield tick, "skip rule"
        else:
            yield tick, None if _watched(history, tick) else "downtime"


def missed_tick(history):
    for kind in settings.KINDS["clock"]:
        for tick, excuse in gaps(history, kind):
            if excuse is None:
                yield f"{kind} has no job for {tick}"


def gauge(history):
    if not history.events["gauges"]:
        yield "no worker's gauges were read"
    for reading in history.events["gauges"]:
        for queue in settings.KINDS:
            if (active := reading["active"].get(queue)) != 0:
                yield f"{reading['worker']} ends with {active} active jobs in {queue}"


def worker_exit(history):
    """A worker that has booted outlasts any outage, and stops cleanly when it is told to."""
    for entry in history.events["exited"]:
        worker = entry["worker"]
        expected = {"kill": -9, "term": 0}.get(history.signalled.get(worker, {}).get("sort"))
        if worker in history.booted and entry["status"] != expected:
            yield f"{worker} exited with status {entry['status']}"


CHECKS = (
    *(lost, stuck, never_sent, overlap, repeat, attempts, crashed_out, early, order),
    *(fleet_limit, concurrency_key, rate_limit, unique_key, cancel, double_tick, missed_tick),
    *(gauge, worker_exit),
)


def audit(history):
    """The violations, by the name of the check that found them."""
    found = {check.__name__: list(check(history)) for check in CHECKS}
    return {name: lines for name, lines in found.items() if lines}
