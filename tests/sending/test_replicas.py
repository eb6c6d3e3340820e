"""A SQLAlchemy session that takes its reads to a replica."""

import psycopg
import pytest
import sqlalchemy
import sqlalchemy.orm

from tests.support import count_states


@pytest.mark.parametrize(
    "is_write",
    [
        lambda session, clause: session._flushing,
        lambda session, clause: isinstance(clause, sqlalchemy.Insert),
    ],
    ids=["by_flushing", "by_statement"],
)
def test_a_send_joins_the_transaction_on_the_primary(broker, routed, database, url, is_write):
    work = routed(actor_name="work")(lambda: None)
    primary = sqlalchemy.create_engine("postgresql+psycopg://", creator=lambda: psycopg.connect(url))
    replica = sqlalchemy.create_engine("sqlite://")

    class Routing(sqlalchemy.orm.Session):
        def get_bind(self, mapper=None, clause=None):
            return primary if is_write(self, clause) else replica

    with Routing() as session, session.begin(), broker.using(session):
        work.send()
        assert session.connection().engine is replica
        assert count_states(database) == {}
    assert count_states(database) == {"ready": 1}
    primary.dispose()
