"""What each of an operator's changes does, and how many jobs it says that it changed."""

from tests.lifecycle.rules.records import FINISHED, require


def apply(records, before, action, ids, chosen, count, to=None):
    """`before` has the rows as they were. Each rule says whether it changes its job, or None for either."""
    if ids:
        jobs = [job for id in ids if (job := records.resolve(id)) and job.id in before]
    else:
        rows = [row for row in before.values() if all(getattr(row, k) == v for k, v in chosen.items())]
        jobs = [records.jobs[row.id] for row in rows]
    rule = {"cancel": _cancel, "retry": _retry, "discard": _discard, "move": _move}[action]
    verdicts = [rule(records, job, before[job.id], to) for job in jobs]
    if action == "discard" and ids and not jobs:
        verdicts = [give_up_on(records, ids[0])]
    least, most = verdicts.count(True), len(verdicts) - verdicts.count(False)
    require(least <= count <= most, action, f"says that it changed {count} jobs, not {least} to {most}")


def change_each(records, before, action, ids):
    """For a change that is part of another, and so has no count of its own."""
    for id in ids:
        {"cancel": _cancel, "discard": _discard}[action](records, records.jobs[id], before[id], None)


def _cancel(records, job, was, to):
    if was.phase in FINISHED:
        return False
    # One that is compensating is left to finish.
    unsure = job.stepped and (job.cancelling or job.may_cancel)
    if not unsure:
        _cancel_children(job)
    for child in job.descendants():
        child.may_cancel = True
    if job.stepped:
        job.may_cancel = True
        if not unsure:
            job.cancelling, job.earliest = True, 0.0
            if job.phase == "waiting":
                job.due = 0.0
    elif job.phase == "running":
        job.flagged = True
    else:
        job.end("cancelled", records.clock.now)
    return None if unsure else True


def _cancel_children(job):
    for child in job.children.values():
        child.must_cancel |= child.phase == "waiting" and not child.has_run and not child.endings
    for child in job.descendants():
        child.may_cancel = True


def _retry(records, job, was, to):
    if was.phase in ("done", "running"):
        return False
    job.cancelling = False
    for child in job.descendants():
        child.may_return, child.cancelling, child.must_cancel = True, False, False
    if was.phase == "waiting":
        job.earliest = 0.0
        job.forced |= job.deadline is not None  # No later send puts it off again.
        if was.state not in ("scheduled", "retrying") or job.absorbed or job.sends:
            if job.id in records.rows and records.rows[job.id].crashes == 0:
                job.crashes = 0
            return None  # It counts if it was held until just now, or if this withdraws a cancel.
    if was.phase != "cancelled" or job.has_run:
        job.earliest = job.due = 0.0
    elif job.was_claimed:
        job.earliest = 0.0
    job.attempt += was.phase == "dead"
    job.phase, job.crashes, job.forced, job.must_cancel = "waiting", 0, True, False
    return True


def rewind(records, job, was, number):
    """A retry from the step of this line in the job's script. Returns the names of those that it forgets."""
    require(was.phase not in ("done", "running"), job, f"was retried from a step while it was {was.phase}")
    script = job.message["args"][1]
    names = [f"{action}-{place}" for place, (action, *_) in enumerate(script)][number:]
    _retry(records, job, was, None)
    job.wait, job.due = None, 0.0
    for name in [*names, "undo", "undo-sleep"]:
        for memory in (job.seen, job.deadlines, job.timed_out):
            memory.pop(name, None)
    for signal in job.signals:
        signal.taken_by = "a forgotten step" if signal.taken_by in names else signal.taken_by
    for order in [order for line in script[number:] if line[0] == "call" for order in line[1]]:
        if child := job.children.pop(order["label"], None):
            child.must_cancel |= child.phase == "waiting" and not child.has_run and not child.endings
            for one in (child, *child.descendants()):
                one.may_cancel = True
    return names


def _discard(records, job, was, to):
    if was.phase == "running":
        return False
    if job.id in records.rows:
        require(records.contended, job, "was not discarded")
        return False
    job.stored = False
    if was.phase != "done":
        job.endings.add("discarded")
        _cancel_children(job)
        give_up_on(records, job.id)
    return True


def give_up_on(records, id):
    """The children of any of its job's ids are cancelled, and run without it if they are retried."""
    if records.is_done(id):
        return False
    job = records.resolve(id)
    ids = {id} | {other for other in records.jobs if job and records.resolve(other) is job}
    records.discarded |= ids
    for child in records.live("waiting", "running", *FINISHED):
        for parent in ids.intersection(child.parents) - child.excused:
            sure = parent not in child.seen_done and not records.leads_back(parent, child)
            child.must_cancel |= sure and child.phase == "waiting"
            child.may_cancel = True
            if sure:
                child.excused.add(parent)
    return None


def _move(records, job, was, to):
    if was.phase in ("done", "running") or job.queue == to:
        return False
    job.queue, job.idle_since = to, None
    return True
