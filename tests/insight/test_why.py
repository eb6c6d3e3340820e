"""The decision alone, for cases that are hard to catch in a running system."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from mainline_jobs.insight.job_facts import JobFacts
from mainline_jobs.insight.place_in_line import jobs_ahead
from mainline_jobs.insight.queues import QueueFacts
from mainline_jobs.insight.why import explain_job
from mainline_jobs.store.reading.backlog import Running
from mainline_jobs.store.reading.fleet import GroupRow, RouteRow, Settings
from mainline_jobs.store.reading.history import Record
from mainline_jobs.store.reading.jobs import JobRow
from mainline_jobs.store.reading.limits import RateUse
from mainline_jobs.store.reading.tenants import Competitor

NOW = datetime(2030, 1, 1, tzinfo=UTC)
SENT = NOW - timedelta(seconds=94)
JOB = JobRow(
    "id", "scan", "scans", "ready", None, 0, 1, 0, False, None, None, None, SENT, SENT, SENT, None, SENT, None
)
GROUP = GroupRow("w", "scans", "box", 1, 10, None, ["scan", "other"], SENT, 0.5, 0, False, "live")


def why(running=10, ahead=None, group=GROUP, **changes):
    queue = QueueFacts(
        Settings("scans", 10),
        [group],
        [Running("scans", "w", "scan", 94)] * running,
        records=[Record("scans", "scan", mean_duration=136)],
    )
    return explain_job(JobFacts(JOB, NOW, replace(queue, **changes), ahead or {}))


def test_the_estimate_counts_rounds_of_the_jobs_ahead():
    answer = why(ahead={"scan": 61})
    assert answer.starts_in == (136 - 94) + 6 * 136
    assert answer.text == (
        "ready for 94 s; all 10 threads of scans are held by scan; 61 jobs are ahead; "
        "expected to start in about 14 min"
    )


def test_there_is_no_estimate_without_history_or_with_stuck_threads():
    assert why(ahead={"other": 1}).starts_in is None
    assert why(group=replace(GROUP, stuck=2)).starts_in is None


def test_jobs_claimed_ahead_hold_no_thread():
    started, ahead = Running("scans", "w", "scan", 94), Running("scans", "w", "scan", 0.01, ahead=True)
    queue = QueueFacts(Settings("scans", 10), [GROUP], [started] * 10 + [ahead] * 15)
    assert "all 10 threads" in explain_job(JobFacts(JOB, NOW, queue)).text


def test_jobs_that_started_before_a_budget_was_lowered_keep_their_threads():
    assert "over its budget of 10, with 25 threads" in why(running=25).text


def test_a_free_thread_is_this_jobs_only_if_none_ahead_will_take_it():
    assert why(running=8, ahead={"scan": 1}).reason == "ready"
    assert why(running=8, ahead={"scan": 2}).reason == "budget_full"


@pytest.mark.parametrize(
    "route", [RouteRow("other", "scans", paused=True), RouteRow("other", "scans", rates=[RateUse(5, 60, 5)])]
)
def test_jobs_that_cannot_start_do_not_hold_up_those_behind(route):
    assert why(running=0, ahead={"other": 500}, routes={"other": route}).reason == "ready"


def test_a_fleet_limit_above_the_threads_is_not_to_blame():
    assert why(settings=Settings("scans", 10, fleet_limit=11)).reason == "budget_full"
    assert why(settings=Settings("scans", 10, fleet_limit=10)).reason == "fleet_limit"


def test_a_silent_worker_is_busy_if_its_threads_are_and_otherwise_missing():
    silent = replace(GROUP, health="silent", quiet=30)
    assert why(group=silent).reason == "budget_full"
    assert "has been heard from for 30 s" in why(running=1, group=silent).text


def test_a_worker_that_is_stopping_serves_nobody():
    assert why(group=replace(GROUP, stopping=True)).reason == "no_worker"


def test_the_fix_for_an_unknown_kind_names_it_as_one_word_and_spares_other_queues():
    job = replace(JOB, kind="scan; echo $HOME")
    answer = explain_job(JobFacts(job, NOW, QueueFacts(Settings("scans", 10), [GROUP])))
    assert "`mainline-jobs cancel --queue scans --kind 'scan; echo $HOME'`" in answer.fix


def test_the_strictest_of_several_deploys_rate_limits_is_the_one_named():
    route = RouteRow("scan", "scans", rates=[RateUse(9, 60, 9, 5), RateUse(2, 600, 2, 70)])
    answer = why(running=0, routes={"scan": route})
    assert "scan is limited to 2 starts in 10 min" in answer.text
    assert answer.fix == "Raise the rate_limit of scan."
    assert answer.starts_in == 70


def test_a_job_of_three_crashes_is_not_said_to_be_about_to_run():
    facts = JobFacts(replace(JOB, crashes=3), NOW, QueueFacts(Settings("scans", 10), [GROUP]))
    assert "waits only for a worker to declare it dead" in explain_job(facts).text


def test_among_very_many_tenants_each_earlier_one_is_ahead_once_for_each_turn():
    queue = QueueFacts(Settings("scans", 10), [GROUP])
    early = SENT - timedelta(hours=1)
    crowd = Competitor("scan", 0, None, 100_000, 5, 5, early)
    own = Competitor("scan", 0, "", 1, 3, 2, SENT - timedelta(seconds=1))
    assert jobs_ahead(queue, JOB, [crowd, own]) == {"scan": 300_002}


def test_kinds_share_thread_time_so_a_slow_one_has_fewer_jobs_ahead():
    records = [Record("scans", "scan", mean_duration=1), Record("scans", "other", mean_duration=10)]
    queue = QueueFacts(Settings("scans", 10), [GROUP], records=records)
    competitors = [
        Competitor("other", 0, None, 1, 10**6, 10**6, SENT),
        Competitor("scan", 0, "", 1, 50_001, 50_000, SENT),
    ]
    assert jobs_ahead(queue, JOB, competitors) == {"scan": 50_000, "other": pytest.approx(5000, rel=0.05)}


def test_a_kind_that_is_over_its_rate_has_no_jobs_ahead():
    routes = {"other": RouteRow("other", "scans", rates=[RateUse(5, 60, 5)])}
    competitors = [Competitor("other", -1, None, 1, 500, 500, SENT), Competitor("scan", 0, "", 1, 1, 0, SENT)]
    assert jobs_ahead(QueueFacts(Settings("scans", 10), [GROUP], routes=routes), JOB, competitors) == {}
