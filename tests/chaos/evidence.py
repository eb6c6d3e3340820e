"""What the database and the workers say at the end, copied into the ledger for the audit."""

import time

from tests.chaos import settings
from tests.chaos.client import LEDGER_ID
from tests.chaos.fleet import SLOTS

# The schedules go on for ever, so their ticks count only up to the given time. No worker is left that knows
# the dropped kind, so its last tick may wait for good.
AUDITED = "(kind !~ '^tick_' OR scheduled_at < to_timestamp(%s) AND kind <> 'tick_dropped')"
# A rate limit counts claims. This notes the time that each gives its job, apart from the product's own count.
CLAIMS = """
CREATE TABLE claimed (id uuid, kind text, tenant text, command text, at float8, cost integer);
CREATE FUNCTION note_claim() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO public.claimed VALUES (
        NEW.message_id, NEW.kind, NEW.tenant, current_setting('application_name'),
        date_part('epoch', NEW.started_at), coalesce(NEW.cost, 1)
    );
    RETURN NULL;
END
$$;
CREATE TRIGGER note_claim AFTER UPDATE ON dramatiq.queue FOR EACH ROW
WHEN (
    NEW.kind IN ('rated', 'tenant_rated', 'disputed', 'cheap_call', 'costly_call')
    AND NEW.state = 'consumed' AND OLD.state = 'queued'
)
EXECUTE FUNCTION note_claim();
"""
CATALOG = {
    "routes": "SELECT kind, queue_name FROM dramatiq.route",
    "rates": "SELECT kind, json_agg(ARRAY[count, date_part('epoch', period)] ORDER BY period) "
    "FROM dramatiq.rate_rule GROUP BY kind",
    "periods": "SELECT kind, spec -> 'every' FROM dramatiq.schedule",
    "fleet_limits": "SELECT name, fleet_limit FROM dramatiq.declared_queue WHERE fleet_limit IS NOT NULL",
}


def collect(client, fleet, until):
    query, ledger = client.broker.database.query, client.ledger
    _read_gauges(client, fleet)
    _read_catalog(client)
    states = query(f"SELECT {LEDGER_ID}, state FROM dramatiq.job WHERE {AUDITED}", [until])
    errors = query(f"SELECT {LEDGER_ID}, error_type FROM dramatiq.job WHERE state = 'dead'")
    ledger.write("states", states=dict(states), errors=dict(errors))
    merged = "SELECT message_id::text, job::text FROM dramatiq.duplicate JOIN dramatiq.job ON id = job"
    ledger.write("merged", jobs=dict(query(f"{merged} WHERE kind = 'unique'")))
    for _, id, endings in client.crashed_out("kind = 'poison'"):
        ledger.write("crashed_out", id=id, endings=endings)
    ledger.write("rows", rows=dict(query("SELECT job::text, array_agg(step) FROM entry GROUP BY job")))
    bookings = query("SELECT job::text, array_agg(entry ORDER BY number) FROM booking GROUP BY job")
    parcels = query("SELECT child::text, job::text FROM dramatiq.called WHERE kind = 'parcel'")
    ledger.write("bookings", rows=dict(bookings), parcels=dict(parcels))
    for (claim,) in query("SELECT to_json(claimed) FROM claimed"):
        ledger.write("claim", **claim)
    # The database goes with the run, so keep what it knew about any job that is stuck.
    rows = query(
        "SELECT job::text FROM dramatiq.job WHERE stored_state IN ('queued', 'consumed') "
        "UNION ALL SELECT edge::text FROM dramatiq.dependency AS edge WHERE status <> 'met' "
        "UNION ALL SELECT step::text FROM dramatiq.step WHERE ending IS NULL "
        "UNION ALL SELECT signal::text FROM dramatiq.signal WHERE NOT taken"
    )
    (ledger.folder / "unfinished.txt").write_text("".join(f"{row}\n" for (row,) in rows))


def _read_gauges(client, fleet):
    for queue in ("clock", "calendar"):
        client.broker.control.pause(queue)
    deadline = time.monotonic() + 10
    for command in map(fleet.working, SLOTS):
        while True:
            active = {queue: command.metric("river_job_active", queue=queue) for queue in settings.KINDS}
            if not any(active.values()) or time.monotonic() > deadline:
                break
            time.sleep(0.2)
        client.ledger.write("gauges", worker=command.name, active=active)


def _read_catalog(client):
    """A worker of the old deploy that was killed counts until it is rescued."""
    deadline = time.monotonic() + settings.SILENT
    while True:
        catalog = {part: dict(client.broker.database.query(sql)) for part, sql in CATALOG.items()}
        if catalog == settings.catalog(settings.LAST_DEPLOY) or time.monotonic() > deadline:
            break
        time.sleep(0.2)
    client.ledger.write("catalog", catalog=catalog)
