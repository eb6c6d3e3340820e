"""The answer of `why` for a job that is debounced, or whose batch is filling. It makes no queries."""

from datetime import datetime

from mainline_jobs.insight.job_facts import Why
from mainline_jobs.insight.text import duration, moment
from mainline_jobs.store.reading.gathering import Gathering


def explain_merging(id: str, gathering: Gathering, now: datetime) -> Why:
    left, size = (gathering.due - now).total_seconds(), gathering.batch_size
    when = f"in {duration(left)}, at {moment(gathering.due)}"
    fix = f"To run it now: `mainline-jobs retry {id}`."
    if gathering.due_by is not None:
        if gathering.due >= gathering.due_by:
            text = f"it is debounced, and has been put off for as long as it may be; it runs {when}"
        else:
            text = (
                f"it is debounced, and runs {when}, unless another send of its key puts it off, "
                f"which can go on until {moment(gathering.due_by)}"
            )
        return Why("debounce", text, fix, starts_in=left)
    if size is not None and gathering.items >= size:
        return Why("batch", f"a full batch of {size:,} items has gathered, and a worker has yet to join them")
    has = f"its batch has {gathering.items:,} of {size:,} items"
    if left <= 0:
        return Why("batch", f"{has} and is due, and takes this send along when a worker claims it")
    return Why("batch", f"{has}, and runs when it is full or else {when}", fix, starts_in=left)
