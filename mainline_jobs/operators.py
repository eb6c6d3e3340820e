"""Who is acting, for the audit. Each entry point, such as a command or a web request, sets this once."""

import getpass
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, NamedTuple

from mainline_jobs.errors import OptionError
from mainline_middleware import current_job

Via = Literal["dashboard", "command", "code", "job"]

_LONGEST_NAME = 200


class Operator(NamedTuple):
    who: str
    via: Via
    is_program: bool = False  # Whether it is code that acts for no named person.


_acting: ContextVar[Operator | None] = ContextVar("operator", default=None)


@contextmanager
def acting_as(who: str, via: Via) -> Iterator[None]:
    """Record the block's actions under this name."""
    if not isinstance(who, str) or not who.strip():
        raise OptionError(f"an operator is named by a string, such as a user name, not by {who!r}.")
    # A name may come from a request, and PostgreSQL stores neither NUL nor half a surrogate pair.
    name = "".join(one if one.isprintable() else "?" for one in who[:_LONGEST_NAME])
    token = _acting.set(Operator(name, via))
    try:
        yield
    finally:
        _acting.reset(token)


def current_operator() -> Operator:
    if operator := _acting.get():
        return operator
    if job := current_job():
        return Operator(job.kind, "job", is_program=True)
    return Operator(login(), "code", is_program=True)


def login() -> str:
    """Return MAINLINE_USER, or else this process's account and host."""
    if given := os.environ.get("MAINLINE_USER", "").strip():
        return given
    try:
        account = os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # A container's user often has no name.
        account = f"uid {os.getuid()}"
    return f"{account}@{socket.gethostname()}"
