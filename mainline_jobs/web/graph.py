"""Lays out a workflow's jobs and arrows in pixels, with a centred column for each level."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from mainline_jobs.insight.workflow import Node, Workflow

_WIDTH, _HEIGHT = 188, 48
_ACROSS, _DOWN = _WIDTH + 48, _HEIGHT + 12


@dataclass(frozen=True)
class Drawing:
    width: int
    height: int
    boxes: Sequence[tuple[Node, int, int]]
    arrows: Sequence[str]
    cut: bool  # Whether the workflow has more jobs than are drawn.
    box: tuple[int, int] = (_WIDTH, _HEIGHT)


def draw(workflow: Workflow) -> Drawing:
    levels = _levels(workflow)
    columns = defaultdict(list)
    for node in workflow.nodes:
        columns[levels[node.id]].append(node)
    tallest = max(map(len, columns.values()))
    boxes = [
        (node, 2 + column * _ACROSS, 2 + (tallest - len(nodes) + 2 * row) * _DOWN // 2)
        for column, (_, nodes) in enumerate(sorted(columns.items()))
        for row, node in enumerate(nodes)
    ]
    places = {node.id: (x, y + _HEIGHT // 2) for node, x, y in boxes}
    arrows = []
    for earlier, later in _direct(workflow.edges):
        (x1, y1), (x2, y2) = places[earlier], places[later]
        x1 += _WIDTH
        arrows.append(f"M{x1} {y1}C{x1 + 26} {y1} {x2 - 30} {y2} {x2 - 4} {y2}m-5 -4l5 4l-5 4")
    width, height = (len(columns) - 1) * _ACROSS + _WIDTH + 4, (tallest - 1) * _DOWN + _HEIGHT + 4
    return Drawing(width, height, boxes, arrows, workflow.cut)


def _levels(workflow: Workflow) -> dict[str, int]:
    """Return each job's column. A job moves outwards if needed, so that every arrow points to the right."""
    levels = {node.id: node.level for node in workflow.nodes}
    for _ in workflow.nodes:  # Bounded, since jobs can be sent to wait for each other.
        for earlier, later in workflow.edges:
            if levels[earlier] >= levels[later] > 0:
                levels[later] = levels[earlier] + 1
            elif 0 > levels[earlier] >= levels[later]:
                levels[earlier] = levels[later] - 1
    return levels


def _direct(edges: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    """Drop each edge that two others imply, since it would be drawn through the job between them."""
    after = defaultdict(set)
    for earlier, later in edges:
        after[earlier].add(later)
    return [(a, b) for a, b in edges if not any(b in after[between] for between in after[a])]
