import uuid

import dramatiq
import pytest

from mainline_jobs.encoding import encode_message

pytestmark = pytest.mark.dramatiq


@pytest.mark.parametrize("with_options", [False, True])
def test_an_actors_message_is_the_one_that_dramatiq_would_make(routed, with_options):
    @routed()
    def greet(name, actor=None): ...

    given = {"args": ["é"], "kwargs": {"actor": [1e22]}}
    if with_options:
        given |= {"on_success": greet, "max_retries": 2, "actor": "of a middleware's own"}
    ours = greet.message_with_options(**given)
    theirs = dramatiq.Actor.message_with_options(greet, **given)
    assert abs(theirs.message_timestamp - ours.message_timestamp) < 60_000
    theirs = theirs.copy(message_id=ours.message_id, message_timestamp=ours.message_timestamp)
    assert ours == theirs
    assert encode_message(ours).encode() == theirs.encode()


def test_ids_are_distinct_uuids_that_start_with_the_time(routed):
    @routed()
    def noop(): ...

    messages = [noop.message() for _ in range(500)]
    messages += [noop.send(), noop.send_with_options(priority=1), noop.message_with_options(max_retries=0)]
    assert len({message.message_id[-12:] for message in messages}) == len(messages)
    for message in messages:
        id = uuid.UUID(message.message_id)
        assert (str(id), id.version, id.int >> 80) == (message.message_id, 7, message.message_timestamp)
