"""Finding a job by its idempotency key."""

from collections.abc import Sequence
from typing import Any

import dramatiq

from mainline_jobs import encoding
from mainline_jobs.errors import NoSuchJob
from mainline_jobs.sending.messages import Message
from mainline_jobs.sending.options import check_key
from mainline_jobs.sending.writer import Writer
from mainline_jobs.store.connection import Row
from mainline_jobs.store.sending import FIND

ActorOrKind = dramatiq.Actor[Any, Any] | str


def find(writer: Writer, kind: ActorOrKind, key: object) -> Message:
    wanted = _wanted(kind, key)
    return _message(writer.query(FIND, wanted), *wanted)


async def afind(writer: Writer, kind: ActorOrKind, key: object) -> Message:
    wanted = _wanted(kind, key)
    return _message(await writer.aquery(FIND, wanted), *wanted)


def _wanted(kind: ActorOrKind, key: object) -> tuple[str, str]:
    return check_key("kind", getattr(kind, "actor_name", kind)), check_key("idempotency_key", key)


def _message(rows: Sequence[Row], kind: str, key: str) -> Message:
    if not rows:
        raise NoSuchJob(
            f"no job of {kind!r} has the idempotency key {key!r:.80}. "
            "It was never sent, was discarded, or finished long ago."
        )
    return dramatiq.Message(**encoding.decode(rows[0][0]))
