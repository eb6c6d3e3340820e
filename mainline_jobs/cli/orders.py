"""How a command gives an order, under the same rule as the dashboard."""

import click

from mainline_jobs.cli.naming import as_launched
from mainline_jobs.insight.text import printable
from mainline_jobs.orders.order import Offer, Order, Receipt, carry_out
from mainline_jobs.store import Database


def give(database: Database, order: Order) -> None:
    """For an order that its command line states in full. Finding it carried out already is no failure."""
    _tell(carry_out(database, order))


def ask_and_give(database: Database, offer: Offer, yes: bool = False) -> None:
    """It fails if things have changed while the question was open."""
    if offer.asks and not yes:
        click.confirm(printable(f"{offer.question} (--yes does not ask)"), abort=True)
    _tell(receipt := carry_out(database, offer.order))
    if receipt.effect == "none":
        raise click.exceptions.Exit(1)


def _tell(receipt: Receipt) -> None:
    click.echo(printable(as_launched(receipt.text)))
