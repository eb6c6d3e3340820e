"""Moving a batch's invalid items to a job of their own, so that they do not fail the valid ones."""

import hashlib
from collections.abc import Collection
from datetime import timedelta

from mainline_jobs import encoding
from mainline_jobs.execution.claim import Claim
from mainline_jobs.model import JobOptions, NewJob
from mainline_middleware import Snooze, safe_logger

logger = safe_logger("mainline_jobs.worker")


def set_aside(claim: Claim, positions: Collection[int]) -> Snooze:
    """Move the items at `positions`, which do not fit the actor's annotation, to a new job.

    Returns a Snooze, which must end this claim before the actor is called. Both jobs are then stored before
    either runs, so every run of the batch has the same items.
    """
    fields, row = claim.asdict(), claim.row
    items = fields["args"][0]
    invalid = [item for n, item in enumerate(items) if n in positions]
    others = [item for n, item in enumerate(items) if n not in positions]
    # The id depends only on the items, so splitting the batch again after a shutdown makes no second job.
    id = row.id[:24] + hashlib.sha256((row.id + encoding.encode(invalid)).encode()).hexdigest()[:12]
    message = encoding.encode(fields | {"args": [invalid], "message_id": id})
    key = fields["options"].get("concurrency_key")
    terms = JobOptions(tenant=row.tenant or None, concurrency_key=key, min_version=3)
    claim.followers += (NewJob(id, claim.queue, row.kind, row.priority, message, terms),)
    claim.row = row._replace(message=encoding.encode(fields | {"args": [others]}))
    logger.warning(
        "%s has %d items that do not fit its annotation. They are now job %s.", claim, len(invalid), id
    )
    return Snooze(timedelta(0))
