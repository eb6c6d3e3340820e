"""After each move, every change to a job must have a cause in what was asked or in what ran."""

import json

from mainline_jobs.errors import NoSuchJob
from tests.lifecycle import app
from tests.lifecycle.rules import erasure, merging, operators, starts
from tests.lifecycle.rules.records import FINISHED, SLACK, Job, Records, Row, label_of, require
from tests.lifecycle.rules.steps import StepRules
from tests.lifecycle.rules.ticks import TickRules

# The errors that the scripts, their options and their workers' crashes can bring about.
_ERRORS = ("Passing", "Fatal", "ResultFailure", "Expired", "WorkerCrashed")
_PRUNING = 10  # Each worker prunes at least once in so many seconds.


def by_id(rows):
    return {row[0]: Row(*row) for row in rows}


class Judge:
    def __init__(self, broker, connection, clock):
        self._broker = broker
        self._connection = connection
        self._timings = broker.timings
        self.keep = broker.timings.keep.total_seconds()
        self.records = Records(clock)
        self.steps = StepRules(self.records)
        self.ticks = TickRules(self.records)
        self._before = {}
        self._callbacks = {}  # A group's callback gets an id of its own, so it is known by its label.
        self._pending = []
        self._erased = set()

    def expect(self, cause, *arguments, rows=None):
        """Something has committed. `rows` are those that it left, if more may have happened since."""
        self._pending.append((cause, arguments, rows))

    def review(self, rows):
        """Returns whether any job has changed."""
        first, pending, self._pending = self.records.rows, self._pending, []
        for cause, arguments, left in pending:
            if left is not None:
                self._account_for(left, [(cause, arguments)])
        if pending or rows != first:
            self._account_for(rows, [one[:2] for one in pending if one[2] is None])
        return rows != first

    def _account_for(self, rows, causes):
        records = self.records
        self._before, records.rows = records.rows, rows
        for cause, arguments in causes:
            cause(*arguments)
        self._find_arrivals()
        erasure.cancel_late_children(records, self._erased)
        for job in records.live():
            if job.id in rows:
                self._compare(job, rows[job.id])
            elif job.phase != "unseen":
                self._check_removal(job)
        self._note_done_parents()
        merging.check_keys(records)
        merging.seal_batches(records)

    # The causes.

    def sent(self, message, at, origin="send", parents=None):
        """`parents` are given for a group's callback."""
        job = Job(message, origin, at)
        old = self.records.jobs.get(job.id)
        if parents is not None:
            job.parents = parents
            self._callbacks[job.label] = job
        elif not (old and old.stored and old.phase not in FINISHED):
            self.records.jobs[job.id] = job
            if old:
                self._connection.query("DELETE FROM written WHERE job = %s", [job.id])

    def changed(self, *details):
        self._find_arrivals()  # A change folds its jobs first.
        operators.apply(self.records, self._before, *details)

    def erased(self, tenant, count):
        self._erased |= erasure.apply(self.records, self._before, self.ticks.schedules, tenant, count)

    def rewound(self, id, number):
        job = self.records.resolve(id)
        for name in operators.rewind(self.records, job, self._before[job.id], number):
            self._connection.query("DELETE FROM written WHERE (job, step) = (%s, %s)", [job.id, name])

    def reported(self, group, outcomes, dropped, at, elapsed):
        """`at` is when by the database's clock, and `elapsed` by the workers'."""
        late = []
        for outcome in outcomes:
            job = self.records.jobs.get(outcome.id)
            if job and job.owner == (group, outcome.claim):
                self._check_outcome(job, outcome, group.ended_runs.get((job.id, outcome.claim)))
                ago = elapsed - (outcome.ended or elapsed)
                self._settle(job, outcome.ending, at - ago, outcome.delay)
                for follower in outcome.followers:
                    self.sent(json.loads(follower.message), at, "follower")
            else:
                late.append(outcome.id)
        require(sorted(dropped) == sorted(late), group, "had the wrong outcomes dropped")

    def tripped(self, trip):
        records = self.records
        self.reported(trip.group, trip.outcomes, trip.report["dropped"], trip.report["began"], trip.elapsed)
        require(trip.report["member"] or not trip.rows, trip.group, "claimed after it was taken for dead")
        self._find_arrivals()
        self._note_done_parents()
        for row in trip.rows:
            if job := records.jobs.get(row.id):
                job.row = records.rows[row.id]
                if job.phase == "cancelled" and job.may_return:
                    self._come_back(job)
                job.was_claimed = True
        starts.check_claim(records, trip)
        if trip.looked_back and not trip.contended:
            starts.check_order(records, trip, self._before, self.keep)

    def _check_outcome(self, job, outcome, run):
        now = (
            self.records.clock.now + self.records.clock.steps_back
        )  # A worker goes by the time at its claim.
        require(outcome.ending != "done" or (run and run.returned), job, "is done, and did not return")
        error = outcome.failure and outcome.failure.type.rpartition(".")[2]
        # No replay can give a job its Cancelled between two steps, so it is refused.
        refused = error == "StepError" and job.interrupted
        require(error in (None, *_ERRORS) or refused, job, f"failed of {outcome.failure}")
        require(error != "WorkerCrashed" or job.crashes >= 3, job, "died of too few crashes")
        if error == "Expired":
            require(job.expired(now) and not job.forced, job, "expired, and should have run")
            for send in job.absorbed:
                fresh = now - send.sent_at < job.options["max_age"] / 1000 - SLACK
                require(not fresh, send, f"never ran, since {job} stood for it and was too old")

    def _settle(self, job, ending, at, delay=0.0):
        """The claim has ended. A job that was cancelled meanwhile may end otherwise than its run did."""
        row = self.records.rows.get(job.id)
        # Later in the same trip, it may have been claimed again or folded.
        phase = "waiting" if row is None or row.phase == "running" else row.phase
        if ending == "crashed":
            counted = job.crashes + (not job.row.ahead)
            job.crashes = 1 if job.stepped and row and row.crashes == 1 else counted
            job.has_crashed |= phase == "waiting"
        elif ending in ("retry", "snoozed"):
            job.crashes = 0
        natural = "dead" if job.crashes > 3 else ending if ending in FINISHED else "waiting"
        allowed = {natural}
        if ending != "done" and (job.flagged or job.may_cancel):
            allowed = {"cancelled"} if job.flagged and not job.stepped else {natural, "cancelled", "waiting"}
        require(ending != "cancelled" or job.flagged or job.may_cancel, job, "was cancelled by nobody")
        require(phase in allowed, job, f"is {phase} after the outcome {ending}")
        if job.flagged and job.stepped:
            job.may_cancel = True
        job.phase, job.owner, job.flagged = phase, None, False
        if phase in FINISHED:
            require(not (phase == "done" and job.owed), job, "is done, and has not run since its last send")
            job.end(phase, at)
            return
        job.attempt += ending == "retry"
        job.earliest = job.due = 0.0
        if ending == "returned":
            job.has_key = job.freed_key and not job.has_run
        elif ending in ("retry", "snoozed"):
            self._note_delay(job, ending, at, delay)
            if job.cancelling and not (job.claimed_after_cancel or job.compensates):
                job.due = 0.0  # It has yet to be told.

    def _note_delay(self, job, ending, at, delay):
        wait = job.wait = job.wait if ending == "snoozed" else None
        if wait:
            bounds = job.deadlines[wait.name]
            bounds[1] = bounds[1] or self.records.clock.now + (wait.seconds or float("inf"))
            job.due = bounds[1]
        elif job.stepped and ending == "snoozed":
            job.due = at + min(delay, 4.0)  # No script snoozes for longer, nor does a step back off.
        else:
            job.due = at + delay
            job.earliest = 0.0 if job.may_cancel else job.due

    # What is seen.

    def _find_arrivals(self):
        records = self.records
        for row in sorted(records.rows.values(), key=lambda row: row.scheduled_at):
            job = records.jobs.get(row.id) or self._identify(row)
            require(job.stored, job, "is back after it was removed")
            if job.phase == "unseen":
                job.phase, job.row = "waiting", row
                require(row.priority <= job.options.get("priority", 0), job, "has lost its priority")
                own_tenant = row.tenant == job.options.get("tenant", row.tenant)
                require(own_tenant, job, "has another tenant")
                if job.origin == "tick":
                    self.ticks.check_tick(job)
            if self.ticks.shares_key(job):
                job.earliest = 0.0
        for job in records.live("unseen", "waiting"):
            if job.id not in records.rows:
                self._follow_fold(job)

    def _identify(self, row):
        """A job that no sender knows by its id."""
        records = self.records
        [(text,)] = self._connection.query("SELECT message::text FROM dramatiq.job WHERE id = %s", [row.id])
        message = json.loads(text)
        label, caller = label_of(message), records.jobs.get(message["kwargs"].get("caller"))
        if job := self._callbacks.pop(label, None):
            job.id = row.id
        elif caller:
            require(label not in caller.children, label, "was sent twice by its caller")
            job = caller.children[label] = Job(message, "child", records.clock.now)
            job.earliest, job.may_cancel = job.earliest - SLACK, caller.may_cancel or caller.flagged
        else:
            require(label in self.ticks.schedules, label, "is stored, and no committed send explains it")
            job = Job(message, "tick", records.clock.now)
        records.jobs[row.id] = job
        return job

    def _follow_fold(self, job):
        other = self.records.jobs.get(self._stands_for(job.id)) if job.unique or job.once else None
        if other is None:
            # A worker may keep a follower for later, while another transaction has its id or its key.
            require(job.phase != "unseen" or job.origin == "follower", job, "was sent, and is not stored")
            return
        if job.once:
            return merging.follow_repeat(job, other)
        require(other.unique == job.unique, job, f"was folded into {other}, which has another key")
        require(not job.has_run, job, f"has run, and was then folded into {other}")
        require(not other.has_run, job, f"was folded into {other}, which has started")
        require(other.phase == "waiting", job, f"was folded into {other}, which is {other.phase}")
        priority = job.row.priority if job.row else job.options.get("priority", 0)
        row = self.records.rows.get(other.id)
        require(row is None or row.priority <= priority, other, f"lacks the priority of {job}")
        job.stored, job.into, other.owed = False, other.id, True
        other.absorbed += [job, *job.absorbed]
        other.signals += job.signals
        if job.deadline:
            return merging.debounce(other, job)
        other.earliest, other.due = min(other.earliest, job.earliest), min(other.due, job.due)
        if job.sends:
            merging.join(other, job)

    def _stands_for(self, id):
        try:
            return self._broker.job(id).id
        except NoSuchJob:  # The move that folded it may also have removed its job.
            sql = "SELECT max(job::text) FROM dramatiq.duplicate WHERE message_id = %s"
            return self._connection.query(sql, [id])[0][0]

    def _compare(self, job, row):
        if job.phase == "running" and row.phase != "running":
            self._check_rescue(job, row)
        elif (job.phase, row.phase) == ("waiting", "cancelled"):
            given_up = self.records.discarded.intersection(job.parents)
            require(job.may_cancel or given_up, job, "was cancelled by nobody")
            job.may_be_excused |= given_up
            job.end("cancelled", self.records.clock.now)
        elif (job.phase, row.phase) == ("cancelled", "waiting") and job.may_return:
            self._come_back(job)
        if job.may_cancel and job.stepped:
            job.earliest = 0.0
        if row.crashes == 0 and job.phase == "waiting" and job.may_return:
            job.crashes = 0  # Its caller's retry has withdrawn its cancel.
        job.row = row
        seen = (row.phase, row.queue, row.attempt, row.crashes, row.worker if job.owner else None)
        expected = (job.phase, job.queue, job.attempt, job.crashes, job.owner and job.owner[0].id)
        require(seen == expected, job, f"is {seen}, and should be {expected}")

    def _come_back(self, job):
        job.phase, job.crashes, job.forced, job.earliest = "waiting", 0, True, 0.0
        job.due = 0.0 if job.has_run else job.due

    def _check_rescue(self, job, row):
        group, claim = job.owner
        if group.down_since is None:
            require(not group.holds(job.id, claim), job, f"was taken from {group}, which is in touch")
            ending = "returned"  # The claim's reply was lost.
        else:
            limit = self._timings.stale if group.crashed else self._timings.silent
            quiet = (
                self.records.clock.elapsed - group.down_since + self._timings.heartbeat.total_seconds() + 1
            )
            require(quiet > limit.total_seconds(), job, f"was taken from {group} too soon")
            judges = [one for one in self.records.groups if one.age > self._timings.stale.total_seconds()]
            require(judges, job, f"was taken from {group} by a worker that had only just come")
            ending = "interrupted" if group.said_stopping else "crashed"
        self._settle(job, ending, self.records.clock.now)

    def _check_removal(self, job):
        records = self.records
        job.stored = False
        if job.phase in FINISHED:
            require(records.clock.now - job.ended_at > self._keep(job) - 2.5, job, "was pruned early")
            awaited = [child for child in records.live("waiting") if job.id in child.parents]
            awaited = [child for child in awaited if job.id not in child.seen_done | child.excused]
            require(job.phase == "done" or not awaited, job, "was pruned while a child waited for it")
        else:
            # Invariant 14, and its one exception.
            replaced = job.origin == "tick" and job.phase == "waiting" and records.is_paused(job)
            require(replaced, job, f"was {job.phase}, and is gone")
            require(not job.has_run, job, "is a tick that had started, and is gone")
            sends = [send for send in job.absorbed if send.origin != "tick"]
            require(not sends, sends and sends[0], f"is gone with the tick {job}, which stood for it")

    def _keep(self, job):
        if job.phase == "dead":
            return app.KEEP_DEAD.get(job.queue, float("inf"))
        return app.KEEP.get(job.queue, self.keep)

    def _note_done_parents(self):
        for job in self.records.live():
            if job.parents:
                job.seen_done.update(filter(self.records.is_done, job.parents))

    def check_progress(self, locked):
        if self.records.latest > self.records.clock.now:
            self.forgive_delays()  # Whatever was noted before the clock stepped back waits for it.
        starts.check_progress(self.records, self.keep)
        self.ticks.check_progress(locked)
        if any(group.in_touch_for > _PRUNING for group in self.records.groups) and not self.records.contended:
            for job in self.records.live("done"):
                require(
                    self.records.clock.now - job.ended_at < self._keep(job) + _PRUNING, job, "is never pruned"
                )

    def forgive_delays(self):
        for waiting in (*self.records.live(), *self.ticks.schedules.values()):
            waiting.idle_since = None

    def check_the_end(self):
        for job in self.records.live("unseen"):
            require(False, job, "follows from an outcome, and was never stored")
        require(not self._callbacks, "a group's callback", "was never stored")
        written = self._connection.query("SELECT job, step, count(*) FROM written GROUP BY 1, 2")
        counts = {(id, name): count for id, name, count in written}
        for (id, name), count in counts.items():
            require(count == 1, self.records.jobs[id], f"committed the writes of {name} {count} times")
        for job in self.records.jobs.values():
            for name in [name for name, value in job.seen.items() if value == "written"]:
                require((job.id, name) in counts, job, f"has lost the writes of {name}")
