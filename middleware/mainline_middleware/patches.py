"""The changes to the standard library that running jobs needs. A process that only sends gets none."""

from .layers.log import job_fields
from .logs import label_records
from .program_tracking import follow_programs

_pending = [lambda: label_records(job_fields), follow_programs]


def patch_for_jobs() -> None:
    """Each patch is applied once, however many threads call this."""
    while _pending:
        try:
            patch = _pending.pop()
        except IndexError:
            return
        patch()
