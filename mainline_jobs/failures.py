"""An exception as text that the database can store."""

import traceback
from asyncio import CancelledError
from collections.abc import Iterable, Iterator

from mainline_jobs.model import MAX_ERROR_BYTES, Failure
from mainline_middleware.errors import from_the_job

_STORED_AS = "_mainline_type"


def of(error: BaseException | None, fault: BaseException | None) -> Failure:
    """Why a job failed, given what it raised and what a hook then raised."""
    if error is None:
        return Failure("Rejected", "A middleware failed the message.") if fault is None else describe(fault)
    failure = describe(error)
    if fault is None:
        return failure
    second = describe(fault)
    text = f"{failure.message} (then, while handling that: {second.type}: {second.message})"
    return Failure(failure.type, cut(text, 3800), failure.traceback)


def describe(error: BaseException) -> Failure:
    """An error as text that the database can store, whatever it holds."""
    try:
        text = str(error)
    except BaseException:
        text = "(its __str__ failed)"
    try:
        lines = traceback.format_exception(type(error), error, from_the_job(error.__traceback__), limit=-30)
        frames = "".join(cut(line, 2000) for line in lines)
    except BaseException:
        frames = ""
    name = vars(error).get(_STORED_AS, type(error).__name__)
    return Failure(cut(name, 200), cut(text, 3800), cut(frames, MAX_ERROR_BYTES - 4000))


def store_as(error: BaseException, name: str) -> None:
    """Have this error's type stored under another name than its class's own."""
    vars(error)[_STORED_AS] = name


def cut(text: str, size: int) -> str:
    """At most `size` bytes, from the two ends, with NUL and lone surrogates spelt out."""
    if len(text) > 2 * size:
        text = text[:size] + text[-size:]
    data = text.replace("\0", "\\x00").encode(errors="backslashreplace")
    if len(data) > size:
        half = size // 2 - 4
        data = data[:half] + b" [...] " + data[-half:]
    return data.decode(errors="ignore")


def reasons(error: BaseException, fresh: Iterable[int] = ()) -> Iterator[BaseException]:
    """An error, those that it groups and those that it was raised `from`, but for the `fresh` ids."""
    found, seen = [error], set(fresh)
    for reason in found:
        if id(reason) not in seen:
            seen.add(id(reason))
            yield reason
            found += [reason.__cause__] if reason.__cause__ else []
            # On some Pythons, such as 3.11.2, asyncio raises its timeouts with no `from`.
            if isinstance(reason, TimeoutError) and isinstance(reason.__context__, CancelledError):
                found.append(reason.__context__)
            found += reason.exceptions if isinstance(reason, BaseExceptionGroup) else []
