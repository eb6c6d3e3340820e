"""A job's steps, as they are shown."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from mainline_jobs.insight.contents import Contents, Opened
from mainline_jobs.insight.text import counted, duration, listed, moment
from mainline_jobs.store import Database
from mainline_jobs.store.reading import steps
from mainline_jobs.store.reading.steps import JobProgress, SignalRow, StepRow

# Unless the whole is asked for: how many steps, and how many bytes of each value.
_SHOWN, _LARGEST = 200, 10_000


@dataclass(frozen=True)
class ShownStep:
    sort: str
    name: str
    occurrence: int
    state: str  # done, timeout, failed or waiting; or left, if the job's last run did not wait in it.
    started_at: datetime
    due_at: datetime | None
    ended_at: datetime | None
    value: Contents | None

    @property
    def label(self) -> str:
        return self.name if self.occurrence == 1 else f"{self.name} #{self.occurrence}"


@dataclass(frozen=True)
class Course:
    """How far a job has got."""

    steps: Sequence[ShownStep]
    earlier_steps: int  # How many more there are.
    signals: Sequence[SignalRow]  # Those that no step has taken.
    progress: JobProgress | None
    called: Mapping[str, int]  # The jobs that it has called, by state.


def read_course(database: Database, id: str, opened: Opened, whole: bool) -> Course:
    rows = steps.latest(database, id, None if whole else _SHOWN, None if whole else _LARGEST)
    waiting = {(row.sort, row.name, row.occurrence) for row in steps.waiting_in(database, id)} if rows else ()
    text = opened.mask.text

    def shown(row: StepRow) -> ShownStep:
        value = None
        if row.stored is not None:
            value = opened.step_value(row.name, row.stored)
        elif row.size:
            value = Contents(problem=f"{row.size:,} bytes. `show --json` prints them.", beginning="")
        state = row.ending or ("waiting" if (row.sort, row.name, row.occurrence) in waiting else "left")
        times = row.started_at, row.due_at, row.ended_at
        return ShownStep(row.sort, text(row.name), row.occurrence, state, *times, value)

    progress = steps.progress(database, id)
    return Course(
        steps=list(map(shown, rows)),
        earlier_steps=steps.count(database, id) - len(rows) if len(rows) == _SHOWN else 0,
        signals=[replace(one, name=text(one.name)) for one in steps.pending_signals(database, id, _SHOWN)],
        progress=progress and replace(progress, note=progress.note and text(progress.note)),
        called=steps.children(database, id),
    )


def progress_text(progress: JobProgress) -> str:
    total = "" if progress.total is None else f" of {progress.total:,}"
    return f"{progress.done:,}{total}" + (f": {progress.note}" if progress.note else "")


def states_text(jobs: Mapping[str, int]) -> str:
    return listed([f"{count:,} {state}" for state, count in jobs.items()], 10)


def wait_text(step: StepRow, now: datetime, unfinished: Mapping[str, int]) -> str:
    """What a job waits for in this step. `unfinished` counts the jobs that it has called."""
    when = (
        step.due_at
        and f"in {duration(max((step.due_at - now).total_seconds(), 0))}, at {moment(step.due_at)}"
    )
    if step.sort == "sleep":
        return f"sleeping in step {step.name!r}, and wakes {when}"
    if step.sort == "wait_for":
        limit = f"and times out {when}" if when else "with no timeout"
        return f"waiting in step {step.name!r} for that signal, {limit}"
    if not unfinished:
        return f"the jobs that step {step.name!r} called have ended"
    jobs = counted(sum(unfinished.values()), "job")
    return f"waiting in step {step.name!r} for {jobs} that it called: {states_text(unfinished)}"
