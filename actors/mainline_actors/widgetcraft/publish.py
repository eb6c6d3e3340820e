"""Publishing a widget: a workflow across four queues, one at a time per widget.

widget_publish -> media_process_asset (each asset) -> release_submit -> release_status_poll -> widget_go_live

If a job dies, the rest stay blocked until it is retried. To give a publish up instead, cancel its
`widget_go_live` job. Later publishes then do not wait for it. Those that were already waiting go on once you
have discarded that job and retried their first one.
"""

from mainline_actors.media import media_process_asset
from mainline_actors.release import release_status_poll, release_submit
from mainline_actors.routing import actor, broker
from mainline_actors.storage import Cursor, transaction


def start_publish(db: Cursor, widget_id: int) -> int | None:
    """Send the whole workflow in the caller's transaction. Returns its release, if the widget exists."""
    # The lock lines up simultaneous requests, so that each sees the publishes before it.
    db.execute("SELECT id FROM mainline.widgets WHERE id = %s FOR NO KEY UPDATE", (widget_id,))
    if db.fetchone() is None:
        return None
    db.execute(
        """
        SELECT id FROM mainline.publishes JOIN dramatiq.job ON id = last_step
        WHERE widget_id = %s AND state NOT IN ('done', 'cancelled')
        """,
        (widget_id,),
    )
    # A concurrency_key would line up single steps. Waiting for the last step lines up whole workflows.
    previous = [last_step for (last_step,) in db.fetchall()]
    db.execute("SELECT id FROM mainline.assets WHERE widget_id = %s", (widget_id,))
    asset_ids = [asset_id for (asset_id,) in db.fetchall()]
    db.execute("INSERT INTO mainline.releases DEFAULT VALUES RETURNING id")
    [(release_id,)] = db.fetchall()

    begin = widget_publish.message_with_options(args=(release_id,), after=previous)
    assets = [media_process_asset.message_with_options(args=(each,), after=[begin]) for each in asset_ids]
    submit = release_submit.message_with_options(args=(release_id,), after=[begin, *assets])
    review = release_status_poll.message_with_options(args=(release_id,), after=[submit])
    go_live = widget_go_live.message_with_options(args=(release_id,), after=[review])
    with broker.using(db.connection):
        broker.enqueue_many([begin, *assets, submit, review, go_live])
    db.execute(
        "INSERT INTO mainline.publishes VALUES (%s, %s, %s)", (release_id, widget_id, go_live.message_id)
    )
    return int(release_id)


@actor
def widget_publish(release_id: int) -> None:
    """Write the release's notes from the widget as it is now that its turn has come."""
    with transaction() as db:
        db.execute(
            """
            WITH publish AS (
                UPDATE mainline.publishes SET started_at = now() WHERE release_id = %s AND started_at IS NULL
                RETURNING release_id, widget_id
            )
            UPDATE mainline.releases SET notes = widgets.name
            FROM publish JOIN mainline.widgets ON widgets.id = widget_id WHERE releases.id = release_id
            """,
            (release_id,),
        )


@actor
def widget_go_live(release_id: int) -> None:
    """End the publish, and make its release the widget's live one if the review approved it."""
    with transaction() as db:
        db.execute(
            """
            WITH publish AS (
                UPDATE mainline.publishes SET finished_at = now()
                WHERE release_id = %s AND finished_at IS NULL RETURNING release_id, widget_id
            )
            UPDATE mainline.widgets SET live_release_id = release_id
            FROM publish JOIN mainline.releases ON releases.id = release_id
            WHERE widgets.id = widget_id AND state = 'approved'
            """,
            (release_id,),
        )
