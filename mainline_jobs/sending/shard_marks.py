"""A sent message records its shard, so that `after` can refuse a parent that is on another shard.

The child would wait for such a parent for ever. Asking the other shards instead would make every such send
depend on their being up.
"""

from collections.abc import Iterator

import dramatiq

from mainline_jobs import encoding
from mainline_jobs.errors import OptionError
from mainline_jobs.sending.messages import Message

_SHARD = "_shard"  # The message option that holds the shard's name.


def mark(message: Message, shard: str) -> None:
    message.options[_SHARD] = shard


def marked_shard(encoded: str) -> str | None:
    shard: str | None = encoding.decode(encoded)["options"].get(_SHARD)
    return shard


def check_parents(message: Message, shard: str) -> None:
    for parent in _messages_in(message.options.get("after")):
        if (theirs := parent.options.get(_SHARD, shard)) != shard:
            raise OptionError(
                f"a job on shard {shard!r} cannot come after job {parent.message_id}, which is on shard "
                f"{theirs!r}. Send both to one shard, or have the parent send this job."
            )


def _messages_in(after: object) -> Iterator[Message]:
    match after:
        case dramatiq.Message() | dramatiq.MessageProxy():
            yield after  # type: ignore[misc]
        case dramatiq.pipeline():
            yield from after.messages
        case dramatiq.group():
            yield from _messages_in(after.children)
        case list() | tuple() | set():
            for item in after:
                yield from _messages_in(item)
