"""Checks of the workers against the queues, the waiting jobs and each other. They make no queries."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import groupby
from operator import attrgetter

from mainline_jobs.insight.doctor.finding import Finding
from mainline_jobs.insight.text import counted, listed
from mainline_jobs.store.reading.doctor import Waiting
from mainline_jobs.store.reading.fleet import TroubleRow
from mainline_jobs.store.reading.schedules import Stalled


def workers(
    unserved: Iterable[str], declared: Collection[str], waiting: Collection[Waiting]
) -> Iterator[Finding]:
    if not declared:
        fix = "Start one with `mainline-jobs worker --app MODULE`."
        yield Finding("workers", "error", "No worker has declared a queue in this database yet.", fix)
    for name in sorted(unserved):
        jobs = sum(job_count.jobs for job_count in waiting if job_count.queue == name)
        problem = f"Queue {name} has no live worker, and {counted(jobs, 'job')} waiting."
        yield Finding(
            "workers", "error", problem, f"Start one with `mainline-jobs worker {name} --app MODULE`."
        )


def troubles(reported: Iterable[TroubleRow]) -> Iterator[Finding]:
    """Report workers' own errors. One worker's groups with the same error share a finding."""
    queues: defaultdict[tuple[str, bool, str], list[str]] = defaultdict(list)
    for trouble in reported:
        queues[f"{trouble.host}:{trouble.pid}", trouble.claiming, trouble.error].append(trouble.queue)
    for (worker, claiming, error), names in queues.items():
        cannot = "can claim, but has no connection to listen on," if claiming else "cannot claim"
        problem = f"Worker {worker} {cannot} for {listed(names)}: {error}"
        yield Finding("claiming", "error", problem, "Mend that, and it goes on by itself. Its log has more.")


def schedules(stalled: Iterable[Stalled]) -> Iterator[Finding]:
    for one in stalled:
        cause = one.error or "no worker knows that kind."
        problem = (
            f"{counted(one.schedules, 'schedule')} of {one.kind} cannot tick, such as {one.example}: {cause}"
        )
        fix = (
            f"See them with `mainline-jobs schedules --kind {shlex.quote(one.kind)}`. "
            "Deploy an actor that fits them, or set or remove the stored ones. "
            f"If the kind was renamed, route its new name with formerly=[{one.kind!r}]."
        )
        yield Finding("schedules", "error", problem, fix)


def stranded(
    waiting: Iterable[Waiting],
    declared: Collection[str],
    routes: Mapping[str, str | None],
    known: Mapping[str, Collection[str]],
) -> Iterator[Finding]:
    """Report waiting jobs that no worker can run.

    `waiting` is sorted by queue and kind. `known` has the kinds that each queue's workers can run.
    """
    for (queue, kind), group in groupby(waiting, key=attrgetter("queue", "kind")):
        job_counts, route = list(group), routes.get(kind)
        if kind in known.get(queue, ()):
            continue
        if queue not in declared:
            cause, missing = "which is not declared", "the queue and the actor"
        elif queue in known:
            cause, missing = "whose workers do not know that kind", "the actor"
        elif route is None:
            cause, missing = "and that kind has no route", "the actor"
        else:
            continue  # Its queue only lacks a worker, which is another check's finding.

        chosen = f"--queue {shlex.quote(queue)} --kind {shlex.quote(kind)}"
        if route and route != queue:
            fix = f"Send them to the kind's queue with `mainline-jobs move {chosen} --to {route}`."
        else:
            states = sorted({job_count.state for job_count in job_counts})
            discard = " and ".join(f"`mainline-jobs discard {chosen} --state {state}`" for state in states)
            fix = f"Deploy a worker that has {missing}, or delete them with {discard}."
            if route is None:  # This advice goes first, since the other advice deletes jobs.
                fix = f"If the kind was renamed, route its new name with formerly=[{kind!r}]. {fix}"
        jobs = counted(sum(job_count.jobs for job_count in job_counts), "job")
        yield Finding("stranded", "error", f"{jobs} of {kind} cannot start in queue {queue}, {cause}.", fix)


def routing(routes_of: Collection[tuple[str, Mapping[str, str]]]) -> Iterator[Finding]:
    """Report kinds that workers, or the app, route differently. Kinds that differ alike share a finding."""
    # The groups of one deploy share one dict of routes. There may be hundreds, so we compare each dict once.
    deploys: dict[int, tuple[set[str], Mapping[str, str]]] = {}
    for who, routes in routes_of:
        deploys.setdefault(id(routes), (set(), routes))[0].add(who)
    splits: defaultdict[tuple[str | None, ...], list[str]] = defaultdict(list)
    for kind in sorted({kind for _, routes in deploys.values() for kind in routes}):
        splits[tuple(routes.get(kind) for _, routes in deploys.values())].append(kind)
    for split, kinds in splits.items():
        routers: defaultdict[str | None, set[str]] = defaultdict(set)
        for (members, _), queue in zip(deploys.values(), split, strict=True):
            routers[queue] |= members
        if len(routers) > 1:
            views = "; ".join(
                f"{f'to {queue}' if queue else 'unknown'} for {listed(sorted(who))}"
                for queue, who in routers.items()
            )
            fix = "During a deploy this passes. Otherwise restart the workers that run the old code."
            yield Finding("routing", "warning", f"The routing of {listed(kinds)} differs: {views}.", fix)
