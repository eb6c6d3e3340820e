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


def test_ids_are_distinct_random_uuids(routed):
    @routed()
    def noop(): ...

    ids = {noop.message().message_id for _ in range(500)}
    assert len(ids) == 500
    assert all(str(uuid.UUID(id, version=4)) == id for id in ids)
