import pytest

from mainline_actors.release import release_status_poll, release_submit
from mainline_jobs import Snooze


@pytest.fixture
def states(mainline, database, app_store):
    """Release 1 and release 2, which has no notes, are in review."""
    app_store.review_seconds = 3600
    database.query("INSERT INTO mainline.releases (notes) VALUES ('Fixes'), ('')")
    release_submit(1)
    release_submit(2)
    return lambda: [state for (state,) in database.query("SELECT state FROM mainline.releases ORDER BY id")]


def test_following_a_release_snoozes_until_its_review_ends(states, app_store):
    with pytest.raises(Snooze):
        release_status_poll(1)
    app_store.review_seconds = 0
    release_status_poll(1)
    assert states() == ["approved", "in_review"]


def test_the_scheduled_poll_looks_at_every_release_and_never_snoozes(states, app_store):
    release_status_poll()
    assert states() == ["in_review", "in_review"]
    app_store.review_seconds = 0
    release_status_poll()
    assert states() == ["approved", "rejected"]


def test_a_release_is_submitted_once(states, app_store):
    app_store.submitted.clear()
    release_submit(1)
    assert app_store.submitted == {}
