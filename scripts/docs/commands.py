"""The reference for the commands, written from their help texts."""

import inspect
import re
from collections.abc import Iterator

import click

from mainline_jobs.cli import main


def contexts() -> Iterator[click.Context]:
    """A context for `mainline-jobs` itself, and then one for each of its commands."""
    root = click.Context(main, info_name=main.name)
    yield root
    for name in main.list_commands(root):
        if command := main.get_command(root, name):
            yield click.Context(command, info_name=name, parent=root)


def markdown() -> str:
    return "\n\n".join(block for context in contexts() for block in _section(context))


def _section(context: click.Context) -> Iterator[str]:
    command = context.command
    yield f"## {context.info_name}"
    yield f"```text\n{context.command_path} {' '.join(command.collect_usage_pieces(context))}\n```"
    yield from _paragraphs(command.help)
    records = (one.get_help_record(context) for one in command.params if isinstance(one, click.Option))
    if options := [record for record in records if record]:
        rows = (f"| `{names}` | {_as_text(meaning)} |" for names, meaning in options)
        yield "\n".join(["| Option | Meaning |", "|---|---|", *rows])
    yield from _paragraphs(command.epilog)


def _paragraphs(text: str | None) -> Iterator[str]:
    for paragraph in inspect.cleandoc(text or "").partition("\f")[0].split("\n\n"):
        # Click keeps the lines of a paragraph that starts with \b as they are.
        first, _, rest = paragraph.partition("\n")
        yield f"```text\n{rest}\n```" if first.strip() == "\b" else _as_text(paragraph)


def _as_text(text: str) -> str:
    """Put help on one line, and escape what Markdown would read as markup, except for code in backticks."""
    return re.sub(
        r"(`[^`]*`)|[<&*_|\[\\]", lambda match: match[1] or f"&#{ord(match[0])};", " ".join(text.split())
    )
