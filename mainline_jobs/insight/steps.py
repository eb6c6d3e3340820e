"""A job's steps, as they are shown."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from mainline_jobs.insight.contents import Contents, Opened
from mainline_jobs.insight.text import listed
from mainline_jobs.masking import Mask
from mainline_jobs.store import Database
from mainline_jobs.store.reading import step_waits, steps
from mainline_jobs.store.reading.steps import FailureRow, JobProgress, SignalRow, StepName, StepRow

# Unless the whole is asked for: how many steps and failures, and how many bytes of each value.
_SHOWN, _LARGEST = 200, 10_000
# These mark a moment in the job's code. They are not steps that it named, so it cannot be retried from one.
_MARKS = {"timer": "(timeout)", "cancel": "(cancel)"}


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
    # How it ended. Or else it is waiting, or retrying after its own backoff; unfinished, if it has failed and
    # would run again; or left, if the job's last run did not wait in it.
    state: str
    started_at: datetime | None
    due_at: datetime | None = None
    ended_at: datetime | None = None
    value: Contents | None = None
    signals: Sequence[str] = ()  # Those of a wait_for_any.
    failures: Sequence[ShownFailure] = ()  # The oldest first.

    @property
    def is_mark(self) -> bool:
        return self.sort in _MARKS


@dataclass(frozen=True)
class Course:
    """How far a job has got."""

    steps: Sequence[ShownStep]
    earlier_steps: int  # How many more there are.
    earlier_failures: int
    signals: Sequence[SignalRow]  # Those that no step has taken.
    progress: JobProgress | None
    called: Mapping[str, int]  # The jobs that it has called, by state.


def read_course(database: Database, id: str, opened: Opened, whole: bool) -> Course:
    limit, mask = None if whole else _SHOWN, opened.mask
    rows = steps.latest(database, id, limit, None if whole else _LARGEST)
    failures = steps.failures(database, id, limit)
    waits = step_waits.waiting_in(database, id) if rows else []
    shown = show_steps(rows, failures, {(one.sort, one.name, one.occurrence) for one in waits}, opened)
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
    opened: Opened,
) -> list[ShownStep]:
    """One for each step, in the order of `rows`. Those that have failed and have no row come last."""
    mask = opened.mask
    failed = defaultdict(list)
    for one in failures:
        texts = mask.text(one.error), mask.text(one.traceback)
        failed[one.step].append(ShownFailure(one.failed_at, one.error_type, *texts))
    # A backoff stands for its step until that has a row of its own.
    ran = {row.step for row in rows if row.sort == "run"}
    kept = [row for row in rows if not (row.sort == "backoff" and row.step in ran)]

    def shown(row: StepRow) -> ShownStep:
        state = _state(row, (row.sort, row.name, row.occurrence) in waiting)
        sort = "run" if row.sort == "backoff" else row.sort
        return ShownStep(
            sort,
            mask.name(row.name),
            row.occurrence,
            _MARKS.get(sort) or label(row.step, mask),
            state,
            row.started_at,
            None if state == "unfinished" else row.due_at,
            row.ended_at if row.ending and state != "unfinished" else None,
            _value(row, opened),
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


def _value(row: StepRow, opened: Opened) -> Contents | None:
    if row.stored is not None:
        return opened.step_value(row.sort, row.name, row.stored)
    if row.size:
        return Contents(problem=f"{row.size:,} bytes. `show --json` prints them.", beginning="")
    return None


def progress_text(progress: JobProgress) -> str:
    total = "" if progress.total is None else f" of {progress.total:,}"
    return f"{progress.done:,}{total}" + (f": {progress.note}" if progress.note else "")


def states_text(jobs: Mapping[str, int]) -> str:
    return listed([f"{count:,} {state}" for state, count in jobs.items()], 10)
