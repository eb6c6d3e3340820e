"""The named limit, and the line in which kinds wait for any rate."""

from tests.lifecycle import app

# A start under a named limit counts for a twentieth longer. Room is kept for a late kind for up to a minute.
MARGIN, LONGEST_TURN = app.RATE_PERIOD / 20, 62


def cost_of(job):
    return job.message["options"].get("cost") or 1


def _sharing(kind):
    return app.SHARING if kind in app.SHARING else (kind,)


def _has_room(records, kind, since, costs, really=False):
    """For one more job of each of these costs: by the database's clock, or `really` in true time."""
    spent = sum(
        cost
        for one, cost, at, set_back in records.spent
        if one in _sharing(kind) and at - really * (records.clock.steps_back - set_back) > since
    )
    if kind not in app.SHARING:
        return spent + sum(costs) <= app.RATES.get(kind, float("inf"))
    running = sum(other.kind in app.SHARING for other in records.live("running"))
    return spent + sum(costs) <= app.SHARED_RATE and running + len(costs) <= app.SHARED_CONCURRENCY


def passes_named_limit(records, job, now, really):
    since = now - app.RATE_PERIOD
    return job.kind in app.SHARING and not _has_room(records, job.kind, since, [cost_of(job)], really)


def note_who_asks(records):
    """Any job that waits when a trip is made may have got its kind a place in line."""
    for job in records.live("waiting"):
        if job.kind in app.SHARING or job.kind in app.RATES:
            records.asking[job.queue, job.kind, cost_of(job)] = records.clock.elapsed


def awaits_its_turn(records, job, now):
    """Whether the limit lacks room for the costliest job of each kind and queue that may be in line."""
    costs = {(job.queue, job.kind): cost_of(job)}
    could_start = {
        (other.queue, other.kind)
        for other in records.live("waiting")
        if not (other.row.held or records.is_paused(other))
    }
    for (queue, kind, cost), at in records.asking.items():
        in_line = (queue, kind) in could_start and at > records.clock.elapsed - LONGEST_TURN
        if kind in _sharing(job.kind) and in_line:
            costs[queue, kind] = max(cost, costs.get((queue, kind), 0))
    margin = MARGIN if job.kind in app.SHARING else 0
    return not _has_room(records, job.kind, now - app.RATE_PERIOD - margin, list(costs.values()))
