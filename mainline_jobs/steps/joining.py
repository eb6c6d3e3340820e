"""Joining the app's transaction, if a step is in one. Each function has its awaited twin beside it."""

from contextlib import suppress

from mainline_jobs.steps.journal import Journal
from mainline_jobs.steps.transactions import Transaction
from mainline_jobs.store import steps
from mainline_jobs.store.callers import AsyncCallerConnection, AsyncQuery, CallerConnection
from mainline_jobs.store.steps import StepRecord

# A transaction, and the steps in it that a savepoint has rolled back since its last step.
Joined = tuple[Transaction, list[StepRecord]]


def caller(journal: Journal) -> CallerConnection | None:
    return None if _only_the_tests(journal) else journal.shared.sender.writer.transactions.current()


async def acaller(journal: Journal) -> AsyncQuery | None:
    return None if _only_the_tests(journal) else await journal.shared.sender.writer.transactions.acurrent()


def async_connection(journal: Journal) -> AsyncCallerConnection | None:
    """None where the transaction is a framework's."""
    block = journal.shared.sender.writer.transactions.block.get()
    return block.caller if block and isinstance(block.caller, AsyncCallerConnection) else None


def join(journal: Journal, connection: CallerConnection) -> Joined:
    [(id, _)] = connection.query(*steps.begin(journal.fence))
    transaction = journal.transactions.get(id, connection.driver())
    if transaction.records and connection.query(*steps.missing(transaction.records[-1:])):
        return transaction, transaction.remove(connection.query(*steps.missing(transaction.records)))
    return transaction, []


async def ajoin(journal: Journal, query: AsyncQuery) -> Joined:
    [(id, _)] = await query(*steps.begin(journal.fence))
    connection = async_connection(journal)
    transaction = journal.transactions.get(id, connection and connection.driver())
    transaction.query = query
    if transaction.records and await query(*steps.missing(transaction.records[-1:])):
        return transaction, transaction.remove(await query(*steps.missing(transaction.records)))
    return transaction, []


def before_wait(journal: Journal) -> Joined | None:
    """A wait stores nothing in the transaction, but only that knows what its savepoints rolled back."""
    with suppress(Exception):  # Then the whole transaction is lost, which can be seen from outside.
        if journal.transactions.uncommitted() and (connection := caller(journal)):
            return join(journal, connection)
    return None


async def abefore_wait(journal: Journal) -> Joined | None:
    with suppress(Exception):
        if journal.transactions.uncommitted() and (query := await acaller(journal)):
            return await ajoin(journal, query)
    return None


def prevent_commit(journal: Journal) -> None:
    """For a run that is being suspended. Its code may catch that, and go on to commit half a transaction."""
    with suppress(Exception):  # Then the transaction cannot commit either.
        if (record := journal.transactions.uncommitted()) and (connection := caller(journal)):
            connection.query(*steps.forbid_commit(record.name))


async def aprevent_commit(journal: Journal) -> None:
    for transaction in list(journal.transactions.by_id.values()):
        if transaction.records and transaction.query:
            with suppress(Exception):
                await transaction.query(*steps.forbid_commit(transaction.records[-1].name))


def _only_the_tests(journal: Journal) -> bool:
    transactions = journal.shared.sender.writer.transactions
    return transactions.only_the_tests() and not transactions.block.get()
