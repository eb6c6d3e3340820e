"""Why a job or a queue is waiting. Pure: the caller gathers the facts."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from shlex import quote

from mainline_jobs.insight.queues import QueueFacts
from mainline_jobs.insight.steps import wait_text
from mainline_jobs.insight.text import counted, duration, listed, moment
from mainline_jobs.store.reading.jobs import AttemptRow, JobRow, Relative
from mainline_jobs.store.reading.steps import StepRow

_NEEDS_AN_OPERATOR = {"dead": "is dead", "cancelled": "is cancelled", "unsent": "has not been sent yet"}
_ENDED = ("done", "dead", "cancelled", "discarded")
_STEP_REASONS = {"sleep": "sleeping", "wait_for": "signal", "call": "children"}


@dataclass(frozen=True)
class Why:
    reason: str
    text: str
    fix: str | None = None  # What an operator could do about it.
    ahead: int | None = None
    starts_in: float | None = None
    waits_for: Sequence[str] = ()  # The ids of its parents, or of the job that has its key.
    stalled_by: Sequence[Relative] = ()  # The ancestors that are dead, cancelled or not sent yet.
    step: str | None = None  # The step that it waits in.
    signal: str | None = None  # The signal that it waits for.


@dataclass(frozen=True)
class JobFacts:
    job: JobRow
    now: datetime
    queue: QueueFacts
    ahead: Mapping[str, int] = field(default_factory=dict)  # Ready jobs, by kind.
    last_attempt: AttemptRow | None = None
    parents: Sequence[Relative] = ()  # The first few that are not done.
    unmet_parents: int = 0
    stalled: Sequence[Relative] = ()  # Its ancestors, however far back, that need an operator.
    key_holder: JobRow | None = None
    tenant_paused: bool = False
    steps: Sequence[StepRow] = ()  # Those that it waits in.
    called: Mapping[str, int] = field(default_factory=dict)  # The jobs that it has called, by state.


def explain_job(facts: JobFacts) -> Why:
    job, queue = facts.job, facts.queue
    if job.state in ("running", "done", "dead", "cancelled"):
        return _not_waiting(facts)
    if job.hold == "route":
        return _unrouted(job.kind, job.queue)
    if facts.steps and job.state != "ready":
        return _in_steps(facts)
    if job.state == "blocked":
        return _blocked(facts)
    if job.state != "ready":
        return _not_due(facts)

    why = _job_stopped(facts)
    if why is None and (holder := facts.key_holder):
        text = f"job {holder.id} has its concurrency key {job.concurrency_key!r} and is {holder.state}"
        why = Why("concurrency_key", text, waits_for=[holder.id])
    if why is None:
        ahead = _startable(queue, facts.ahead)
        why = _limited(queue, job.kind, ahead)
        count = sum(ahead.values())
        place = f"{counted(count, 'job')} {'is' if count == 1 else 'are'} ahead" if count else "it is next"
        estimate = "" if why.starts_in is None else f"; expected to start in about {duration(why.starts_in)}"
        why = replace(why, text=f"{why.text}; {place}{estimate}", ahead=count)
    return replace(why, text=f"ready for {duration(facts.now - job.ready_at)}; {why.text}")


def explain_queue(queue: QueueFacts) -> Why:
    """What holds up its oldest ready job, or else what the queue is doing."""
    oldest = queue.oldest("ready")
    if oldest is None:
        return _nothing_ready(queue)
    why = _stopped(queue, oldest.kind)
    if why is None and oldest.hold == "key":
        why = Why("concurrency_key", f"jobs of {oldest.kind} are taking turns at a concurrency key")
    if why is None:
        ready: Counter[str] = Counter()
        for pile in queue.piles:
            ready[pile.kind] += pile.jobs if pile.state == "ready" and pile.hold != "key" else 0
        ready[oldest.kind] -= 1  # The last in line is not ahead of itself.
        why = _limited(queue, oldest.kind, _startable(queue, +ready))
        if why.starts_in is not None:
            why = replace(why, text=f"{why.text}; the last should start in about {duration(why.starts_in)}")
    backlog = f"{counted(queue.jobs['ready'], 'job')} ready, the oldest for {duration(oldest.age)}"
    return replace(why, text=f"{backlog}; {why.text}")


def _job_stopped(facts: JobFacts) -> Why | None:
    if facts.tenant_paused and (tenant := facts.job.tenant):
        fix = f"Run `mainline-jobs resume --tenant {quote(tenant)}`."
        return Why("paused", f"tenant {tenant} is paused", fix)
    return _stopped(facts.queue, facts.job.kind)


def _stopped(queue: QueueFacts, kind: str | None) -> Why | None:
    """What would keep a job from starting even if it were alone."""
    name = queue.name
    typed = quote(name)  # A fix gets pasted into a shell, and a dramatiq-pg producer can choose any name.
    if queue.settings.paused:
        return Why("paused", f"queue {name} is paused", f"Run `mainline-jobs resume {typed}`.")
    if kind is not None and queue.route(kind).paused:
        return Why("paused", f"kind {kind} is paused", f"Run `mainline-jobs resume --kind {quote(kind)}`.")
    if trouble := queue.unable:
        text = f"the worker of {name} on {trouble.host}, pid {trouble.pid}, cannot claim: {trouble.error}"
        return Why("cannot_claim", text, "Mend that, and it goes on by itself. Its log has more.")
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


def _startable(queue: QueueFacts, jobs: Mapping[str, int]) -> dict[str, int]:
    return {kind: n for kind, n in jobs.items() if queue.knows(kind) and not queue.route(kind).paused}


def _limited(queue: QueueFacts, kind: str, ahead: Mapping[str, int]) -> Why:
    """Which limit keeps a job waiting behind those `ahead`."""
    name, route, fleet_limit = queue.name, queue.route(kind), queue.settings.fleet_limit
    threads, in_use = queue.threads, len(queue.on_threads)
    by_fleet = fleet_limit is not None and (fleet_limit <= threads or len(queue.running) >= fleet_limit)
    if by_fleet and fleet_limit is not None:
        threads, in_use = fleet_limit, min(len(queue.running), fleet_limit)

    if route.rate_count is not None:
        room = max(route.rate_count - route.rate_used, 0)
        beyond = ahead.get(kind, 0) - room
        if room == 0 or (beyond >= 0 and in_use < threads):
            text = (
                f"{kind} is limited to {counted(route.rate_count, 'start')} in {duration(route.rate_period)}"
            )
            wait = route.rate_frees_in + beyond // route.rate_count * route.rate_period
            return Why("rate_limit", text, starts_in=wait)

    # Jobs that are over their kind's rate will let this one pass.
    ahead = {other: min(count, _rate_room(queue, other, count)) for other, count in ahead.items()}
    # Threads that turn over fast are seldom all caught busy, but those free now go to the jobs ahead.
    if in_use + sum(ahead.values()) < threads:
        return Why("ready", f"{name} has a free thread")

    starts_in = _estimate(queue, threads, ahead)
    holders = _holders(Counter(job.kind for job in queue.running) if by_fleet else queue.holders)
    if by_fleet:
        text = f"{name} is at its fleet limit of {threads}" + (f", held by {holders}" if holders else "")
        return Why("fleet_limit", text, "Raise the queue's fleet_limit.", starts_in=starts_in)
    if not in_use:
        text = f"the {counted(threads, 'thread')} of {name} will go to earlier jobs"
    elif in_use > threads:
        text = f"{name} is over its budget of {threads}, with {in_use} threads held by {holders}"
    elif threads == 1:
        text = f"the only thread of {name} is held by {holders}"
    else:
        share = f"all {threads}" if in_use == threads else f"{in_use} of the {threads}"
        text = f"{share} threads of {name} {'is' if in_use == 1 else 'are'} held by {holders}"
    if stuck := sum(group.stuck for group in queue.serving):
        text += f", {stuck} of them stuck past the time limit"
    if queue.settings.override is not None:
        text += f" (its budget is overridden to {queue.settings.override})"
    fix = f"Start another worker, or run `mainline-jobs budget {name} THREADS`."
    return Why("budget_full", text, fix, starts_in=None if stuck else starts_in)


def _rate_room(queue: QueueFacts, kind: str, unlimited: int) -> int:
    route = queue.route(kind)
    return unlimited if route.rate_count is None else max(route.rate_count - route.rate_used, 0)


def _holders(threads: Mapping[str, int]) -> str:
    kinds = Counter(threads).most_common()
    return listed([kind if len(kinds) == 1 else f"{kind} ({count})" for kind, count in kinds])


def _estimate(queue: QueueFacts, threads: int, ahead: Mapping[str, int]) -> float | None:
    """Seconds until a thread is free for the job behind those `ahead`, if their kinds have a history."""
    takes = {
        record.kind: record.mean_duration for record in queue.records if record.mean_duration is not None
    }
    if not {*ahead, *(job.kind for job in queue.on_threads)} <= takes.keys():
        return None
    # A job that is overdue is expected to go on for as long again as it has overrun.
    busy = [abs(takes[job.kind] - job.elapsed) for job in queue.on_threads[:threads]]
    free_in = sorted([0.0] * (threads - len(busy)) + busy)
    count = sum(ahead.values())
    mean = sum(takes[kind] * jobs for kind, jobs in ahead.items()) / max(count, 1)
    rounds, place = divmod(count, threads)
    # One long job does not hold up the line while the other threads turn over.
    return min(free_in[place] + rounds * mean, free_in[0] + count * mean)


def _unrouted(kind: str, queue: str) -> Why:
    text = f"a dramatiq-pg producer sent {kind} to {queue}, which is not declared, and the kind has no route"
    return Why("unknown_kind", text, f"Route it with `registry.add_kind({kind!r}, queue=...)`.")


def _blocked(facts: JobFacts) -> Why:
    ids = [parent.id for parent in facts.parents]
    if not ids:
        why = _stopped(facts.queue, None) or Why("blocked", "a worker is about to release it")
        return replace(why, text=f"its parents are done; {why.text}")
    stalled = [parent for parent in facts.parents if parent.state in _NEEDS_AN_OPERATOR]
    named = [
        f"{parent.kind or 'job'} {parent.id} {_NEEDS_AN_OPERATOR.get(parent.state, f'is {parent.state}')}"
        for parent in stalled[:3] or facts.parents[:1]
    ]
    count = max(facts.unmet_parents, len(ids))
    link = ":" if count == len(named) else ", of which" if stalled else "; for example,"
    text = f"waiting for {counted(count, 'parent')}{link} {listed(named)}"
    if not stalled and (stalled := list(facts.stalled)):
        further = [f"{one.kind or 'job'} {one.id} {_NEEDS_AN_OPERATOR[one.state]}" for one in stalled]
        text += f"; further back, {listed(further)}"
    fix = None
    if failed := [parent.id for parent in stalled if parent.state != "unsent"]:
        fix = f"Run `mainline-jobs retry {' '.join(failed[:3])}`, or cancel this job."
    elif stalled:
        fix = "Send the missing job, or cancel this one."
    return Why("blocked", text, fix, waits_for=ids, stalled_by=stalled)


def _in_steps(facts: JobFacts) -> Why:
    job, first = facts.job, facts.steps[0]
    unfinished = {state: jobs for state, jobs in facts.called.items() if state not in _ENDED}
    text = "; also, ".join(wait_text(step, facts.now, unfinished) for step in facts.steps[:3])
    why = Why(_STEP_REASONS[first.sort], text, step=first.name)
    if signal := next((step.name for step in facts.steps if step.sort == "wait_for"), None):
        fix = f"Run `mainline-jobs signal {job.id} {quote(signal)} PAYLOAD`."
        why = replace(why, fix=fix, signal=signal)
    elif job.state != "blocked":
        why = replace(why, starts_in=(job.run_at - facts.now).total_seconds())
    if facts.stalled:
        further = [f"{one.kind or 'job'} {one.id} {_NEEDS_AN_OPERATOR[one.state]}" for one in facts.stalled]
        why = replace(why, text=f"{text}; further back, {listed(further)}", stalled_by=facts.stalled)
    if stopped := _job_stopped(facts):
        why = replace(
            why, text=f"{why.text}; also, {stopped.text}", fix=why.fix or stopped.fix, starts_in=None
        )
    return why


def _not_due(facts: JobFacts) -> Why:
    job, last = facts.job, facts.last_attempt
    left = (job.run_at - facts.now).total_seconds()
    when = f"in {duration(left)}, at {moment(job.run_at)}"
    if last and last.ending == "snoozed":
        text = f"it snoozed itself, and runs again {when}"
    elif job.state == "retrying":
        text = f"attempt {job.attempt - 1} failed{_error(last)}; attempt {job.attempt} is due {when}"
    else:
        text = f"scheduled to run {when}"
    if stopped := _job_stopped(facts):
        return Why(job.state, f"{text}; also, {stopped.text}", stopped.fix)
    return Why(job.state, text, f"To run it now: `mainline-jobs retry {job.id}`.", starts_in=left)


def _not_waiting(facts: JobFacts) -> Why:
    job = facts.job
    ago = f"{duration(facts.now - job.changed_at)} ago"
    retry = f"Run `mainline-jobs retry {job.id}` to give it another attempt."
    if job.state == "dead":
        return Why(
            "dead", f"died {ago}, when attempt {job.attempt} failed{_error(facts.last_attempt)}", retry
        )
    if job.state == "cancelled":
        return Why("cancelled", f"cancelled {ago}", retry)
    if job.started_at is None:
        return Why(job.state, f"{job.state} {ago}")
    if job.state == "done":
        waited, ran = duration(job.started_at - job.ready_at), duration(job.changed_at - job.started_at)
        return Why("done", f"done {ago}; it waited {waited} and ran for {ran}")
    text = f"running for {duration(facts.now - job.started_at)}"
    group = next((group for group in facts.queue.groups if group.id == job.worker), None)
    if group is None or group.health == "gone":
        text += ", but its worker is gone"
        then = "finish cancelling it" if job.cancelled else "take it back"
        if facts.queue.serving:
            return Why("running", f"{text}; another worker will {then}")
        fix = f"Run `mainline-jobs worker {quote(job.queue)} --app MODULE`, which will {then}."
        return Why("running", f"{text}, and no other is serving {job.queue}", fix)
    cancelling = "; it has been told to stop" if job.cancelled else ""
    return Why("running", f"{text} on {group.host}, pid {group.pid}{cancelling}")


def _error(attempt: AttemptRow | None) -> str:
    return f" with {attempt.error_type}" if attempt and attempt.error_type else ""


def _nothing_ready(queue: QueueFacts) -> Why:
    if stray := next((pile for pile in queue.piles if pile.hold == "route"), None):
        return _unrouted(stray.kind, queue.name)
    if stopped := _stopped(queue, None):
        left = f"a worker that has gone left {counted(queue.left_running, 'job')} running"
        return replace(stopped, text=f"{left if queue.left_running else 'no job is ready'}; {stopped.text}")
    states = [state for state in ("running", "blocked", "retrying", "scheduled") if queue.jobs[state]]
    if not states:
        return Why("idle", "no job is waiting or running")
    text = "no job is ready; " + listed([f"{queue.jobs[state]:,} {state}" for state in states], 4)
    if due := [-pile.age for pile in queue.piles if pile.state in ("retrying", "scheduled")]:
        text += f"; the next is due in {duration(min(due))}"
    return Why(next((state for state in states if state != "running"), "running"), text)
