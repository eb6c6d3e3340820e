"""Pausing and resuming one stored schedule."""

from dataclasses import dataclass

from mainline_jobs.insight.text import clock_time, listed
from mainline_jobs.orders.order import Offer, Order, Receipt, nothing
from mainline_jobs.store import Database, schedules
from mainline_jobs.store.reading.schedules import ScheduleRow, read_schedules


@dataclass(frozen=True)
class SwitchSchedule(Order):
    name: str
    pausing: bool
    # The schedule's fingerprint on the page. A command has none, and skips the check.
    shown: str | None = None

    @property
    def subject(self) -> str:
        return f"schedule {self.name}"

    def objection(self, database: Database) -> str | None:
        if self.shown is None:
            return None
        if not (found := read_schedules(database, 1, name=self.name)):
            return f"the schedule {self.name} has been removed."
        if (found[0].paused_at is not None) == self.pausing:
            return self._no_change_reason
        if _fingerprint(found[0]) != self.shown:
            return f"the schedule {self.name} has been changed, or paused again, since that page was shown."
        return None

    def act(self, database: Database) -> Receipt:
        if not schedules.run(schedules.set_paused(self.name, self.pausing), database.query):
            return nothing(self._no_change_reason)
        if self.pausing:
            return Receipt(f"Paused the schedule {self.name}. The jobs that it has sent stay.")
        other_pauses = [scope for row in read_schedules(database, 1, name=self.name) for scope in row.paused]
        if other_pauses:
            still = f"its {listed(other_pauses)} {'are' if other_pauses[1:] else 'is'} still paused"
            return Receipt(f"Resumed the schedule {self.name}, but {still}.", "partial")
        return Receipt(f"Resumed the schedule {self.name}.")

    @property
    def _no_change_reason(self) -> str:
        return f"the schedule {self.name} is {'paused already' if self.pausing else 'not paused'}."


def _fingerprint(row: ScheduleRow) -> str:
    """Return the fields that decide whose schedule this is, and what a resume would send.

    We do not use a modification time, because an app may `set` a schedule again, unchanged, at any moment.
    """
    return ascii((row.kind, row.tenant, row.catch_up, row.paused_at and row.paused_at.timestamp()))


def offer_for_schedule(row: ScheduleRow) -> Offer:
    order = SwitchSchedule(row.name, row.paused_at is None, _fingerprint(row))
    if order.pausing:
        return Offer(order, f"Pause only the schedule {row.name}? Its sent jobs stay.", asks=False)
    missed = {
        "all": f"every tick that it has missed from {clock_time(row.next_tick, row.timezone)} on",
        "latest": "the latest tick that it has missed, if any",
        "none": "none of the ticks that it has missed",
    }
    question = f"Resume the schedule {row.name}? It sends {missed[row.catch_up]}."
    return Offer(order, question, asks=row.catch_up == "all")
