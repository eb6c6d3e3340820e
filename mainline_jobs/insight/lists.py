"""Listing jobs: the latest to change, a page in the order of sending, or those that contain a text."""

import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

from mainline_jobs.errors import OptionError, RoutingError, nearest
from mainline_jobs.insight.contents import MaskedMessage
from mainline_jobs.insight.jobs import masked
from mainline_jobs.insight.masked_messages import read_masked_list
from mainline_jobs.insight.text import either
from mainline_jobs.options import check_state
from mainline_jobs.store import Database, control
from mainline_jobs.store.control import Scope
from mainline_jobs.store.filter import Filter
from mainline_jobs.store.reading import jobs, lists
from mainline_jobs.store.reading.jobs import JobPreview, JobRow
from mainline_jobs.store.reading.lists import Place, Stretch, Total

# A search looks for candidates in the database for this long, and then checks them for at most as long again.
SEARCH_FOR = timedelta(seconds=0.15)
_LONGEST_SEARCH = 200  # Characters.
_BATCH = 50  # How many of the jobs that a search has found are masked and checked together.
_WIDTH = 80  # The most characters of a job's arguments that a list shows.


@dataclass(frozen=True)
class ListedJob(JobRow):
    arguments: str
    error_type: str | None
    error: str | None
    signal: str | None  # The first of `signals`.
    signals: Sequence[str]  # The signals that it waits for.
    events: Sequence[str]
    cancelling: bool

    def awaited(self, spell: Callable[[str], str] = repr) -> str:
        """Describe what the job waits for, as in "signal 'a' or 'b', and event 'c'". It may be empty."""
        names = {"signal": self.signals, "event": self.events}
        return ", and ".join(
            f"{what} {either(list(map(spell, some)), 3)}" for what, some in names.items() if some
        )


@dataclass(frozen=True)
class Page:
    jobs: Sequence[ListedJob]  # The newest first.
    total: Total | None  # None for a search, which does not count its matches.
    newer: Place | None  # Where the next page starts, in each direction that may have one.
    older: Place | None
    stopped_at: Place | None = None  # Where a search ran out of time before it had filled the page.


def filter_from(fields: Mapping[str, str | None]) -> Filter:
    """Make a filter with the names exactly as given. For typed names, `meant_filter` then corrects it."""
    names = ("state", "queue", "kind", "tenant", "error")
    state, queue, kind, tenant, error = (fields.get(name) or None for name in names)
    check_state(state)
    for name in filter(None, (queue, kind, error, tenant)):
        if "\0" in name or name != name.encode(errors="replace").decode():
            raise OptionError(f"{name!r} cannot be the name of a queue, a kind, a tenant or an error.")
    return Filter(state=state, queue=queue, kind=kind, error=error, tenant=tenant)


def last_changed(database: Database, wanted: Filter, limit: int) -> list[ListedJob]:
    found = listed(database, lists.last_changed(database, wanted, limit))
    if not found:
        _check_names(database, wanted)
    return found


def read_page(database: Database, wanted: Filter, stretch: Stretch, size: int, search: str = "") -> Page:
    total = stopped_at = None
    if search:
        places, stopped_at = _search(database, wanted, stretch, size + 1, search)
    else:
        total = lists.count(database, wanted)
        places = lists.places(database, wanted, stretch, size + 1, total) if total.jobs else []
    if not places:
        _check_names(database, wanted)
    onward = places[size - 1] if len(places) > size else stopped_at
    back = stretch.start and next(iter(places), stretch.start)
    shown = places[:size]
    if search and stretch.start is None:
        # Matches of an idempotency key come first and outside the paging, since a search may not reach so far
        # back.
        shown = list(dict.fromkeys([*lists.with_idempotency_key(database, wanted, search), *shown]))
    found = listed(database, [place.id for place in shown])
    if stretch.newer:
        return Page(found[::-1], total, onward, back, stopped_at)
    return Page(found, total, back, onward, stopped_at)


def listed(database: Database, ids: Sequence[str]) -> list[ListedJob]:
    """Read these jobs in this order, leaving out any that have been removed."""
    rows = {job.id: job for job in jobs.by_id(database, ids)}
    glimpses = {glimpse.id: glimpse for glimpse in jobs.glimpses(database, ids)}
    decoded = read_masked_list(database, glimpses.values())
    return [_listed(rows[id], glimpses[id], decoded[id]) for id in ids if id in rows and id in glimpses]


def _listed(job: JobRow, seen: JobPreview, decoded: MaskedMessage) -> ListedJob:
    line, error = str(decoded.call or "…"), seen.error and decoded.mask.text(seen.error)[:300]
    if seen.message is None:
        # The message is too large to read for a list. Without it we cannot mask the keys or the error, so we
        # hide them.
        job = replace(job, unique_key=job.unique_key and "…", concurrency_key=job.concurrency_key and "…")
    signals, events = (list(map(decoded.mask.name, names or ())) for names in (seen.signals, seen.events))
    if seen.message is None or not decoded.steps_read:
        error, signals, events = error and "…", signals and ["…"], events and ["…"]
    arguments = line if len(line) <= _WIDTH else f"{line[: _WIDTH - 1]}…"
    return ListedJob(
        **vars(masked(job, decoded.mask)),
        arguments=arguments,
        error_type=seen.error_type,
        error=error,
        signal=next(iter(signals), None),
        signals=signals,
        events=events,
        cancelling=seen.cancelling,
    )


def _search(
    database: Database, wanted: Filter, stretch: Stretch, limit: int, text: str
) -> tuple[list[Place], Place | None]:
    """Return the first jobs that contain a text, and where the search stopped if it stopped early."""
    if len(text) > _LONGEST_SEARCH or not text.isprintable():
        raise OptionError(f"a search is for one line of text, of at most {_LONGEST_SEARCH} characters.")
    candidates = lists.candidates(database, wanted, stretch, text, SEARCH_FOR)
    found = []
    deadline = time.monotonic() + SEARCH_FOR.total_seconds()
    for first in range(0, len(candidates), _BATCH):
        batch = candidates[first : first + _BATCH]
        glimpses = {seen.id: seen for seen in jobs.glimpses(database, [one.place.id for one in batch])}
        decoded = read_masked_list(database, glimpses.values())
        for candidate in batch:
            seen = glimpses.get(candidate.place.id)
            if seen and any(
                text.lower() in part.lower() for part in _texts(database, seen, decoded[seen.id])
            ):
                found.append(candidate.place)
            if len(found) == limit:
                return found, None
            if candidate.is_last or (time.monotonic() > deadline and candidate is not candidates[-1]):
                return found, candidate.place
    return found, None


def _texts(database: Database, seen: JobPreview, decoded: MaskedMessage) -> Iterator[str]:
    """Yield the texts that a search may match, masked so that no secret can be guessed letter by letter."""
    if seen.message is None:  # The list's query left the message out for its size.
        whole = replace(seen, message=jobs.contents(database, seen.id).message)
        decoded = read_masked_list(database, [whole])[seen.id]
    if decoded.call:
        line = str(decoded.call)
        yield line
        yield re.sub(r'\\(["\\])', r"\1", line)  # As the arguments were before JSON quoted them.
    if decoded.steps_read:
        yield from map(decoded.mask.name, [*(seen.signals or ()), *(seen.events or ())])
    if seen.error_type:
        error = decoded.mask.text(seen.error or "") if decoded.steps_read else ""
        yield f"{seen.error_type}: {error}"


def _check_names(database: Database, wanted: Filter) -> None:
    """Raise if the filter names an unknown queue or kind, so that a typo does not look like an empty list."""
    names: dict[Scope, str | None] = {"queue": wanted.queue, "kind": wanted.kind}
    for scope, name in names.items():
        known = control.declared(database, scope)
        if name is not None and name not in known and not control.in_use(database, scope, name):
            raise RoutingError(f"{scope} {name!r} is not declared, and no job has it.{nearest(name, known)}")
