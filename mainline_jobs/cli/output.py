"""Printing tables and JSON. A user's text never becomes markup or an escape sequence."""

import sys

import click
from rich import box, table
from rich.console import Console, RenderableType
from rich.text import Text

from mainline_jobs.cli.naming import as_launched
from mainline_jobs.insight.text import duration, printable, to_json
from mainline_jobs.model import STATES

__all__ = ["STATE_HELP", "TextTable", "console", "duration", "json_option", "print_json", "text"]

STATE_HELP = f"Only jobs in this state: {', '.join(STATES)}."

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def print_json(value: object, indent: int | None = 2) -> None:
    click.echo(to_json(value, as_launched, indent))


def console() -> Console:
    """Return a console that does not wrap lines in a pipe. Pass users' text through `text` first."""
    return Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 10_000)


def text(value: object, style: str = "") -> Text:
    return value if isinstance(value, Text) else Text(printable(value), style)


class TextTable(table.Table):
    """`TextTable("Queue", ">Ready")`: a heading that starts with > is aligned right."""

    def __init__(self, *headings: str) -> None:
        super().__init__(
            box=box.SIMPLE_HEAD,
            show_edge=False,
            pad_edge=False,
            padding=(0, 1, 0, 0),
            show_header=any(headings),
        )
        for heading in headings:
            justify_right = heading.startswith(">")
            self.add_column(
                text(heading.removeprefix(">")), justify="right" if justify_right else "left", overflow="fold"
            )

    def add(self, *cells: object) -> None:
        row: list[RenderableType] = [text("-" if cell is None else cell) for cell in cells]
        self.add_row(*row)
