"""What the oracle finds that a program does, for the trials to be compared with."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Undetermined(BaseException):
    """The program has more than one right outcome, as when two timers are due together."""


class Effect(NamedTuple):
    hour: int
    seen: int  # How many steps had ended before it.
    after: tuple | None  # The effect before it.


@dataclass
class Story:
    """One attempt, from the top of the program."""

    endings: list = field(default_factory=list)  # (call, outcome, hour), in the order that the job sees.
    effects: dict = field(default_factory=dict)  # By call and try.
    reached: list = field(default_factory=list)
    rows: list = field(default_factory=list)
    children: dict = field(default_factory=dict)  # Whether each must be sent, or only may be.
    moves: list = field(default_factory=list)  # (hour, action, name, payload)
    # The step before which the job is killed and then cancelled, and how many have ended by then.
    cancelled_at: tuple | None = None
    # The numbers of endings seen at which there must be no crash. One task's ending is stored there ahead of
    # another's that is not, which would rightly run again after a crash, and so end later than it does here.
    out_of_order: set = field(default_factory=set)
    hours: int = 0
    state: str = "done"
    result: object = None  # Or for a dead job, the names that its error may have.
    last: bool = True  # Whether the job must make no further attempt.
