"""How a run with steps ends, whatever its code has caught or returned."""

from mainline_jobs.errors import StepError
from mainline_jobs.failures import reasons
from mainline_jobs.steps.journal import Journal
from mainline_jobs.store import steps
from mainline_middleware import Cancelled


def review(journal: Journal, error: BaseException | None) -> None:
    """Raise what the job ends with, unless that is the `error` that it raised, or nothing."""
    interrupt = journal.job.interruption
    if journal.stopped is not None:
        if error is not journal.stopped:
            raise journal.stopped
    elif interrupt is not None and interrupt is not Cancelled:
        if not isinstance(error, interrupt):
            raise interrupt
    elif error is None:
        journal.check_same_path(ended=True)
        if journal.shared.replaying:
            journal.go_on(None)
            journal.start_again_if_replaying()
    elif isinstance(error, BaseExceptionGroup) and error.subgroup(Cancelled):
        raise error.split(Cancelled)[1] or Cancelled
    elif any(map(steps.is_forced_rollback, reasons(error))):
        raise StepError(
            f"{str(error).splitlines()[0][:400]}. The job went on from that rollback, so a replay fails the "
            "commit with a serialization failure. Catch that too, where the job catches the first error. "
            "Then retry the job."
        ) from error


def is_hopeless(journal: Journal, error: BaseException) -> bool:
    """Whether every later attempt would fail in the same way."""
    final = {id(one) for one in (*journal.final_errors, *journal.exhausted_errors)}
    cancellation = journal.cancellation
    # A cancelled job that fails after its last step has no step to be told at, and must not go on retrying.
    # But one that is handling an earlier failure may be on its way to a step that compensates.
    undelivered = (
        cancellation.due
        and cancellation.before_run
        and not (journal.history.is_replaying or journal.pending_endings)
    )
    if undelivered and not any(id(one) in final for one in _handled_during(error)):
        return True
    fresh = {id(pending) for _, pending in journal.pending_endings.values()} - {
        id(one) for one in journal.exhausted_errors
    }
    return any(isinstance(one, StepError) or id(one) in final for one in reasons(error, fresh))


def _handled_during(error: BaseException) -> list[BaseException]:
    found = [error]
    while (earlier := found[-1].__context__) is not None and not any(earlier is one for one in found):
        found.append(earlier)
    return found[1:]
