"""Estimating how many jobs will start before a ready job. It makes no queries.

A `Competitor` is a lane, or a set of alike lanes, whose ready jobs compete with this job for threads.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from heapq import heapify, heappop, heappush
from itertools import islice
from statistics import fmean

from mainline_jobs.fairness import FairOrder, Lane
from mainline_jobs.insight.queues import QueueFacts
from mainline_jobs.store.reading.jobs import JobRow
from mainline_jobs.store.reading.tenants import Competitor

# We simulate this many starts, and assume that the kinds' shares stay the same after that.
_MOST_STARTS = 2000


def place_in_lane(job: JobRow, competitors: Sequence[Competitor]) -> int:
    """Return how many of the same tenant's jobs are ahead of this one."""
    return sum(competitor.earlier for competitor in competitors if competitor.tenant == (job.tenant or ""))


def jobs_ahead(queue: QueueFacts, job: JobRow, competitors: Sequence[Competitor]) -> Counter[str]:
    """How many jobs of each kind would start before this one, if no more were sent."""
    ahead: Counter[str] = Counter()
    same_priority = []
    for competitor in competitors:
        if competitor.kind != job.kind and not queue.route(competitor.kind).room:
            continue
        if competitor.priority < job.priority:
            ahead[competitor.kind] += competitor.lanes * competitor.jobs
        elif not queue.settings.fair:
            ahead[competitor.kind] += competitor.lanes * competitor.earlier
        elif queue.may_start(competitor.kind):
            same_priority.append(competitor)
    # The job may have started since we read it, and then its lane may be missing from the competitors.
    if queue.threads and any(competitor.tenant == (job.tenant or "") for competitor in same_priority):
        ahead += _ahead_in_fair_order(queue, job, same_priority)
    return +ahead


def _ahead_in_fair_order(queue: QueueFacts, job: JobRow, competitors: Sequence[Competitor]) -> Counter[str]:
    """Count the jobs of the same priority that a fair queue would start first, by kind."""
    place, tenant = place_in_lane(job, competitors), job.tenant or ""
    if len(competitors) == 1:
        return Counter({job.kind: place})
    # We assume that all jobs of a kind take equally long, so its tenants simply take turns.
    of_kind = [competitor for competitor in competitors if competitor.kind == job.kind]
    head = next(competitor.head for competitor in of_kind if competitor.tenant == tenant)
    turns = sum(
        competitor.lanes * min(competitor.jobs, place + (competitor.earlier > 0 and competitor.head < head))
        for competitor in of_kind
    )
    all_named = all(competitor.tenant is not None for competitor in of_kind)

    seen: Counter[str] = Counter()
    for lane in islice(_simulate_starts(queue, competitors), _MOST_STARTS):
        if lane.kind == job.kind:
            if not all_named and seen[job.kind] == turns:
                return seen
            if all_named and lane.tenant == tenant:
                if not place:
                    return seen
                place -= 1
        seen[lane.kind] += 1
    scale = max(turns / max(seen[job.kind], 1), 1)
    others = {
        competitor.kind: min(competitor.lanes * competitor.jobs, round(seen[competitor.kind] * scale))
        for competitor in competitors
        if competitor.kind != job.kind
    }
    return Counter(others | {job.kind: max(turns, seen[job.kind])})


def _simulate_starts(queue: QueueFacts, competitors: Sequence[Competitor]) -> Iterator[Lane]:
    """Yield the lane of each job in the order of starting, if every job takes its kind's mean duration."""
    durations = queue.durations
    usual = fmean(durations.values()) if durations else 1.0
    by_kind = Counter(job.kind for job in queue.on_threads)
    by_lane = Counter((job.kind, job.tenant or "") for job in queue.on_threads)
    by_tenant = Counter(job.tenant or "" for job in queue.on_threads)
    running = [
        (abs(durations.get(job.kind, usual) - job.elapsed), job.kind, job.tenant or "")
        for job in queue.on_threads
    ]
    heapify(running)

    # Only the workers know which lane they served last. We assume that the lanes with running jobs were
    # served when those started, and order the other lanes by their oldest jobs.
    shares, left = FairOrder(), {}
    for competitor in competitors:
        left[
            Lane(competitor.kind, competitor.priority, competitor.tenant or "", competitor.head.timestamp())
        ] = competitor.lanes * competitor.jobs
    latest = {(job.kind, job.tenant or ""): -job.elapsed for job in queue.on_threads}
    kinds = {job.kind: -job.elapsed for job in queue.on_threads}
    for kind in sorted(kinds, key=kinds.__getitem__):
        shares.serve(Lane(kind, 0, "", 0.0))
    for lane in sorted(left, key=lambda lane: lane.head):
        lane.served = latest.get((lane.kind, lane.tenant))
        shares.add(lane)

    def lane_may(lane: Lane) -> bool:
        limit = queue.settings.limit_of(lane.tenant)
        return limit is None or by_tenant[lane.tenant] < limit

    now, threads = 0.0, min(queue.threads, queue.settings.fleet_limit or queue.threads)
    while True:
        if len(running) < threads and (
            next_up := next(shares.turns(by_kind, by_lane, lane_may=lane_may), None)
        ):
            yield next_up
            shares.serve(next_up)
            left[next_up] -= 1
            if not left[next_up]:
                shares.remove(next_up)
            kind, tenant, change = next_up.kind, next_up.tenant, 1
            heappush(running, (now + durations.get(kind, usual), kind, tenant))
        elif running:
            now, kind, tenant = heappop(running)
            change = -1
        else:
            return
        by_kind[kind] += change
        by_lane[kind, tenant] += change
        by_tenant[tenant] += change
