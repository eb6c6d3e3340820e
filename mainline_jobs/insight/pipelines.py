"""Finding a pipeline's later steps. They have no row yet, and are stored inside an earlier step's message."""

from collections.abc import Iterable
from typing import Any

from mainline_jobs.errors import OptionError
from mainline_jobs.insight.contents import MaskedMessage, parse
from mainline_jobs.options import job_id
from mainline_jobs.store import Database
from mainline_jobs.store.reading import pipelines
from mainline_jobs.store.reading.jobs import Relative

_MOST_SOUGHT = 10


def later_steps(options: Any) -> list[tuple[str, str]]:
    """Return the id and kind of each later step in a message's options."""
    steps: list[tuple[str, str]] = []
    while True:
        match options:
            case {"pipe_target": {"message_id": id, "actor_name": str(kind), "options": options}}:
                try:
                    steps.append((job_id(id), kind))
                except OptionError:
                    return steps
            case _:
                return steps


def steps_reached(database: Database, unsent: Iterable[str]) -> dict[str, Relative]:
    """Map each id that is a pipeline's later step to the step that its pipeline is at now."""
    ids = list(dict.fromkeys(unsent))[:_MOST_SOUGHT]
    found = {}
    for job in pipelines.mentions(database, ids) if ids else ():
        call = MaskedMessage(job.message, parse).call
        for id, _ in later_steps(call.options if call else None):
            if id in ids:
                found[id] = Relative(id, job.id, job.kind, job.state)
    return found
