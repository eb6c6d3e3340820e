"""The database's disk fills up, or its clock is set back."""

import errno
import os
import sys
import threading
import time

import pytest

from mainline_jobs import DatabaseUnavailable, step
from mainline_jobs.local import temporary_postgres
from mainline_jobs.store import Database, migrate
from mainline_jobs.store.databases import scratch_database_on
from tests.faults.machine import Machine
from tests.support import count_states, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The preloaded library is written for Linux.")


@pytest.fixture(scope="module")
def machine():
    with temporary_postgres() as server:
        yield Machine(server)


@pytest.fixture
def url(machine):
    with scratch_database_on(machine.server.url) as url:
        with Database(url) as database:
            migrate(database)
        yield url
        machine.free_disk()
        machine.offset_clock(0)


# PostgreSQL has a code for the first. It reports the second as an internal error.
@pytest.mark.parametrize("error", [errno.ENOSPC, errno.EDQUOT], ids=errno.errorcode.get)
def test_a_full_disk_is_an_outage_that_loses_nothing(machine, routed, start_worker, database, ran, error):
    # Too large for any page that has room, unlike the record of a dead job.
    large = os.urandom(20_000).hex()
    finish = threading.Event()

    def finish_with_large(name):
        ran.append(name)
        finish.wait(30)
        return large

    returns = routed(budget=4, actor_name="returns", store_results=True)(finish_with_large)
    pipes = routed(actor_name="pipes")(finish_with_large)
    follows = routed(actor_name="follows")(lambda text: ran.append(f"follows {text == large}"))

    @routed(store_results=True)
    def steps():
        return step.run("large", finish_with_large, "step") == large

    @routed(max_retries=0)
    def earlier():
        raise ValueError

    start_worker()
    earlier.send()  # So that each table and index for a dead job has a page.
    wait_until(lambda: count_states(database) == {"dead": 1})
    returned, stepped = returns.send("returns"), steps.send()
    (pipes.message("pipes") | follows.message()).run()
    wait_until(lambda: len(ran) == 3)

    machine.fill_disk(error)
    logged = machine.server.log.stat().st_size
    finish.set()
    with pytest.raises(DatabaseUnavailable, match=os.strerror(error)):
        returns.send(large)

    def tries_alone():
        lines = machine.server.log.read_bytes()[logged:].decode().splitlines()
        return sum("end_alone" in line and returned.message_id in line for line in lines)

    # More than it takes to give up on an outcome that is at fault.
    wait_until(lambda: tries_alone() > 6 or count_states(database)["dead"] > 1)
    assert count_states(database) == {"dead": 1, "running": 3}

    machine.free_disk()
    wait_until(lambda: count_states(database) == {"dead": 1, "done": 4}, what=lambda: count_states(database))
    assert (returned.get_result(), stepped.get_result()) == (large, True)
    assert sorted(ran) == ["follows True", "pipes", "returns", "step"]
    assert database.query("SELECT kind FROM dramatiq.history WHERE ending <> 'done'") == [("earlier",)]


@pytest.mark.parametrize("limit", ["fleet_limit", "tenant_limit"])
def test_a_limit_holds_when_the_clock_is_set_back(machine, broker, routed, start_worker, database, limit):
    broker.registry.add_queue("work", budget=2, **{limit: 2})
    running, at_once = set(), []

    @routed()
    def work(number):
        running.add(number)
        at_once.append(len(running))
        time.sleep(0.03 + number % 3 * 0.02)
        # Again and again, since it matters which worker is the next to claim.
        if number % 5 == 4 and number < 45:
            machine.offset_clock(-2 * (number + 1) // 5)
        running.remove(number)

    for _ in range(3):
        start_worker()
    broker.enqueue_many(work.message_with_options(args=[number], tenant="one") for number in range(50))
    wait_until(lambda: count_states(database) == {"done": 50}, what=lambda: count_states(database))
    assert (len(at_once), max(at_once)) == (50, 2)
    [(now,)] = database.query("SELECT date_part('epoch', now())")
    assert now < time.time() - 17
