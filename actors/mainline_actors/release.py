"""Releases: submitting one to the App Store, and following its review."""

from datetime import timedelta
from typing import Any

from mainline_actors import appstore
from mainline_actors.routing import actor
from mainline_actors.storage import transaction
from mainline_jobs import Snooze


@actor
def release_submit(release_id: int) -> None:
    with transaction() as db:
        db.execute("SELECT notes FROM mainline.releases WHERE id = %s AND state = 'draft'", (release_id,))
        draft = db.fetchone()
    if draft:
        (notes,) = draft
        # A PUT under our own id, so that a job that runs twice submits once.
        _record(release_id, appstore.call("PUT", f"/releases/{release_id}", {"notes": notes}))


@actor(every=timedelta(minutes=1))
def release_status_poll(release_id: int | None = None) -> None:
    """Follow one release until its review ends; or, as scheduled, look once at all that are in review."""
    with transaction() as db:
        db.execute(
            "SELECT id FROM mainline.releases WHERE state = 'in_review' AND id = coalesce(%s, id)",
            (release_id,),
        )
        in_review = db.fetchall()
    for (each,) in in_review:
        review = appstore.call("GET", f"/releases/{each}")
        _record(each, review)
        if each == release_id and review["state"] == "in_review":
            # A review takes days: waiting for it should hold no thread and use no attempt.
            raise Snooze(timedelta(seconds=review["retry_after"]))


def _record(release_id: int, review: dict[str, Any]) -> None:
    with transaction() as db:
        db.execute(
            # A slower poll's older answer must not undo the review's result.
            "UPDATE mainline.releases SET state = %s WHERE id = %s AND state IN ('draft', 'in_review')",
            (review["state"], release_id),
        )
