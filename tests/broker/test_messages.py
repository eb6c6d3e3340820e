import uuid

import dramatiq
import pytest

from mainline_jobs.broker.encoding import encode_message

pytestmark = pytest.mark.dramatiq


def test_an_actors_message_is_the_one_that_dramatiq_would_make(routed):
    @routed()
    def greet(name, actor=None): ...

    ours = greet.message("é", actor=[1e22])
    theirs = dramatiq.Actor.message(greet, "é", actor=[1e22])
    assert abs(theirs.message_timestamp - ours.message_timestamp) < 60_000
    theirs = theirs.copy(message_id=ours.message_id, message_timestamp=ours.message_timestamp)
    assert ours == theirs
    assert encode_message(ours).encode() == theirs.encode()


def test_ids_are_distinct_uuids_that_start_with_the_time(routed):
    @routed()
    def noop(): ...

    messages = [noop.message() for _ in range(500)]
    assert len({message.message_id[-12:] for message in messages}) == 500
    for message in messages:
        id = uuid.UUID(message.message_id)
        assert (str(id), id.version, id.int >> 80) == (message.message_id, 7, message.message_timestamp)
