"""Tells whether raising an exception at a frame's current instruction could leak a lock or cut a clean-up."""

import dis
import functools
import re
from collections.abc import Iterator
from itertools import pairwise
from traceback import walk_stack
from types import CodeType, FrameType

from .awaited import is_app_code, package_of

LOCKING = re.compile("acquire|release|__enter__|__exit__")
_WAITING = re.compile("wait|join")
_NO_NEXT_INSTRUCTION = re.compile("RETURN_(VALUE|CONST)|RAISE_VARARGS|RERAISE|JUMP_(FORWARD|BACKWARD.*)")
_JUMPS = frozenset(dis.hasjrel)


def is_safe(frame: FrameType) -> bool:
    """Whether the job is in app code, outside any clean-up block. An interrupt briefly waits for this."""
    return not in_library(frame) and not any(
        outer.f_lineno in _cleanup_lines(outer.f_code)
        for outer, _ in walk_stack(frame)
        if not in_library(outer)
    )


def is_unsafe(frame: FrameType) -> bool:
    """Whether a lock is being taken or released. An interrupt waits for as long as this is true."""
    package = package_of(frame)
    return (
        (package in ("logging", "threading") and LOCKING.search(frame.f_code.co_name) is not None)
        or package == "gevent"  # Under gevent, every lock runs some of its Python code.
        or frame.f_lasti in _calls_of_enter(frame.f_code)
        or (in_library(frame) and frame.f_lasti in _calls_of_acquire(frame.f_code))
    )


def is_near_a_lock(frame: FrameType) -> bool:
    """Whether the frame is in a standard module that may take a lock in its very next call.

    From Python 3.13, an exception sent to a busy thread is raised one call later than where we saw the
    thread.
    """
    return package_of(frame) in ("logging", "queue", "threading") and not _WAITING.search(
        frame.f_code.co_name
    )


def in_library(frame: FrameType) -> bool:
    frozen = frame.f_code.co_filename.startswith("<frozen ")
    return frozen or package_of(frame) == __package__ or not is_app_code(frame)


def library_frames(innermost: FrameType) -> Iterator[FrameType]:
    """Yield the frames that must return before the job is in app code again."""
    for frame, _ in walk_stack(innermost):
        if not in_library(frame) or package_of(frame) == __package__:
            return
        yield frame


@functools.lru_cache(maxsize=256)
def _calls_of_enter(code: CodeType) -> frozenset[int]:
    """Return the offsets at which a `with` calls `__enter__`.

    Python 3.14 can raise there after `with lock:` has taken the lock, and before the block protects it.
    """
    return frozenset(
        call.offset
        for load, call in pairwise(dis.get_instructions(code))
        if load.opname == "LOAD_SPECIAL" and load.argrepr == "__enter__"
    )


@functools.lru_cache(maxsize=256)
def _calls_of_acquire(code: CodeType) -> frozenset[int]:
    """Return the offsets of the calls of `.acquire()`.

    A thread that waits there would get its interrupt just after taking the lock, and before its `try`.
    """
    offsets, calling = set(), False
    for instruction in dis.get_instructions(code):
        if calling and instruction.opname in ("PRECALL", "CALL"):
            offsets.add(instruction.offset)
        else:
            calling = instruction.opname in ("LOAD_METHOD", "LOAD_ATTR") and instruction.argval == "acquire"
    return frozenset(offsets)


@functools.lru_cache(maxsize=256)
def _cleanup_lines(code: CodeType) -> frozenset[int]:
    """The lines of `finally` and `except` blocks, and those of `with` statements themselves.

    They are the lines with an instruction that only an exception leads to: Python compiles a `finally`
    twice, once for each way into it.
    """
    instructions = list(dis.get_instructions(code))
    unreached = {instruction.offset: instruction for instruction in instructions}
    following = {first.offset: second.offset for first, second in pairwise(instructions)}
    pending = [0]
    while pending:
        if (instruction := unreached.pop(pending.pop(), None)) is None:
            continue
        if instruction.opcode in _JUMPS:
            pending.append(instruction.argval)
        if not _NO_NEXT_INSTRUCTION.fullmatch(instruction.opname):
            pending.append(following.get(instruction.offset, 0))
    return frozenset(
        one.positions.lineno for one in unreached.values() if one.positions and one.positions.lineno
    )
