"""Why a job or a queue is waiting. It makes no queries: `jobs.py` and `queues.py` read the facts."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from shlex import quote

from mainline_jobs.insight.job_facts import JobFacts, Why
from mainline_jobs.insight.limits import TenantTurn, binding_limit, tenants_named
from mainline_jobs.insight.merge_reasons import explain_merging
from mainline_jobs.insight.not_waiting import not_waiting, with_error
from mainline_jobs.insight.queues import QueueFacts
from mainline_jobs.insight.step_reasons import REASONS, answer_command, cancelling_text, waits_text
from mainline_jobs.insight.text import counted, duration, listed, moment, never_comes
from mainline_jobs.store.reading.backlog import JobCount
from mainline_jobs.store.reading.fleet import TroubleRow
from mainline_jobs.store.reading.jobs import JobRow, Postponed, Relative

_NEEDS_AN_OPERATOR = {"dead": "is dead", "cancelled": "is cancelled", "unsent": "has not been sent yet"}
_LAST_CRASH = 3  # A job that has been in this many crashes is declared dead.
_ENDED = ("done", "dead", "cancelled")
_AWAITED = {
    "signal": "a signal",
    "event": "an event",
    "children": "called jobs",
    "batch": "a batch to fill",
    "debounce": "debounced sends to stop",
}


def explain_job(facts: JobFacts) -> Why:
    why = _explain_state(facts)
    if not facts.cancel_state.cancelling or facts.job.state in _ENDED:
        return why
    text, fix = cancelling_text(facts.job.id, facts.cancel_state)
    return replace(why, text=f"{text}; {why.text}", fix=" ".join(filter(None, (why.fix, fix))))


def _explain_state(facts: JobFacts) -> Why:
    job, queue = facts.job, facts.queue
    if job.state == "running" or job.state in _ENDED:
        return _with_failed_calls(not_waiting(facts), facts)
    if job.hold == "route":
        return _unrouted(job.kind, job.queue)
    if facts.waits and job.state != "ready":
        return _in_steps(facts)
    if job.state == "blocked":
        return _blocked(facts)
    if job.state != "ready":
        return _with_failed_calls(_not_due(facts), facts)

    why = _job_obstacle(facts) or _behind_key(job, facts.key_holder)
    if why is None:
        ahead = _startable(queue, facts.ahead)
        why = Why(**vars(binding_limit(queue, job.kind, ahead, facts.turn, facts.cost)))
        count = sum(ahead.values())
        place = f"{counted(count, 'job')} {'is' if count == 1 else 'are'} ahead"
        place = place if count else f"this job is next in {queue.name}"
        estimate = "" if why.starts_in is None else f"; expected to start in about {duration(why.starts_in)}"
        why = replace(why, text=f"{why.text}; {place}{estimate}", ahead=count)
    waiting = f"ready for {duration(facts.now - job.ready_at)}"
    if job.crashes >= _LAST_CRASH:
        waiting = "it has been in three crashes, and waits only for a worker to declare it dead"
    elif job.crashes == _LAST_CRASH - 1:
        waiting += "; it has been in two crashes, and a worker runs only one such job at a time"
    return replace(why, text=f"{waiting}; {why.text}")


def explain_postponed(job: Postponed) -> Why:
    text = (
        f"a worker of {job.sent_from} has been trying to send it for {duration(job.age)}, "
        "but a transaction that is still open has sent the same message"
    )
    return Why("postponed", text, "It is sent once that transaction ends, if that queue has a worker.")


def explain_queue(queue: QueueFacts) -> Why:
    """Explain what holds up the oldest ready job that is not paused, or else what the queue is doing."""
    oldest = queue.oldest("ready")
    if oldest is None:
        return _nothing_ready(queue)
    job_counts = sorted(
        (count for count in queue.job_counts if count.state == "ready"), key=lambda count: -count.age
    )
    of_paused_kinds = [count for count in job_counts if queue.route(count.kind).paused]
    job_counts = [count for count in job_counts if count not in of_paused_kinds]
    ready: Counter[str] = Counter()
    for count in job_counts:
        ready[count.kind] += count.jobs - count.paused if count.hold != "key" else 0

    parts = [f"{counted(queue.jobs['ready'], 'job')} ready, the oldest for {duration(oldest.age)}"]
    if (awaiting := queue.awaiting).jobs:
        whose = f"for {tenants_named(awaiting.most, awaiting.tenants)}"
        if awaiting.cut:
            parts.append(f"the first {awaiting.jobs:,} with a tenant are {whose}")
        else:
            parts[0] += (
                f", {whose}" if awaiting.jobs >= queue.jobs["ready"] else f", {awaiting.jobs:,} {whose}"
            )
    pauses = []  # Each with the number of jobs that it holds.
    if of_paused_kinds:
        pauses.append((sum(count.jobs for count in of_paused_kinds), _paused_kinds(queue, of_paused_kinds)))
    of_paused_limits: Counter[str] = Counter()
    for count in list(job_counts):
        if (limit := queue.route(count.kind).limit) and limit.paused:
            of_paused_limits[limit.name] += count.jobs
            job_counts.remove(count)
    pauses += [(jobs, _paused(queue, "limit", name)) for name, jobs in of_paused_limits.items()]
    if of_paused_tenants := sum(count.paused for count in job_counts):
        pauses.append((of_paused_tenants, _paused_tenants(queue)))
    if first := next((count for count in job_counts if count.jobs > count.paused), None):
        why = _explain_oldest(queue, first, ready)
    else:
        why = (_obstacle(queue, None) if queue.settings.paused else None) or pauses.pop()[1]
    parts += [f"{jobs:,} cannot start because {pause.text}" for jobs, pause in pauses]
    return replace(why, text="; ".join([*parts, why.text]))


def _explain_oldest(queue: QueueFacts, count: JobCount, ready: Counter[str]) -> Why:
    kind, turn = count.kind, None
    # Prefer the oldest job of a tenant that is not paused, since the oldest of all may belong to one that is.
    if (first := queue.awaiting.first) and (
        first.age >= count.age or (queue.paused_jobs and count.hold != "key")
    ):
        kind, turn = first.kind, TenantTurn(first.tenant, rates=queue.first_rates)
    if obstacle := _obstacle(queue, kind):
        return obstacle
    if count.hold == "key" and turn is None:
        return Why("concurrency_key", f"jobs of {kind} are taking turns at a concurrency key")
    # We estimate for the last job, so we leave it out of the count.
    ahead = _startable(queue, ready - Counter([kind]))
    why = Why(**vars(binding_limit(queue, kind, ahead, turn)))
    rated = any(queue.route(one).rated_by_tenant for one in ready)
    limited = queue.settings.tenant_limit or queue.settings.own_limits
    if why.starts_in is None or (queue.awaiting.jobs and (rated or limited)):
        return replace(why, starts_in=None)  # The last job's start depends on each job's tenant.
    return replace(why, text=f"{why.text}; the last should start in about {duration(why.starts_in)}")


def _paused_kinds(queue: QueueFacts, job_counts: Sequence[JobCount]) -> Why:
    kind, *others = kinds = list(dict.fromkeys(count.kind for count in job_counts))
    if others:
        fix = "Run `mainline-jobs resume --kind KIND` for each."
        return Why("paused", f"kinds {listed(kinds)} are paused", fix)
    return _paused(queue, "kind", kind)


def _paused_tenants(queue: QueueFacts) -> Why:
    tenant, *others = sorted({tenant for count in queue.job_counts for tenant in count.paused_tenants})
    if others:
        fix = "Run `mainline-jobs resume --tenant TENANT` for each. `mainline-jobs status` lists them."
        return Why("paused", f"tenant {tenant} and others are paused", fix)
    return _paused(queue, "tenant", tenant)


def _paused(queue: QueueFacts, scope: str, name: str) -> Why:
    option = "" if scope == "queue" else f"--{scope} "
    text, command = f"{scope} {name} is paused", f"`mainline-jobs resume {option}{quote(name)}`"
    if until := queue.pause_ends.get((scope, name)):
        return Why("paused", f"{text} until {moment(until)}", f"To end that sooner, run {command}.")
    return Why("paused", text, f"Run {command}.")


def _behind_key(job: JobRow, other: JobRow | None) -> Why | None:
    key = f"its concurrency key {job.concurrency_key!r}"
    if other is not None:
        has = f"has {key} and is running" if other.state == "running" else f"comes before it at {key}"
        return Why("concurrency_key", f"job {other.id} {has}", waits_for=[other.id])
    if job.hold == "key":
        return Why("concurrency_key", f"{key} is free, and a worker is about to pass it on")
    return None


def _job_obstacle(facts: JobFacts) -> Why | None:
    """Like `_obstacle`, but also check the job's tenant, and that the workers' release can read it."""
    if facts.tenant_paused and (tenant := facts.job.tenant):
        return _paused(facts.queue, "tenant", tenant)
    if (why := _obstacle(facts.queue, facts.job.kind)) is None and facts.cancel_state.too_new:
        text = f"the workers of {facts.queue.name} are of an older release, which would misread it"
        return Why("no_worker", text, "Deploy this release to them.")
    return why


def _obstacle(queue: QueueFacts, kind: str | None) -> Why | None:
    """Return what would keep a job from starting even if no other job were waiting or running."""
    name = queue.name
    # Operators paste a fix into a shell, and dramatiq-pg's producers can choose any queue name.
    typed = quote(name)
    if queue.settings.paused:
        return _paused(queue, "queue", name)
    if kind is not None and queue.route(kind).paused:
        return _paused(queue, "kind", kind)
    if kind is not None and (limit := queue.route(kind).limit) and limit.paused:
        return _paused(queue, "limit", limit.name)
    if kind is not None and queue.route(kind).renaming and queue.serving:
        return Why("renaming", f"kind {kind} is being renamed, and goes on once workers have moved its jobs")
    if trouble := queue.claim_error:
        return cannot_claim(trouble)
    if not queue.serving:
        fix = f"Run `mainline-jobs worker {typed} --app MODULE`."
        if queue.settings.budget is None and any(route.queue for route in queue.routes.values()):
            fix = f"The queue is no longer declared. Run `mainline-jobs move --queue {typed} --to QUEUE`."
        return Why("no_worker", f"no worker is serving {name}", fix)
    # A silent worker whose threads are all taken is more likely busy than lost.
    if all(group.health == "silent" for group in queue.serving) and len(queue.on_threads) < queue.threads:
        quiet = duration(min(group.quiet for group in queue.serving))
        fix = "See whether it is frozen, cut off, or running a job that holds the GIL."
        return Why("no_worker", f"no worker of {name} has been heard from for {quiet}", fix)
    if kind is not None and not queue.knows(kind):
        fix = f"Deploy the actor to them, or run `mainline-jobs cancel --queue {typed} --kind {quote(kind)}`."
        return Why("unknown_kind", f"no worker of {name} knows the kind {kind}", fix)
    return None


def cannot_claim(trouble: TroubleRow) -> Why:
    worker = f"the worker of {trouble.queue} on {trouble.host}, pid {trouble.pid}"
    fix = "Mend that, and it goes on by itself. Its log has more."
    return Why("cannot_claim", f"{worker}, cannot claim: {trouble.error}", fix)


def _startable(queue: QueueFacts, jobs: Mapping[str, int]) -> dict[str, int]:
    return {kind: n for kind, n in jobs.items() if queue.may_start(kind)}


def _unrouted(kind: str, queue: str) -> Why:
    text = f"a dramatiq-pg producer sent {kind} to {queue}, which is not declared, and the kind has no route"
    return Why("unknown_kind", text, f"Route it with `registry.add_kind({kind!r}, queue=...)`.")


def _blocked(facts: JobFacts) -> Why:
    ids = [parent.id for parent in facts.parents]
    if not ids:
        why = _obstacle(facts.queue, None) or Why("blocked", "a worker is about to release it")
        return replace(why, text=f"its parents are done; {why.text}")
    # No operator has to send a pipeline's later step, so we report the step that the pipeline is at instead.
    direct = [one for one in facts.parents if one.state in _NEEDS_AN_OPERATOR and one.id not in facts.reached]
    named = [_parent_text(parent, facts.reached) for parent in direct[:3] or facts.parents[:1]]
    count = max(facts.unmet_parents, len(ids))
    link = ":" if count == len(named) else ", of which" if direct else "; for example,"
    text = f"waiting for {counted(count, 'parent')}{link} {listed(named)}"
    if further := [one for one in facts.stalled if one.id not in ids]:
        text += f"; further back, {_stalled(further)}"
    stalled, fix = [*direct, *further], None
    if failed := [parent.id for parent in stalled if parent.state != "unsent"]:
        fix = f"Run `mainline-jobs retry {' '.join(failed[:3])}`, or cancel this job."
    elif stalled:
        fix = "No pipeline was found that would send it. If there is none, send it or cancel this job."
    return Why("blocked", text, fix, waits_for=ids, stalled_by=stalled)


def _parent_text(parent: Relative, reached: Mapping[str, Relative]) -> str:
    if (step := reached.get(parent.id)) is None:
        condition = _NEEDS_AN_OPERATOR.get(parent.state, f"is {parent.state}")
    elif step.state in _NEEDS_AN_OPERATOR:
        condition = "is a later step of a pipeline"
    else:
        condition = f"is a later step of a pipeline, whose {step.kind} {step.id} is {step.state}"
    return f"{parent.kind or 'job'} {parent.id} {condition}"


def _in_steps(facts: JobFacts) -> Why:
    job, waits = facts.job, facts.waits
    signals = list(dict.fromkeys(signal for wait in waits for signal in wait.signals))
    events = [wait.name for wait in waits if wait.sort == "wait_for_event"]
    text, fix = waits_text(waits, facts.now), answer_command(job.id, waits)
    if answered := next((wait for wait in waits if wait.answered), None):
        what = "a signal" if answered.signals else "an event"
        text += f"; {what} that it waits for has come, and a worker has yet to wake it"
        fix = None  # A second signal would be kept, and would answer the job's next wait.
    elif facts.pending_signals and (signals or events):
        text += f"; no step has taken its signal {listed(list(map(repr, facts.pending_signals)))}"
    if facts.stalled:
        text += f"; further back, {_stalled(facts.stalled)}"
    timed = all(wait.sort in ("sleep", "backoff", "timer") for wait in waits)
    why = Why(
        REASONS[waits[0].sort],
        text,
        fix,
        starts_in=(job.run_at - facts.now).total_seconds() if timed else None,
        stalled_by=facts.stalled,
        step=next((wait.name for wait in waits if wait.sort != "timer"), None),
        signal=next(iter(signals), None),
        signals=signals,
        events=events,
    )
    if obstacle := _job_obstacle(facts):
        why = replace(
            why, text=f"{why.text}; also, {obstacle.text}", fix=why.fix or obstacle.fix, starts_in=None
        )
    return why


def _with_failed_calls(why: Why, facts: JobFacts) -> Why:
    """Name the called jobs that failed. Unless they are retried too, this job would only fail again."""
    if not facts.stalled:
        return why
    ids = " ".join([*(one.id for one in facts.stalled), facts.job.id])
    text = f"{why.text}; of the jobs that it called, {_stalled(facts.stalled)}"
    return replace(why, text=text, fix=f"Run `mainline-jobs retry {ids}`.", stalled_by=facts.stalled)


def _stalled(jobs: Sequence[Relative]) -> str:
    return listed([f"{one.kind or 'job'} {one.id} {_NEEDS_AN_OPERATOR[one.state]}" for one in jobs])


def _not_due(facts: JobFacts) -> Why:
    job, last = facts.job, facts.last_attempt
    if facts.gathering:
        why = explain_merging(job.id, facts.gathering, facts.now)
        obstacle = _job_obstacle(facts)
        return Why(why.reason, f"{why.text}; also, {obstacle.text}", obstacle.fix) if obstacle else why
    left = (job.run_at - facts.now).total_seconds()
    when = f"in {duration(left)}, at {moment(job.run_at)}"
    if last and last.ending == "snoozed":
        text = f"it snoozed itself, and runs again {when}"
    elif job.state == "retrying":
        text = f"attempt {job.attempt - 1} failed{with_error(last)}; attempt {job.attempt} is due {when}"
    else:
        text = f"scheduled to run {when}"
    if obstacle := _job_obstacle(facts):
        return Why(job.state, f"{text}; also, {obstacle.text}", obstacle.fix)
    return Why(job.state, text, f"To run it now: `mainline-jobs retry {job.id}`.", starts_in=left)


def _nothing_ready(queue: QueueFacts) -> Why:
    if stray := next((count for count in queue.job_counts if count.hold == "route"), None):
        return _unrouted(stray.kind, queue.name)
    if obstacle := _obstacle(queue, None):
        left = f"a worker that has gone left {counted(queue.left_running, 'job')} running"
        return replace(obstacle, text=f"{left if queue.left_running else 'no job is ready'}; {obstacle.text}")
    jobs = {state: queue.jobs[state] for state in ("running", "blocked", "retrying", "scheduled")}
    jobs["scheduled"] -= sum(queue.listening.values())
    jobs = {what: count for what, count in (jobs | dict(queue.listening)).items() if count > 0}
    if not jobs:
        return Why("idle", "no job is waiting or running")
    counts = [
        f"{count:,} waiting for {_AWAITED[what]}" if what in _AWAITED else f"{count:,} {what}"
        for what, count in jobs.items()
    ]
    text = f"no job is ready; {listed(counts, len(counts))}"
    due = [
        timedelta(seconds=-count.age)
        for count in queue.job_counts
        if count.state in ("retrying", "scheduled")
    ]
    if due and not never_comes(min(due)):
        text += f"; the next is due in {duration(min(due))}"
    return Why(next((what for what in jobs if what != "running"), "running"), text)
