"""Finding and joining the app's transaction, if a step is in one. Async versions start with `a`."""

from contextlib import suppress

from mainline_jobs.steps.journal import Journal
from mainline_jobs.steps.transactions import Transaction
from mainline_jobs.store import steps
from mainline_jobs.store.callers import AsyncCallerConnection, AsyncQuery, CallerConnection
from mainline_jobs.store.steps import StepRecord

# A transaction, and the steps in it that a savepoint has rolled back since its last step.
Joined = tuple[Transaction, list[StepRecord]]


def caller(journal: Journal) -> CallerConnection | None:
    """The connection of the app's open transaction, or None. A test's own transaction does not count."""
    return None if _in_test_transaction_only(journal) else journal.shared.sender.writer.transactions.current()


async def acaller(journal: Journal) -> AsyncQuery | None:
    return (
        None
        if _in_test_transaction_only(journal)
        else await journal.shared.sender.writer.transactions.acurrent()
    )


def async_connection(journal: Journal) -> AsyncCallerConnection | None:
    """The connection that `broker.using` was given, or None if the transaction is a framework's."""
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
    """Join the open transaction before a wait, to learn which steps its savepoints have rolled back."""
    # If this fails the whole transaction is lost, which our own connection can see.
    with suppress(Exception):
        if journal.transactions.uncommitted() and (connection := caller(journal)):
            return join(journal, connection)
    return None


async def abefore_wait(journal: Journal) -> Joined | None:
    with suppress(Exception):
        if journal.transactions.uncommitted() and (query := await acaller(journal)):
            return await ajoin(journal, query)
    return None


def prevent_commit(journal: Journal) -> None:
    """Keep a job that catches its suspension from going on to commit half a transaction.

    A rollback to a savepoint removes this guard, so `OpenTransactions.committed_anyway` checks afterwards.
    """
    with suppress(Exception):  # If this fails, the transaction cannot commit anyway.
        if (record := journal.transactions.uncommitted()) and (connection := caller(journal)):
            connection.query(*steps.forbid_commit(record.name))
            for transaction in list(journal.transactions.by_id.values()):
                transaction.must_roll_back |= transaction.driver is connection.driver()


async def aprevent_commit(journal: Journal) -> None:
    for transaction in list(journal.transactions.by_id.values()):
        if transaction.records and transaction.query:
            with suppress(Exception):
                await transaction.query(*steps.forbid_commit(transaction.records[-1].name))
                transaction.must_roll_back = True


def _in_test_transaction_only(journal: Journal) -> bool:
    transactions = journal.shared.sender.writer.transactions
    return transactions.in_test_transaction_only() and not transactions.block.get()
