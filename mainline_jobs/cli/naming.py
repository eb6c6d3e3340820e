"""Which app a command was given. It imports little, since a supervisor is started from it."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import click

from mainline_jobs.django_advice import typed_as

F = TypeVar("F", bound=Callable[..., Any])


class Launcher(NamedTuple):
    """As click's `obj`: a framework's own command, which stands in for `mainline-jobs --app APP`."""

    app: str
    command: str


def launcher() -> Launcher | None:
    return click.get_current_context().find_object(Launcher)


def launcher_command() -> str | None:
    framework = launcher()
    return framework.command if framework else None


def as_launched(advice: str) -> str:
    """With the commands that it quotes as they must be typed, which under a framework is through its own."""
    return typed_as(launcher_command(), advice)


def app_option(command: F) -> F:
    """`--app`, which works before the command's name or after it."""

    def remember(ctx: click.Context, parameter: click.Parameter, value: str | None) -> None:
        if value and (framework := launcher()):
            raise click.BadParameter(f"`{framework.command}` has its app already. Leave this out.")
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
    if framework := launcher():
        return framework.app
    given: str = click.get_current_context().meta.get("mainline.app") or os.environ.get("MAINLINE_APP", "")
    # As people type it from a shell's completion: jobs.py, or shop/jobs.py.
    return given.strip().removeprefix("./").removesuffix(".py").rstrip("/").replace("/", ".") or None


def app_was_typed() -> bool:
    """Whether --app was given, as opposed to MAINLINE_APP."""
    return launcher() is not None or "mainline.app" in click.get_current_context().meta
