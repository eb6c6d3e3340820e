"""Cost follows the work done. `python -m tests.store.plans` shows which aids to the planner these need."""

import pytest

from tests.store.plans.churn import churn
from tests.store.plans.meter import metered_server
from tests.store.plans.survey import survey
from tests.support import migrated_template


@pytest.fixture(scope="module")
def meter():
    with metered_server() as meter:
        yield meter


@pytest.fixture(scope="module")
def server_url(meter):
    return meter.url


@pytest.fixture(scope="module")
def template(server_url):
    with migrated_template(server_url) as options:
        yield options


def test_no_statement_costs_more_on_large_tables_however_its_plan_was_made(meter, url):
    complaints = "\n".join(survey(meter, url))
    assert not complaints, complaints


def test_a_job_costs_no_more_as_dead_rows_gather_behind_an_idle_transaction(meter, url):
    complaints = "\n".join(churn(meter, url))
    assert not complaints, complaints
