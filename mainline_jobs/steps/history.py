"""What earlier runs of a job stored, and which stored step each of this run's calls is.

A step is known by its name, and by how many steps of that name came before it. Its digests only check that: a
call whose arguments differ from the stored step's gets the stored step that has them, or is refused.
"""

from collections import defaultdict
from collections.abc import Mapping
from itertools import chain

from mainline_jobs.errors import StepError
from mainline_jobs.steps.inputs import Digests
from mainline_jobs.store.steps import Sort, StepKey, StoredStep

_Unreached = dict[int, Digests | None]


class Unsure(Exception):
    """Which stored step a call is depends on those that the job's other tasks will reach."""


class StoredSteps:
    def __init__(self, stored: Mapping[StepKey, StoredStep]) -> None:
        self.stored = stored
        # Those that this run has yet to reach, by sort and name, and then by occurrence.
        self._unreached: defaultdict[tuple[Sort, str], _Unreached] = defaultdict(dict)
        # The occurrences of a name that each task stored, and those with the same arguments. The first is
        # last.
        self._by_branch: defaultdict[object, list[int]] = defaultdict(list)
        self._by_arguments: defaultdict[object, list[int]] = defaultdict(list)
        # Those that handled an error from outside any step, and that this run has yet to reach, by place.
        self.after_own_errors: dict[StepKey, int] = {}
        self._by_place: dict[int, StepKey] = {}
        self._given: set[StepKey] = set()
        self._last_new: dict[tuple[Sort, str], int] = {}
        # The functions of stored steps that this run has reached with another function.
        self._replaced: set[tuple[str, str]] = set()
        self._functions: set[tuple[str, str]] = set()
        # Those that took part in the order, with the one that began first at the end.
        self._awaited: list[tuple[int, StepKey]] = []
        for key, step in sorted(stored.items(), reverse=True):
            digests = Digests.parse(step.inputs) if step.inputs else None
            self._unreached[key.sort, key.name][key.occurrence] = digests
            if digests and digests.after_own_error:
                self.after_own_errors[key] = digests.place
            if digests:
                self._by_place[digests.place] = key
                self._by_branch[key.sort, key.name, digests.branch].append(key.occurrence)
                self._by_arguments[_call(key, digests)].append(key.occurrence)
                self._functions.add((key.name, digests.function))
            if step.began is not None and key.sort != "backoff" and (step.ending or key.sort != "timer"):
                self._awaited.append((step.began, key))
        self._awaited.sort(reverse=True)
        ordered = [key for key in reversed(list(stored)) if key.sort not in ("timer", "backoff")]
        self._last = max(ordered, key=lambda key: stored[key].began or 0, default=None)

    @property
    def behind(self) -> bool:
        """Whether this run has yet to reach the last step that is stored."""
        return self._last is not None and self._last not in self._given

    def match(self, key: StepKey, digests: Digests | None, *, sure: bool) -> StepKey:
        """The key of the step that this call is, given the one that it has by its turn.

        Unless the caller is `sure` that no other task is on its way to a stored step, it may raise Unsure.
        """
        if (unreached := self._unreached.get(key[:2])) is None:
            return key
        if digests is not None:
            key = self._by_digests(key, digests, unreached, sure)
            self._check_function(key, digests, unreached.get(key.occurrence))
        unreached.pop(key.occurrence, None)
        self._given.add(key)
        self.after_own_errors.pop(key, None)
        return key

    def has_another_at(self, place: int) -> bool:
        """Whether an earlier run had a step there that this run has not reached."""
        return place in self._by_place and self._by_place[place] not in self._given

    def first_unreached(self) -> int | None:
        """When the earliest of the stored steps that this run has yet to reach began."""
        while self._awaited and self._awaited[-1][1] in self._given:
            self._awaited.pop()
        return self._awaited[-1][0] if self._awaited else None

    def first_unreached_is_behind(self, digests: Digests | None) -> bool:
        """Whether that step is of this call's task, which cannot reach it until the call has ended."""
        if digests is None or self.first_unreached() is None:
            return False
        inputs = self.stored[self._awaited[-1][1]].inputs
        return bool(inputs and Digests.parse(inputs).same_task(digests))

    def pass_over(self, position: int) -> None:
        """Stop expecting the steps that began before this.

        A deploy has removed those that were not reached.
        """
        while self._awaited and self._awaited[-1][0] < position:
            self._awaited.pop()

    def _by_digests(self, key: StepKey, digests: Digests, unreached: _Unreached, sure: bool) -> StepKey:
        """Tasks that await other things than steps reach theirs in no fixed order, so a turn is not proof."""
        if key.occurrence in unreached and unreached[key.occurrence] is None:
            return key
        own = _first(self._by_branch.get((*key[:2], digests.branch), []), unreached)
        equal = _first(self._by_arguments.get(_call(key, digests), []), unreached)
        if key not in self.stored and key not in self._given and not (own and digests.branch):
            return key
        for occurrence in filter(None, (own, equal)):
            if (
                (other := unreached[occurrence])
                and other.branch == digests.branch
                and not other.difference(digests)
            ):
                return key._replace(occurrence=occurrence)
        if not sure:
            raise Unsure
        # The last is a search, for a step that a deploy has also given a new argument.
        for occurrence in chain(
            [key.occurrence, equal or 0], reversed(unreached) if digests.arguments else ()
        ):
            other = unreached.get(occurrence)
            # With no step in its own place, it was lost in a crash, and its task's later ones are not for it.
            if other and not other.difference(digests) and (own or not other.same_task(digests)):
                return key._replace(occurrence=occurrence)
        if own and (other := unreached[own]):
            raise StepError(
                f"step {key.name!r} was stored with other arguments (see "
                f"{_label(other.difference(digests))}), so its value may be another call's. Get the "
                "items of a loop in a step, and make what differs from run to run, such as the time or "
                "a token, inside the step's function. Then retry the job."
            )
        while key in self.stored or key in self._given:
            self._last_new[key[:2]] = self._last_new.get(key[:2], 0) + 1
            key = key._replace(occurrence=self._last_new[key[:2]])
        return key

    def _check_function(self, key: StepKey, digests: Digests, stored: Digests | None) -> None:
        """A deploy may change a function. If the old one turns up too, it has added or removed a step."""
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


def _call(key: StepKey, digests: Digests) -> object:
    return key.sort, key.name, frozenset(digests.arguments.items())


def _label(place: str | None) -> str:
    return f"argument {place}" if str(place).isdigit() else repr(place)
