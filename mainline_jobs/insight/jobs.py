"""Reading one job: finding it, gathering the facts for `why`, and all that `show` prints."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from mainline_jobs.errors import NoSuchJob
from mainline_jobs.insight.contents import Contents, MaskedMessage, parse, parse_with_app
from mainline_jobs.insight.job_facts import JobFacts, Why
from mainline_jobs.insight.limits import TenantTurn
from mainline_jobs.insight.masked_messages import read_masked
from mainline_jobs.insight.pipelines import steps_reached
from mainline_jobs.insight.place_in_line import jobs_ahead, place_in_lane
from mainline_jobs.insight.queues import QueueFacts, gather, gather_with_history
from mainline_jobs.insight.step_reasons import fatal_step
from mainline_jobs.insight.steps import Course, label, read_course
from mainline_jobs.insight.why import explain_job, explain_postponed
from mainline_jobs.masking import Mask
from mainline_jobs.options import job_id
from mainline_jobs.store import Database, audit
from mainline_jobs.store.reading import fleet, gathering, jobs, limits, retention, step_waits, steps, tenants
from mainline_jobs.store.reading.audit import AuditFilter, AuditRow, entries
from mainline_jobs.store.reading.fleet import Settings
from mainline_jobs.store.reading.jobs import AttemptRow, JobRow, Relative

_MOST_RELATIVES = 100
_MOST_AUDIT_ENTRIES = 20


@dataclass(frozen=True)
class JobDetail(JobRow):
    """What `show` and the job's page display. Its fields are public as JSON: see `show --help`."""

    why: Why
    args: list[Any] | None
    kwargs: dict[str, Any] | None
    options: dict[str, Any] | None
    unreadable: Contents | None  # Why the message gives no args, kwargs and options, if it does not.
    result: Contents | None
    attempts: Sequence[AttemptRow]
    parents: Sequence[Relative]
    children: Sequence[Relative]
    course: Course
    cancelling: bool  # It was cancelled, and has yet to end, since it may compensate.
    compensated: bool  # It has ended cancelled, and a retry would not resume it.
    audit: Sequence[AuditRow]  # The latest actions that reached it.


def find_job(database: Database, id: str) -> JobRow:
    """Return the job, or raise `NoSuchJob` with what we know of why it is missing."""
    if found := jobs.by_id(database, [job_id(id)]):
        return found[0]
    if waiting := jobs.postponed(database, job_id(id)):
        raise NoSuchJob(f"job {waiting.id} is not stored yet: {explain_postponed(waiting).text}.")
    if jobs.was_done(database, job_id(id)):
        raise NoSuchJob(
            f"there is no job {job_id(id)} any more. It was done, and has been pruned or discarded."
        )
    for step in steps_reached(database, [job_id(id)]).values():
        raise NoSuchJob(
            f"job {step.of} has not been sent yet. It is a later step of a pipeline, "
            f"whose {step.kind} {step.id} is {step.state}."
        )
    raise NoSuchJob.of(job_id(id))


def masked(job: JobRow, mask: Mask) -> JobRow:
    """Mask the job's keys, since a key is often made from an argument."""
    unique, concurrency = (key and mask.name(key) for key in (job.unique_key, job.concurrency_key))
    return replace(job, unique_key=unique, concurrency_key=concurrency)


def why_job(database: Database, job: JobRow, mask: Mask | None = None) -> Why:
    """Gather the facts about a job, and explain what it waits for."""
    mask = mask or read_masked(database, job.id, jobs.contents(database, job.id).message).mask
    ready, blocked = job.state == "ready", job.hold == "parents"
    if ready:
        _, queues = gather_with_history(database, job.queue, count=False)
    else:
        queues = gather(database, job.queue, count=False)
    queue = queues.get(job.queue) or QueueFacts(
        Settings(job.queue), routes={route.kind: route for route in fleet.routes(database)}
    )
    holding = queue.in_use_by_tenant.keys()
    competitors = (
        tenants.competitors(database, job, holding, queue.full_tenants) if ready and queue.serving else []
    )
    turn = None
    if ready and job.tenant:
        turn = TenantTurn(
            job.tenant, place_in_lane(job, competitors), limits.tenant_rates(database, job.kind, job.tenant)
        )
    parents = jobs.parents(database, [job.id], _MOST_RELATIVES) if blocked else []
    waits = step_waits.waiting_in(database, job.id) if job.hold in ("time", "parents") else []
    last_attempt = next(reversed(jobs.attempts(database, job.id)), None)
    stalled = (
        jobs.stalled_ancestors(database, job.id, 10) if blocked or any(one.children for one in waits) else []
    )
    reached = steps_reached(database, [one.id for one in (*parents, *stalled) if one.state == "unsent"])
    stalled = list({step.id: step for step in (reached.get(one.id, one) for one in stalled)}.values())
    stalled = [one for one in stalled if one.state in ("dead", "cancelled", "unsent")]
    if job.state in ("retrying", "dead") and last_attempt and last_attempt.error_type == "ResultFailure":
        stalled = jobs.failed_calls(database, job.id, 10)
    fatal = None
    if job.state == "dead" and last_attempt and not stalled:
        failures = steps.failures(database, job.id, _MOST_RELATIVES)
        fatal = fatal_step(last_attempt, failures, steps.failed_waits(database, job.id))
    pending_signals = steps.pending_signals(database, job.id, 3) if waits or job.state == "dead" else []
    ended = job.state in ("done", "cancelled", "dead")
    facts = JobFacts(
        masked(job, mask),
        queue=queue,
        ahead=jobs_ahead(queue, job, competitors),
        turn=turn,
        cost=limits.cost_of(database, job.id) if ready else 1,
        last_attempt=last_attempt,
        parents=[parent for parent in parents if parent.state != "done"],
        unmet_parents=jobs.unmet_parents(database, job.id) if blocked else 0,
        stalled=stalled,
        reached=reached,
        key_holder=jobs.key_holder(database, job) if ready and job.concurrency_key is not None else None,
        tenant_paused=fleet.is_paused(database, job.tenant),
        waits=[
            replace(one, name=mask.name(one.name), signals=list(map(mask.name, one.signals))) for one in waits
        ],
        now=fleet.now(database),
        cancel_state=step_waits.cancel_state(database, job.id),
        gathering=gathering.of_job(database, job.id) if job.state == "scheduled" else None,
        fatal_step=label(fatal, mask) if fatal else None,
        kept_for=retention.kept_for(database, job.state).get(job.queue) if ended else None,
        pending_signals=[mask.name(one.name) for one in pending_signals],
    )
    return explain_job(facts)


def show_job(
    database: Database, id: str, *, whole: bool = False, reveal: bool = False, with_app: bool = False
) -> JobDetail:
    """Read all that is known of a job.

    Long values are cut unless `whole` is set. `reveal` leaves secrets unmasked, and is recorded in the audit.
    `with_app` says that the app is loaded, so that we may use its decoder.
    """
    job = find_job(database, id)
    if reveal:  # We record it first, so that no secret is shown without an audit entry.
        audit.record(database, audit.entry("reveal", job=job.id))
    stored = jobs.contents(database, job.id)
    read = parse_with_app if with_app else parse
    decoded = (
        MaskedMessage(stored.message, read) if reveal else read_masked(database, job.id, stored.message, read)
    )
    message, mask = decoded.message(whole), decoded.mask
    call = None if message.problem else decoded.call
    course = read_course(database, job.id, decoded, whole)
    cancel_state = step_waits.cancel_state(database, job.id)
    return JobDetail(
        **vars(masked(job, mask)),
        why=why_job(database, job, mask),
        args=call.args if call else None,
        kwargs=call.kwargs if call else None,
        options=call.options if call else None,
        unreadable=None if call else message,
        result=decoded.result(stored.result, whole) if stored.result else None,
        attempts=[
            replace(
                one,
                error=one.error and mask.text(one.error),
                traceback=one.traceback and mask.text(one.traceback),
            )
            for one in jobs.attempts(database, job.id)
        ],
        parents=jobs.parents(database, [job.id], _MOST_RELATIVES),
        children=jobs.children(database, [job.id], _MOST_RELATIVES),
        course=course,
        cancelling=cancel_state.cancelling and job.state not in ("done", "dead", "cancelled"),
        compensated=cancel_state.told and job.state == "cancelled",
        audit=entries(database, AuditFilter(job=job.id), _MOST_AUDIT_ENTRIES),
    )
