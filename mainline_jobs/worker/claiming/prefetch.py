"""Claiming ahead of free threads, which only pays while round trips would take much of the threads' time."""

from collections import deque
from collections.abc import Sequence

from mainline_jobs.execution.claim import Claim
from mainline_jobs.model import Outcome

MOST = 640
# Claim about this much work ahead, in seconds, and hand back what has not started after the second.
WORK = 0.012
PATIENCE = 0.035
# After a hand-back, so that a mix of short and long jobs is not claimed and returned over and over.
REST = 0.5
# A job that takes longer than this many seconds is slow, however long the round trips are under load.
QUICK = 0.005
# A job that lasts as long as this many round trips gains too little to be claimed ahead.
TRIPS = 10
# While the threads have jobs in hand, outcomes and news wait this long at most, so that one trip serves many.
LINGER = WORK / 2
# About what one outcome and one claim add to a round trip.
ROW = 25e-6


class Lookahead:
    def __init__(self) -> None:
        self.size = 0
        self._threads = 0
        self._round_trip = float("inf")
        # Moving averages: a round trip's length, the outcomes in one, and the time from one to the next.
        self._usual_trip, self._ended, self._gap = 0.0, 0.0, 1.0
        self._measured_at = 0.0
        self._resting_until = 0.0
        self._cuts = 0  # Claims in a row that got nothing ahead.
        self._batches: deque[tuple[float, Claim]] = deque()

    def room(self, waiting: int) -> int:
        """Half at a time, so that the database claims one half while the threads run the other."""
        return max(0, min(max(self.size // 2, self._threads), self.size - waiting))

    def is_stocked(self, waiting: int) -> bool:
        """Whether so many jobs wait for a thread that the next trip can be put off."""
        # With one job for each thread, a trip is shorter than a job, and can be left later.
        return self.size > 0 and waiting > self.size // (2 if self.size > self._threads else 5)

    def is_worth_waiting(self, waiting: int) -> bool:
        """Not for a stock that is about to run low: once the threads have the GIL, they may use it all up."""
        return self.is_stocked(waiting * 2 // 3 if self.size > self._threads else waiting)

    def trip_size(self, outcomes: int) -> int:
        """How many outcomes to write at once. With nothing claimed ahead, their threads idle for the whole
        trip, and jobs that start in one crowd end in one. So split a crowd, unless round trips are dear.
        """
        if self.size:
            return outcomes
        return int(max(24, outcomes / 3, min(self._round_trip / ROW, outcomes)))

    def measure(self, outcomes: Sequence[Outcome], round_trip: float, threads: int, now: float) -> None:
        self._threads = threads
        # Close to the shortest recent round trip, since a large batch makes its own trip long.
        self._round_trip = min(round_trip, self._round_trip * 1.01)
        # And the usual one, which is longer while the jobs keep this thread waiting for the GIL.
        self._usual_trip += (min(round_trip, QUICK) - self._usual_trip) / 8
        self._ended += (len(outcomes) - self._ended) / 4
        self._gap += (min(now - self._measured_at, 1.0) - self._gap) / 4
        self._measured_at = now
        sampled = outcomes[:: len(outcomes) // 16 + 1]
        sample = sorted([one.ended - one.started for one in sampled if one.started and one.ended])
        # A few stragglers after large batches may only have waited for the GIL.
        if sample and len(outcomes) * 8 >= self._ended and now >= self._resting_until:
            typical = max(sample[len(sample) // 2], 1e-6)
            trip = max(self._round_trip, self._usual_trip)
            if typical < trip:
                worthwhile = int(WORK * max(1 / typical, self._ended / self._gap))
            else:
                # One for each thread, so that a newcomer waits behind no more than one job's length.
                worthwhile = threads if typical < min(TRIPS * trip, WORK) else 0
            self.size = min(max(self.size * 2, 2), MOST, worthwhile)

    def cut(self, claimed_ahead: int, now: float) -> None:
        """The claim met a job that needs a free thread, which it gets only once fewer are claimed ahead."""
        self.size = min(self.size, 2 * max(claimed_ahead, 0))
        self._cuts = 0 if self.size else self._cuts + 1
        if self._cuts > 2:
            self._resting_until = now + REST / 10

    def note(self, last: Claim, now: float) -> None:
        """Record a batch by its last job, since jobs start in order."""
        self._batches.append((now + PATIENCE, last))

    def hand_back_at(self) -> float:
        while self._batches and (self._batches[0][1].started or self._batches[0][1].settled):
            self._batches.popleft()
        return self._batches[0][0] if self._batches else float("inf")

    def rest(self, now: float) -> None:
        self.size = 0
        self._resting_until = now + REST
        self._batches.clear()
