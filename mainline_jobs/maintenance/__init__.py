"""The duties that every group shares, so that none needs a process of its own."""

from mainline_jobs.maintenance.keeper import Keeper
from mainline_jobs.maintenance.outage import Outage

__all__ = ["Keeper", "Outage"]
