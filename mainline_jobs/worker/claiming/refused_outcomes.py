"""Outcomes that a round trip failed to store. Each is tried alone, so that none can stop the others.

If the error is the server's own, such as a full disk or a lock, the outcome is kept for as long as it takes.
For other errors, the code does not say whether the outcome or the database is at fault. So we try a fallback
in a transaction that is rolled back: the same outcome with ASCII error text, or else a dead job. If the
outcome keeps failing while the fallback works, the fallback replaces it.
"""

import dataclasses
from dataclasses import dataclass
from time import perf_counter

from mainline_jobs.errors import DatabaseUnavailable, MainlineError
from mainline_jobs.execution.claim import Claim
from mainline_jobs.model import Failure, Outcome
from mainline_jobs.store import Connection, claims
from mainline_jobs.store.connection import is_server_fault
from mainline_middleware import safe_logger

logger = safe_logger("mainline_jobs.worker")

# The fallback takes over after this many failures: of an ordinary error, and of a timeout or lost connection.
_REFUSALS, _TRANSIENT_ERRORS = 2, 6


@dataclass
class _Refusal:
    claim: Claim
    outcome: Outcome
    due: float = 0.0
    failures: int = 0
    fallback_successes: int = 0  # Failures in a row after which a fallback worked.
    # The fallbacks that are still to try after the last failure.
    fallbacks: list[Outcome] = dataclasses.field(default_factory=list)


class Refused:
    def __init__(self, queue: str) -> None:
        self._queue = queue
        self._refusals: list[_Refusal] = []
        self.error: str | None = None  # Why the last one failed.

    def __len__(self) -> int:
        return len(self._refusals)

    def add(self, claim: Claim, outcome: Outcome) -> None:
        self._refusals.append(_Refusal(claim, outcome))

    def next_try(self) -> float:
        return min((refusal.due for refusal in self._refusals), default=float("inf"))

    def try_next(self, connection: Connection) -> Claim | None:
        """Run one statement, which may close the connection. Returns the claim, if it is now stored."""
        refusal = min(self._refusals, key=lambda refusal: refusal.due)
        trial = bool(refusal.fallbacks)
        outcome = refusal.fallbacks.pop(0) if trial else refusal.outcome
        try:
            late = claims.end_alone(connection, self._queue, outcome, trial=trial)
        except Exception as error:
            if not connection.reusable:
                connection.close()
            if not trial:
                self._failed(refusal, error)
            if not refusal.fallbacks:
                refusal.fallback_successes = 0 if trial else refusal.fallback_successes
                refusal.due = perf_counter() + min(0.05 * 2 ** min(refusal.failures, 10), 2.0)
            return None
        if trial:
            refusal.fallback_successes += 1
            refusal.fallbacks.clear()
            refusal.due = perf_counter() + 0.2 * (refusal.fallback_successes - 1)
            return None
        if late:
            logger.warning("Dropped the outcome of %s: it is late, or was already stored.", refusal.claim)
        self._refusals.remove(refusal)
        if not self._refusals:
            self.error = None
        return refusal.claim

    def _failed(self, refusal: _Refusal, error: Exception) -> None:
        reason = str(error) if isinstance(error, MainlineError) else type(error).__name__
        self.error = f"the outcome of {refusal.claim} cannot be stored: {reason}"
        if not refusal.failures:
            logger.warning("The outcome of %s cannot be stored, and is set aside: %s", refusal.claim, reason)
        refusal.failures += 1
        if is_server_fault(error):
            refusal.fallback_successes = 0
            return
        refusal.fallbacks = fallbacks(refusal.outcome, reason)
        enough = _TRANSIENT_ERRORS if isinstance(error, DatabaseUnavailable) else _REFUSALS
        if refusal.fallbacks and refusal.fallback_successes + 1 >= enough:
            logger.error("The outcome of %s cannot be stored as it is: %s", refusal.claim, reason)
            refusal.outcome, refusal.fallback_successes, refusal.failures = refusal.fallbacks[0], 0, 0
            refusal.fallbacks = []


def fallbacks(outcome: Outcome, reason: str) -> list[Outcome]:
    """Return what could be stored instead, best first: the same in ASCII, and then a dead job.

    ASCII helps when the database's encoding lacks a character in the error's text.
    """
    choices = []
    if outcome.failure is not None:
        failure = Failure(*map(_ascii, dataclasses.astuple(outcome.failure)))
        if failure != outcome.failure:
            choices.append(outcome._replace(failure=failure))
    if not (outcome.failure and outcome.failure.type == "DatabaseError" and not outcome.failure.traceback):
        text = _ascii(f"Its outcome ({outcome.ending}) could not be stored: {reason:.500}")
        failure = Failure("DatabaseError", text)
        choices.append(
            Outcome(outcome.id, outcome.claim, "dead", outcome.started, outcome.ended, failure=failure)
        )
    return choices


def _ascii(text: str) -> str:
    return text.encode("ascii", "backslashreplace").decode()
