"""Preparing a job's steps for display, with their secrets masked."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from mainline_jobs.insight.contents import Contents, MaskedMessage
from mainline_jobs.insight.text import listed
from mainline_jobs.masking import Mask
from mainline_jobs.store import Database
from mainline_jobs.store.reading import step_waits, steps
from mainline_jobs.store.reading.steps import FailureRow, JobProgress, SignalRow, StepName, StepRow

# Without --json, we show at most this many steps and failures, and this many bytes of each value.
_SHOWN, _LARGEST = 200, 10_000
# We store these rows ourselves, for an asyncio timeout and for a cancel. The job did not name them, so it
# cannot be retried from one.
_INTERNAL_LABELS = {"timer": "(timeout)", "cancel": "(cancel)"}


@dataclass(frozen=True)
class ShownFailure:
    failed_at: datetime
    error_type: str
    error: str
    traceback: str


@dataclass(frozen=True)
class ShownStep:
    sort: str
    name: str
    occurrence: int
    label: str
    # `show --help` lists the states.
    state: str
    started_at: datetime | None
    due_at: datetime | None = None
    ended_at: datetime | None = None
    value: Contents | None = None
    signals: Sequence[str] = ()  # Those of a wait_for_any.
    failures: Sequence[ShownFailure] = ()  # The oldest first.

    @property
    def is_internal(self) -> bool:
        return self.sort in _INTERNAL_LABELS


@dataclass(frozen=True)
class Course:
    """How far a job has got: its steps, its progress and the jobs that it called."""

    steps: Sequence[ShownStep]
    earlier_steps: int  # How many earlier steps are left out.
    earlier_failures: int
    signals: Sequence[SignalRow]  # Those that no step has taken.
    progress: JobProgress | None
    called: Mapping[str, int]  # The jobs that it has called, by state.


def read_course(database: Database, id: str, decoded: MaskedMessage, whole: bool) -> Course:
    limit, mask = None if whole else _SHOWN, decoded.mask
    rows = steps.latest(database, id, limit, None if whole else _LARGEST)
    failures = steps.failures(database, id, limit)
    waits = step_waits.waiting_in(database, id) if rows else []
    shown = show_steps(rows, failures, {(one.sort, one.name, one.occurrence) for one in waits}, decoded)
    stored, failed = steps.count(database, id) if limit in (len(rows), len(failures)) else (0, 0)
    progress = steps.progress(database, id)
    return Course(
        steps=shown,
        earlier_steps=max(stored - sum(step.started_at is not None for step in shown), 0),
        earlier_failures=max(failed - sum(len(step.failures) for step in shown), 0),
        signals=[
            replace(one, name=mask.name(one.name)) for one in steps.pending_signals(database, id, _SHOWN)
        ],
        progress=progress and replace(progress, note=progress.note and mask.text(progress.note)),
        called=steps.children(database, id),
    )


def show_steps(
    rows: Sequence[StepRow],
    failures: Sequence[FailureRow],
    waiting: Collection[tuple[str, str, int]],
    decoded: MaskedMessage,
) -> list[ShownStep]:
    """Return the steps in the order of `rows`, followed by those that have failed and have no row yet."""
    mask = decoded.mask
    failed = defaultdict(list)
    for one in failures:
        texts = mask.text(one.error), mask.text(one.traceback)
        failed[one.step].append(ShownFailure(one.failed_at, one.error_type, *texts))
    # While a failed step waits for its next try, it has only a backoff row. We show that until it has its
    # own.
    ran = {row.step for row in rows if row.sort == "run"}
    kept = [row for row in rows if not (row.sort == "backoff" and row.step in ran)]

    def shown(row: StepRow) -> ShownStep:
        state = _state(row, (row.sort, row.name, row.occurrence) in waiting)
        sort = "run" if row.sort == "backoff" else row.sort
        return ShownStep(
            sort,
            mask.name(row.name),
            row.occurrence,
            _INTERNAL_LABELS.get(sort) or label(row.step, mask),
            state,
            row.started_at,
            None if state == "unfinished" else row.due_at,
            row.ended_at if row.ending and state != "unfinished" else None,
            _value(row, decoded),
            list(map(mask.name, row.signals or ())),
            failed.get(row.step, []) if sort == "run" else [],
        )

    # A timeout that never ran out had no bearing on the job.
    found = [one for one in map(shown, kept) if one.sort != "timer" or one.state in ("waiting", "timeout")]
    unstored = dict.fromkeys(one.step for one in failures if not one.has_row)
    return found + [
        ShownStep(
            "run",
            mask.name(step.name),
            step.occurrence,
            label(step, mask),
            "unfinished",
            None,
            failures=tries,
        )
        for step in unstored
        if (tries := failed.get(step))
    ]


def label(step: StepName, mask: Mask) -> str:
    return step._replace(name=mask.name(step.name)).label


def _state(row: StepRow, waits: bool) -> str:
    if row.sort == "backoff" and row.ending in (None, "done"):
        return "retrying" if waits else "unfinished"
    if row.sort == "timer" and row.ending == "done":
        return "timeout"
    return row.ending or ("waiting" if waits else "left")


def _value(row: StepRow, decoded: MaskedMessage) -> Contents | None:
    if row.stored is not None:
        return decoded.step_value(row.sort, row.name, row.stored)
    if row.size:
        return Contents(problem=f"{row.size:,} bytes. `show --json` prints them.", beginning="")
    return None


def progress_text(progress: JobProgress) -> str:
    total = "" if progress.total is None else f" of {progress.total:,}"
    return f"{progress.done:,}{total}" + (f": {progress.note}" if progress.note else "")


def states_text(jobs: Mapping[str, int]) -> str:
    return listed([f"{count:,} {state}" for state, count in jobs.items()], 10)
