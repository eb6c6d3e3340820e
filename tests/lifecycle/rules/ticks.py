"""Which ticks a schedule may send, and which it must."""

from dataclasses import dataclass, field

from tests.lifecycle import app
from tests.lifecycle.rules.records import SLACK, Job, require, unique_of
from tests.lifecycle.rules.starts import PATIENCE


@dataclass
class Schedule:
    name: str
    kind: str
    queue: str
    options: dict  # Those of its message.
    catch_up: str
    overlap: bool
    ticks: list[Job] = field(default_factory=list)
    active: bool = True
    idle_since: float | None = None

    def __str__(self):
        return f"the schedule {self.name}"


class TickRules:
    def __init__(self, records):
        self._records = records
        self.schedules = {}  # By the label of their jobs.
        self._paused = set()  # Names. Setting a schedule again leaves it paused.

    def set(self, name, label, schedule):
        if not any(old.active and old.name == name for old in self.schedules.values()):
            self._paused.discard(name)  # The pause went when the schedule was removed or erased.
        for old in self.schedules.values():
            old.active &= old.name != name
        if schedule:
            self.schedules[label] = schedule

    def set_paused(self, name, paused):
        if paused:
            self._paused.add(name)
        else:
            self._paused.discard(name)

    def shares_key(self, job):
        """Whether a tick may have been folded into this job unseen, and so have brought its time forward."""
        return job.has_key and job.unique in [
            unique_of(one.kind, one.options) for one in self.schedules.values()
        ]

    def check_tick(self, job):
        schedule, tick = self.schedules[job.label], job.row.scheduled_at
        require(schedule.active, schedule, "ticked after it was replaced or removed")
        require(schedule.name not in self._paused, schedule, "ticked while it was paused")
        require(tick <= self._records.clock.now + SLACK, schedule, "ticked early")
        if schedule.ticks and not job.unique:
            last = schedule.ticks[-1]
            require(tick > last.tick, schedule, "sent a tick twice")
            if schedule.catch_up == "all":
                require(round(tick - last.tick, 3) == app.TICK_PERIOD, schedule, "missed a tick")
            # By its row, since a rescue in this same move may have ended it, and not be judged yet.
            row = self._records.rows.get(last.id)
            if row and last.queue == job.queue and {last.phase, row.phase} <= {"waiting", "running"}:
                require(schedule.overlap, schedule, "overlapped its last tick")
                piled = last.phase == "waiting" and last.row.attempt == 1 and not last.was_claimed
                require(
                    schedule.catch_up == "all" or not piled, schedule, "ticked before its last had started"
                )
        job.tick, schedule.idle_since = tick, None
        schedule.ticks.append(job)

    def check_progress(self, locked):
        """`locked` has the names that open transactions have written."""
        records = self._records
        served = {group.queue for group in records.groups if group.is_working}
        for label, schedule in self.schedules.items():
            scopes = {
                ("queue", schedule.queue),
                ("kind", schedule.kind),
                ("tenant", schedule.options.get("tenant")),
            }
            earlier = [
                job
                for job in records.live("waiting", "running")
                if job.origin == "tick" and self.schedules[job.label].name == schedule.name
            ]
            keyed = any(
                one.name == schedule.name and "unique_key" in one.options for one in self.schedules.values()
            )
            excused = earlier or keyed or scopes & records.paused or schedule.name in locked | self._paused
            if excused or not schedule.active or schedule.queue not in served:
                schedule.idle_since = None
            elif schedule.idle_since is None:
                schedule.idle_since = records.clock.elapsed
            else:
                # A tick that has been kept waiting is tried again after a quarter of that time.
                waited = records.clock.now - (schedule.ticks[-1].sent_at if schedule.ticks else 0)
                most = 2 * app.TICK_PERIOD + PATIENCE + min(waited / 4, 30)
                require(records.clock.elapsed - schedule.idle_since < most, label, "has stopped ticking")
