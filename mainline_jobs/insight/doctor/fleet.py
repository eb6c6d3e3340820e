"""Checks of the workers against the queues, the waiting jobs and each other. None touches the database."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from mainline_jobs.insight.doctor.finding import Finding
from mainline_jobs.insight.queues import QueueFacts
from mainline_jobs.insight.text import counted, listed

_FINISHED = ("dead", "cancelled")


def workers(queues: Iterable[QueueFacts], declared: Collection[str]) -> Iterator[Finding]:
    found = {queue.name: queue for queue in queues}
    if not declared:
        fix = "Start one with `mainline-jobs worker --app MODULE`."
        yield Finding("workers", "error", "No worker has declared a queue in this database yet.", fix)
    for name in sorted(declared):
        queue = found.get(name)
        if queue is None or not queue.serving:
            waiting = sum(_waiting(queue).values()) if queue else 0
            problem = f"Queue {name} has no live worker, and {counted(waiting, 'job')} waiting."
            yield Finding("workers", "error", problem, f"Start one with `mainline-jobs worker {name}`.")


def stranded(queues: Iterable[QueueFacts], declared: Collection[str]) -> Iterator[Finding]:
    for queue in queues:
        for kind, jobs in sorted(_waiting(queue).items()):
            # A queue that is only without a worker is another check's, and a worker may yet bring the route.
            route = queue.route(kind).queue
            removed = queue.name not in declared
            if queue.knows(kind) or (route and not removed and not queue.serving):
                continue
            chosen = f"--queue {shlex.quote(queue.name)} --kind {shlex.quote(kind)}"
            states = sorted({pile.state for pile in queue.piles if pile.kind == kind})
            discard = " and ".join(f"`mainline-jobs discard {chosen} --state {state}`" for state in states)
            if removed:
                cause = "which is not declared"
            else:
                cause = (
                    "whose workers do not know that kind" if queue.serving else "and that kind has no route"
                )
            if route and route != queue.name:
                fix = f"Send them to the kind's queue with `mainline-jobs move {chosen} --to {route}`."
            else:
                what = "the queue and the actor" if removed else "the actor"
                fix = f"Deploy a worker that has {what}, or delete them with {discard}."
            problem = f"{counted(jobs, 'job')} of {kind} cannot start in queue {queue.name}, {cause}."
            yield Finding("stranded", "error", problem, fix)


def routing(routes_of: Collection[tuple[str, Mapping[str, str]]]) -> Iterator[Finding]:
    """`routes_of` gives each worker's routes, and the app's. Kinds with the same split share a finding."""
    splits: defaultdict[tuple[str | None, ...], list[str]] = defaultdict(list)
    for kind in sorted({kind for _, routes in routes_of for kind in routes}):
        splits[tuple(routes.get(kind) for _, routes in routes_of)].append(kind)
    for split, kinds in splits.items():
        camps: defaultdict[str | None, set[str]] = defaultdict(set)
        for (who, _), queue in zip(routes_of, split, strict=True):
            camps[queue].add(who)
        if len(camps) > 1:
            views = "; ".join(
                f"{f'to {queue}' if queue else 'unknown'} for {listed(sorted(who))}"
                for queue, who in camps.items()
            )
            fix = "During a deploy this passes. Otherwise restart the workers that run the old code."
            yield Finding("routing", "warning", f"The routing of {listed(kinds)} differs: {views}.", fix)


def _waiting(queue: QueueFacts) -> Counter[str]:
    kinds: Counter[str] = Counter()
    for pile in queue.piles:
        if pile.state not in _FINISHED:
            kinds[pile.kind] += pile.jobs
    return kinds
