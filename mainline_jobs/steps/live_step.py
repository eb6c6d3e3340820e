"""A step's state in memory, during one run of its job."""

from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

from mainline_jobs.steps.inputs import Digests
from mainline_jobs.store.steps import EndingRecord, StepKey, StoredStep


class PendingEnding(NamedTuple):
    """An ending that the job has seen but that is not stored yet, with the error that the step raised."""

    record: EndingRecord
    error: BaseException | None


@dataclass(slots=True, eq=False)
class LiveStep:
    """One call of the step API in this run."""

    key: StepKey
    digests: Digests | None
    began: int
    stored: StoredStep | None
    clock: float = field(default_factory=perf_counter)
    # For an async step: the endings that were pending when it was allowed to start. It makes only those
    # final.
    follows: list[PendingEnding] | None = None
    finished: bool = False  # For an async step: whether its ending is stored or being stored.

    @property
    def ended(self) -> StoredStep | None:
        """Its stored ending, if that is final."""
        stored = self.stored
        if stored is None or stored.ending is None:
            return None
        # A call's ending is final once it has a position. Schema version 2 stored no positions, and for it
        # only a failed call is not final.
        unseen = stored.position is None and (stored.began is not None or stored.ending == "failed")
        return None if unseen and self.key.sort == "call" else stored
