"""One tenant's own limit, in place of its queue's."""

import threading
from collections import Counter

import pytest

from mainline_jobs import RoutingError
from mainline_jobs.insight.jobs import find_job, why_job
from tests.store.claiming import HandGroup
from tests.support import wait_until


def tenants(rows):
    return Counter(row.tenant for row in rows)


@pytest.mark.parametrize(("default", "fair"), [(None, True), (None, False), (2, True), (2, False)])
def test_a_tenants_own_limit_holds_across_workers_above_or_below_the_default(broker, routed, default, fair):
    broker.registry.add_queue("work", budget=20, tenant_limit=default, fair=fair)
    work = routed(actor_name="work")(lambda: None)
    broker.control.set_tenant_limit("work", "small", 1)
    broker.control.set_tenant_limit("work", 7, 4)
    broker.enqueue_many(work.message_with_options(tenant=t) for t in ("small", 7, "usual") for _ in range(6))
    first, second = HandGroup(broker, "work"), HandGroup(broker, "work")
    assert tenants(first.claim(4) + second.claim(20)) == {"small": 1, "7": 4, "usual": default or 6}
    broker.control.set_tenant_limit("work", "small", None)
    assert tenants(first.claim(20)) == {"small": (default or 6) - 1}


def test_a_running_worker_follows_a_change_and_why_gives_the_tenants_own_limit(
    broker, database, routed, start_worker
):
    finish, running = threading.Event(), []
    broker.registry.add_queue("work", budget=5, tenant_limit=1)
    work = routed(actor_name="work")(lambda: running.append(1) or finish.wait(30))
    *_, last = [work.send_with_options(tenant="acme") for _ in range(5)]
    start_worker()
    wait_until(lambda: len(running) == 1)
    broker.control.set_tenant_limit("work", "acme", 3)
    wait_until(lambda: len(running) == 3)
    why = why_job(database, find_job(database, last))
    assert "tenant acme is at its limit of 3" in why.text
    assert "tenant-limit work acme" in why.fix
    finish.set()


def test_a_limit_that_makes_no_sense_is_refused(broker, routed):
    routed(actor_name="work")(lambda: None)
    for n in (0, -1, 1.5, True, "3", 2**31):
        with pytest.raises(RoutingError, match="whole number"):
            broker.control.set_tenant_limit("work", "acme", n)
    with pytest.raises(RoutingError, match="Did you mean 'work'"):
        broker.control.set_tenant_limit("wrok", "acme", 1)
