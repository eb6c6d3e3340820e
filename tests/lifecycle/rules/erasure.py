"""An erasure cancels a tenant's running jobs and discards the rest."""

from tests.lifecycle.rules import operators
from tests.lifecycle.rules.records import require


def apply(records, before, schedules, tenant, count):
    """`before` has the rows as they were, and `count` is None if the erasure said that it was incomplete.

    Returns the ids of the sends that will now never be done.
    """
    rows = [row for row in before.values() if row.tenant == tenant]
    running = [row.id for row in rows if row.phase == "running"]
    removed = [row.id for row in rows if row.phase != "running"]
    if running:
        operators.change_each(records, before, "cancel", running)
    operators.change_each(records, before, "discard", removed)
    for job in records.live("unseen"):
        job.stored = job.options.get("tenant") != tenant  # A send that a worker had postponed.
    for schedule in schedules.values():
        schedule.active &= schedule.options.get("tenant") != tenant
    records.starts[:] = [
        (kind, None if whose == tenant else whose, *at) for kind, whose, *at in records.starts
    ]

    # A caller of another tenant no longer gets a result that it had yet to read.
    callers = []
    for caller in records.jobs.values():
        for child in caller.children.values():
            if child.row and child.row.tenant == tenant and not child.stored:
                child.endings.add("discarded")
                callers += [caller] if caller.stored and caller.phase != "done" else []
    if count is None:
        require(running or callers, f"the erasure of {tenant}", "is incomplete, with nothing in its way")
    else:
        require(not running, f"the erasure of {tenant}", "is said to be whole while a job runs")
        require(count == len(removed), f"the erasure of {tenant}", f"counted {count} of {len(removed)} jobs")
    return {id for id in records.discarded if (job := records.resolve(id)) and job.id in removed}


def cancel_late_children(records, erased):
    """Unlike a discard, an erasure also reaches the children that commit afterwards."""
    for id in sorted({id for job in records.live() for id in erased.intersection(job.parents) - job.excused}):
        operators.give_up_on(records, id)
