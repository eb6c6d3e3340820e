"""Deciding the outcome of a run with steps, whatever the job's code has caught or returned."""

from mainline_jobs.errors import StepError
from mainline_jobs.failures import reasons
from mainline_jobs.steps.journal import Journal
from mainline_jobs.store import steps
from mainline_middleware import Cancelled, Suspend
from mainline_middleware.fibers import off_loop


def review(journal: Journal, error: BaseException | None) -> None:
    """Raise the exception that the run must end with, if that differs from what the job did.

    `error` is what the job raised, or None if it returned.
    """
    interrupt = journal.job.interruption
    if journal.stopped is not None:
        if isinstance(journal.stopped, Suspend) and journal.transactions.uncommitted():
            _check_rolled_back(journal)
        if error is not journal.stopped:
            raise journal.stopped
    elif interrupt is not None and interrupt is not Cancelled:
        if not isinstance(error, interrupt):
            raise interrupt
    elif error is None:
        journal.check_same_path(ended=True)
        if journal.shared.replaying:
            journal.finalize_endings(None)
            journal.start_again_if_replaying()
    elif isinstance(error, BaseExceptionGroup) and error.subgroup(Cancelled):
        raise error.split(Cancelled)[1] or Cancelled
    elif any(map(steps.is_forced_rollback, reasons(error))):
        raise StepError(
            f"{str(error).splitlines()[0][:400]}. The job went on from that rollback, so a replay fails the "
            "commit with a serialization failure. Catch that too, where the job catches the first error. "
            "Then retry the job."
        ) from error


def _check_rolled_back(journal: Journal) -> None:
    """Fail a job that got past `joining.prevent_commit`, so that its half transaction does not go unseen."""
    if record := off_loop(journal.retry_in_outage, journal.transactions.committed_anyway):
        raise StepError(
            f"step {record.name!r} was committed without the rest of its transaction, because the job caught "
            "the exception that suspends it and rolled back only a savepoint. Catch Exception there, not "
            "BaseException. A retry of the job runs the rest in a new transaction."
        )


def would_fail_again(journal: Journal, error: BaseException) -> bool:
    """Whether every later attempt would fail in the same way."""
    final = {id(one) for one in (*journal.final_errors, *journal.exhausted_errors)}
    cancellation = journal.cancellation
    # A cancelled job that fails after its last step has no step left to raise Cancelled, and must not be
    # retried. The exception is one that was handling a final error, and so may be on its way to a step that
    # compensates.
    undelivered = (
        cancellation.due
        and cancellation.before_run
        and not (journal.history.is_replaying or journal.pending_endings)
    )
    if undelivered and not any(id(one) in final for one in _handled_during(error)):
        return True
    retryable = {id(pending) for _, pending in journal.pending_endings.values()} - {
        id(one) for one in journal.exhausted_errors
    }
    return any(isinstance(one, StepError) or id(one) in final for one in reasons(error, retryable))


def _handled_during(error: BaseException) -> list[BaseException]:
    """The exceptions that were being handled when this one was raised."""
    found = [error]
    while (earlier := found[-1].__context__) is not None and not any(earlier is one for one in found):
        found.append(earlier)
    return found[1:]
