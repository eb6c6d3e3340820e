"""The workers stay up, tell the truth, and keep one job from harming another."""

from itertools import pairwise
from math import inf

from tests.chaos import settings
from tests.chaos.ledger import command_of


def gauge(history):
    """At the end, `river_job_active` is 0 for every queue on each worker's /metrics."""
    if not history.events["gauges"]:
        yield "no worker's gauges were read"
    for reading in history.events["gauges"]:
        for queue in settings.KINDS:
            if (active := reading["active"].get(queue)) != 0:
                yield f"{reading['worker']} ends with {active} active jobs in {queue}"


def worker_exit(history):
    """A worker that has booted outlasts any outage, and stops cleanly when it is told to."""
    booted = set(map(command_of, history.booted))
    for entry in history.events["returned"]:
        command = entry["command"]
        expected = [
            {"kill": -9, "term": 0}[fault["sort"]] for fault in history.befell(command, "kill", "term")
        ]
        if command in booted and entry["status"] not in expected:
            yield f"{command} exited with status {entry['status']}"
    for worker, at in history.exited.items():
        if worker in history.booted and history.signalled(worker) > at and worker not in replaced(history):
            yield f"{worker} ended at {at:.3f}, with no signal and no stuck job"


def replaced(history):
    """The processes that a stuck job brought to an end."""
    return {
        run.worker
        for run in history.of_kind("locker")
        if run.how is None and run.end < history.signalled(run.worker)
    }


def waits(history):
    """Each well-behaved job beside the hostile ones, and when it was first done."""
    for id, job in history.sent.items():
        if job.get("prompt"):
            yield job, min((run.end for run in history.runs_of.get(id, ()) if run.how == "ok"), default=inf)


def silent_delay(history):
    """No well-behaved job waits `LONGEST_DELAY` without a 503 from some worker's /healthz.

    Each is asked once a second. A 503 from a command that was told to stop does not count.
    """
    reports = [entry["at"] for entry in history.events["unhealthy"]]
    for job, done in waits(history):
        moments = [job["at"], *(at for at in reports if job["at"] < at < done), done]
        silence = max(later - earlier for earlier, later in pairwise(moments))
        if silence > settings.LONGEST_DELAY:
            yield f"{job['kind']} {job['id']} waited {silence:.1f} s with no unhealthy report"


def stray_program(history):
    """A job's program is gone within 2 s of the job's end, and before the job runs again."""
    runs = {(run.worker, run.labels["run"]): run for run in history.of_kind("program")}
    last_signs = {(sign["worker"], sign["run"]): sign["at"] for sign in history.events["program"]}
    for key, at in last_signs.items():
        run = runs[key]
        if at > history.in_touch_by(run.worker, run.end, ["freeze"]):
            yield f"the program of {run} outlived it by {at - run.end:.1f} s"
        elif not history.frozen_out(run) and any(
            run.start < other.start < at and not history.frozen_out(other)
            for other in history.runs_of[run.id]
        ):
            yield f"the program of {run} ran beside the job's next run"


def catalog(history):
    """Once one deploy is left, the stored routes, limits and schedules are its own."""
    stored = history.events["catalog"][-1]["catalog"]
    for part, declared in settings.catalog(settings.LAST_DEPLOY).items():
        for name in declared.keys() | stored[part].keys():
            if declared.get(name) != stored[part].get(name):
                yield f"{part} has {stored[part].get(name)} for {name}, not {declared.get(name)}"


CHECKS = (gauge, worker_exit, silent_delay, stray_program, catalog)
