import pytest
from store.jobs import write
from store.models import Line


def test_the_fixture_brings_the_test_database(mainline_sandbox):
    write.send("hello")
    mainline_sandbox.assert_sent(write, "hello")
    mainline_sandbox.drain()
    assert Line.objects.get().text == "hello"


def test_it_works_with_commits_too(mainline_sandbox, transactional_db):
    test_the_fixture_brings_the_test_database(mainline_sandbox)


def test_a_send_needs_the_database_as_a_query_does():
    with pytest.raises(RuntimeError, match="Database access not allowed"):
        write.send("hello")
