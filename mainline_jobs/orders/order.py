"""What every order has, and the only way to carry one out."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

from mainline_jobs.errors import DatabaseUnavailable, OutcomeUnknown
from mainline_jobs.store import Database
from mainline_jobs.store.taking_turns import alone_with


@dataclass(frozen=True)
class Receipt:
    """What an order did, as its operator is told."""

    text: str
    effect: Literal["whole", "partial", "none"] = "whole"


def nothing(reason: str) -> Receipt:
    return Receipt(f"Nothing was done: {reason}", "none")


class Order(ABC):
    """A change, together with what its operator saw of the thing that it changes."""

    @property
    @abstractmethod
    def subject(self) -> str:
        """The same for any two orders of which one could make the other stale."""

    @abstractmethod
    def objection(self, database: Database) -> str | None:
        """How its subject differs from what was shown, if it does."""

    @abstractmethod
    def act(self, database: Database) -> Receipt: ...


@dataclass(frozen=True)
class Offer:
    """An order as it is put to an operator."""

    order: Order
    question: str  # It says how wide the order reaches.
    asks: bool = True  # Only an order for one job or one schedule may go without an answer.


def carry_out(database: Database, order: Order) -> Receipt:
    """Of two operators who act on the same sight at once, the second is told that nothing was done."""
    with alone_with(database, order.subject):
        if objection := order.objection(database):
            return nothing(objection)
        try:
            return order.act(database)
        except DatabaseUnavailable as error:
            raise OutcomeUnknown(
                f"{error}. Some or all of the change may have been made, so look before you try again."
            ) from None
