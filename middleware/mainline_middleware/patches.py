"""Applies the patches to the standard library that jobs need. A process that only sends gets none.

docs/reference/patches.md lists every patch that the library makes.
"""

from .layers.log import job_fields
from .logs import patch_records
from .program_tracking import track_programs

_pending = [lambda: patch_records(job_fields), track_programs]


def patch_for_jobs() -> None:
    """Each patch is applied once, however many threads call this."""
    while _pending:
        try:
            patch = _pending.pop()
        except IndexError:
            return
        patch()
