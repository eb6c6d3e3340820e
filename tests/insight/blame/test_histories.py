"""What the pages and `status` say of particular histories."""

import re

import pytest

from mainline_jobs.insight.status import read_status
from tests.insight.blame.past import Past, shares

ZOOMS = (None, 900, 3600, 21_600, 86_400, 604_800)


def missed(database):
    return read_status(database).queues[0].missed


def test_a_busier_kind_that_delayed_nobody_is_not_blamed_at_any_zoom(past, database, read):
    past.enter(0, "w", 4, ["first", "short", "third"])
    for _ in range(4):
        past.job("first", 1, 1, 11)
    for n in range(5):
        past.job("short", 1.5, 11 + n / 100, 11.01 + n / 100)
    for _ in range(3):
        past.job("third", 15, 15, 50)

    for span in ZOOMS:
        assert "while its threads were held by first (100%). That starved short." in read(
            "/timeline", span=span
        )
    assert "short waited 9.5 s while its threads were held by first (100%)." in read("/")


@pytest.mark.parametrize("cause", ["was paused", "was at its rate limit"])
def test_a_kind_that_waits_beside_free_threads_is_not_starved(past, read, cause):
    past.enter(0, "w", 8, ["slow", "mail"])
    if cause == "was paused":
        past.pause(1, "kind", "mail")
        past.resume(21, "kind", "mail")
    else:
        past.limit_rate(0, "mail", 1, 20)
        past.job("mail", 0.5, 1, 1.1)
    past.job("slow", 0, 0, 40)
    past.job("mail", 2, 21, 21.1)

    for page in (read("/"), *(read("/timeline", span=span) for span in ZOOMS)):
        assert f"while mail {cause} (100%)" in page
        assert "starved" not in page
        assert "held by" not in page


def test_a_kind_that_was_starved_is_not_hidden_by_a_longer_pause(past, read):
    past.enter(0, "w", 1, ["scan", "mail", "cron"])
    past.pause(0, "kind", "mail")
    past.job("mail", 1)
    past.job("scan", 0, 0, 20, tenant="acme")
    past.job("cron", 1, 20, 21, tenant="globex")
    page = read("/timeline")
    assert "while mail was paused (100%)." in page
    assert "That starved cron." in page
    # Nor does the paused job's line, which is drawn apart.
    assert max(past.lane().waits) == pytest.approx(19)
    assert max(past.lane().paused_waits) > 590
    assert (
        "cron for tenant globex waited 19 s while "
        "its threads were held by scan for tenant acme (100%). starved" in page
    )


@pytest.mark.parametrize("how", ["cancel(%s::uuid[])", "discard(%s::uuid[])", "move(%s::uuid[], 'zoo')"])
def test_a_miss_stays_when_the_backlog_leaves_without_running(database, read, how):
    past = Past(database, ago=11)
    past.enter(0, "w", 1, ["scan", "mail"])
    past.job("scan", 0, 0, 11)
    ids = [past.job("mail", ready) for ready in (0, 1, 2, 1000)]
    past.change(11, f"SELECT dramatiq.{how}", ids)

    assert re.search(r"for 3 jobs, .* mail waited 11 s while its threads were held by scan", read("/"))
    for span in ZOOMS:
        assert "work missed its max_wait mail waited 11 s" in read("/timeline", span=span)
    # A queue does not answer for the time that a job spent in another.
    assert (
        database.query("SELECT 1 FROM dramatiq.job WHERE queue = 'zoo' AND ready_at < %s", [past.at(11)])
        == []
    )


@pytest.mark.parametrize("slow_ones_wait", [0, 30])
def test_the_legend_names_those_who_waited(past, read, slow_ones_wait):
    for n in range(14):
        past.job(f"slow_{n}", 40 - slow_ones_wait, 40, 100)
    past.job("short_a", 90, 100, 100.1)
    past.job("short_b", 91, 100, 100.1)
    legend = re.findall(r"(\w+) waited [\d.]+ s(?! while)", read("/timeline").replace("Jobs waited", ""))
    assert legend.index("short_a") + 1 == legend.index("short_b") == (15 if slow_ones_wait else 1)


def test_a_wait_from_before_the_record_began_is_not_blamed_on_what_ran(past, database):
    database.query("DELETE FROM dramatiq.circumstance")
    past.job("scan", 0, 0, 40)
    past.job("cron", 0, 40, 41)
    assert shares(missed(database).causes) == {"not_recorded": 1}
    assert missed(database).held_by == {"scan": 1}

    past.enter(30, "w", 1, ["scan", "cron"])
    assert missed(database).text.endswith(
        "while causes were not being recorded (75%), and its threads were held by scan (25%)"
    )


def test_a_wait_beside_free_threads_with_no_cause_on_record_says_so(past, database):
    past.enter(0, "w", 2, ["scan", "cron"])
    past.job("scan", 0, 0, 40)
    past.job("cron", 0, 40, 41)
    assert missed(database).text.endswith("while nothing on record held it back (100%)")


def test_a_paused_tenants_old_job_hides_nobody_during_or_after(past, database, read):
    past.enter(0, "w", 1, ["export"])
    for n in range(30):
        past.pause(n / 100, "tenant", f"paused-{n}")
        past.job("export", 1, tenant=f"paused-{n}")
    past.job("export", 100, 100, 130, tenant="hog")
    past.job("export", 101, 130, 131, tenant="served")
    running = past.job("export", 131, 131, 131, tenant="hog")
    database.query("UPDATE dramatiq.queue SET state = 'consumed', claim = 1 WHERE message_id = %s", [running])
    past.job("export", 500, tenant="waiting")
    past.summarise()

    [queue] = read_status(database).queues
    assert [(miss.tenant, miss.ongoing, miss.causes[0].reason) for miss in queue.misses[:3]] == [
        ("waiting", True, "threads"),
        ("served", False, "threads"),
        ("paused-0", True, "tenant_paused"),
    ]
    for page in (read("/"), *(read("/timeline", span=span) for span in ZOOMS)):
        held = "while its threads were held by export for tenant hog"
        assert f"export for tenant served waited 29 s {held}" in page
        assert re.search(rf"export for tenant waiting has waited \S+ \w+ {held}", page)
        assert re.search(r"while tenant paused-\d+ was paused \(100%\)", page)


@pytest.mark.parametrize("how", ["ran", "cancelled"])
def test_many_paused_tenants_whose_waits_end_together_hide_nobody(past, how):
    past.enter(0, "w", 1, ["scan", "export"])
    for n in range(30):
        past.pause(n / 100, "tenant", f"paused-{n}")
    past.job("scan", 80, 80, 100)
    times = (100.5, 100.6) if how == "ran" else ()
    ids = [past.job("export", 1, *times, tenant=f"paused-{n}") for n in range(30)]
    ids.append(past.job("export", 81, *times, tenant="victim"))
    if how == "cancelled":
        past.cancel(99.5, ids)
    past.change(99.9, "DELETE FROM dramatiq.paused")
    past.summarise()

    for span in ZOOMS:
        assert [blame.wait.tenant for blame in past.lane(span).starved] == ["victim"]


@pytest.mark.parametrize("period", ["0", "1 min"])
def test_a_named_limit_and_its_pause_are_named(past, database, period):
    past.enter(0, "w", 2, ["summarise", "cron"])
    past.change(0, "INSERT INTO dramatiq.rate_rule VALUES ('summarise', false, 1, %s, 'llm')", period)
    past.pause(10, "limit", "llm")
    past.resume(40, "limit", "llm")
    past.job("summarise", 10, 50, 51)
    assert missed(database).text.endswith(
        "while the limit llm was paused (75%), "
        "and threads were free, but summarise was under the shared limit llm (25%)"
    )
    assert past.lane().blames[0].wait.unchosen == pytest.approx(10)


@pytest.mark.parametrize("tidied", [False, True])
def test_a_pause_that_ran_out_explains_no_more_than_its_time(past, database, tidied):
    past.pause(0, "kind", "cron")
    past.change(1, "UPDATE dramatiq.paused SET until = %s", past.at(20))
    past.job("cron", 10, 50, 51)
    if tidied:
        past.resume(60, "kind", "cron")
    assert shares(missed(database).causes) == {"no_worker": 0.75, "kind_paused": 0.25}
    assert past.lane().blames[0].wait.unchosen == pytest.approx(30)


def test_a_tenants_own_limit_stands_in_for_the_queues(past, database):
    past.enter(0, "w", 8, ["export"])
    past.change(0, "UPDATE dramatiq.declared_queue SET tenant_limit = 1")
    past.change(0.5, "INSERT INTO dramatiq.tenant_limit VALUES ('work', 'acme', 2)")
    past.job("export", 1, 1, 50, tenant="acme")
    past.job("export", 20, 20, 50, tenant="acme")
    past.job("export", 10, 50, 51, tenant="acme")
    assert shares(missed(database).causes) == {"tenant_limit": 0.75, "unknown": 0.25}


def test_a_rate_that_a_few_costly_jobs_used_up_is_named(past, database):
    past.enter(0, "w", 8, ["mail"])
    past.limit_rate(0, "mail", 1000, 60)
    for started in (1, 1, 61):
        past.job("mail", 1, started, started + 1)
    database.query("UPDATE dramatiq.queue SET cost = 400")
    assert shares(missed(database).causes) == {"rate_limit": 1}


def test_zooming_into_the_start_of_a_wait_gives_the_same_answer(past):
    past.enter(0, "w", 1, ["scan", "cron"])
    past.pause(10, "queue", "work")
    past.resume(12, "queue", "work")
    past.job("scan", 5, 12, 40)
    past.job("cron", 10, 40, 41)
    past.summarise()

    for span, until in ((3600, None), (1, 11), (0.2, 10.3), (2, 25), (1, 40.5)):
        lane = past.lane(span, until)
        assert lane.missed
        assert lane.starved == [lane.blames[0]]
        assert shares(lane.blames[0].causes) == pytest.approx(
            {"threads scan": 28 / 30, "queue_paused": 2 / 30}, abs=1e-4
        )


def test_a_worker_that_died_and_was_never_rescued_serves_nobody(past, database):
    past.enter(0, "w", 2, ["cron"])
    database.query("UPDATE dramatiq.worker SET heartbeat_at = %s", [past.at(100)])
    past.job("cron", 200)
    assert missed(database).text.endswith("while no worker served the queue (100%)")


def test_the_record_is_pruned_with_the_history_and_stays_true(past, database):
    past.enter(0, "w", 1, ["cron"])
    for second in (10, 30, 100):
        past.pause(second, "queue", "work")
        past.resume(second + (300 if second == 100 else 5), "queue", "work")
    past.cancel(40, [past.job("cron", 20)])
    past.job("cron", 0, 400, 401)

    past.summarise()
    while database.query("SELECT dramatiq.prune('work', '400 s', 2)") == [(True,)]:
        pass
    assert database.query("SELECT count(*) FROM dramatiq.ended_wait") == [(0,)]
    assert database.query("SELECT count(*) FROM dramatiq.circumstance") == [(2,)]
    assert shares(missed(database).causes) == pytest.approx({"queue_paused": 0.75, "not_recorded": 0.25})
