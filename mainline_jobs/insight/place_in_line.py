"""Estimating how many jobs will start before a ready job. It makes no queries.

A `Rival` is a lane, or a set of alike lanes, whose ready jobs compete with this job for threads.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from heapq import heapify, heappop, heappush
from itertools import islice
from statistics import fmean

from mainline_jobs.fairness import FairOrder, Lane
from mainline_jobs.insight.queues import QueueFacts
from mainline_jobs.store.reading.jobs import JobRow
from mainline_jobs.store.reading.tenants import Rival

# We simulate this many starts, and assume that the kinds' shares stay the same after that.
_MOST_STARTS = 2000


def place_in_lane(job: JobRow, rivals: Sequence[Rival]) -> int:
    """Return how many of the same tenant's jobs are ahead of this one."""
    return sum(rival.earlier for rival in rivals if rival.tenant == (job.tenant or ""))


def jobs_ahead(queue: QueueFacts, job: JobRow, rivals: Sequence[Rival]) -> Counter[str]:
    """How many jobs of each kind would start before this one, if no more were sent."""
    ahead: Counter[str] = Counter()
    same_priority = []
    for rival in rivals:
        if rival.kind != job.kind and not queue.route(rival.kind).room:
            continue
        if rival.priority < job.priority:
            ahead[rival.kind] += rival.lanes * rival.jobs
        elif not queue.settings.fair:
            ahead[rival.kind] += rival.lanes * rival.earlier
        elif queue.may_start(rival.kind):
            same_priority.append(rival)
    # The job may have started since we read it, and then its lane may be missing from the rivals.
    if queue.threads and any(rival.tenant == (job.tenant or "") for rival in same_priority):
        ahead += _ahead_in_fair_order(queue, job, same_priority)
    return +ahead


def _ahead_in_fair_order(queue: QueueFacts, job: JobRow, rivals: Sequence[Rival]) -> Counter[str]:
    """Count the jobs of the same priority that a fair queue would start first, by kind."""
    place, tenant = place_in_lane(job, rivals), job.tenant or ""
    if len(rivals) == 1:
        return Counter({job.kind: place})
    # We assume that all jobs of a kind take equally long, so its tenants simply take turns.
    of_kind = [rival for rival in rivals if rival.kind == job.kind]
    head = next(rival.head for rival in of_kind if rival.tenant == tenant)
    turns = sum(
        rival.lanes * min(rival.jobs, place + (rival.earlier > 0 and rival.head < head)) for rival in of_kind
    )
    all_named = all(rival.tenant is not None for rival in of_kind)

    seen: Counter[str] = Counter()
    for lane in islice(_simulate_starts(queue, rivals), _MOST_STARTS):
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
        rival.kind: min(rival.lanes * rival.jobs, round(seen[rival.kind] * scale))
        for rival in rivals
        if rival.kind != job.kind
    }
    return Counter(others | {job.kind: max(turns, seen[job.kind])})


def _simulate_starts(queue: QueueFacts, rivals: Sequence[Rival]) -> Iterator[Lane]:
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
    for rival in rivals:
        left[Lane(rival.kind, rival.priority, rival.tenant or "", rival.head.timestamp())] = (
            rival.lanes * rival.jobs
        )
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
