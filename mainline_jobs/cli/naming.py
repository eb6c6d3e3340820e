"""Which app a command was given. It imports little, since a supervisor is started from it."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])


def app_option(command: F) -> F:
    """`--app`, which works before the command's name or after it."""

    def remember(ctx: click.Context, parameter: click.Parameter, value: str | None) -> None:
        if value:
            ctx.meta["mainline.app"] = value

    return click.option(
        "--app",
        metavar="MODULE",
        expose_value=False,
        callback=remember,
        help="The module that sets up the broker, the routes and the actors. [default: MAINLINE_APP]",
    )(command)


def app_name() -> str | None:
    given: str = click.get_current_context().meta.get("mainline.app") or os.environ.get("MAINLINE_APP", "")
    # As people type it from a shell's completion: jobs.py, or shop/jobs.py.
    return given.strip().removeprefix("./").removesuffix(".py").rstrip("/").replace("/", ".") or None


def app_was_typed() -> bool:
    """Whether --app was given, as opposed to MAINLINE_APP."""
    return "mainline.app" in click.get_current_context().meta
