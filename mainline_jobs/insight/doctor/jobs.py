"""The findings for stuck jobs, which nothing will ever wake. It makes no queries."""

from collections.abc import Iterable, Iterator

from mainline_jobs.insight.doctor.finding import Finding
from mainline_jobs.insight.text import counted
from mainline_jobs.store.reading.invariants import Stuck

_CAUSES = {
    "parents": "blocked by jobs that have finished",
    "step": "suspended in a step whose wait is over",
    "key": "parked behind a concurrency key that no job has",
    "worker": "claimed by a worker that is no longer on record",
}


def stuck(found: Iterable[Stuck]) -> Iterator[Finding]:
    for one in found:
        ids = " ".join(one.examples)
        more = " Then run doctor again for the rest." if one.jobs > len(one.examples) else ""
        # A circle is a cycle of dependencies. Here `jobs` counts the cycles, and each has one example.
        if one.sort == "circle":
            problem = f"Jobs wait for each other in {counted(one.jobs, 'circle')}, so they will never start."
            fix = f"Delete one job of each with `mainline-jobs discard {ids}`, and retry its children."
        else:
            problem = f"Nothing will ever wake {counted(one.jobs, 'job')}, {_CAUSES[one.sort]}."
            fix = f"Free {'it' if one.jobs == 1 else 'them'} with `mainline-jobs retry {ids}`."
        yield Finding("stuck", "error", problem, fix + more)
