import random
from datetime import timedelta

import pytest

from mainline_jobs.insight import lists
from mainline_jobs.insight.lists import read_page
from mainline_jobs.store.filter import Filter
from mainline_jobs.store.reading import lists as reading
from mainline_jobs.store.reading.lists import Stretch, Total
from tests.support import wait_for_state


def fill(database, count):
    """Jobs with random ids, as a dramatiq-pg producer's are, sent seven at a time."""
    database.query(
        """
        INSERT INTO dramatiq.queue (message_id, queue_name, kind, state, sent_at, message)
        SELECT gen_random_uuid(), 'work', 'job', 'queued', now() - n / 7 * interval '1 s',
            ('{"args": ["n' || n || 'n"], "kwargs": {}, "options": {}}')::json
        FROM generate_series(1, %s) AS n
        """,
        [count],
    )
    return [
        id for (id,) in database.query("SELECT id::text FROM dramatiq.job ORDER BY sent_at DESC, job.id DESC")
    ]


@pytest.mark.parametrize("most_counted", [10**6, 10], ids=["few done", "many done"])
def test_paging_either_way_shows_every_job_once_while_they_change(database, monkeypatch, most_counted):
    monkeypatch.setattr(reading, "MOST_COUNTED", most_counted)
    ids, chance = fill(database, 500), random.Random(1)

    def turn(stretch):
        database.query(
            "UPDATE dramatiq.queue SET state = %s, mtime = least(sent_at + %s, now()) "
            "WHERE message_id::text = ANY (%s)",
            (
                chance.choice(["done", "done", "rejected"]),
                timedelta(seconds=chance.randrange(99)),
                chance.sample(ids, 150),
            ),
        )
        return read_page(database, Filter(), stretch, 50)

    pages = [turn(Stretch())]
    while pages[-1].older:
        pages.append(turn(Stretch(pages[-1].older)))
    assert [job.id for page in pages for job in page.jobs] == ids
    assert (pages[-1].total == Total(500, True)) == (most_counted > 500)

    pages = pages[-1:]
    while pages[0].newer:
        pages.insert(0, turn(Stretch(pages[0].newer, newer=True)))
    assert [job.id for page in pages for job in page.jobs] == ids


def test_a_search_finds_arguments_and_errors_as_they_are_typed(routed, start_worker, database):
    @routed(max_retries=0)
    def job(text, **more):
        if text == "fail":
            raise OSError("No space left on Device")

    texts = ["Müller", "ЖУК", "東京 🎉", 'a "b" c\\d', "100%_sure", "fail"]
    sent = {text: job.send(text, order=n).message_id for n, text in enumerate(texts)}
    sent["nan"] = job.send("beside a NaN é", value=float("nan")).message_id
    start_worker()
    wait_for_state(database, sent["fail"], "dead")

    def found(text):
        return [job.id for job in read_page(database, Filter(), Stretch(), 50, text).jobs]

    for text in texts:
        assert found(text) == found(text.swapcase()) == [sent[text]], text
    assert found("left on device") == found("OSError: no") == found("order=5") == [sent["fail"]]
    assert found("a nan É") == [sent["nan"]]
    assert found("actor_name") == found("1%sure") == []


@pytest.mark.parametrize("bound", [(reading, "MOST_SEARCHED", 8), (lists, "SEARCH_FOR", timedelta(0))])
def test_a_search_that_stops_short_says_where_and_goes_on_from_there(database, monkeypatch, bound):
    fill(database, 20)
    monkeypatch.setattr(*bound)
    pages = [read_page(database, Filter(), Stretch(), 50, "n20n")]
    while pages[-1].stopped_at:
        pages.append(read_page(database, Filter(), Stretch(pages[-1].stopped_at), 50, "n20n"))
    assert len(pages) > 1
    assert [job.arguments for page in pages for job in page.jobs] == ['"n20n"']
