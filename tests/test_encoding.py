import json
from datetime import UTC, datetime
from decimal import Decimal

import dramatiq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mainline_jobs import MessageError, encoding
from mainline_jobs.model import MAX_BYTES, MAX_DEPTH
from tests.support import count_states, wait_for_state, wait_until

pytestmark = pytest.mark.dramatiq

AWKWARD = [
    {"z": 1, "a": 2, "m": {"y": 0, "b": 0}},
    [1e22, 1.0, -0.0, 5e-324, 2**80],
    "nul \0, separator \x1e, quotes '\"\\, %s, \\u0000 and 🚂",
    "half a pair: \ud800",
    [float("nan"), float("inf")],
    {"base64": "AAAA"},
]


def nested(levels):
    value = []
    for _ in range(levels - 1):
        value = [value]
    return value


def encode(*args):
    return encoding.encode_message(dramatiq.Message("work", "work", args, {}, {}), ["first", "second"])


@pytest.fixture
def use_encoder():
    before = dramatiq.get_encoder()
    yield dramatiq.set_encoder
    dramatiq.set_encoder(before)


def test_arguments_arrive_exactly_by_every_path_and_on_a_retry(broker, database, routed, start_worker):
    seen = []

    @routed(max_retries=1, min_backoff=1)
    def record(positional, *, named):
        seen.append(repr((positional, named)))
        raise ValueError

    for value in AWKWARD:
        record.send(value, named=value)
        record.send_with_options(args=(value,), kwargs={"named": value}, delay=1)
    broker.enqueue_many(record.message(value, named=value) for value in AWKWARD)
    start_worker()
    wait_until(lambda: count_states(database) == {"dead": 3 * len(AWKWARD)})
    assert sorted(seen) == sorted([repr((value, value)) for value in AWKWARD] * 6)


@settings(max_examples=40, deadline=None, database=None, suppress_health_check=["too_slow"])
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=8,
    )
)
def test_what_is_stored_is_strict_json_and_decodes_to_what_was_sent(value):
    text = encode(value)
    json.loads(text, parse_constant=pytest.fail)
    assert repr(encoding.decode(text)["args"]) == repr([value])


def test_a_message_at_both_limits_runs(routed, start_worker):
    measure = routed(actor_name="measure", store_results=True)(lambda text, deep: [len(text), deep])
    start_worker()
    message = measure.send("x" * (MAX_BYTES - 1000), [])
    assert message.get_result(block=True, timeout=60_000) == [MAX_BYTES - 1000, []]
    assert measure.send("", nested(MAX_DEPTH - 1)).get_result(block=True, timeout=30_000)[1] == nested(199)


@pytest.mark.parametrize("piece", ["x" * 16, "é" * 3], ids=["ascii", "larger once escaped"])
def test_a_message_past_16_mib_is_refused_with_the_argument_named(piece):
    with pytest.raises(MessageError, match=r"argument 2 \('second'\) takes it past 16 MiB"):
        encode("small", piece * 2**20)


def test_a_value_that_is_only_huge_once_encoded_is_refused():
    value = ["x"]
    for _ in range(60):
        value = [value, value]
    with pytest.raises(MessageError, match="past 16 MiB"):
        encode(value)


def test_a_message_past_200_levels_is_refused():
    encode(nested(MAX_DEPTH))
    circle = []
    circle.append(circle)
    for value in (nested(MAX_DEPTH + 1), circle):
        with pytest.raises(MessageError, match=r"argument 1 \('first'\) is nested more than 200 levels"):
            encode(value)


def test_pickle_carries_arguments_retries_pipelines_and_results(routed, start_worker, use_encoder):
    use_encoder(dramatiq.PickleEncoder())
    attempts = []

    @routed(store_results=True, min_backoff=1)
    def echo(value):
        attempts.append(value)
        if len(attempts) == 1:
            raise ValueError
        return value

    value = {(1, 2): {Decimal("1.10")}, "at": datetime.now(UTC), "raw": b"\0\xff"}
    start_worker()
    assert (echo.message(value) | echo.message()).run().get_result(block=True, timeout=30_000) == value
    assert attempts == [value] * 3


def test_an_encoder_may_edit_the_fields_that_it_is_given(database, routed, start_worker, use_encoder):
    class Reversing(dramatiq.JSONEncoder):
        def encode(self, data):
            data["args"] = data["args"][::-1]
            return super().encode(data)

        def decode(self, data):
            fields = super().decode(data)
            return fields | {"args": fields["args"][::-1]}

    use_encoder(Reversing())
    seen = []
    message = routed(actor_name="record")(lambda *args: seen.append(args)).send(1, 2)
    assert database.query("SELECT message -> 'args' FROM dramatiq.job") == [([2, 1],)]
    start_worker()
    wait_for_state(database, message, "done")
    assert seen == [message.args] == [(1, 2)]
