"""The parts of `why` that are about a job's steps. It makes no queries."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from shlex import quote

from mainline_jobs.insight.steps import states_text
from mainline_jobs.insight.text import counted, duration, either, moment
from mainline_jobs.store.reading.jobs import AttemptRow
from mainline_jobs.store.reading.step_waits import CancelState, OpenWait
from mainline_jobs.store.reading.steps import FailureRow, StepName

REASONS = {
    "sleep": "sleeping",
    "timer": "sleeping",
    "backoff": "backoff",
    "wait_for": "signal",
    "wait_for_any": "signal",
    "wait_for_event": "event",
    "call": "children",
}
_MOST_NAMED = 3
_RAISED_FROM = "The above exception was the direct cause of the following exception"


def waits_text(waits: Sequence[OpenWait], now: datetime) -> str:
    """Describe the steps that a job waits in. Of its asyncio timeouts, we name only the first to run out."""
    steps = [wait for wait in waits if wait.sort != "timer"]
    timers = sorted((wait for wait in waits if wait.sort == "timer"), key=lambda wait: wait.due_at or now)
    parts = [_wait_text(wait, now, bool(timers)) for wait in steps[:_MOST_NAMED]]
    if len(steps) > _MOST_NAMED:
        parts.append(f"waiting in {counted(len(steps) - _MOST_NAMED, 'other step')}")
    return "; also, ".join(parts + [_wait_text(timer, now, True) for timer in timers[:1]])


def _wait_text(wait: OpenWait, now: datetime, under_a_timeout: bool) -> str:
    step = f"step {StepName(wait.name, wait.occurrence).label!r}"
    when = wait.due_at and f"in {duration(wait.due_at - now)}, at {moment(wait.due_at)}"
    limit = f", and times out {when}" if when else "" if under_a_timeout else ", with no timeout"
    match wait.sort:
        case "sleep":
            return f"sleeping in {step}, and wakes {when}"
        case "timer":
            return f"a timeout in its code runs out {when}"
        case "backoff":
            error = f", the last with {wait.error_type}" if wait.error_type else ""
            return f"{step} has had {counted(wait.tries or 1, 'failure')}{error}, and is tried again {when}"
        case "wait_for":
            return f"waiting in {step} for that signal{limit}"
        case "wait_for_any":
            return f"waiting in {step} for the signal {either(list(map(repr, wait.signals)))}{limit}"
        case "wait_for_event":
            return f"waiting in {step} for that event{limit}"
    if not wait.children:
        return f"the jobs that {step} called have ended"
    jobs = counted(sum(wait.children.values()), "job")
    return f"waiting in {step} for {jobs} that it called: {states_text(wait.children)}"


def answer_command(id: str, waits: Sequence[OpenWait]) -> str | None:
    """Return the command that answers the first of these waits that is for a signal or an event."""
    for wait in waits:
        if wait.signals:
            name = quote(wait.signals[0]) if len(wait.signals) == 1 else "NAME"
            # Without --step, the command answers only the job's first wait for that signal.
            is_first = wait.sort == "wait_for" and wait.occurrence == 1
            step = "" if is_first else f" --step {quote(StepName(wait.name, wait.occurrence).label)}"
            return f"Run `mainline-jobs signal {id} {name} PAYLOAD{step}`."
        if wait.sort == "wait_for_event":
            return f"Run `mainline-jobs event {quote(wait.name)} PAYLOAD`."
    return None


def cancelling_text(id: str, cancel_state: CancelState) -> tuple[str, str]:
    """Return how far a job's cancellation has got, and what an operator can do about it."""
    discard = f"`mainline-jobs discard {id}` ends it with nothing more run, once it is not running."
    if cancel_state.told:
        return "it was cancelled, and is compensating", f"Another cancel does nothing. {discard}"
    return "it was cancelled, and is to get Cancelled at its next step outside any clean-up", discard


def fatal_step(
    death: AttemptRow, failures: Sequence[FailureRow], failed_waits: Mapping[str, StepName]
) -> StepName | None:
    """The step whose stored failure or timeout a job died of, and which a plain retry would only replay."""

    def died_of(error_type: str, error: str) -> bool:
        # A retry from a step erases the texts of earlier failures.
        if error_type == death.error_type and error in ("", death.error):
            return True
        causes = death.traceback or ""
        if death.error_type != "ExceptionGroup":
            causes, _, _ = causes.rpartition(_RAISED_FROM)
        return f"{error_type}: {error}".removesuffix(": ") in causes

    for failure in reversed(failures):
        if died_of(failure.error_type, failure.error):
            return failure.step if failure.is_final else None
    return next((step for error_type, step in failed_waits.items() if died_of(error_type, "")), None)
