import re

import pytest

from mainline_jobs.store import Database
from mainline_jobs.web.app import build
from tests.insight.blame.past import Past


@pytest.fixture
def past(database):
    return Past(database)


@pytest.fixture
def read(url):
    """A page's text."""
    client = build(Database(url), None, None, "river").test_client()

    def read(path, **query):
        response = client.get(path, query_string=query)
        assert response.status_code == 200
        return " ".join(re.sub(r"<(summary|svg).*?</\1>|<.*?>", "", response.text, flags=re.S).split())

    return read
