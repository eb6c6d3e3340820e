"""Whether a step is called from clean-up code: an `except` or `finally` block, or the exit of a `with`.

A cancellation passes over such a step. Raised there, it would skip the very refund or release that it calls
for.
"""

import ast
import linecache
import sys
from functools import lru_cache
from types import FrameType


def is_cleaning_up() -> bool:
    return sys.exception() is not None or is_in_finally(sys._getframe(1))


def is_in_finally(frame: FrameType | None) -> bool:
    """Whether this frame, or one of the job's that led to it, is in a `finally` or the exit of a `with`."""
    while frame is not None:
        module, code = str(frame.f_globals.get("__name__")), frame.f_code
        if module.startswith(("mainline_middleware.", "asyncio.events")):  # The job's own frames end here.
            return False
        if not module.startswith("mainline_jobs.") and (
            code.co_name in ("__exit__", "__aexit__") or frame.f_lineno in _finally_lines(code.co_filename)
        ):
            return True
        frame = frame.f_back
    return False


@lru_cache(maxsize=256)
def _finally_lines(filename: str) -> frozenset[int]:
    """From the source, since a `finally` that no exception has led to leaves no mark at run time."""
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):
        return frozenset()
    return frozenset(
        line
        for node in ast.walk(tree)
        for statement in getattr(node, "finalbody", ())
        for line in range(statement.lineno, statement.end_lineno + 1)
    )
