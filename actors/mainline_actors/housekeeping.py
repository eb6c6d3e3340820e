"""Short, frequent jobs: the ones that starved behind the scan when all shared one pool."""

from datetime import timedelta

from mainline_actors.routing import actor
from mainline_actors.storage import files_folder, transaction

STALE_AFTER = timedelta(days=14)


@actor(every=timedelta(minutes=1), overlap=False, max_backoff=timedelta(minutes=1))
def stale_task_check() -> None:
    with transaction() as db:
        db.execute(
            "UPDATE mainline.tasks SET state = 'stale' WHERE state = 'open' AND touched_at < now() - %s",
            (STALE_AFTER,),
        )


@actor(every=timedelta(seconds=30), overlap=False, max_backoff=timedelta(minutes=1))
def trunk_import() -> None:
    """Record the new commits in trunk.log, which the build writes with `git log --format=oneline`."""
    log = files_folder() / "trunk.log"
    if not log.exists():
        return
    commits = [line.partition(" ") for line in log.read_text(encoding="utf-8").split("\n") if line]
    with transaction() as db:
        db.execute(
            """
            INSERT INTO mainline.commits SELECT * FROM unnest(%s::text[], %s::text[])
            ON CONFLICT DO NOTHING
            """,
            ([sha for sha, _, _ in commits], [subject for _, _, subject in commits]),
        )
