"""Refusing a name that tasks or threads race for.

Occurrences are numbered as they are reached. Branches that run side by side reach their later steps in the
order in which their earlier ones end, and that differs once those are stored: each would get another's value.
"""

import itertools
from contextvars import ContextVar
from typing import NamedTuple

from mainline_jobs.errors import StepError

_clock = itertools.count()


class Branch(NamedTuple):
    owner: object  # A task, or a thread's id.
    began: int  # When it reached its first step.
    parent: "Branch | None"

    def descends_from(self, other: "Branch") -> bool:
        branch: Branch | None = self
        while branch is not None and branch.began > other.began:
            branch = branch.parent
        return branch is other


_branch: ContextVar[Branch | None] = ContextVar("mainline_branch", default=None)


class Branches:
    """Who last reached each name in one run, and when."""

    def __init__(self) -> None:
        self._last: dict[tuple[str, str], tuple[Branch, int]] = {}

    def reach(self, sort: str, name: str, owner: object) -> None:
        now, branch = next(_clock), _branch.get()
        if branch is None or branch.owner != owner:
            _branch.set(branch := Branch(owner, now, branch))
        other, when = self._last.get((sort, name), (branch, now))
        if when > branch.began and not other.descends_from(branch):
            raise StepError(
                f"step {name!r} is reached by tasks or threads that run side by side, so a later run could "
                f'give one the value of another. Name it by its item, as in f"{name}-{{item}}".'
            )
        self._last[sort, name] = branch, now
