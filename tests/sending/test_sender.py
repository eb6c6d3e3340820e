import dramatiq
import pytest

from mainline_jobs import Broker, MessageError, OptionError, Registry, RoutingError, actor, current_job
from mainline_jobs.worker import Worker
from tests.support import QUICK, count_states, endings, job_row, state_of, wait_for_state, wait_until

pytestmark = pytest.mark.dramatiq


@pytest.fixture
def work(routed, ran):
    @routed()
    def work(n=0):
        ran.append((n, current_job().queue))

    return work


def message_of(kind, *args, **options):
    return dramatiq.Message("default", kind, args, {}, options)


def test_an_unmapped_kind_is_refused_wherever_it_is_named(broker, database, work):
    stray = dramatiq.actor(lambda *args: None, actor_name="stray", queue_name="work")
    group = dramatiq.group([work.message()])
    group.add_completion_callback(stray.message())
    for send in (
        stray.send,
        lambda: broker.enqueue(message_of("stray")),
        lambda: broker.enqueue_many([work.message(), stray.message()]),
        lambda: work.send_with_options(on_failure=stray),
        lambda: work.send_with_options(on_retry_exhausted="stray"),
        (work.message() | work.message() | stray.message()).run,
        group.run,
    ):
        with pytest.raises(RoutingError, match="'stray' has no queue"):
            send()
    assert count_states(database) == {}


def test_a_message_goes_to_its_kinds_route_whatever_queue_it_names(broker, database, work):
    sent = broker.enqueue(message_of("work"))
    assert sent.queue_name == job_row(database, sent)["queue"] == "work"


def test_a_pin_overrides_the_route_for_every_attempt(database, routed, start_worker, work):
    queues = []

    @routed("other", min_backoff=1, max_retries=1)
    def flaky():
        queues.append(current_job().queue)
        raise ValueError

    start_worker("work")
    wait_for_state(database, flaky.send_with_options(queue="work"), "dead")
    assert queues == ["work", "work"]


def test_a_pinned_kind_that_no_worker_knows_waits_for_one_that_does(
    url, broker, database, start_worker, work, ran
):
    start_worker()
    pinned = broker.enqueue(message_of("newer", "hello", queue="work"))
    wait_for_state(database, work.send(), "done")
    assert (state_of(database, pinned), endings(database, pinned)) == ("ready", [])

    newer = Broker(url, registry=Registry(), timings=QUICK)
    newer.registry.add_queue("work", budget=1)
    newer.registry.add_kind("newer", queue="work")
    actor(lambda word: ran.append(word), actor_name="newer", broker=newer)
    worker = Worker(newer)
    worker.start()
    try:
        wait_for_state(database, pinned, "done")
    finally:
        worker.stop()
    assert ran[1:] == ["hello"]


def test_an_id_is_never_doubled_while_it_waits_and_runs_again_once_finished(
    broker, database, start_worker, work, ran
):
    message = work.send()
    broker.enqueue(message)
    broker.enqueue_many([message, message])
    assert count_states(database) == {"ready": 1}
    start_worker()
    wait_for_state(database, message, "done")
    broker.enqueue(message)
    wait_until(lambda: len(ran) == 2)


def test_enqueue_many_takes_a_generator_across_queues_and_batches(
    broker, database, routed, start_worker, work, ran
):
    routed("other", actor_name="other")(lambda: None)
    messages = (work.message_with_options(args=(n,), queue="other" if n % 2 else None) for n in range(600))
    assert broker.enqueue_many(messages) == 600
    assert broker.enqueue_many([]) == 0
    start_worker()
    wait_until(lambda: count_states(database) == {"done": 600})
    assert sorted(ran) == [(n, "other" if n % 2 else "work") for n in range(600)]


@pytest.mark.parametrize("good", [3, 1000])
def test_enqueue_many_stores_all_or_none(broker, database, work, good):
    def messages(last):
        for n in range(good):
            yield work.message(n)
        assert count_states(database) == {}
        yield last()

    with pytest.raises(MessageError):
        broker.enqueue_many(messages(lambda: work.message({1})))
    with pytest.raises(ZeroDivisionError):
        broker.enqueue_many(messages(lambda: 1 / 0))
    with pytest.raises(OptionError, match=r"actor\.message"):
        broker.enqueue_many(messages(lambda: work))
    work.send()
    assert count_states(database) == {"ready": 1}


def test_flush_and_join_work_as_on_dramatiqs_brokers(broker, database, routed, start_worker, work):
    other = routed("other", actor_name="other")(lambda: None)
    work.send()
    kept = other.send()
    with pytest.raises(dramatiq.QueueJoinTimeout):
        broker.join("other", timeout=1)
    broker.flush("work")
    assert count_states(database) == {"ready": 1}
    start_worker()
    broker.join("other", timeout=30_000)
    assert state_of(database, kept) == "done"
    broker.flush_all()
    assert count_states(database) == {}


def test_the_longest_queue_name_works(database, routed, start_worker):
    longest = routed("q" * 46, actor_name="k" * 200)(lambda: None)
    start_worker()
    wait_for_state(database, longest.send(), "done")


@pytest.mark.parametrize("options", [{}, {"delay": 1000}, {"unique_key": "k"}, {"tenant": "acme"}], ids=str)
def test_a_send_leaves_notifying_to_a_sender_that_is_at_it(database, routed, options):
    """Transactions that notify commit one at a time."""
    work = routed(actor_name="work")(lambda: None)
    other = routed("other", actor_name="other")(lambda: None)
    with database.connect() as listener, database.connect() as notifier:
        listener.listen("dramatiq.work.enqueue", "dramatiq.other.enqueue")
        notifier.query("BEGIN; SELECT pg_advisory_xact_lock(hashtext('dramatiq.wake'), hashtext('work'))")
        work.send_with_options(**options)
        other.send_with_options(**options)
        assert listener.notifications(10) == {"dramatiq.other.enqueue"}
