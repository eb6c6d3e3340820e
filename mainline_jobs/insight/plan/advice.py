"""What to change: the smallest budget that meets a target, and the kinds that should not share a queue."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from math import ceil

from mainline_jobs.insight.plan.replay import Attempt, Replay, Rules
from mainline_jobs.insight.text import duration, listed
from mainline_jobs.routing import Queue

_SLICE = 5000  # Attempts in each of the short replays that find a lower bound for the budget.
# A long history is slow to replay, so the search for a budget may stop when it is close. This is the error
# allowed for each attempt, which comes to 5% at a million attempts.
_SLACK = 0.05 / 1_000_000
_SLOW = 10  # A kind is slow if it takes this many times as long as another in its queue.
_NOTICEABLE = 0.25  # Seconds of waiting, in a queue that declares no max_wait.


@dataclass(frozen=True)
class Spread:
    """The median, 95th percentile and maximum of some durations, in seconds."""

    p50: float
    p95: float
    max: float


def spread(values: Iterable[float]) -> Spread:
    ordered = sorted(values)

    def at(share: float) -> float:
        whole, part = divmod(share * (len(ordered) - 1), 1)
        low, high = ordered[int(whole)], ordered[int(whole) + (part > 0)]
        return round(low + (high - low) * part, 6)

    return Spread(at(0.5), at(0.95), at(1))


@dataclass(frozen=True)
class KindPlan:
    kind: str
    attempts: int
    duration: Spread
    actual_wait: Spread
    predicted_wait: Spread


@dataclass(frozen=True)
class SlowNeighbour:
    """A slow kind, and the quick kinds in the same queue that it `delays`."""

    queue: str
    kind: str
    delays: list[str]
    text: str


def threads(queue: Queue, budget: int, workers: int) -> int:
    return min(budget * workers, queue.fleet_limit or budget * workers)


def smallest_budget(
    queue: Queue, workers: int, attempts: list[Attempt], rules: Rules, ends: Mapping[Attempt, float]
) -> int | None:
    """Return the smallest budget with which no attempt waits past max_wait, or None if none is enough."""
    assert queue.max_wait is not None
    target = queue.max_wait.total_seconds()
    most = ceil(min(len(attempts), queue.fleet_limit or len(attempts)) / workers)

    # A slice of the history never needs a larger budget than the whole. So cheap searches in slices find a
    # lower bound, which one replay of the whole then usually confirms.
    unlinked = [attempt for attempt in attempts if attempt.after is None]
    slices = [unlinked[first : first + _SLICE] for first in range(0, len(unlinked), _SLICE)]

    def longest(part: list[Attempt], budget: int) -> float:
        trial = replace(rules, threads={queue.name: threads(queue, budget, workers)})
        return Replay(trial, ends).run(part).longest / target

    budget: int | None = 1
    for part in [*slices, attempts]:
        budget = budget and _least(partial(longest, part), budget, most, _SLACK * len(part))
    return budget


def _least(longest: Callable[[int], float], budget: int, most: int, slack: float) -> int | None:
    """Search from `budget` to `most` for the smallest budget that meets the target.

    `longest` gives a budget's longest wait as a multiple of the target. The answer may be too high by the
    fraction `slack`.
    """
    fails, meets = budget - 1, None
    for tries in count():
        if (wait := longest(budget)) <= 1:
            meets = budget
        else:
            fails = budget
        step = max(int((meets or budget) * slack), 1)
        # After a burst, the longest wait falls in proportion as the budget rises.
        guess = ceil(budget * wait)
        if meets is None:
            if fails >= most or (tries == 2 and longest(most) > 1):
                break
            budget = min(max(guess, fails + step * 2**tries), most)
        elif meets - fails <= step:
            break
        else:
            # That guess is poor for other loads, so bisect if it is out of range, and on every fourth try.
            guess = guess if fails <= guess <= meets and tries % 4 != 3 else (fails + meets) // 2
            budget = max(min(guess, meets - step), min(fails + step, meets - 1))
    return meets


def slow_neighbours(queue: Queue, kinds: Sequence[KindPlan]) -> list[SlowNeighbour]:
    """Find the slow kinds that delay much quicker kinds in the same queue."""
    target = queue.max_wait and queue.max_wait.total_seconds()

    def delays(slow: KindPlan, quick: KindPlan) -> bool:
        if slow.duration.p95 <= _SLOW * quick.duration.p95:
            return False
        if target:
            return max(slow.duration.p95, quick.predicted_wait.max) > target
        return quick.predicted_wait.p95 > max(_NOTICEABLE, _SLOW * quick.duration.p95)

    def busy(kind: KindPlan) -> float:
        return kind.attempts * kind.duration.p50

    found = []
    for slow in sorted(kinds, key=busy, reverse=True):
        # Do not blame a kind if another uses far more thread time, unless its own jobs outlast max_wait.
        culprit = busy(slow) * _SLOW >= max(map(busy, kinds)) or (target and slow.duration.p95 > target)
        if culprit and (delayed := [quick for quick in kinds if delays(slow, quick)]):
            names = [quick.kind for quick in delayed]
            wait = max(quick.predicted_wait.p95 for quick in delayed)
            text = (
                f"{slow.kind} runs for {duration(slow.duration.p95)} (p95) and shares {queue.name} with "
                f"the far quicker {listed(names)}, whose p95 wait is up to {duration(wait)}"
                + (f" against a max_wait of {duration(target)}" if target else "")
                + f". Try a queue of its own: --route {slow.kind}=NEW --budget NEW={queue.budget}"
            )
            found.append(SlowNeighbour(queue.name, slow.kind, names, text))
    return found
