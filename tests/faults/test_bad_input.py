import json
import uuid

import dramatiq
import pytest
from dramatiq.results import ResultFailure

from mainline_jobs import Broker, MessageError, Registry, RoutingError, actor
from mainline_jobs.store import Database, migrate
from mainline_jobs.store.databases import scratch_database_on
from tests.support import App, endings, state_of, wait_for_state, wait_until

APP = r"""
registry.add_queue("work", budget=4)
for kind in ("show", "garble", "repeat"):
    registry.add_kind(kind, queue="work")

@actor(store_results=True)
def show(value):
    return ascii(value)

class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError

@actor(max_retries=1, min_backoff=1)
def garble(n):
    raise [ValueError("a\0b"), ValueError("a\ud800b"), ValueError("é" * 100_000), Unprintable()][n]

@actor(store_results=True, max_retries=0)
def repeat(times):
    return "x" * times
"""


@pytest.fixture(scope="module", params=[[], ["--gevent"]], ids=["threads", "gevent"])
def app(request, server_url, tmp_path_factory):
    """One worker for all of these tests: no bad input may spoil it for the next."""
    with scratch_database_on(server_url) as url:
        with Database(url) as database:
            migrate(database)
        app = App(tmp_path_factory.mktemp("app"), url)
        try:
            app.write(APP).worker(*request.param)
            yield app
        finally:
            app.close()


def new_broker(url):
    broker = Broker(url, registry=Registry())
    broker.registry.add_queue("work", budget=4)
    for kind in ("show", "garble", "repeat"):
        broker.registry.add_kind(kind, queue="work")
    return broker


@pytest.fixture
def broker(app, monkeypatch):
    broker = new_broker(app.env["DATABASE_URL"])
    monkeypatch.setattr(dramatiq.broker, "global_broker", broker)
    yield broker
    broker.close()


@pytest.fixture
def show():
    """An actor whose broker has no database, so a refusal cannot have come from one."""
    return actor(lambda value, *, width=0: None, actor_name="show", broker=new_broker(""))


def message(kind, *args, **options):
    return dramatiq.Message("work", kind, args, {}, options)


def result(message):
    return message.get_result(block=True, timeout=30_000)


@pytest.mark.parametrize("value", [float("nan"), "a\0b"], ids=["nan", "nul"])
def test_nan_and_nul_arrive_exactly(broker, value):
    assert result(broker.enqueue(message("show", [value]))) == ascii([value])


def test_an_argument_that_cannot_be_encoded_is_refused_by_name(show):
    with pytest.raises(MessageError, match=r"argument 1 \('value'\) cannot be encoded.*set"):
        show.send([{1}])
    with pytest.raises(MessageError, match="argument 'width' cannot be encoded"):
        show.send(1, width=b"")


def test_arguments_that_do_not_fit_the_signature_are_refused_by_name(show):
    with pytest.raises(MessageError, match="missing a required argument: 'value'"):
        show.send()
    with pytest.raises(MessageError, match=r"'widht'.*Did you mean 'width'"):
        show.send(1, widht=2)
    with pytest.raises(MessageError, match=r"too many positional arguments\. It takes \(value, width\)"):
        show.send(1, 2)


def test_error_text_that_the_database_cannot_store_is_recorded_and_retried(app, broker):
    expected = [r"a\x00b", r"a\ud800b", "ééé", "(its __str__ failed)"]
    for sent, text in [(broker.enqueue(message("garble", n % 4)), expected[n % 4]) for n in range(20)]:
        wait_for_state(app.database, sent, "dead")
        history = app.database.query(
            "SELECT ending, error, traceback FROM dramatiq.history WHERE id = %s ORDER BY attempt",
            [sent.message_id],
        )
        assert [ending for ending, _, _ in history] == ["retry", "dead"]
        for _, error, traceback in history:
            assert error.startswith(text)
            assert len((error + traceback).encode()) <= 16_000


def test_a_20_kb_result_is_stored(broker):
    assert result(broker.enqueue(message("repeat", 20_000))) == "x" * 20_000


def test_a_failed_jobs_get_result_raises(broker):
    with pytest.raises(ResultFailure) as failure:
        result(broker.enqueue(message("repeat", "twice")))
    assert failure.value.orig_exc_type == "TypeError"


def test_a_row_that_cannot_be_decoded_is_dead_and_its_batch_goes_on(app, broker):
    good = message("show", 1)
    fields = good.asdict()
    texts = ["[]", "{}", json.dumps(fields | {"args": "text"}), '{"base64":"/w=="}', good.encode().decode()]
    ids = [*(str(uuid.uuid4()) for _ in texts[1:]), good.message_id]
    app.database.query(
        """
        INSERT INTO dramatiq.queue (message_id, queue_name, state, kind, message)
        SELECT id, 'work', 'queued', 'show', text::json FROM unnest(%s::uuid[], %s) AS job (id, text)
        """,
        (ids, texts),
    )
    assert result(good) == "1"
    for id in ids[:-1]:
        wait_for_state(app.database, id, "dead")
        assert endings(app.database, id) == [("dead", "DecodeError")]


def test_a_kind_that_the_worker_does_not_know_waits_visibly_and_blocks_nobody(app, broker):
    unknown = [message("newer", queue="work", priority=-1) for _ in range(50)]
    broker.enqueue_many(unknown)
    assert result(broker.enqueue(message("show", 1))) == "1"
    assert (state_of(app.database, unknown[0]), endings(app.database, unknown[0])) == ("ready", [])
    wait_until(lambda: app.processes[0].metric("river_queue_depth", queue="work", state="ready") == 50)


def test_a_queue_that_nobody_declared_is_refused(show):
    with pytest.raises(RoutingError, match=r"queue 'wrok' is not declared\. Did you mean 'work'"):
        show.send_with_options(args=(1,), queue="wrok")
    show.broker.registry.add_kind("lost", queue="nowhere")
    with pytest.raises(RoutingError, match="queue 'nowhere' is not declared"):
        show.broker.enqueue(message("lost"))
