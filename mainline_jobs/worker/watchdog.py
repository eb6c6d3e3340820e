"""Finding a group's stuck jobs, frozen jobs and stopped threads.

The watchdog looks from outside those threads and takes no lock, so it still works when they hang. It adds up
the time between its own checks instead of reading the clock. A pause of the whole process is therefore not
counted against any job.
"""

from collections.abc import Hashable, Sequence
from time import perf_counter
from typing import NamedTuple

from mainline_jobs.execution.claim import Claim
from mainline_jobs.model import Timings
from mainline_jobs.worker.claiming.dispatcher import Dispatcher
from mainline_jobs.worker.services import Services
from mainline_jobs.worker.threads import Threads

# The time between two checks counts for this many seconds at most. A longer gap means that the whole process
# was paused.
_LONGEST_GAP = 1.0
# A check reads every claim, so its result is reused: this many seconds for each claim, up to half a second.
_REUSE_PER_CLAIM = 50e-6


class Health(NamedTuple):
    """The result of one check of a group. A claim is in one list at most."""

    active: Sequence[Claim] = ()  # Running, or about to, with nothing wrong.
    stuck: Sequence[Claim] = ()  # Past the time limit, in code that no interrupt reaches.
    frozen: Sequence[Claim] = ()  # Held up outside the job's own code, where no time limit applies.
    given_up: Sequence[Claim] = ()  # Frozen for so long that a draining process no longer waits for them.
    unstarted: Sequence[Claim] = ()  # Claimed, and not taken by any thread.
    halted: Sequence[str] = ()  # "dispatcher" and "upkeep", if they have missed their deadlines.
    unbooted: bool = False  # Every thread is still in the middleware's boot hooks.

    @property
    def stall(self) -> str | None:
        """Describe what has stopped, if it is something that no time limit will interrupt."""
        if self.halted:
            return f"its {' and '.join(self.halted)} stopped"
        if held_up := [*self.frozen, *self.given_up]:
            return f"frozen outside the job's own code: {', '.join(map(str, held_up))}"
        if self.unstarted:
            return f"no thread has started {len(self.unstarted)} of its claims"
        return None


_IDLE = Health()


class Watchdog:
    def __init__(
        self, timings: Timings, dispatcher: Dispatcher, services: Services, threads: Threads
    ) -> None:
        self._patience = timings.unhealthy.total_seconds()
        self._time_to_unwind = timings.stuck.total_seconds()
        self._give_up = max(timings.silent.total_seconds(), self._patience)
        self._dispatcher = dispatcher
        self._services = services
        self._threads = threads
        self._checked_at = perf_counter()
        self._lasted: dict[Hashable, float] = {}
        self._latest = _IDLE

    def check(self) -> Health:
        """Return the group's health. Any thread may call this, and one must about once a second."""
        reuse_for = min(len(self._dispatcher.owned) * _REUSE_PER_CLAIM, _LONGEST_GAP / 2)
        if self._latest is _IDLE or perf_counter() - self._checked_at >= reuse_for:
            self._latest = self._check()
        return self._latest

    def _check(self) -> Health:
        now, before = perf_counter(), self._lasted
        gap, self._checked_at = min(now - self._checked_at, _LONGEST_GAP), now
        lasted: dict[Hashable, float] = {}
        busy = self._dispatcher.owned or self._threads.booting
        if not busy and now <= self._dispatcher.deadline and now <= self._services.deadline:
            self._lasted = lasted
            return _IDLE  # Return early, since a process may have hundreds of idle groups.

        def for_how_long(*condition: Hashable) -> float:
            lasted[condition] = seconds = before[condition] + gap if condition in before else 0.0
            return seconds

        lists: dict[str, list[Claim]] = {
            name: [] for name in ("active", "stuck", "frozen", "given_up", "unstarted")
        }
        for claim in list(self._dispatcher.owned.values()):
            if claim.settled:
                continue
            which, job, state = (claim.row.id, claim.number), claim.job, "active"
            if claim.overdue():
                # Not by the clock: while the whole process is paused, the job has no chance to unwind.
                state = "stuck" if for_how_long("overdue", which) > self._time_to_unwind else state
            elif (job and job.in_own_code) or self._threads.is_in_line(claim):
                pass
            elif not claim.started:
                state = "unstarted" if for_how_long("unstarted", which) > self._patience else state
            elif (seconds := for_how_long("outside", which)) > self._patience:
                state = "given_up" if seconds > self._give_up else "frozen"
            lists[state].append(claim)

        dues = {"dispatcher": self._dispatcher.deadline, "upkeep": self._services.deadline}
        halted = [
            name
            for name, due in dues.items()
            if now > due
            and not self._dispatcher.finished.is_set()
            and for_how_long(name, due) > self._patience
        ]
        booting = 0 < len(self._threads) <= len(self._threads.booting)
        unbooted = booting and for_how_long("booting") > self._patience
        self._lasted = lasted
        return Health(**lists, halted=halted, unbooted=unbooted)
