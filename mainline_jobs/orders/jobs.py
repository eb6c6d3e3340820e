"""Retrying and cancelling jobs, and retrying one from a step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

from mainline_jobs.errors import NoSuchJob, StepError
from mainline_jobs.insight.changes import RetryPlan, cancel_text, plan_retry
from mainline_jobs.insight.jobs import JobDetail, find_job
from mainline_jobs.insight.text import counted
from mainline_jobs.orders.order import Offer, Order, Receipt, nothing
from mainline_jobs.store import Database, control
from mainline_jobs.store.filter import Filter
from mainline_jobs.store.reading import lists
from mainline_jobs.store.reading.step_waits import CancelReach, cancel_reach

Verb = Literal["retry", "cancel"]

_ENDED = ("done", "dead", "cancelled")


@dataclass(frozen=True)
class ChangeJobs(Order):
    """Retry or cancel the jobs that have not changed since they were shown, and at most `count` of them."""

    verb: Verb
    jobs: Filter
    count: int

    @property
    def subject(self) -> str:
        return (
            f"job {self._single_id}"
            if self._single_id
            else repr((self.jobs.queue, self.jobs.kind, self.jobs.tenant))
        )

    @property
    def _single_id(self) -> str | None:
        return self.jobs.ids[0] if self.jobs.ids and len(self.jobs.ids) == 1 else None

    def objection(self, database: Database) -> str | None:
        found = lists.count(database, self.jobs).jobs
        if found > self.count:
            return f"the page asked about {counted(self.count, 'job')}, and {found:,} match now."
        return None if found else self._stale_reason(database)

    def act(self, database: Database) -> Receipt:
        reach = cancel_reach(database, self.jobs) if self.verb == "cancel" else CancelReach(0, 0)
        changed = control.change(database, self.verb, self.jobs, most=self.count)
        if changed == reach.cancelling == 0:
            return nothing(self._stale_reason(database))
        text = cancel_text(changed, reach) if self.verb == "cancel" else f"Retried {counted(changed, 'job')}."
        if (missed := self.count - changed - reach.cancelling) > 0:
            return Receipt(
                f"{text} {counted(missed, 'other')} had changed since the page was shown.", "partial"
            )
        return Receipt(text, "whole" if changed else "none")

    def _stale_reason(self, database: Database) -> str:
        if self._single_id:
            return job_has_changed(database, self._single_id)
        return "the jobs have changed since that page was shown."


@dataclass(frozen=True)
class RetryFrom(Order):
    """Retry a job from a step, unless the job has changed since the operator saw its steps."""

    job: str
    step: str
    changed_at: datetime

    @property
    def subject(self) -> str:
        return f"job {self.job}"

    def objection(self, database: Database) -> str | None:
        try:
            same = find_job(database, self.job).changed_at == self.changed_at
        except NoSuchJob as error:
            return str(error)
        return None if same else job_has_changed(database, self.job, "its steps were listed")

    def act(self, database: Database) -> Receipt:
        try:
            plan = plan_retry(database, self.job, self.step)
            # Workers do not take the order's lock, so the retry checks `changed_at` again under the job's row
            # lock.
            replace(plan, job=replace(plan.job, changed_at=self.changed_at)).carry_out(database)
        except StepError as error:
            return nothing(str(error))
        return Receipt(f"Retried 1 job from step {plan.label}.")


def job_has_changed(database: Database, id: str, since: str = "that page was shown") -> str:
    try:
        return f"the job has changed since {since}, and is now {find_job(database, id).state}."
    except NoSuchJob as error:
        return str(error)


def offer_for_job(verb: Verb, job: JobDetail, shown_at: datetime) -> Offer:
    order = ChangeJobs(verb, Filter([job.id], state=job.state, unchanged_since=shown_at), 1)
    called = sum(jobs for state, jobs in job.course.called.items() if state not in _ENDED)
    if verb == "cancel" and called:
        return Offer(order, f"Cancel this job, and the {counted(called, 'unfinished job')} that it called?")
    if verb == "retry" and job.state == "cancelled" and job.course.called.get("cancelled"):
        return Offer(order, "Retry this job, and the jobs that were cancelled along with it?")
    return Offer(order, f"{verb.title()} this job?", asks=False)


def offer_for_jobs(
    database: Database, verb: Verb, jobs: Filter, count: int, remarks: Sequence[str] = (), search: str = ""
) -> Offer:
    """Offer to retry or cancel all the jobs of a list.

    The filter `jobs` has their state, and the time at which they were shown. The caller must read `count`
    after that time, so that it includes every job that the order can reach.
    """
    words = [verb.title(), counted(count, f"{jobs.state} job")]
    words.append(f"of kind {jobs.kind}" if jobs.kind else "of every kind")
    if jobs.queue or not jobs.kind:
        words.append(f"in queue {jobs.queue}" if jobs.queue else "in every queue")
    words.append(f"for tenant {jobs.tenant}" if jobs.tenant else "for every tenant")
    if jobs.error:
        words.append(f"that failed with {jobs.error}")
    if search:
        words.append(f"that this page lists for {search}")
    # We leave out the test for jobs that committed late. It costs a look-up for each job, on every refresh.
    seen = replace(jobs, uncommitted=None)
    if verb == "cancel" and (with_steps := min(cancel_reach(database, seen).with_steps, count)):
        remarks = [
            *remarks,
            f"{with_steps:,} with steps will compensate, and cancel any jobs that they called.",
        ]
    return Offer(ChangeJobs(verb, jobs, count), " ".join([" ".join(words) + "?", *remarks]))


def offer_retry_from(plan: RetryPlan) -> Offer:
    """Offer to retry a job from a step. The caller shows `plan.again` beside the question."""
    order = RetryFrom(plan.job.id, plan.label, plan.job.changed_at)
    return Offer(order, f"Retry from {plan.label}?", asks=plan.forgets_work)
