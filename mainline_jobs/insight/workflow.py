"""The jobs around one job: what it comes after, what comes after it, and the rest of its pipeline."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mainline_jobs.insight.jobs import JobDetail
from mainline_jobs.insight.pipelines import later_steps, steps_reached
from mainline_jobs.store import Database
from mainline_jobs.store.reading import jobs

_DEPTH = 4  # The most levels that we show before the job, and after it.
_WIDTH = 8  # The most jobs in one level.


@dataclass(frozen=True)
class Node:
    id: str
    kind: str | None  # None if the job has no row.
    state: str
    level: int  # Below 0 it comes before the job, and above 0 after.


@dataclass(frozen=True)
class Workflow:
    nodes: Sequence[Node]
    edges: Sequence[tuple[str, str]]  # From the earlier job to the later.
    cut: bool  # Whether some jobs are left out.


def read_workflow(database: Database, job: JobDetail) -> Workflow:
    nodes = {job.id: Node(job.id, job.kind, job.state, 0)}
    edges = []
    cut = False
    for direction, relatives_of in ((-1, jobs.parents), (1, jobs.children)):
        frontier = [job.id]
        for depth in range(1, _DEPTH + 2):
            relatives = relatives_of(database, frontier, _WIDTH * _WIDTH + 1) if frontier else []
            frontier = []
            for relative in relatives:
                if relative.id not in nodes:
                    if depth > _DEPTH or len(frontier) == _WIDTH:
                        cut = True
                        continue
                    nodes[relative.id] = Node(relative.id, relative.kind, relative.state, depth * direction)
                    frontier.append(relative.id)
                edges.append((relative.of, relative.id) if direction > 0 else (relative.id, relative.of))

    unsent = [node.id for node in nodes.values() if node.state == "unsent"]
    for id, at in steps_reached(database, unsent).items():
        nodes.setdefault(at.id, Node(at.id, at.kind, at.state, nodes[id].level - 1))
        edges.append((at.id, id))

    steps = [Node(id, kind, "unsent", n) for n, (id, kind) in enumerate(later_steps(job.options), 1)]
    sent = {step.id: step.state for step in jobs.by_id(database, [step.id for step in steps])}
    previous = job.id
    for step in steps[:_DEPTH]:
        nodes.setdefault(step.id, replace(step, state=sent.get(step.id, step.state)))
        edges.append((previous, step.id))
        previous = step.id
    return Workflow(list(nodes.values()), edges, cut or len(steps) > _DEPTH)
