"""When a job may start, and when it must."""

import json

from mainline_jobs import encoding
from tests.lifecycle import app
from tests.lifecycle.rules import limits as named
from tests.lifecycle.rules import merging
from tests.lifecycle.rules.records import FINISHED, SLACK, require

# A poll, an event's announcement and a note's delay fit into this many seconds.
PATIENCE = 4.5


def limit_on(records, job, now, really=False):
    """The limit that one more start would pass: by the database's clock, or `really` in true time."""
    running, limits, tenant = records.live("running"), app.QUEUES[job.queue], job.row.tenant
    beside = [other for other in running if other.queue == job.queue]
    if job.turn and any(other.turn == job.turn for other in running):
        return "its concurrency key"
    if limits.fleet and len(beside) >= limits.fleet:
        return "the fleet limit"
    most = records.own_limits.get((job.queue, tenant)) or limits.tenant
    if most and tenant and sum(other.row.tenant == tenant for other in beside) >= most:
        return "its tenant's limit"
    lately = [
        whose
        for kind, whose, at, set_back in records.starts
        if kind == job.kind and at - really * (records.clock.steps_back - set_back) > now - app.RATE_PERIOD
    ]
    if len(lately) >= app.RATES.get(job.kind, float("inf")):
        return "its rate limit"
    if tenant and lately.count(tenant) >= app.TENANT_RATES.get(job.kind, float("inf")):
        return "its tenant's rate limit"
    if named.passes_named_limit(records, job, now, really):
        return "its named limit"
    return None


def reason_to_wait(records, job, keep):
    """What may keep a waiting job from a free thread."""
    now = records.clock.now
    if records.is_paused(job) or (job.kind in app.SHARING and ("limit", app.LIMIT) in records.paused):
        return "a pause"
    if any(not records.is_done(id) and id not in job.excused for id in job.parents):
        return "a parent"
    if job.due > now - SLACK and not (job.wait and _wait_is_over(records, job, keep)):
        return "its time, or a step"
    if named.awaits_its_turn(records, job, now - SLACK):
        return "its turn at a limit"
    return limit_on(records, job, now - SLACK)


def _wait_is_over(records, job, keep):
    wait, children = job.wait, job.children
    return (
        any(signal.name in wait.signals and not signal.taken_by for signal in job.signals)
        or any(at > records.clock.now - keep + 1 for _, at in records.events.get(wait.event, ()))
        or (wait.children and all(_has_ended(children.get(label)) for label in wait.children))
    )


def _has_ended(child):
    return child is not None and (child.phase in FINISHED or not child.stored)


def check_claim(records, trip):
    """Each of a trip's jobs, in turn, which is then running."""
    request, report = trip.request, trip.report
    named.note_who_asks(records)
    jobs = [records.jobs.get(row.id) for row in trip.rows]
    for job, row in zip(jobs, trip.rows, strict=True):
        require(job and job.phase == "waiting", job or row.id, "was claimed, and was not waiting")
        _check_start(records, job, row, trip)
        job.phase, job.owner, job.idle_since = "running", (trip.group, report["claim"]), None
        job.claimed_after_cancel = job.cancelling
        job.freed_key, job.has_key = job.has_key, False
        records.starts.append((job.kind, job.row.tenant, report["began"], records.clock.steps_back))
        records.spent.append((job.kind, named.cost_of(job), report["began"], records.clock.steps_back))

    ahead = [job for job in jobs if job.row.ahead]
    require(len(jobs) - len(ahead) <= request.free, trip.group, "claimed past its free threads")
    require(len(ahead) <= request.ahead, trip.group, "claimed further ahead than it asked")
    for job in ahead:
        limited = app.QUEUES[job.queue].fleet or job.kind in (*app.RATES, *app.TENANT_RATES, *app.SHARING)
        require(not (limited or job.has_crashed), job, "was claimed ahead, which it must never be")
    require(sum(job.crashes == 2 for job in jobs) <= request.suspect_ok, trip.group, "claimed two suspects")


def _check_start(records, job, row, trip):
    now, sent = trip.report["now"], job.message
    require(job.queue == trip.request.queue, job, "was claimed from another queue")
    paused = {("queue", job.queue), ("kind", job.kind), ("tenant", job.row.tenant)} & trip.paused
    paused |= {("limit", app.LIMIT)} & trip.paused if job.kind in app.SHARING else set()
    require(not paused, job, "started in a pause")
    got = encoding.decode(row.message)
    merging.check_start(job, got, now, records.jobs.values())
    require(not job.must_cancel, job, "started, and should have been cancelled")
    for id in job.parents:
        met = id in job.seen_done | job.excused | job.may_be_excused or records.leads_back(id, job)
        require(met, job, f"started before its parent {records.jobs.get(id, 'that is unsent')} was done")
    require(not (limit := limit_on(records, job, now, really=True)), job, f"started past {limit}")
    require((row.attempt, row.crashes) == (job.attempt, job.crashes), job, "has the wrong count of attempts")
    same = json.dumps([got["args"], got["kwargs"]]) == json.dumps([sent["args"], sent["kwargs"]])
    require(same or job.sends, job, "did not get the arguments that were sent")
    if job.has_key and not trip.contended:
        twins = [other for other in records.live("waiting") if other.has_key and other.unique == job.unique]
        # A send that was under way when the name changed is folded only once it has the new one.
        twins = [other for other in twins if other is job or not (other.row and other.row.renaming)]
        require(
            twins == [job] or any(map(merging.may_be_passed_over, twins)),
            job,
            f"started beside {twins[-1]}, which has the same unique key",
        )


def check_order(records, trip, before, keep):
    """A group that has just been told to look at everything takes the most urgent jobs, oldest first."""
    for other in records.live("waiting"):
        was = before.get(other.id)
        if not was or was.held or was.renaming or was.phase != "waiting" or other.queue != trip.request.queue:
            continue
        if merging.may_be_passed_over(other):
            continue
        if other.turn or other.crashes == 2 or reason_to_wait(records, other, keep):
            continue
        for row in trip.rows:
            same_lane = (row.kind.rstrip(app.FORMERLY), row.priority, row.tenant or None) == (
                was.kind,
                was.priority,
                was.tenant,
            )
            # A kind that a named limit has refused asks again a moment later, whatever its priority.
            urgent = was.priority < row.priority and (was.kind == row.kind or was.kind not in app.SHARING)
            passed = urgent or (same_lane and was.run_at < row.run_at)
            require(not passed, records.jobs[row.id], f"started ahead of {other}")


def check_progress(records, keep):
    """Called when the workers have made every trip that was due."""
    now = records.clock.elapsed
    free = {group.queue for group in records.groups if group.has_free_thread}
    for job in records.live("waiting"):
        may_idle = job.queue not in free or job.crashes == 2 or records.contended
        if may_idle or (reason_to_wait(records, job, keep) and not job.must_cancel):
            job.idle_since = None
        elif job.idle_since is None:
            job.idle_since = now
        else:
            require(now - job.idle_since < PATIENCE, job, f"is left {job.row.state} beside a free thread")
