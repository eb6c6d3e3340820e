import pytest

from mainline_jobs.routing import Queue
from mainline_jobs.store import claims, schema
from tests.store.claiming import claim_now


@pytest.mark.parametrize("tenant", [None, "acme"])
def test_a_job_goes_only_to_a_worker_whose_schema_version_can_read_it(database, routed, monkeypatch, tenant):
    work = routed(actor_name="work")(lambda: None)
    newer, plain = (work.send_with_options(tenant=tenant).message_id for _ in range(2))
    database.query(
        "UPDATE dramatiq.queue SET min_version = %s WHERE message_id = %s", (schema.VERSION, newer)
    )

    def claimed():
        return [row.id for rows in claim_now(database, Queue("work", 2), ["work"], 2) for row in rows]

    trip = claims.trip
    with monkeypatch.context() as patch:
        patch.setattr(claims, "trip", lambda on, request: trip(on, request._replace(version=None)))
        assert claimed() == [plain]
    assert claimed() == [newer]
