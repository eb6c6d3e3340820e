"""An exception as text that the database can store."""

import traceback
from asyncio import CancelledError
from collections.abc import Iterable, Iterator
from types import CodeType, TracebackType

from mainline_jobs.model import MAX_ERROR_BYTES, Failure
from mainline_middleware.errors import job_traceback

_STORED_AS = "_mainline_type"
_MOST_FRAMES = 30

_Place = tuple[str, CodeType, int]  # A frame's file, function and instruction.
_formatted_frames: dict[tuple[_Place, ...], str] = {}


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
        frames = _traceback_of(error)
    except BaseException:
        frames = ""
    name = vars(error).get(_STORED_AS, type(error).__name__)
    return Failure(cut(name, 200), cut(text, 3800), cut(frames, MAX_ERROR_BYTES - 4000))


def _traceback_of(error: BaseException) -> str:
    """Jobs often fail in thousands at the same line, so the slow part, which is the frames, is kept."""
    frames = job_traceback(error.__traceback__)

    def formatted(limit: int) -> str:
        lines = traceback.format_exception(type(error), error, frames, limit=limit)
        return "".join(cut(line, 2000) for line in lines)

    if error.__cause__ is not None or error.__context__ is not None or isinstance(error, BaseExceptionGroup):
        return formatted(-_MOST_FRAMES)
    path = tuple(_places(frames))[-_MOST_FRAMES:]
    last_lines = formatted(0)
    if (head := _formatted_frames.get(path)) is None:
        whole = formatted(-_MOST_FRAMES)
        if not whole.endswith(last_lines):  # The error's text is different each time that it is asked for.
            return whole
        if len(_formatted_frames) >= 100:
            _formatted_frames.clear()
        head = _formatted_frames[path] = whole.removesuffix(last_lines)
    return head + last_lines


def _places(frames: TracebackType | None) -> Iterator[_Place]:
    while frames:
        code = frames.tb_frame.f_code
        yield code.co_filename, code, frames.tb_lasti
        frames = frames.tb_next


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
