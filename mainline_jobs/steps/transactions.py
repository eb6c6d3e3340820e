"""Tracking the steps that a run has stored in the app's transactions, until each commits or rolls back."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from mainline_jobs.steps.inputs import Digests
from mainline_jobs.store import Database, steps
from mainline_jobs.store.callers import AsyncQuery, condition
from mainline_jobs.store.connection import Row
from mainline_jobs.store.steps import StepRecord

# For how many seconds the server may take to notice that a connection has been closed.
_CLOSING = 2.0


class CommitInDoubt(Exception):
    """A commit may have succeeded although the job saw it fail. The job then starts again from the top."""


@dataclass
class Transaction:
    id: str
    driver: object  # Its connection, or None if that is not known.
    # Each record was checked before the next was added. So if any has been rolled back, the last has too.
    records: list[StepRecord] = field(default_factory=list)
    query: AsyncQuery | None = None  # How to reach it, if it is an async one.
    must_roll_back: bool = False  # Whether the job was suspended while it was open.

    def remove(self, missing: list[Row]) -> list[StepRecord]:
        """Remove and return the records that `steps.missing` found to have been rolled back."""
        first = min((place for (place,) in missing), default=len(self.records))
        lost, self.records = self.records[first:], self.records[:first]
        return lost


class OpenTransactions:
    def __init__(self, database: Database, in_test_transaction_only: Callable[[], bool]) -> None:
        self._database = database
        self._only_the_tests = in_test_transaction_only
        self.by_id: dict[str, Transaction] = {}

    def get(self, id: str, driver: object) -> Transaction:
        return self.by_id.setdefault(id, Transaction(id, driver))

    def settle(self, current: Transaction | None, name: str, digests: Digests | None) -> list[StepRecord]:
        """Forget the transactions that have ended before the step `name`, and return their lost records.

        If one committed on a connection that then broke, the job may believe that it failed and be trying
        again, so this raises CommitInDoubt. Some drivers cannot tell a broken connection from a closed one.
        For those, only a repeat of the same call counts as doubt. Otherwise a job that opens a connection for
        each step would start again after every one.
        """
        lost: list[StepRecord] = []
        ended = []
        for transaction in list(self.by_id.values()):
            if transaction is current:
                continue
            state = "open" if transaction.driver is None else condition(transaction.driver)
            status = self._status(transaction, closed=state != "open")
            if status == "in progress" and state == "open":
                continue
            ended.append(transaction)
            if not transaction.records:
                continue
            missing = self._database.query(*steps.missing(transaction.records[-1:]))
            if missing:
                missing = self._database.query(*steps.missing(transaction.records))
            kept = transaction.records[: min(missing, default=[len(transaction.records)])[0]]
            repeated = state == "closed or broken" and any(_repeats(one, name, digests) for one in kept)
            if status == "in progress" or (kept and state == "broken") or repeated:
                raise CommitInDoubt
            lost += transaction.records[len(kept) :]
        for transaction in ended:
            self.by_id.pop(transaction.id, None)
        return lost

    def uncommitted(self) -> StepRecord | None:
        """After `settle`, a step whose transaction is still open."""
        return next((one.records[-1] for one in list(self.by_id.values()) if one.records), None)

    def committed_anyway(self) -> StepRecord | None:
        """A step that has committed although the job's suspension should have rolled it back."""
        for one in list(self.by_id.values()):
            if (
                one.must_roll_back
                and one.records
                and steps.transaction_status(self._database, one.id) == "committed"
                and not self._database.query(*steps.missing(one.records[:1]))
            ):
                return one.records[0]
        return None

    def _status(self, transaction: Transaction, closed: bool) -> str:
        deadline = time.monotonic() + _CLOSING
        while (status := steps.transaction_status(self._database, transaction.id)) == "in progress":
            if not closed or time.monotonic() > deadline:
                break
            time.sleep(0.005)
        if status == "ours":
            return "committed" if self._only_the_tests() else "in progress"
        return status


def _repeats(record: StepRecord, name: str, digests: Digests | None) -> bool:
    return (
        record.name == name and digests is not None and not digests.difference(Digests.parse(record.inputs))
    )
