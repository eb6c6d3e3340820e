"""A ready job's place in line. Pure: the caller gathers the facts."""

from collections import Counter
from collections.abc import Iterator, Sequence
from heapq import heapify, heappop, heappush
from itertools import islice
from statistics import fmean

from mainline_jobs.fairness import FairOrder, Lane
from mainline_jobs.insight.queues import QueueFacts
from mainline_jobs.store.reading.jobs import JobRow
from mainline_jobs.store.reading.tenants import Rival

_MOST_STARTS = 2000  # So many are played out. The shares that they show are taken to hold from there on.


def place_in_lane(job: JobRow, rivals: Sequence[Rival]) -> int:
    return sum(rival.earlier for rival in rivals if rival.tenant == (job.tenant or ""))


def jobs_ahead(queue: QueueFacts, job: JobRow, rivals: Sequence[Rival]) -> Counter[str]:
    """How many jobs of each kind would start before this one, if no more were sent."""
    ahead: Counter[str] = Counter()
    equals = []
    for rival in rivals:
        if rival.kind != job.kind and not queue.route(rival.kind).room:
            continue
        if rival.priority < job.priority:
            ahead[rival.kind] += rival.lanes * rival.jobs
        elif not queue.settings.fair:
            ahead[rival.kind] += rival.lanes * rival.earlier
        elif queue.may_start(rival.kind):
            equals.append(rival)
    # The job may have started since it was read, and taken its lane with it.
    if queue.threads and any(rival.tenant == (job.tenant or "") for rival in equals):
        ahead += _by_shares(queue, job, equals)
    return +ahead


def _by_shares(queue: QueueFacts, job: JobRow, rivals: Sequence[Rival]) -> Counter[str]:
    place, tenant = place_in_lane(job, rivals), job.tenant or ""
    if len(rivals) == 1:
        return Counter({job.kind: place})
    # One kind's jobs are taken to be equally long, so in the long run its tenants simply take turns.
    of_kind = [rival for rival in rivals if rival.kind == job.kind]
    head = next(rival.head for rival in of_kind if rival.tenant == tenant)
    turns = sum(
        rival.lanes * min(rival.jobs, place + (rival.earlier > 0 and rival.head < head)) for rival in of_kind
    )
    all_named = all(rival.tenant is not None for rival in of_kind)

    seen: Counter[str] = Counter()
    for lane in islice(_starts(queue, rivals), _MOST_STARTS):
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


def _starts(queue: QueueFacts, rivals: Sequence[Rival]) -> Iterator[Lane]:
    """The lane of each job to start, as jobs end after their kinds' usual times."""
    takes = queue.durations
    usual = fmean(takes.values()) if takes else 1.0
    by_kind = Counter(job.kind for job in queue.on_threads)
    by_lane = Counter((job.kind, job.tenant or "") for job in queue.on_threads)
    by_tenant = Counter(job.tenant or "" for job in queue.on_threads)
    running = [
        (abs(takes.get(job.kind, usual) - job.elapsed), job.kind, job.tenant or "")
        for job in queue.on_threads
    ]
    heapify(running)

    # Only the workers know who was served last. Whoever has a thread was, and the rest go by their waits.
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
            heappush(running, (now + takes.get(kind, usual), kind, tenant))
        elif running:
            now, kind, tenant = heappop(running)
            change = -1
        else:
            return
        by_kind[kind] += change
        by_lane[kind, tenant] += change
        by_tenant[tenant] += change
