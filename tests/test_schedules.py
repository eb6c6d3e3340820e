import os
import random
import subprocess
import sys
import tomllib
from collections import Counter
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import dramatiq
import pytest

from mainline_jobs import Broker, OptionError, Registry, actor
from mainline_jobs.schedules import Schedule, schedule_of

SECOND, MINUTE, HOUR, DAY = (timedelta(**{unit: 1}) for unit in ("seconds", "minutes", "hours", "days"))
NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)
# Among them, clocks that change at midnight, by half an hour, by two hours, and south of the equator.
ZONES = [
    "Europe/Berlin",
    "Europe/London",
    "America/New_York",
    "America/Santiago",
    "America/Havana",
    "America/St_Johns",
    "Africa/Cairo",
    "Australia/Lord_Howe",
    "Pacific/Chatham",
    "Antarctica/Troll",
]


def ticks(schedule, start, end):
    found = []
    while (start := schedule.after(start)) <= end:
        found.append(start)
    return found


def clock_changes(zone, year):
    days = [datetime(year, 1, 1, tzinfo=UTC) + n * DAY for n in range(365)]
    offsets = [day.astimezone(ZoneInfo(zone)).utcoffset() for day in days]
    return [
        day for day, offset, following in zip(days, offsets, offsets[1:], strict=False) if offset != following
    ]


@pytest.mark.parametrize(
    ("day", "expected"),
    [
        (date(2025, 3, 30), "2025-03-30T03:00:00+02:00"),  # 02:30 never comes.
        (date(2025, 10, 26), "2025-10-26T02:30:00+02:00"),  # 02:30 comes twice.
    ],
)
def test_a_daily_job_runs_once_on_both_daylight_saving_days(day, expected):
    berlin = ZoneInfo("Europe/Berlin")
    midnight = datetime(day.year, day.month, day.day, tzinfo=berlin).astimezone(UTC)
    found = ticks(Schedule("30 2 * * *", "Europe/Berlin"), midnight, midnight + DAY)
    assert [tick.astimezone(berlin).isoformat() for tick in found] == [expected]


@pytest.mark.parametrize("zone", ZONES)
def test_any_daily_time_ticks_once_a_day_across_a_clock_change_wherever_the_search_starts(zone):
    chance = random.Random(zone)
    changes = clock_changes(zone, 2024)
    assert len(changes) == 2
    for change in changes:
        for _ in range(40):
            hour, minute = chance.choice([0, 1, 2, 3, 23]), chance.choice([0, chance.randrange(60)])
            schedule = Schedule(f"{minute} {hour} * * *", zone)
            found = ticks(schedule, change - 2 * DAY, change + 3 * DAY)
            local = [tick.astimezone(ZoneInfo(zone)) for tick in found]
            assert set(Counter(tick.date() for tick in local).values()) == {1}, schedule
            assert (local[-1].date() - local[0].date()).days == len(local) - 1, schedule
            assert sum((tick.hour, tick.minute) != (hour, minute) for tick in local) <= 1, schedule

            now = chance.choice(found[1:-1]) + chance.uniform(-3, 3) * HOUR
            due = schedule.due(found[0], now, watched_since=now)
            assert due.ticks == [max(tick for tick in found if tick <= now)], (schedule, now)
            assert due.following == min(tick for tick in found if tick > now), (schedule, now)


@pytest.mark.parametrize("zone", ZONES)
def test_a_frequent_job_keeps_its_pace_across_a_clock_change(zone):
    for change in clock_changes(zone, 2024):
        found = ticks(Schedule("*/15 * * * *", zone), change, change + DAY)
        assert found == [change + n * 15 * MINUTE for n in range(1, 97)]


def test_every_worker_finds_the_same_ticks_of_an_interval():
    schedule = Schedule(every=0.3)
    assert {schedule.after(NOON + n * timedelta(milliseconds=1)) for n in range(300)} == {NOON + 0.3 * SECOND}


@pytest.mark.parametrize(("catch_up", "hours"), [("latest", [3]), ("all", [0, 1, 2, 3]), ("none", [])])
def test_catch_up_chooses_the_ticks_that_run_after_downtime(catch_up, hours):
    now = NOON + 3.5 * HOUR
    due = Schedule("0 * * * *", catch_up=catch_up).due(NOON, now, watched_since=now)
    assert due.ticks == [NOON + n * HOUR for n in hours]
    assert due.following == NOON + 4 * HOUR
    assert due.passed_over == (catch_up != "all")


def test_catch_up_none_still_runs_a_tick_that_a_live_worker_is_late_for():
    due = Schedule("0 * * * *", catch_up="none").due(NOON, NOON + MINUTE, watched_since=NOON - HOUR)
    assert (due.ticks, due.passed_over) == ([NOON], False)


def test_catch_up_all_works_through_a_long_downtime_in_batches_with_no_gap():
    schedule, now = Schedule(every=1, catch_up="all"), NOON + 1200 * SECOND
    batches, following = [], NOON
    while following <= now:
        due = schedule.due(following, now, now)
        batches.append(due.ticks)
        following = due.following
    assert len(batches) > 1
    assert [tick for batch in batches for tick in batch] == [NOON + n * SECOND for n in range(1201)]


def test_the_latest_tick_is_found_without_walking_through_years_of_them():
    now = NOON + 3650 * DAY
    assert Schedule(every=0.1).due(NOON, now, now).ticks == [now]


def test_a_timezone_may_be_given_as_an_object():
    schedule = schedule_of("actor 'report'", {"cron": "0  2 * * *", "timezone": ZoneInfo("Asia/Tokyo")})
    assert schedule == Schedule("0 2 * * *", "Asia/Tokyo")


@pytest.mark.dramatiq
@pytest.mark.parametrize("decorator", [actor, dramatiq.actor], ids=["ours", "dramatiq"])
@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"corn": "0 2 * * *"}, "no actor option 'corn'. Did you mean 'cron'"),
        ({"cron": "0 2 * * *", "time_zone": "UTC"}, "Did you mean 'timezone'"),
        ({"every": HOUR, "catchup": "all"}, "Did you mean 'catch_up'"),
        ({"cron": "0 2 * *"}, "wrong number of fields. Give minute, hour"),
        ({"cron": "0 0 2 * * *"}, "for seconds, use every="),
        ({"cron": "0 25 * * *"}, "bad hour"),
        ({"cron": "0 0 30 2 *"}, "bad day-of-month"),
        ({"cron": "0 2 * * *", "timezone": "Europe/Berln"}, "Did you mean 'Europe/Berlin'"),
        ({"cron": "0 2 * * *", "timezone": ""}, "Give an IANA name"),
        ({"cron": "0 2 * * *", "every": HOUR}, "both cron and every"),
        ({"every": HOUR, "timezone": "UTC"}, "timezone only applies to cron"),
        ({"every": 5}, "every is a timedelta"),
        ({"every": timedelta(0)}, "from 0.1 s"),
        ({"every": timedelta.max}, "to 100 years"),
        ({"every": HOUR, "catch_up": "lastest"}, "Did you mean 'latest'"),
        ({"every": HOUR, "catch_up": False}, "catch_up is 'latest', 'all' or 'none'"),
        ({"catch_up": "all"}, "only applies to a schedule"),
    ],
)
def test_a_bad_schedule_is_refused_at_import_with_its_fix(decorator, options, fix):
    broker = Broker(registry=Registry())
    broker.registry.add_kind("report", queue="cron")
    with pytest.raises(OptionError, match=fix):
        decorator(lambda: None, actor_name="report", queue_name="cron", broker=broker, **options)
    assert not broker.actors


def test_a_scheduled_actor_must_run_without_arguments():
    broker = Broker(registry=Registry())
    broker.registry.add_kind("report", queue="cron")
    with pytest.raises(OptionError, match="'report' is scheduled, so it must run without arguments"):
        actor(lambda day: None, actor_name="report", broker=broker, every=HOUR)


def test_cron_needs_no_time_zone_database_on_the_machine():
    code = "from mainline_jobs.schedules import *; schedule_of('', {'cron': '0 2 * * *'})"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"PYTHONTZPATH": ""}, check=True)
    needs = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
    assert "tzdata" in needs["dependencies"]
