"""Whether a step is called from clean-up code: an `except` or `finally` block, or the exit of a `with`.

`Cancelled` is not raised at such a step, where it would skip the refund or release that a cancel calls for.
"""

import ast
import linecache
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from traceback import walk_stack
from types import CodeType, FrameType

from mainline_middleware.awaited import is_app_code

# The modules that call a job's code. Frames from there outwards are not the job's.
_RUNNERS = ("mainline_middleware.", "asyncio.events")
_EXITS = ("__exit__", "__aexit__")


def is_cleaning_up() -> bool:
    return sys.exception() is not None or in_cleanup(job_frames(sys._getframe(1)))


def job_frames(innermost: FrameType | None) -> list[FrameType]:
    frames = (frame for frame, _ in walk_stack(innermost)) if innermost else ()
    return list(
        takewhile(lambda frame: not str(frame.f_globals.get("__name__")).startswith(_RUNNERS), frames)
    )


def in_cleanup(frames: Iterable[FrameType]) -> bool:
    return any(
        frame.f_code.co_name in _EXITS or (is_app_code(frame) and is_cleanup(frame.f_code, frame.f_lineno))
        for frame in frames
    )


def is_cleanup(code: CodeType, line: int) -> bool:
    """Whether this line of the app's own code is clean-up."""
    return code.co_name in _EXITS or line in _cleanup_lines(code.co_filename)


@lru_cache(maxsize=256)
def _cleanup_lines(filename: str) -> frozenset[int]:
    """The lines of a file's `except` and `finally` blocks.

    They come from the source, since a `finally` that is entered without an exception leaves no mark at run
    time. The bytecode search in `mainline_middleware.safe_points` will not do here: it also counts the line
    of a `with` statement, where a step must stay cancellable.
    """
    try:
        tree = _parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):
        return frozenset()
    lines: set[int] = set()
    for node in ast.walk(tree):  # Outermost first.
        if isinstance(node, ast.Try | ast.TryStar):
            blocks: list[ast.ExceptHandler | ast.stmt] = [*node.handlers, *node.finalbody]
            for block in blocks:
                lines.update(range(block.lineno, (block.end_lineno or 0) + 1))
        # A function defined in such a block may be called from anywhere.
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            lines.difference_update(range(node.lineno, (node.end_lineno or 0) + 1))
    return frozenset(lines)


def _parse(source: str) -> ast.Module:
    # In early releases of Python 3.11 and 3.12, a parse fails if another thread parses at the same moment.
    for _ in range(20):
        with suppress(SystemError):
            return ast.parse(source)
    return ast.parse(source)
