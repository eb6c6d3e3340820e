"""A step as one run knows it."""

from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

from mainline_jobs.steps.inputs import Digests
from mainline_jobs.store.steps import EndingRecord, StepKey, StoredStep


class PendingEnding(NamedTuple):
    """An ending that the job has seen and not gone on from, with the error that it got."""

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
    # For an awaited one, the endings that were unsettled when it was let start. It settles no later one.
    follows: list[PendingEnding] | None = None
    finished: bool = False  # For an awaited one, whether it has an ending that is stored or being stored.

    @property
    def ended(self) -> StoredStep | None:
        """Its stored ending, if that is final."""
        stored = self.stored
        if stored is None or stored.ending is None:
            return None
        # A call's ending is final once it has a position. Version 2 stored none, and looked again at a
        # failure.
        unseen = stored.position is None and (stored.began is not None or stored.ending == "failed")
        return None if unseen and self.key.sort == "call" else stored
