"""Carrying out an order from a command, and printing what it did."""

import click

from mainline_jobs.cli.naming import as_launched
from mainline_jobs.insight.text import printable
from mainline_jobs.orders.order import Offer, Order, Receipt, carry_out
from mainline_jobs.store import Database


def give(database: Database, order: Order) -> None:
    """Carry out an order that sets something. The command succeeds even if it was set already."""
    _print(carry_out(database, order))


def give_or_fail(database: Database, order: Order) -> None:
    """Carry out an order, and exit with 1 if it did nothing."""
    _print(receipt := carry_out(database, order))
    if receipt.effect == "none":
        raise click.exceptions.Exit(1)


def ask_and_give(database: Database, offer: Offer, yes: bool = False) -> None:
    """Ask for confirmation first. The command fails if the subject changes while the question is open."""
    if offer.asks and not yes:
        click.confirm(printable(f"{offer.question} (--yes does not ask)"), abort=True)
    give_or_fail(database, offer.order)


def _print(receipt: Receipt) -> None:
    click.echo(printable(as_launched(receipt.text)))
