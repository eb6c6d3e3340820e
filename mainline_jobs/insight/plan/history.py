"""Preparing recorded attempts for a replay: ordering them, linking them, and measuring overheads.

There are two overheads. The pickup is the time from ready to started when a thread is free. The handover is
the time from one job's end to the start of the job that waited for its thread.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle, pairwise, repeat
from operator import attrgetter
from random import Random
from statistics import median, median_low

from mainline_jobs.insight.plan.replay import After, Attempt, Flow
from mainline_jobs.store.reading.plan import Dependant, Recorded

# Overheads are measured on each queue's latest `_SAMPLE` attempts. We assume that the number of threads is
# constant within each `_STRETCH` attempts.
_SAMPLE = 20_000
_STRETCH = 64
# This is longer than a poll, so a job that took this long to reach a free thread was paused, or had no
# worker.
_SLOWEST_PICKUP = 1.0
_BATCH = 0.001  # Jobs that were ready this close together were sent together.


@dataclass(frozen=True)
class History:
    attempts: list[Attempt]  # In order of `ready`, as is each flow.
    flows: dict[Flow, list[Attempt]]
    workers: dict[str, int]  # How many usually served each queue at once.
    pickup: float
    handover: float


def assemble(
    recorded: Sequence[Recorded],
    children: Iterable[Dependant],
    rate_limited: Container[str],
    tenant_limited: Container[Flow] = (),
) -> History:
    attempts: list[Attempt] = []
    jobs: list[int] = []
    flows: defaultdict[Flow, list[Attempt]] = defaultdict(list)
    for part in recorded:
        flow = Flow(part.queue, part.kind)
        columns = (part.ready, part.started, part.ended, part.priorities, part.keys, part.tenants)
        made = list(map(Attempt, repeat(flow), *columns))
        flows[flow] += made
        attempts += made
        jobs += part.jobs
    _link(attempts, jobs, children)
    for ordered in (*flows.values(), attempts):
        ordered.sort(key=attrgetter("ready"))
    pickup, handover = _measure_overheads(attempts, rate_limited, tenant_limited)
    return History(attempts, dict(flows), _usual_workers(recorded), pickup, handover)


def _link(attempts: list[Attempt], jobs: list[int], children: Iterable[Dependant]) -> None:
    """Link each retry to the attempt before it, and each job's first attempt to its parents' last."""
    only = dict(zip(jobs, attempts, strict=True))
    several: dict[int, list[Attempt]] = {}
    for job, attempt in zip(jobs, attempts, strict=True):
        if only[job] is not attempt:
            several.setdefault(job, [only[job]]).append(attempt)
    for tries in several.values():
        tries.sort(key=attrgetter("started"))
        for earlier, later in pairwise(tries):
            # A job that was interrupted keeps its ready time, but was not waiting while it ran.
            later.ready = min(max(later.ready, earlier.ended), later.started)
            _follow(later, After([earlier], max(later.ready - earlier.ended, 0.0)))

    for job, parents, due in children:
        if job in only:
            first = several[job][0] if job in several else only[job]
            lasts = (several[one][-1] if one in several else only[one] for one in parents if one in only)
            # A parent that started later was run again, and is not what this job waited for.
            if earlier_ones := [last for last in lasts if last.started < first.started]:
                lag = first.ready - max(due, *(one.ended for one in earlier_ones))
                _follow(first, After(earlier_ones, min(max(lag, 0.0), _SLOWEST_PICKUP), due))


def _follow(attempt: Attempt, after: After) -> None:
    attempt.after = after
    for earlier in after.attempts:
        earlier.awaited = True


def _measure_overheads(
    attempts: list[Attempt], rate_limited: Container[str], tenant_limited: Container[Flow]
) -> tuple[float, float]:
    """Give each attempt a pickup time, and return the typical pickup and handover.

    An attempt that found a free thread keeps its own pickup. The others get one drawn from those.
    """
    queues: defaultdict[str, list[Attempt]] = defaultdict(list)
    for attempt in attempts:
        queues[attempt.flow.queue].append(attempt)
    pickups: dict[Attempt, float] = {}
    handovers: list[float] = []
    for ran in queues.values():
        latest = sorted(ran, key=attrgetter("started"))[-_SAMPLE:]
        ends = sorted(attempt.ended for attempt in latest)
        for attempt, freed in zip(latest, _threads_freed(latest, ends), strict=True):
            if attempt.key is not None or attempt.flow.kind in rate_limited:
                continue
            if attempt.tenant and attempt.flow in tenant_limited:
                continue
            if freed > attempt.ready:
                handovers.append(attempt.started - freed)
            elif attempt.started - attempt.ready < _SLOWEST_PICKUP:
                pickups[attempt] = attempt.started - attempt.ready

    # The waits of jobs that were sent together include their transaction, so we draw no pickups from them.
    neighbours = pairwise(sorted(pickups, key=attrgetter("ready")))
    batched = {one for pair in neighbours if pair[1].ready - pair[0].ready < _BATCH for one in pair}
    alone = [pickup for attempt, pickup in pickups.items() if attempt not in batched]
    if 0 < len(alone) < 20:
        # In so small a sample, one wait for a worker to boot would be drawn often enough to set every p95.
        usual = median_low(alone)
        alone = [pickup for pickup in alone if pickup <= 20 * usual]
    typical = alone or [min(pickups.values(), default=0.0)]
    Random(0).shuffle(typical)
    for attempt, drawn in zip(attempts, cycle(typical)):
        attempt.pickup = drawn
    for attempt, own in pickups.items():
        attempt.pickup = own
    return median(typical), min(median(handovers or typical), _SLOWEST_PICKUP)


def _threads_freed(by_start: list[Attempt], ends: list[float]) -> Iterable[float]:
    """Yield when each attempt's thread became free. With n threads, start k follows end k - n."""
    for first in range(0, len(by_start), _STRETCH):
        numbers = range(first, min(first + _STRETCH, len(by_start)))
        threads = max(k + 1 - min(bisect_right(ends, by_start[k].started), k) for k in numbers)
        yield from (ends[k - threads] if k >= threads else 0.0 for k in numbers)


def _usual_workers(recorded: Sequence[Recorded]) -> dict[str, int]:
    """Return the number of workers that each queue most often had when a job started.

    Counting the workers' names instead would add one for every restart or deploy.
    """
    spans: defaultdict[str, dict[str | None, tuple[float, float]]] = defaultdict(dict)
    for part in recorded:
        first, last = spans[part.queue].get(part.worker, (part.started[0], part.ended[0]))
        spans[part.queue][part.worker] = (min(first, min(part.started)), max(last, max(part.ended)))
    bounds = {
        queue: [sorted(side) for side in zip(*workers.values(), strict=True)]
        for queue, workers in spans.items()
    }
    seen: defaultdict[str, Counter[int]] = defaultdict(Counter)
    for part in recorded:
        firsts, lasts = bounds[part.queue]
        step = len(part.started) // 100 + 1
        for moment in part.started[::step]:
            seen[part.queue][bisect_right(firsts, moment) - bisect_left(lasts, moment)] += step
    return {queue: counts.most_common(1)[0][0] for queue, counts in seen.items()}
