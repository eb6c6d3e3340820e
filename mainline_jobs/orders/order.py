"""The base class of orders, and `carry_out`, which is the only way to run one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

from mainline_jobs.errors import DatabaseUnavailable, OutcomeUnknown
from mainline_jobs.store import Database
from mainline_jobs.store.operator_locks import operator_lock


@dataclass(frozen=True)
class Receipt:
    """What an order did, in a sentence for its operator."""

    text: str
    # "partial" means that something was changed, but it may not have all of the intended effect.
    effect: Literal["whole", "partial", "none"] = "whole"


def nothing(reason: str) -> Receipt:
    """Return the receipt of an order that changed nothing."""
    return Receipt(f"Nothing was done: {reason}", "none")


class Order(ABC):
    """A change, together with what its operator saw of the thing that it changes."""

    @property
    @abstractmethod
    def subject(self) -> str:
        """Name what the order changes. Orders with the same subject take turns under one lock."""

    @abstractmethod
    def objection(self, database: Database) -> str | None:
        """Say how the subject has changed since the operator saw it, or return None if it has not."""

    @abstractmethod
    def act(self, database: Database) -> Receipt:
        """Make the change. Only `carry_out` calls this, under the subject's lock."""


@dataclass(frozen=True)
class Offer:
    """An order, with the question that asks an operator to confirm it."""

    order: Order
    question: str  # It says how much the order affects.
    asks: bool = True  # Whether to wait for confirmation. Only an order for one job or schedule may skip it.


def carry_out(database: Database, order: Order) -> Receipt:
    """Lock the order's subject, check that it is as the operator saw it, and then act.

    If two operators act on the same page at once, the second is told that nothing was done. Workers and the
    app never take this lock. So an order that could race with them checks again in its own statement, by a
    job's `mtime` or a signal's `for_wait`.
    """
    with operator_lock(database, order.subject):
        if objection := order.objection(database):
            return nothing(objection)
        try:
            return order.act(database)
        except DatabaseUnavailable as error:
            raise OutcomeUnknown(
                f"{error}. Some or all of the change may have been made, so look before you try again."
            ) from None
