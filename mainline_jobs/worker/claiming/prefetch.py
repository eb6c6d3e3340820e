"""Claiming jobs before a thread is free for them, so that short jobs do not wait for the database.

The rule: prefetch as many jobs for each thread as it can finish in `PREFETCH_SECONDS`, going by the median of
the jobs that have just ended. So a group whose jobs take longer than that prefetches nothing.
"""

import math
from collections import deque
from collections.abc import Sequence

from mainline_jobs.execution.claim import Claim
from mainline_jobs.model import Outcome
from mainline_jobs.worker.claiming import tuning


class Prefetch:
    def __init__(self) -> None:
        self._size = self._threads = 0
        self._length = math.inf  # The median running time of the jobs that have just ended.
        self._latest: deque[float] = deque(maxlen=tuning.AVERAGED_JOBS)  # Running times, across trips.
        # About how many jobs have ended in the last PACE_WINDOW. Each counts for less as time passes.
        self._ended = self._counted_at = 0.0
        self._paused_until = 0.0
        self._has_followers = False  # Whether most of the last trip's outcomes also sent jobs.
        # For each trip that left jobs waiting for a thread: when they must have started, and the last of
        # them.
        self._deadlines: deque[tuple[float, Claim]] = deque()

    def room(self, waiting: int) -> int:
        """How many more jobs to prefetch, when this many already wait for a thread.

        A large number is claimed half at a time, so that the database and the threads work at once.
        """
        return max(min(self._size - waiting, max(self._size // 2, self._threads)), 0)

    def note_trip(self, outcomes: Sequence[Outcome], threads: int, cut: bool, now: float) -> None:
        """Work out how many jobs to prefetch from a trip's outcomes.

        `cut` says that the claim stopped at a job that may not be prefetched, and needs a free thread.
        """
        lengths = [one.ended - one.started for one in outcomes if one.started and one.ended]
        self._ended = self._ended * math.exp((self._counted_at - now) / tuning.PACE_WINDOW) + len(lengths)
        self._counted_at, self._threads = now, threads
        self._has_followers = 2 * sum(1 for one in outcomes if one.followers) > len(outcomes)
        if lengths:
            # A trip may carry only one outcome. If that job was slow we believe it at once, but one quick job
            # among slow ones must not start a large prefetch.
            self._latest += lengths
            self._length = max(sorted(some)[len(some) // 2] for some in (lengths, self._latest)) or 1e-9
        if cut or now < self._paused_until:
            self._size = 0
        elif lengths:
            each = int(tuning.PREFETCH_SECONDS / self._length)
            each -= each > 1  # The job that a thread is running is one of them.
            # Threads that share the GIL finish little more than one does, so go by the group's real pace too.
            self._size = min(threads * each, max(each, int(self._ended)), tuning.MOST_PREFETCHED)

    def outcomes_per_trip(self, waiting: int) -> int:
        """How many of the waiting outcomes the next trip stores.

        With nothing prefetched, their threads are idle until the trip ends, and jobs that start together end
        together again. So a large batch is split, and the first half's threads work during the second's trip.
        """
        return waiting if self._size else max(waiting // 2, tuning.UNSPLIT_OUTCOMES)

    def delay_next_trip(self, unfinished: int, threads: int, outcomes: int) -> float:
        """For how long after a trip outcomes should gather, so that the next one serves many jobs.

        The group has `unfinished` jobs, and `outcomes` that wait to be stored.
        """
        if self._has_followers:
            return 0.0  # Jobs that send jobs are limited by the database, so keep it busy.
        # With only one prefetched job for each thread, jobs are long enough for a few to go on with.
        enough = self._size / (2 if self._size > threads else 5)
        if unfinished - threads > enough > 0:
            return tuning.GATHER_SECONDS
        # Very short jobs that cannot be prefetched may split into two batches, each of which runs during the
        # other's trip. Waiting once for the second batch makes them one again.
        if outcomes and 0 < unfinished <= threads and unfinished * self._length < tuning.GATHER_SECONDS / 5:
            return tuning.GATHER_SECONDS / 5
        return 0.0

    def note_waiting(self, last: Claim, now: float) -> None:
        """Set the deadline for a trip's jobs to start. They start in order, so only the last is watched."""
        self._deadlines.append((now + tuning.HAND_BACK_AFTER, last))

    def hand_back_at(self) -> float:
        """When the jobs that still wait for a thread must go back to the queue, for other workers."""
        deadlines = self._deadlines
        while deadlines and (deadlines[0][1].started or deadlines[0][1].settled):
            deadlines.popleft()
        return deadlines[0][0] if deadlines else math.inf

    def note_hand_back(self, now: float) -> None:
        self._size, self._paused_until = 0, now + tuning.PREFETCH_PAUSE
        self._deadlines.clear()
