"""The steps that earlier runs stored, and matching each of this run's calls to one of them.

A step is identified by its name and its occurrence (first of that name, second, and so on). Digests of its
arguments check the match. A call whose arguments differ from the stored step's is matched to another stored
step that has those arguments, or else the job fails with StepError.
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from itertools import chain

from mainline_jobs.errors import StepError
from mainline_jobs.steps.inputs import Digests
from mainline_jobs.store.steps import Sort, StepKey, StoredStep

_Unreached = dict[int, Digests | None]


class AmbiguousStep(Exception):
    """The call cannot be matched until the job's other tasks have reached their steps."""


class StoredSteps:
    """A job's stored steps, and which of them this run has reached."""

    def __init__(self, stored: Mapping[StepKey, StoredStep]) -> None:
        self.stored = stored
        # The steps that this run has yet to reach, by sort and name, and then by occurrence.
        self._unreached: defaultdict[tuple[Sort, str], _Unreached] = defaultdict(dict)
        # A name's occurrences, indexed by the task that stored them. Each list is in descending order, so
        # that the earliest can be popped.
        self._by_branch: defaultdict[object, list[int]] = defaultdict(list)
        # The unreached steps that ran while the job handled an error from outside any step, each with its
        # place in the run.
        self.after_own_errors: dict[StepKey, int] = {}
        self._by_place: dict[int, StepKey] = {}
        self._matched: set[StepKey] = set()
        self._last_new: dict[tuple[Sort, str], int] = {}
        # The functions of stored steps that this run has reached with another function.
        self._replaced: set[tuple[str, str]] = set()
        self._functions: set[tuple[str, str]] = set()
        # The steps that an async replay waits for, with the earliest at the end of the list.
        self._awaited: list[tuple[int, StepKey]] = []
        for key, step in sorted(stored.items(), reverse=True):
            digests = Digests.parse(step.inputs) if step.inputs else None
            self._unreached[key.sort, key.name][key.occurrence] = digests
            if digests and digests.after_own_error:
                self.after_own_errors[key] = digests.place
            if digests:
                self._by_place[digests.place] = key
                self._by_branch[key.sort, key.name, digests.branch].append(key.occurrence)
                self._functions.add((key.name, digests.function))
            if step.began is not None and key.sort != "backoff" and (step.ending or key.sort != "timer"):
                self._awaited.append((step.began, key))
        self._awaited.sort(reverse=True)
        ordered = [key for key in reversed(list(stored)) if key.sort not in ("timer", "backoff")]
        self._last = max(ordered, key=lambda key: stored[key].began or 0, default=None)

    @cached_property
    def _by_arguments(self) -> dict[object, list[int]]:
        """Like `_by_branch`, but by arguments. Most replays reach their steps in order and never need it."""
        found: defaultdict[object, list[int]] = defaultdict(list)
        for name, unreached in self._unreached.items():
            for occurrence, digests in unreached.items():
                if digests:
                    found[_call(name, digests)].append(occurrence)
        return found

    @property
    def is_replaying(self) -> bool:
        """Whether this run has yet to reach the last step that is stored."""
        return self._last is not None and self._last not in self._matched

    def match(self, key: StepKey, digests: Digests | None, *, must_decide: bool) -> StepKey:
        """Return the key of the step that this call is. `key` is the one that counting calls gave it.

        If the answer depends on other tasks, this raises AmbiguousStep. The caller then waits until those
        tasks are idle, and calls again with `must_decide`.
        """
        if (unreached := self._unreached.get(key[:2])) is None:
            return key
        if digests is not None:
            key = self._by_digests(key, digests, unreached, must_decide)
            self._check_function(key, digests, unreached.get(key.occurrence))
        unreached.pop(key.occurrence, None)
        self._matched.add(key)
        self.after_own_errors.pop(key, None)
        return key

    def has_another_at(self, place: int) -> bool:
        """Whether an earlier run had a step at this place in its order, which this run has not reached."""
        return place in self._by_place and self._by_place[place] not in self._matched

    def first_unreached(self) -> int | None:
        """The position at which the earliest unreached step began, or None if all have been reached."""
        while self._awaited and self._awaited[-1][1] in self._matched:
            self._awaited.pop()
        return self._awaited[-1][0] if self._awaited else None

    def first_unreached_is_in_same_task(self, digests: Digests | None) -> bool:
        """Whether that step belongs to this call's task, which cannot reach it until this call ends."""
        if digests is None or self.first_unreached() is None:
            return False
        inputs = self.stored[self._awaited[-1][1]].inputs
        return bool(inputs and Digests.parse(inputs).same_task(digests))

    def skip_before(self, position: int) -> None:
        """Stop waiting for unreached steps that began before this position. A deploy has removed them."""
        while self._awaited and self._awaited[-1][0] < position:
            self._awaited.pop()

    def _by_digests(
        self, key: StepKey, digests: Digests, unreached: _Unreached, must_decide: bool
    ) -> StepKey:
        """Choose the occurrence by the call's task and arguments.

        Counting calls is not enough, because tasks that also await other things reach their steps in a
        different order in each run.
        """
        if key.occurrence in unreached and unreached[key.occurrence] is None:
            return key
        own = _first(self._by_branch.get((*key[:2], digests.branch), []), unreached)
        if key not in self.stored and key not in self._matched and not (own and digests.branch):
            return key
        if own and _is_same_call(unreached[own], digests):
            return key if own == key.occurrence else key._replace(occurrence=own)
        equal = _first(self._by_arguments.get(_call(key[:2], digests), []), unreached)
        if equal and _is_same_call(unreached[equal], digests):
            return key._replace(occurrence=equal)
        if not must_decide:
            raise AmbiguousStep
        # Try the counted occurrence, and then one with equal arguments. Last, search them all, since a deploy
        # may have added an argument.
        for occurrence in chain(
            [key.occurrence, equal or 0], reversed(unreached) if digests.arguments else ()
        ):
            other = unreached.get(occurrence)
            # If nothing is stored for this call in its task, a crash lost its record. It must not take the
            # record of a later call in the same task.
            if other and not other.difference(digests) and (own or not other.same_task(digests)):
                return key._replace(occurrence=occurrence)
        if own and (other := unreached[own]):
            raise StepError(
                f"step {key.name!r} was stored with other arguments (see "
                f"{_label(other.difference(digests))}), so its value may be another call's. Get the "
                "items of a loop in a step, and make what differs from run to run, such as the time or "
                "a token, inside the step's function. Then retry the job."
            )
        while key in self.stored or key in self._matched:
            self._last_new[key[:2]] = self._last_new.get(key[:2], 0) + 1
            key = key._replace(occurrence=self._last_new[key[:2]])
        return key

    def _check_function(self, key: StepKey, digests: Digests, stored: Digests | None) -> None:
        """Allow a deploy to change a step's function, but not to shift the steps of one name.

        If the old function is called under that name too, the deploy has added or removed a step.
        """
        mine = (key.name, digests.function)
        changed = stored is not None and stored.function != digests.function
        if mine in self._replaced or (changed and mine in self._functions):
            raise StepError(
                f"step {key.name!r} has moved among the steps of that name, so one would get another's "
                "value. Give a step that a deploy adds a name of its own. Then retry the job."
            )
        if stored is not None and changed:
            self._replaced.add((key.name, stored.function))


def _first(occurrences: list[int], unreached: _Unreached) -> int | None:
    while occurrences and occurrences[-1] not in unreached:
        occurrences.pop()
    return occurrences[-1] if occurrences else None


def _is_same_call(stored: Digests | None, digests: Digests) -> bool:
    return stored is not None and stored.branch == digests.branch and not stored.difference(digests)


def _call(name: tuple[Sort, str], digests: Digests) -> object:
    return name, frozenset(digests.arguments.items())


def _label(place: str | None) -> str:
    return f"argument {place}" if str(place).isdigit() else repr(place)
