"""The jobs around one job: what it comes after, what comes after it, and the rest of its pipeline."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from mainline_jobs.errors import OptionError
from mainline_jobs.insight.jobs import JobDetail
from mainline_jobs.options import job_id
from mainline_jobs.store import Database
from mainline_jobs.store.reading import jobs

_DEPTH = 4
_WIDTH = 8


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
    cut: bool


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

    steps = _pipeline(job.options)
    sent = {step.id: step.state for step in jobs.by_id(database, [step.id for step in steps])}
    previous = job.id
    for step in steps[:_DEPTH]:
        nodes.setdefault(step.id, replace(step, state=sent.get(step.id, step.state)))
        edges.append((previous, step.id))
        previous = step.id
    return Workflow(list(nodes.values()), edges, cut or len(steps) > _DEPTH)


def _pipeline(options: Any) -> list[Node]:
    """A pipeline's later steps travel inside the message, and are only sent as their turn comes."""
    steps: list[Node] = []
    while True:
        match options:
            case {"pipe_target": {"message_id": id, "actor_name": str(kind), "options": options}}:
                try:
                    steps.append(Node(job_id(id), kind, "unsent", len(steps) + 1))
                except OptionError:
                    return steps
            case _:
                return steps
