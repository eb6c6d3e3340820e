"""Encoding messages and results as text for a json column, within the size limits, and decoding them."""

import base64
import functools
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NoReturn

import dramatiq
from dramatiq import JSONEncoder, get_encoder

from mainline_jobs.batch import as_one_message
from mainline_jobs.errors import MessageError
from mainline_jobs.model import MAX_BYTES, MAX_DEPTH

# Output that is not JSON (a NaN, or another encoder's bytes) is stored as base64 after this prefix.
_WRAPPED = '{"base64":"'
# A result that must be restored by its annotation is stored after this prefix.
_TYPED = '{"mainline:typed":'
# batches.sql stores the messages of a batch's sends as a list after this prefix.
_BATCH = '{"mainline:batch":['
_RESERVED = (_WRAPPED, _TYPED, _BATCH)
_dump = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
_load = json.JSONDecoder().raw_decode


class _TooDeep(Exception):
    pass


def encode_message(message: dramatiq.Message[Any], names: Sequence[str] = ()) -> str:
    """`names` are the actor's positional parameters, so that an error can name the argument."""
    large: dict[int, int] = {}
    try:
        # The size is estimated first, so that a huge argument is refused without being copied.
        size = 0
        for argument in message.args:
            if (size := size + _least_size(argument, 1, large)) > MAX_BYTES:
                break
        if message.kwargs or message.options:
            size += _least_size(message.kwargs, 0, large) + _least_size(message.options, 0, large)
        if size <= MAX_BYTES and (len(text := _encode_fields(message)) < MAX_BYTES // 4 or _fits(text)):
            return text
    except Exception:
        pass
    _raise_for_the_cause(f"{message.actor_name!r} cannot be sent", _parts(message, names), large)


def _encode_fields(message: dramatiq.Message[Any]) -> str:
    """Encode a message, with a fast path for one that has only positional arguments.

    Such messages differ only in their arguments, id and time. Encoding the other fields each time would slow
    a bulk send by a tenth.
    """
    made, id = message.message_timestamp, message.message_id
    if not (message.kwargs or message.options) and type(made) is int and type(get_encoder()) is JSONEncoder:
        try:
            start = _message_prefix(message.queue_name, message.actor_name)
            return (
                f'{start}{_dump(message.args)},"kwargs":{{}},"options":{{}},'
                f'"message_id":{_dump(id)},"message_timestamp":{made}}}'
            )
        except ValueError:
            pass
    return encode(vars(message))


@functools.lru_cache(maxsize=4096)
def _message_prefix(queue: str, kind: str) -> str:
    return f'{{"queue_name":{_dump(queue)},"actor_name":{_dump(kind)},"args":'


def encode_result(kind: str, result: object) -> str:
    return encode_scalar(result) or encode_value(f"{kind!r} ran, but cannot finish", "its result", result)


def encode_value(what: str, label: str, value: object) -> str:
    """An error starts with `what`, which says what cannot be done, and calls the value `label`."""
    large: dict[int, int] = {}
    try:
        if _least_size(value, 1, large) <= MAX_BYTES and _fits(text := encode(value)):
            return text
    except Exception:
        pass
    _raise_for_the_cause(what, [(label, value)], large)


def encode_scalar(value: object) -> str | None:
    """A fast path for the small scalars that most steps return. For any other value it returns None."""
    if type(get_encoder()) is not JSONEncoder:
        return None
    if type(value) is int:
        return repr(value) if value.bit_length() < 64 else None
    if type(value) is str:
        return _dump(value) if len(value) < 1000 else None
    return "null" if value is None else "true" if value is True else "false" if value is False else None


def encode(value: Any) -> str:
    encoder = get_encoder()
    if type(encoder) is JSONEncoder:
        try:
            if not (text := _dump(value)).startswith(_RESERVED):
                return text
        except ValueError:
            pass
    data = encoder.encode(value.copy() if type(value) is dict else value)  # An encoder may change the dict.
    try:
        json.loads(text := data.decode(), parse_constant=_not_json)
        if not text.startswith(_RESERVED):
            return text
    except ValueError:
        pass
    return f'{_WRAPPED}{base64.b64encode(data).decode()}"}}'


def decode(text: str) -> Any:
    encoder = get_encoder()
    if type(encoder) is JSONEncoder and not text.startswith(_RESERVED):
        return _load(text.lstrip())[0]
    if is_batch(text):
        as_parsed = type(encoder) is JSONEncoder and _WRAPPED not in text
        return as_one_message(_load(text)[0].popitem()[1] if as_parsed else list(map(decode, sends_in(text))))
    return encoder.decode(unwrap(text))


def is_default() -> bool:
    """Whether the app uses Dramatiq's own JSON encoder."""
    return type(get_encoder()) is JSONEncoder


def is_batch(text: str) -> bool:
    return text.startswith(_BATCH)


def sends_in(batch: str) -> Iterator[str]:
    """The text of each message in a batch, exactly as it was stored."""
    end = len(_BATCH) - 1
    while batch[end] != "]":
        start = end + 1
        end = _load(batch, start)[1]
        yield batch[start:end]


def unwrap(text: str) -> bytes:
    """The bytes that the encoder wrote."""
    if is_typed(text):
        text = text[len(_TYPED) : -1]
    return base64.b64decode(text[len(_WRAPPED) : -2]) if text.startswith(_WRAPPED) else text.encode()


def mark_typed(text: str) -> str:
    return f"{_TYPED}{text}}}"


def is_typed(text: str) -> bool:
    return text.startswith(_TYPED)


def is_unsupported(value: object) -> bool:
    """Whether the encoder refuses a value because of its type, and not for being too large or too deep."""
    return encoder_error(value) is not None


def encoder_error(value: object) -> str | None:
    """The text of the error with which the encoder refuses an unsupported value, or None."""
    try:
        if _least_size(value, 1, {}) <= MAX_BYTES:
            encode(value)
    except _TooDeep:
        pass
    except Exception as error:
        return str(error)[:200]
    return None


def argument_label(place: int | str, names: Sequence[str]) -> str:
    if isinstance(place, str):
        return f"argument {place!r}"
    return f"argument {place + 1}" + (f" ({names[place]!r})" if place < len(names) else "")


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)


def _fits(text: str) -> bool:
    size = len(text) if text.isascii() else len(text.encode())
    return size <= MAX_BYTES or (text.startswith(_WRAPPED) and size * 3 // 4 <= MAX_BYTES)


def _least_size(value: Any, depth: int, large: dict[int, int]) -> int:
    """Estimate the fewest bytes that a value can encode to. Counting stops once it passes the limit.

    `large` caches the sizes of big containers by their id(). A value that refers to one container many times
    is small in memory and huge once encoded, so without the cache it would be slow to measure.
    """
    if type(value) is int or type(value) is float:
        return len(repr(value))
    if isinstance(value, str):
        if not 10_000 < len(value) <= MAX_BYTES or value.isascii() or type(get_encoder()) is not JSONEncoder:
            return len(value) + 2
        # Escaped, a character takes up to 12 bytes.
        return sum(len(_dump(value[n : n + 65536])) - 2 for n in range(0, len(value), 65536))
    if not isinstance(value, (dict, list, tuple)):
        return len(value) if isinstance(value, bytes) else 4
    if depth > MAX_DEPTH:
        raise _TooDeep
    if id(value) in large:
        return large[id(value)]
    size = len(value) + 1 if len(value) <= MAX_BYTES // 2 else MAX_BYTES + 1
    for item in chain(value, value.values()) if isinstance(value, dict) else value:
        if size > MAX_BYTES:
            break
        size += 4 if item is None else _least_size(item, depth + 1, large)
    if size > 1000:
        large[id(value)] = size
    return size


def _parts(message: dramatiq.Message[Any], names: Sequence[str]) -> Iterator[tuple[str, object]]:
    for n, value in enumerate(message.args):
        yield argument_label(n, names), value
    for name, value in message.kwargs.items():
        yield argument_label(name, names), value
    for name, value in message.options.items():
        yield f"option {name!r}", value


def _raise_for_the_cause(what: str, parts: Iterable[tuple[str, object]], large: dict[int, int]) -> NoReturn:
    """Raise a MessageError that names the argument or option which cannot be stored."""
    sizes: dict[str, int] = {}
    for name, value in parts:
        try:
            size = _least_size(value, 1, large)
            sizes[name] = size if size > MAX_BYTES else len(encode(value))
        except _TooDeep:
            raise MessageError(
                f"{what}: {name} is nested more than {MAX_DEPTH} levels deep, or contains itself. Flatten it."
            ) from None
        except Exception as error:
            raise MessageError(
                f"{what}: {name} cannot be encoded ({str(error)[:200]}). Pass plain data, such as an id."
            ) from None
        if sum(sizes.values()) > MAX_BYTES:
            break
    raise MessageError(
        f"{what}: {max(sizes, key=sizes.__getitem__)} takes it past {MAX_BYTES // 2**20} MiB. "
        "Store the data elsewhere and pass a reference to it."
    )
