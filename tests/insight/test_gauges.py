import prometheus_client

from mainline_jobs.insight import gauges
from mainline_jobs.store import Database


def samples(name):
    families = prometheus_client.REGISTRY.collect()
    return [sample.value for family in families for sample in family.samples if sample.name == name]


def test_the_gauges_leave_the_registry_with_their_block(database):
    for _ in range(2):
        with gauges.registered(gauges.read_within(database, 30), "river"):
            assert samples("river_database_up") == [1]
    assert samples("river_database_up") == []


def test_a_database_that_cannot_be_read_is_a_zero_and_not_a_failed_scrape(empty_url):
    with Database(empty_url) as database, gauges.registered(gauges.read_within(database, 30), "acme.jobs"):
        assert (samples("acme_jobs_database_up"), samples("acme_jobs_queue_workers")) == ([0], [])
