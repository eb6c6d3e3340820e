"""Finding the waiting jobs and stored schedules that an app could not run, before they are due."""

import shlex
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple

from mainline_jobs import encoding
from mainline_jobs.errors import MessageError
from mainline_jobs.insight.doctor.finding import Finding
from mainline_jobs.insight.text import counted
from mainline_jobs.kinds import Kind
from mainline_jobs.model import TYPED
from mainline_jobs.names import Kinds
from mainline_jobs.routing import CALLBACKS
from mainline_jobs.store.reading.waiting_messages import StoredMessage

Sort = Literal["job", "schedule"]


class Mismatch(NamedTuple):
    severity: Literal["error", "warning"]
    reason: str  # It never quotes an argument.
    unknown_kind: str | None = None


@dataclass
class _Tally:
    example: str
    reason: str
    count: int = 0


def check_messages(
    sort: Sort, messages: Iterable[StoredMessage], kinds: Kinds, served: Collection[str]
) -> Iterator[Finding]:
    """Yield a finding for each kind and sort of problem, with a count and one example.

    `served` has the kinds that live workers know. We skip a kind that neither they nor the app know, because
    the checks `stranded` and `schedules` report it.
    """
    found: dict[tuple[str, Literal["error", "warning"], str | None], _Tally] = {}
    for message in messages:
        if kinds.name_here(message.kind) not in kinds and message.kind not in served:
            continue
        if problems := list(_problems(message, kinds)):
            worst = min(problems, key=lambda mismatch: mismatch.severity != "error")
            key = (message.kind, worst.severity, worst.unknown_kind)
            found.setdefault(key, _Tally(message.owner, worst.reason)).count += 1
    for (kind, severity, unknown), tally in sorted(found.items(), key=str):
        some = counted(tally.count, "waiting job" if sort == "job" else "stored schedule")
        problem = f"The app does not fit {some} of {kind}, such as {tally.example}: {tally.reason}."
        if unknown:
            fix = f"If it was renamed, route its new name with formerly=[{unknown!r}]."
        else:
            fix = "Have the actor take the old arguments too, with defaults for any new ones."
        if sort == "job":
            fix += f" Or cancel them, as with `mainline-jobs cancel {tally.example}`."
        else:
            fix += f" Or set them again: `mainline-jobs schedules --kind {shlex.quote(kind)}` lists them."
        yield Finding("arguments", severity, problem, fix)


def _problems(message: StoredMessage, kinds: Kinds) -> Iterator[Mismatch]:
    try:
        yield from _call_problems(encoding.decode(message.text) | {"actor_name": message.kind}, kinds)
    except Exception as error:  # We report only its type, since a decoder's error quotes the message.
        yield Mismatch("error", f"its message cannot be decoded ({type(error).__name__})")


def _call_problems(fields: dict[str, Any], kinds: Kinds, *results: None) -> Iterator[Mismatch]:
    """Check one job, its later pipeline steps and its callbacks.

    `results` are placeholders for the arguments that an earlier job will supply.
    """
    name, args, kwargs, options = (fields[key] for key in ("actor_name", "args", "kwargs", "options"))
    if (kind := kinds.get(kinds.name_here(name))) is None:
        # A warning, since the kind may be that of another app which shares the database.
        yield Mismatch("warning", f"it has no actor {name!r}", name)
        return
    severity: Literal["error", "warning"] = "error"
    try:
        kind.check_arguments([*args, *results], kwargs)
        kind.restore(tuple(args), kwargs, options)
        # Plain data reaches the actor as it is, whatever the annotation says. So the job may yet work.
        severity = "warning"
        plain = [
            place
            for place, value in [*enumerate(args), *kwargs.items()]
            if value is not None and place not in options.get(TYPED, ()) and _is_annotated(kind, place)
        ]
        if plain:
            kind.types.restore_arguments(args, kwargs, plain)
    except MessageError as error:
        reason = str(error).partition(": ")[2].partition(". It is still stored")[0].rstrip(".")
        yield Mismatch(severity, f"for {kind.name}, {reason.replace(' cannot be restored, since it', '')}")

    if target := options.get("pipe_target"):
        ignored = target["options"].get("pipe_ignore") or kind.actor.options.get("pipe_ignore")
        yield from _call_problems(target, kinds) if ignored else _call_problems(target, kinds, None)
    for callback in options.get("group_completion_callbacks") or ():
        yield from _call_problems(callback, kinds)
    for callback in filter(None, map(options.get, CALLBACKS)):
        yield from _call_problems(
            {"actor_name": callback, "args": (), "kwargs": {}, "options": {}}, kinds, None, None
        )


@cache
def _is_annotated(kind: Kind, place: int | str) -> bool:
    return kind.types.names_a_type(place)
