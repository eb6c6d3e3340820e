from threading import Event
from types import SimpleNamespace

import pytest

from mainline_jobs.model import Timings
from mainline_jobs.worker import watchdog


class Watched:
    """A group with one job, whose time limit passes at second 100 of a clock that the test sets."""

    def __init__(self, monkeypatch):
        self.now = 99.0
        monkeypatch.setattr(watchdog, "perf_counter", lambda: self.now)
        claim = SimpleNamespace(
            row=SimpleNamespace(id="job"),
            number=1,
            job=SimpleNamespace(in_own_code=True),
            started=1.0,
            settled=False,
            overdue=lambda: max(self.now - 100, 0),
        )
        dispatcher = SimpleNamespace(owned={1: claim}, deadline=float("inf"), finished=Event())
        self.watchdog = watchdog.Watchdog(Timings(), dispatcher, SimpleNamespace(deadline=float("inf")), ())

    def is_stuck_at(self, *seconds):
        for self.now in seconds:
            health = self.watchdog.check()
        return bool(health.stuck)


@pytest.mark.parametrize("paused_at", [99.9, 100.1])
def test_a_pause_of_the_process_is_not_counted_against_a_job_that_is_past_its_limit(monkeypatch, paused_at):
    watched = Watched(monkeypatch)
    assert not watched.is_stuck_at(paused_at, 110, 110.5, 111, 111.5)
    assert watched.is_stuck_at(112, 112.5, 113, 113.5)
