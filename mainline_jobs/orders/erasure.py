"""Erasing a tenant."""

from dataclasses import dataclass
from datetime import timedelta

from mainline_jobs.control import Control
from mainline_jobs.insight.text import counted
from mainline_jobs.orders.order import Offer, Order, Receipt
from mainline_jobs.store import Database
from mainline_jobs.store.erasure import counts_of


@dataclass(frozen=True)
class EraseTenant(Order):
    """Erase all that a tenant has, including jobs that arrived after the operator saw the count."""

    tenant: str
    timeout: timedelta
    shown_as_empty: bool = False

    @property
    def subject(self) -> str:
        return f"the tenant {self.tenant}"

    def objection(self, database: Database) -> str | None:
        if self.shown_as_empty and ((has := counts_of(database, self.tenant)).jobs or has.schedules):
            return "the tenant had no jobs or schedules when you were asked, and has some now."
        return None

    def act(self, database: Database) -> Receipt:
        count = Control(database).erase(tenant=self.tenant, timeout=self.timeout)
        # Say so, or the operator could mistype a name and believe that the customer was erased.
        if not count:
            return Receipt(
                f"No job has the tenant {self.tenant!r}, so check the name if you expected some. "
                "Any schedules and other records under that name were erased."
            )
        return Receipt(f"Erased the tenant, with {counted(count, 'job')}.")


def offer_erasure(database: Database, tenant: str, timeout: timedelta) -> Offer:
    has = counts_of(database, tenant)
    question = (
        f"Tenant {tenant!r} has {counted(has.jobs, 'job')} ({has.running:,} running) and "
        f"{counted(has.schedules, 'schedule')}. They are deleted with all of their records, as are any that "
        "it gets meanwhile. Jobs with steps get no time to compensate.\nThis cannot be undone. Go on?"
    )
    return Offer(EraseTenant(tenant, timeout, shown_as_empty=not (has.jobs or has.schedules)), question)
