"""The `--app` option. This module imports little, because the supervisor loads it too."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import click

from mainline_jobs.django_advice import typed_as

F = TypeVar("F", bound=Callable[..., Any])


class Launcher(NamedTuple):
    """A framework's command that runs ours, such as `manage.py jobs`. It is passed as click's `obj`."""

    app: str
    command: str


def launcher() -> Launcher | None:
    return click.get_current_context().find_object(Launcher)


def launcher_command() -> str | None:
    framework = launcher()
    return framework.command if framework else None


def as_launched(advice: str) -> str:
    """Rewrite each `mainline-jobs ...` in the advice to the framework's command, if one launched us."""
    return typed_as(launcher_command(), advice)


def app_option(command: F) -> F:
    """Add `--app`, which works before the command's name or after it."""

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
        help="The module that sets up the broker, the routes and the actors. It may be in the current "
        "folder. [default: MAINLINE_APP]",
    )(command)


def app_name() -> str | None:
    if framework := launcher():
        return framework.app
    given: str = click.get_current_context().meta.get("mainline.app") or os.environ.get("MAINLINE_APP", "")
    # Accept a path, such as shop/jobs.py, since that is what a shell completes.
    return given.strip().removeprefix("./").removesuffix(".py").rstrip("/").replace("/", ".") or None


def app_was_typed() -> bool:
    """Return whether the app came from --app or a framework's command, and not only from MAINLINE_APP."""
    return launcher() is not None or "mainline.app" in click.get_current_context().meta
