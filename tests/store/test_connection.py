import pytest

ROUTINE = (
    "CREATE FUNCTION dramatiq.scaled(n integer) RETURNS integer LANGUAGE plpgsql AS 'BEGIN RETURN {}; END'"
)


@pytest.mark.parametrize("pooled", [False, True])
def test_a_call_follows_a_routine_that_an_upgrade_replaces_and_leaves_a_pooler_no_state(database, pooled):
    database.query(ROUTINE.format("2 * n"))
    with database.connect() as connection:
        if pooled:
            connection.session = None
        # PostgreSQL starts to reuse a plan after five calls.
        assert [connection.call("scaled", [n]) for n in range(8)] == [[(2 * n,)] for n in range(8)]
        database.query("DROP FUNCTION dramatiq.scaled; " + ROUTINE.format("3 * n"))
        assert connection.call("scaled", [5]) == [(15,)]
        prepared = connection.query("SELECT name FROM pg_prepared_statements")
    assert prepared == ([] if pooled else [("scaled",)])


def test_what_waits_for_the_next_send_is_called_once(database, ran):
    with database.connect() as connection:
        connection.after_next_send = lambda: ran.append("called")
        connection.begin_query("SELECT 1")
        assert ran == ["called"]
        assert connection.end_query() == connection.query("SELECT 1")
    assert ran == ["called"]
