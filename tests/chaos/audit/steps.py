"""What a job's steps do, they do once."""

from collections import defaultdict


def _seen_otherwise(history, field, promise):
    """Every run that reached its end saw 0, 1, 2 and so on, as many as were promised."""
    for entry in history.events["stepped"]:
        if entry[field] != list(range(history.sent.get(entry["id"], {}).get(promise, 0))):
            yield f"job {entry['id']} got the {field} {entry[field]}"


def step_once(history):
    """Each step's row is there exactly once, and every run gets the same values."""
    rows = {id: steps for entry in history.events["rows"] for id, steps in entry["rows"].items()}
    for id, job in history.sent.items():
        if "steps" in job and (left := sorted(rows.get(id, ()))) != list(range(job["steps"])):
            yield f"job {id} left the rows {left}"
    yield from _seen_otherwise(history, "values", "steps")


def lost_signal(history):
    """A job gets each of its signals, once and in order."""
    yield from _seen_otherwise(history, "signals", "signals")
    finished = {entry["id"] for entry in history.events["stepped"]}
    for id, job in history.sent.items():
        if "signals" in job and id not in finished:
            yield f"job {id} never got past its signals"


def children_once(history):
    """`step.call` sends each child once, and returns the results in order."""
    children = defaultdict(dict)
    for run in history.of_kind("called"):
        children[run.labels["caller"]][run.id] = run.labels["position"]
    for id in children.keys() | {id for id, job in history.sent.items() if "children" in job}:
        if (ran := sorted(children[id].values())) != list(range(history.sent.get(id, {}).get("children", 0))):
            yield f"job {id} had children at the positions {ran}"
    yield from _seen_otherwise(history, "results", "children")


CHECKS = (step_once, lost_signal, children_once)
