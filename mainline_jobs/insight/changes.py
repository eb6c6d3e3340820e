"""What we tell an operator about cancelling jobs, and about retrying a job that has steps."""

from collections.abc import Sequence
from dataclasses import dataclass

from mainline_jobs.control import find_step, refusal
from mainline_jobs.insight.jobs import find_job, why_job
from mainline_jobs.insight.masked_messages import read_masked
from mainline_jobs.insight.steps import ShownStep, label, show_steps
from mainline_jobs.insight.text import counted
from mainline_jobs.options import job_id
from mainline_jobs.store import Database, rewinding
from mainline_jobs.store.reading import jobs, step_waits
from mainline_jobs.store.reading.jobs import JobRow
from mainline_jobs.store.reading.step_waits import CancelReach
from mainline_jobs.store.reading.steps import StepName

_WHEN_REACHED_AGAIN = {
    "run": "runs again",
    "sleep": "sleeps again",
    "wait_for": "waits for a new signal",
    "wait_for_any": "waits for a new signal",
    "wait_for_event": "takes its event again, or waits for it",
    "call": "sends its jobs again",
}


@dataclass(frozen=True)
class RetryPlan:
    """What a retry from a step would do to a job as it is now."""

    job: JobRow
    step: StepName
    label: str  # The step's label, with any secret masked.
    again: Sequence[tuple[str, str]]  # Each step's label, and what it will do if the job reaches it.
    notes: Sequence[str]
    forgets_work: bool  # Whether any of those steps has had its effect.

    def carry_out(self, database: Database) -> None:
        """Retry the job, or raise `StepError` if it has changed since this plan was made."""
        if why_not := rewinding.retry_from(database, self.job.id, self.step, self.job.changed_at, self.label):
            raise refusal(why_not, self.job.id, self.label)


def plan_retry(database: Database, id: str, typed: str) -> RetryPlan:
    """Work out what a retry from a step would do. If the retry would be refused, raise its error now."""
    job = find_job(database, id)
    decoded = read_masked(database, job.id, jobs.contents(database, job.id).message)
    step = find_step(database, job.id, typed, lambda step: label(step, decoded.mask))
    shown = label(step, decoded.mask)
    if job.state in ("running", "done"):
        raise refusal("done" if job.state == "done" else "running", job.id, shown)
    rewind = rewinding.preview(database, job.id, step)
    if any(row.ending == "cancelled" for row in rewind.steps):
        raise refusal("compensated", job.id, shown)
    forgotten = [one for one in show_steps(rewind.steps, [], (), decoded) if not one.is_internal]
    notes = []
    forgets_work = any(step.state == "done" and step.sort in ("run", "call") for step in forgotten)
    if forgets_work:
        notes.append("If one of these undid an earlier step, as a refund undoes a charge, that stays undone.")
    if rewind.unfinished_children:
        notes.append(f"It cancels {counted(rewind.unfinished_children, 'unfinished job')} that they called.")
    cancel_state = step_waits.cancel_state(database, job.id)
    if cancel_state.cancelling and not cancel_state.told:
        notes.append("It withdraws the job's cancellation.")
    return RetryPlan(
        job,
        step,
        shown,
        list(map(_again, forgotten)) or [(shown, _WHEN_REACHED_AGAIN["run"])],
        notes,
        forgets_work,
    )


def _again(step: ShownStep) -> tuple[str, str]:
    was_done = ", though it was done" if step.sort in ("run", "call") and step.state == "done" else ""
    return step.label, _WHEN_REACHED_AGAIN[step.sort] + was_done


def retry_caveat(database: Database, id: str) -> str | None:
    """Return a warning if a plain retry of this job would only end as it did before."""
    for job in jobs.by_id(database, [job_id(id)]):
        if job.state == "cancelled" and step_waits.cancel_state(database, job.id).told:
            return "It has compensated, so it will only get Cancelled again. To do the work, send a new job."
        if job.state == "dead" and (why := why_job(database, job)).retry_from:
            return f"It will get the stored failure of step {why.retry_from!r} again. {why.fix}"
    return None


def cancel_text(cancelled: int, reach: CancelReach) -> str:
    """Say what a cancel did. The caller reads `reach` just before it cancels."""
    parts = [f"Cancelled {counted(cancelled, 'job')}."]
    if with_steps := min(reach.with_steps, cancelled):
        which = "It" if cancelled == 1 else f"{with_steps:,} of them"
        has = "has" if with_steps == 1 else "have"
        parts = [
            f"Cancelling {counted(cancelled, 'job')}.",
            f"{which} {has} steps, and will run on to get Cancelled at the next one and compensate.",
        ]
    if reach.cancelling:
        parts.append(
            f"{counted(reach.cancelling, 'job')} had been cancelled already, and may still compensate. "
            "Only `mainline-jobs discard` stops that."
        )
    return " ".join(parts)
