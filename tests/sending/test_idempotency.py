"""One job for a kind and an idempotency key, for as long as the job is kept."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from uuid import UUID, uuid4

import dramatiq
import psycopg
import pytest

from mainline_jobs import DatabaseError, NoSuchJob, OptionError, step
from mainline_jobs.store import workers
from mainline_jobs.testing import open_sandbox
from tests.support import wait_until


@pytest.fixture
def charge(routed, ran):
    @routed(store_results=True, max_retries=0)
    def charge(order: UUID | int):
        ran.append(order)
        if order == -1:
            raise ValueError("declined")
        return str(order)

    return charge


@pytest.fixture
def jobs(broker, url, charge):
    with open_sandbox(broker, url) as sandbox:
        yield sandbox


def send(actor, order, key="k", **options):
    return actor.send_with_options(args=[order], idempotency_key=key, **options)


def test_a_repeat_gets_the_first_job_in_any_state_until_that_is_removed(broker, jobs, charge, routed, ran):
    first = send(charge, order := uuid4(), 7, result_ttl=0)
    assert send(charge, 2, "7") == first == broker.find(charge, 7)
    jobs.drain()
    assert broker.enqueue(first) == send(charge, 3, 7) == broker.find("charge", "7") == first
    dead, cancelled = send(charge, -1, "dead"), send(charge, 4, "cancelled")
    broker.control.cancel(cancelled)
    jobs.drain(raise_errors=False)
    assert (send(charge, 5, "dead"), send(charge, 5, "cancelled")) == (dead, cancelled)
    jobs.drain()
    assert ran == [order, -1]

    other_kind = routed(actor_name="refund")(lambda order: None)
    assert send(other_kind, 6, 7).actor_name == "refund"
    broker.control.discard(dead)
    with broker.database.connect() as connection:
        workers.prune(connection, ["work"], timedelta(0), 100)
    for key in 7, "dead":
        with pytest.raises(NoSuchJob, match="idempotency key"):
            broker.find(charge, key)
        assert send(charge, 8, key).args == (8,) == broker.find(charge, key).args


def test_a_repeats_own_id_stands_for_the_job_in_bulk_awaited_and_from_a_pipeline(
    broker, jobs, charge, routed, ran
):
    messages = [charge.message_with_options(args=[n], idempotency_key=n % 2) for n in range(4)]
    broker.enqueue_many([*messages, messages[0]])
    charge.send_with_options(args=[9], after=[messages[3]], priority=-1)
    produce = routed(actor_name="produce")(lambda: 5)
    dramatiq.pipeline([produce.message(), charge.message_with_options(idempotency_key=0)]).run()

    async def together():
        sends = [charge.asend_with_options(args=[n], idempotency_key="a") for n in (6, 7)]
        return [*await asyncio.gather(*sends), await broker.afind(charge, "a")]

    assert len({message.message_id for message in asyncio.run(together())}) == 1
    jobs.drain()
    assert sorted(ran) == [0, 1, 6, 9]
    assert ran.index(9) > ran.index(1)
    assert messages[2].get_result() == "0"


@pytest.mark.parametrize("commits", [True, False])
def test_a_send_waits_only_for_a_transaction_with_its_own_key(broker, database, url, jobs, charge, commits):
    with psycopg.connect(url) as connection, ThreadPoolExecutor(1) as thread:
        with broker.using(connection):
            first = send(charge, 1)
            assert broker.find(charge, "k") == first == send(charge, 2)
        send(charge, 3, "another")
        second = thread.submit(send, charge, 4)
        wait_until(lambda: database.query("SELECT 1 FROM pg_locks WHERE NOT granted"))
        connection.commit() if commits else connection.rollback()
        assert second.result().args == broker.find(charge, "k").args == ((1,) if commits else (4,))
    assert len(jobs.sent()) == 2


def test_open_repeats_and_serializable_senders_hold_nobody_up(broker, url, jobs, charge, ran):
    send(charge, 1)
    options = "-c lock_timeout=1 -c default_transaction_isolation=serializable"
    with psycopg.connect(url, options=options) as one, psycopg.connect(url, options=options) as other:
        for key, connection in enumerate([one, other, one, other]):
            with broker.using(connection):
                send(charge, key + 2, key)
        one.commit()
        other.commit()
        for connection in one, other:
            with broker.using(connection):
                send(charge, 0)
        jobs.drain()
        other.rollback()
    assert sorted(ran) == [1, 2, 3, 4, 5]


def test_what_would_hand_over_another_job_is_refused(broker, jobs, charge, routed):
    send(charge, 1, tenant="a")
    with pytest.raises(DatabaseError, match="Put the tenant in the key"):
        send(charge, 2, tenant="b")
    with pytest.raises(OptionError, match="a job of its own"):
        send(charge, 2, unique_key=1)
    with pytest.raises(OptionError, match="non-empty"):
        send(charge, 2, "")
    message = charge.message_with_options(args=[1], idempotency_key=1)
    with pytest.raises(OptionError, match="each tick"):
        broker.schedules.set("daily", message, every=timedelta(days=1))
    routed(actor_name="caller")(lambda: step.call("charge", [message])).send()
    with pytest.raises(OptionError, match="somebody else's job"):
        jobs.drain("caller")


def test_a_copy_of_a_message_cannot_give_its_job_a_second_key(broker, jobs, charge, ran):
    first = send(charge, 1, "first")
    broker.control.discard(send(charge, 0, "freed"))
    for key in "new", "freed":
        with pytest.raises(DatabaseError, match="Make a new message"):
            broker.enqueue(first.copy(args=(2,), options={"idempotency_key": key}))
        send(charge, 3, key)
    jobs.drain()
    assert ran == [1, 3, 3]


def test_the_last_releases_workers_get_no_job_whose_follower_has_a_key(database, charge):
    for options in {}, {"idempotency_key": 1}:
        (charge.message(1) | charge.message() | charge.message_with_options(**options)).run()
    assert database.query("SELECT min_version FROM dramatiq.queue ORDER BY sent_at") == [(None,), (3,)]
