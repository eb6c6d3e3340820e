"""Provisioning profiles: getting them, renewing them, and noticing when one is missing."""

from datetime import timedelta

from mainline_actors import appstore
from mainline_actors.routing import actor
from mainline_actors.storage import transaction

RENEW_WITHIN = timedelta(days=30)


@actor(rate_limit=(60, timedelta(minutes=1)))
def signing_provision(product_id: str) -> None:
    """Get the product a profile, unless it has one that is far from expiry."""
    with transaction() as db:
        db.execute(
            """
            SELECT id FROM mainline.products LEFT JOIN mainline.profiles ON product_id = id
            WHERE id = %s AND (expires_at IS NULL OR expires_at < now() + %s)
            """,
            (product_id, RENEW_WITHIN),
        )
        needed = db.fetchone()
    if needed:
        _request_profile(product_id)


@actor(cron="30 * * * *", timezone="UTC", max_retries=5, overlap=False)
def profile_auto_refresh() -> None:
    """Renew the profiles that expire soon. Each is saved as it comes, so a retry takes up the rest."""
    with transaction() as db:
        db.execute("SELECT product_id FROM mainline.profiles WHERE expires_at < now() + %s", (RENEW_WITHIN,))
        expiring = db.fetchall()
    for (product_id,) in expiring:
        _request_profile(product_id)


@actor(every=timedelta(minutes=5), overlap=False, max_backoff=timedelta(minutes=5))
def signing_health_check() -> None:
    """List the products that cannot be signed now."""
    with transaction() as db:
        db.execute(
            """
            DELETE FROM mainline.signing_problems;
            INSERT INTO mainline.signing_problems
            SELECT id, CASE WHEN expires_at IS NULL THEN 'no profile' ELSE 'expired' END
            FROM mainline.products LEFT JOIN mainline.profiles ON product_id = id
            WHERE expires_at IS NULL OR expires_at < now()
            ON CONFLICT DO NOTHING
            """
        )


def _request_profile(product_id: str) -> None:
    profile = appstore.call("POST", "/profiles", {"product": product_id})
    with transaction() as db:
        db.execute(
            """
            INSERT INTO mainline.profiles VALUES (%s, %s, %s)
            ON CONFLICT (product_id) DO UPDATE SET serial = excluded.serial, expires_at = excluded.expires_at
            """,
            (product_id, profile["serial"], profile["expires_at"]),
        )
