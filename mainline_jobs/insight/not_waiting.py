"""The answer of `why` for a job that is running or has ended. It makes no queries."""

from dataclasses import replace
from shlex import quote

from mainline_jobs.insight.job_facts import JobFacts, Why
from mainline_jobs.insight.text import duration, exact_duration, listed
from mainline_jobs.store.reading.jobs import AttemptRow, JobRow


def not_waiting(facts: JobFacts) -> Why:
    why, job = _running_or_ended(facts), facts.job
    if facts.kept_for is None:
        return why
    span = exact_duration(facts.kept_for.total_seconds())
    return replace(why, text=f"{why.text}; {job.queue} keeps {job.state} jobs for {span}")


def _running_or_ended(facts: JobFacts) -> Why:
    job = facts.job
    ago = f"{duration(facts.now - job.changed_at)} ago"
    if job.state == "dead":
        why = _dead(facts, ago)
        kept = f"; it keeps the signal {listed(list(map(repr, facts.pending_signals)))} for its retry"
        return replace(why, text=why.text + kept) if facts.pending_signals else why
    if job.state == "cancelled" and facts.cancel_state.told:
        text = f"cancelled {ago}, and has compensated, so a retry would only raise Cancelled again"
        return Why("cancelled", text, "To do the work after all, send a new job.")
    if job.state == "cancelled":
        return Why("cancelled", f"cancelled {ago}", _retry(job))
    if job.started_at is None:
        return Why(job.state, f"{job.state} {ago}")
    if job.state == "done":
        waited, ran = duration(job.started_at - job.ready_at), duration(job.changed_at - job.started_at)
        caught = "; it was cancelled, but caught that and returned" if facts.cancel_state.told else ""
        return Why("done", f"done {ago}; it waited {waited} and ran for {ran}{caught}")
    text = f"running for {duration(facts.now - job.started_at)}"
    group = next((group for group in facts.queue.groups if group.id == job.worker), None)
    if group is None or group.health == "gone":
        text += ", but its worker is gone"
        then = (
            "finish cancelling it" if job.cancelled and not facts.cancel_state.has_steps else "take it back"
        )
        if facts.queue.serving:
            return Why("running", f"{text}; another worker will {then}")
        fix = f"Run `mainline-jobs worker {quote(job.queue)} --app MODULE`, which will {then}."
        return Why("running", f"{text}, and no other is serving {job.queue}", fix)
    cancelling = "; it has been told to stop" if job.cancelled else ""
    if job.cancelled and facts.cancel_state.has_steps:
        cancelling = "; it was cancelled, and is to get Cancelled at its next step outside any clean-up"
    return Why("running", f"{text} on {group.host}, pid {group.pid}{cancelling}")


def _dead(facts: JobFacts, ago: str) -> Why:
    job, last = facts.job, facts.last_attempt
    if last and last.error_type == "Expired":
        fix = f"Run `mainline-jobs retry {job.id}` to run it all the same."
        return Why("dead", f"expired {ago}: it was past its max_age when its turn came", fix)
    text = f"died {ago}, when attempt {job.attempt} failed{with_error(last)}"
    if facts.cancel_state.told:
        text += "; it had been cancelled, and has not finished compensating"
    elif facts.cancel_state.cancelling:
        text += "; it had been cancelled, and a retry gets Cancelled at its next step outside any clean-up"
    if step := facts.fatal_step:
        text += f"; the failure of step {step!r} is final, so a plain retry would only raise it again"
        fix = (
            "If the job has since undone an earlier step, as a refund undoes a charge, retry it from that "
            f"one. Otherwise run `mainline-jobs retry {job.id} --from {quote(step)}`."
        )
        return Why("dead", text, fix, retry_from=step)
    if last and last.error_type == "StepError":
        return Why("dead", text, f"Mend what the error names, and then run `mainline-jobs retry {job.id}`.")
    return Why("dead", text, _retry(job))


def _retry(job: JobRow) -> str:
    return f"Run `mainline-jobs retry {job.id}` to give it another attempt."


def with_error(attempt: AttemptRow | None) -> str:
    return f" with {attempt.error_type}" if attempt and attempt.error_type else ""
