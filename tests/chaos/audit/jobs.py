"""Each job runs to its own end, once, and in its turn."""

from collections import defaultdict
from itertools import combinations
from math import inf

from tests.chaos.ledger import command_of


def lost(history):
    """Every acknowledged job is still there, and one that is done has run to its end."""
    for id, job in history.sent.items():
        expected, state = job.get("expect", "done"), history.states.get(id)
        if expected is not None and state is None:
            yield f"{job['kind']} {id} is not in the database"
        elif state == "done" and not any(run.how == "ok" for run in history.runs_of.get(id, ())):
            yield f"{job['kind']} {id} is done, but never ran to its end"


def stuck(history):
    """Every job ends as it should: done, dead if it always fails, or cancelled if it was cancelled."""
    for id, state in history.states.items():
        expected = history.sent.get(id, {}).get("expect", "done")
        if state != expected and not (state == "cancelled" and id in history.called_off):
            yield f"{history.sent.get(id, {}).get('kind', 'job')} {id} is {state}, not {expected or 'absent'}"


def never_sent(history):
    """Nothing runs that was not sent: no rolled-back send, and no send that matched a unique key."""
    for run in history.runs:
        if run.id not in history.sent and not {"tick", "caller", "order"} & run.labels.keys():
            yield f"{run} ran, though no send made it"
        elif history.sent.get(run.id, {}).get("expect", "done") is None:
            yield f"{run} ran, though its send was rolled back"


def overlap(history):
    """No job overlaps itself, except across a long freeze."""
    for runs in history.runs_of.values():
        for first, second in combinations(runs, 2):
            if second.start < first.end and not (history.frozen_out(first) or history.frozen_out(second)):
                yield f"{second} started during its run on {first.worker}"


def repeat(history):
    """An attempt runs again only for a reason that `History.excuse` accepts.

    This covers pipeline steps, group callbacks and the fan-in's child too.
    """
    for run, excuse in history.repeats():
        if excuse is None:
            yield f"{run} had run before, with no kill, interrupting shutdown or long freeze to explain it"


def attempts(history):
    """Only a job's own failure uses an attempt, and each failure is followed by the next."""
    for id, runs in history.runs_of.items():
        job = history.sent.get(id, {})
        made = sorted({run.attempt for run in runs})
        last = job.get("attempts", job.get("fails", 0) + 1)
        if {"steps", "fate"} & job.keys():  # The storm, or a cancel, decides how often it fails.
            failed = {run.attempt for run in runs if run.how == "failed"}
            last = next((attempt for attempt in made if attempt not in failed), made[-1])
        if made != list(range(1, last + 1)) and id not in history.crashed_out:
            yield f"{runs[0].kind} {id} made attempts {made}, not 1 to {last}"


def own_error(history):
    """A job that is meant to die does so of its own error."""
    for id, error in history.errors.items():
        job = history.sent.get(id, {})
        if error != job.get("error", error):
            yield f"{job['kind']} {id} died of {error}, not {job['error']}"


def crashed_out(history):
    """A job that is caught in three crashes is dead by design, but the crashes must have been real."""
    frozen = {freeze["worker"] for freeze in history.long_freezes}
    real = {
        worker.partition(".")[2]
        for worker in history.booted.keys() | history.exited.keys()
        if history.cut_short(worker)[0] < inf or command_of(worker) in frozen
    }
    for entry in history.events["crashed_out"]:
        id, endings = entry["id"], entry["endings"]
        crashes = [pid in real for ending, pid in endings if ending == "crashed"]
        if sum(crashes) < 3 or endings[-1][0] != "dead":
            yield f"job {id} is dead after {endings}, with {sum(crashes)} real crashes"
        elif len(crashes) > 3 and history.sent.get(id, {}).get("kind") == "poison":
            yield f"poison {id} was allowed {len(crashes)} crashes"


def early(history):
    """No job starts before its delay ends, its transaction commits, or its pause is resumed or ends."""
    for run in history.runs:
        if (wait := history.sent.get(run.id, {}).get("not_before", 0) - run.start) > 0:
            yield f"{run} started {wait:.3f} s early"


def order(history):
    """Pipeline steps, group callbacks and the fan-in's child start after all that they follow."""
    for id, job in history.sent.items():
        for parent in job.get("after", ()):
            done = min((run.end for run in history.runs_of.get(parent, ()) if run.how == "ok"), default=inf)
            for run in history.runs_of.get(id, ()):
                if run.start < done:
                    yield f"{run} started before {parent} was done"


def unique_key(history):
    """Forty racing sends make one job, and each send's job starts after that send."""
    by_key = defaultdict(list)
    for job in history.sent.values():
        if "unique_key" in job:
            by_key[job["unique_key"]].append(job)
    for key, jobs in by_key.items():
        for first, second in combinations(jobs, 2):
            if max(first["at"], second["at"]) < min(first["not_before"], second["not_before"]):
                yield f"{first['id']} and {second['id']} both waited with key {key!r}"
    for send in history.events["asked"]:
        job = history.merged.get(send["id"], send["id"])
        if not any(run.start > send["began"] for run in history.runs_of.get(job, ())):
            yield f"a send with key {send['key']!r} was given {job}, which did not start after it"


def cancel(history):
    """A cancelled job never starts if it was waiting, and stops if it was running."""
    for order in history.events["cancelled"]:
        had_not_started = order["at"] < history.sent[order["id"]].get("not_before", 0)
        for run in history.runs_of.get(order["id"], ()):
            if had_not_started or run.end > history.in_touch_by(run.worker, order["at"]):
                yield f"{run} ran for {run.end - order['at']:.1f} s after it was cancelled"


CHECKS = (
    lost,
    stuck,
    never_sent,
    overlap,
    repeat,
    attempts,
    own_error,
    crashed_out,
    early,
    order,
    unique_key,
    cancel,
)
