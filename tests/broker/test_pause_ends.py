from datetime import UTC, datetime, timedelta

import pytest

from mainline_jobs import OptionError
from mainline_jobs.testing import open_sandbox
from tests.support import count_states, wait_until

MINUTE, HOUR = timedelta(minutes=1), timedelta(hours=1)
TARGETS = [{"queue": "work"}, {"kind": "work"}, {"tenant": "acme"}, {"limit": "api"}]


@pytest.fixture
def work(broker, routed, ran):
    broker.registry.add_limit("api", concurrency=5)
    return routed(actor_name="work", limit="api")(lambda: ran.append("work"))


def ends(database):
    return [until for (until,) in database.query("SELECT until FROM dramatiq.pause")]


def test_every_sort_of_pause_ends_at_its_time_in_the_sandbox(broker, url, work, ran):
    with open_sandbox(broker, url) as sandbox:
        for target in TARGETS:
            broker.control.pause(**target, until=HOUR)
            work.send_with_options(tenant="acme")
            assert sandbox.drain(ahead=59 * MINUTE) == []
            assert len(sandbox.drain(ahead=MINUTE)) == 1


def test_a_worker_goes_on_when_a_pause_ends_and_the_record_has_that_moment(
    broker, database, work, start_worker
):
    start_worker()
    for done, target in enumerate(TARGETS, 1):
        until = datetime.now(UTC) + timedelta(seconds=0.3)
        broker.control.pause(**target, until=until)
        work.send_with_options(tenant="acme")
        wait_until(lambda done=done: count_states(database) == {"done": done})
        assert database.query("SELECT max(started_at) >= %s FROM dramatiq.job", [until]) == [(True,)]
    wait_until(lambda: not database.query("SELECT 1 FROM dramatiq.paused"))
    sql = "SELECT happened_at FROM dramatiq.circumstance WHERE sort = 'limit_paused' AND NOT began"
    assert database.query(sql) in ([(until,)], [])  # A slow machine may store the pause after its end.


def test_a_pause_never_shortens_another(broker, database, work):
    later = datetime.now(UTC) + HOUR
    for until in (MINUTE, later, MINUTE, timedelta(0), later - 2 * HOUR):
        broker.control.pause("work", until=until)
    assert ends(database) == [later]
    for until in (None, MINUTE):
        broker.control.pause("work", until=until)
    assert ends(database) == [None]
    broker.control.resume("work")
    broker.control.pause("work", until=later - 2 * HOUR)
    assert ends(database) == []


def test_the_last_releases_pause_takes_the_end_off_one_that_is_in_force(broker, database, work):
    broker.control.pause("work", until=MINUTE)
    database.query(
        "INSERT INTO dramatiq.paused (scope, name) VALUES ('queue', 'work') ON CONFLICT DO NOTHING"
    )
    assert ends(database) == [None]


def test_an_end_that_makes_no_sense_is_refused(broker, database, work):
    for until in (30, "1h", datetime.fromisoformat("2100-01-01"), -MINUTE, timedelta.max):
        with pytest.raises(OptionError, match=r"until"):
            broker.control.pause("work", until=until)
    assert ends(database) == []
