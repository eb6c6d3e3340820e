"""Storing what a job reports with `current_job().progress`."""

import itertools
from contextlib import suppress

from mainline_jobs.errors import MainlineError
from mainline_jobs.steps.step_writer import StepWriter
from mainline_jobs.store import Database, steps
from mainline_jobs.store.steps import Fence, ProgressReport


class ProgressReporter:
    """Keeps only the latest report, which the step writer fetches when it next writes."""

    def __init__(self, database: Database, writer: StepWriter | None, fence: Fence) -> None:
        self._database = database
        self._writer = writer
        self._fence = fence
        self._numbers = itertools.count()
        self._latest: tuple[float, float | None, str | None] = (0, None, None)
        self._queued = False

    def report(self, done: float, total: float | None, note: str | None) -> None:
        self._latest = (done, total, note)
        if not self._queued and self._writer:
            self._queued = True
            self._writer.report_soon(self._take)

    def close(self) -> None:
        with suppress(MainlineError):  # A progress bar is no reason to fail a job.
            self._database.retrying(lambda connection: steps.record_progress(connection, [self._take()]))

    def _take(self) -> ProgressReport:
        self._queued = False
        number = next(self._numbers)
        done, total, note = self._latest
        if note is not None:
            note = note[:1000].replace("\0", "\\x00").encode(errors="backslashreplace").decode()
        return ProgressReport(
            *self._fence, number, float(done), None if total is None else float(total), note
        )
