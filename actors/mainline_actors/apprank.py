"""App Store ranks: the nightly scan of every country, the trend that follows it, and upkeep."""

from datetime import UTC, date, datetime, timedelta

from psycopg2 import sql

from mainline_actors import appstore
from mainline_actors.routing import actor, broker
from mainline_actors.storage import Cursor, transaction
from mainline_jobs import current_job

DAILY_RANKS_KEPT = timedelta(days=90)
WEEKLY_RANKS_KEPT = timedelta(days=730)


@actor(cron="0 2 * * *", timezone="UTC")
def apprank_daily_scan() -> None:
    """Send a scan for each country, and the trend to run after them all."""
    job = current_job()
    day = (job.scheduled_at if job else datetime.now(UTC)).astimezone(UTC).date()  # Even if this runs late.
    scans = [apprank_scan_country.message(str(day), code) for code in appstore.call("GET", "/countries")]
    trend = apprank_daily_trend.message_with_options(args=(str(day),), after=scans)
    with transaction() as db, broker.using(db.connection):
        _create_partition(db, day)
        broker.enqueue_many([*scans, trend])


@actor
def apprank_scan_country(day: str, country: str) -> None:
    chart = appstore.call("GET", f"/charts/{day}/{country}")  # Slow, so before taking a connection.
    with transaction() as db:
        db.execute(
            """
            INSERT INTO mainline.ranks
            SELECT %s, %s, id, rank
            FROM unnest(%s::text[]) WITH ORDINALITY AS chart (id, rank) JOIN mainline.products USING (id)
            ON CONFLICT (day, country, product_id) DO UPDATE SET rank = excluded.rank
            """,
            (day, country, chart),
        )


@actor
def apprank_daily_trend(day: str) -> None:
    with transaction() as db:
        db.execute(
            """
            INSERT INTO mainline.trends
            SELECT ranks.day, ranks.product_id, count(*), avg(rank), before.average_rank - avg(rank)
            FROM mainline.ranks
            LEFT JOIN mainline.trends before
                ON (before.day, before.product_id) = (ranks.day - 1, ranks.product_id)
            WHERE ranks.day = %s
            GROUP BY ranks.day, ranks.product_id, before.average_rank
            ON CONFLICT (day, product_id) DO UPDATE SET (countries, average_rank, places_gained)
                = (excluded.countries, excluded.average_rank, excluded.places_gained)
            """,
            (day,),
        )


@actor(cron="0 4 * * *", timezone="UTC")
def apprank_thin_ranks() -> None:
    """Of old ranks, keep Monday's only."""
    with transaction() as db:
        db.execute(
            "DELETE FROM mainline.ranks WHERE day < now() - %s AND extract(isodow FROM day) <> 1",
            (DAILY_RANKS_KEPT,),
        )


@actor(cron="0 1 * * *", timezone="UTC")
def apprank_partition_upkeep() -> None:
    """Create next month's partition ahead of need, and drop the months that have expired."""
    today = datetime.now(UTC).date()
    with transaction() as db:
        _create_partition(db, _next_month(today))
        db.execute(
            """
            SELECT relname FROM pg_inherits JOIN pg_class ON pg_class.oid = inhrelid
            WHERE inhparent = 'mainline.ranks'::regclass AND relname < %s
            """,
            (_partition_name(today - WEEKLY_RANKS_KEPT),),
        )
        for (name,) in db.fetchall():
            db.execute(sql.SQL("DROP TABLE {}").format(sql.Identifier("mainline", name)))


def _create_partition(db: Cursor, day: date) -> None:
    create = sql.SQL("CREATE TABLE IF NOT EXISTS {} PARTITION OF mainline.ranks FOR VALUES FROM (%s) TO (%s)")
    table = sql.Identifier("mainline", _partition_name(day))
    db.execute(create.format(table), (day.replace(day=1), _next_month(day)))


def _partition_name(day: date) -> str:
    return f"ranks_{day:%Y_%m}"


def _next_month(day: date) -> date:
    return (day.replace(day=1) + timedelta(days=31)).replace(day=1)
