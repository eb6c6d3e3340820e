"""Building Dramatiq messages quickly. Its own constructor and ids take a third of a bulk send's time."""

import os
import time
from collections.abc import Iterable
from typing import Any

import dramatiq

Message = dramatiq.Message[Any]

# Maps a random hexadecimal digit to a valid UUID variant digit.
_VARIANT = {digit: "89ab"[int(digit, 16) % 4] for digit in "0123456789abcdef"}


class _Clock:
    """The clock for messages' timestamps, from which max_age counts. Workers set it to the database's."""

    behind = 0  # In milliseconds.

    def milliseconds(self) -> int:
        return time.time_ns() // 1_000_000 + self.behind

    def set(self, epoch_seconds: float) -> None:
        """Ignore a difference of under a second, which may be only the network's delay."""
        behind = epoch_seconds - time.time_ns() / 1e9
        self.behind = int(behind * 1000) if abs(behind) > 1 else 0


clock = _Clock()


def assemble(
    queue: str,
    kind: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    options: dict[str, Any],
    id: str,
    made: int,
) -> Message:
    message = object.__new__(dramatiq.Message)
    fields = {
        "queue_name": queue,
        "actor_name": kind,
        "args": args,
        "kwargs": kwargs,
        "options": options,
        "message_id": id,
        "message_timestamp": made,
    }
    object.__setattr__(message, "__dict__", fields)
    return message


def new_message(
    actor: dramatiq.Actor[Any, Any],
    /,
    *,
    args: Iterable[Any] = (),
    kwargs: dict[str, Any] | None = None,
    **options: Any,
) -> Message:
    """A faster `Actor.message_with_options`, through which every message of an actor is made."""
    if options:  # Dramatiq checks the callbacks, and puts their names in their place.
        options = dramatiq.Actor.message_with_options(actor, **options).options
    made = clock.milliseconds()
    return assemble(
        actor.queue_name, actor.actor_name, tuple(args), kwargs or {}, options, new_id(made), made
    )


def new_id(made: int) -> str:
    # A version 7 UUID, which starts with the time. Every change of state writes to the primary key, and
    # random ids would scatter those writes over all of its pages.
    x = (made.to_bytes(6) + os.urandom(10)).hex()
    return f"{x[:8]}-{x[8:12]}-7{x[13:16]}-{_VARIANT[x[16]]}{x[17:20]}-{x[20:]}"
