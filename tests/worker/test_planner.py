"""A group's planner against the real claim, on a clock of the test's own."""

import uuid

import pytest

from mainline_jobs.model import JobOptions, NewJob, Outcome
from mainline_jobs.routing import Queue
from mainline_jobs.store import claims, sending, workers
from mainline_jobs.worker.claiming import tuning
from tests.store.claiming import Claimer


class Driver:
    """Makes each round trip when the planner says that it is due, with no poll and no notification."""

    def __init__(self, connection):
        self.connection = connection
        self.me = workers.Identity("work")
        self.epoch = workers.enter(connection, self.me, epoch=0, budget=4, routes={})
        self.planner = Claimer(Queue("work", 4), "ab").planner
        self.now = self.due = 1000.0

    def send(self, *tenants, kind="a", **terms):
        jobs = [
            NewJob(str(uuid.uuid4()), "work", kind, 0, "{}", JobOptions(tenant=t, **terms)) for t in tenants
        ]
        sending.send(self.connection, jobs, 0.0)
        return [job.id for job in jobs]

    def trip(self, free=4, ahead=0):
        bare = claims.Request(self.me.id, self.epoch, "work", free, ahead)
        request = self.planner.request(bare, [], 4, self.now)
        rows, report = claims.trip(self.connection, request)
        # The database's real timings would make the course of a test depend on the machine.
        report["held_seconds"] = 0.0
        if report["look"]:
            report["look"] |= {"seconds": 0.002, "page_seconds": 1.0}
        if report["census"]:
            report["census"]["seconds"] = 0.0
        self.due = self.planner.learn(request, rows, report, self.now)
        if rows:
            outcomes = [Outcome(row.id, report["claim"], "done") for row in rows]
            claims.trip(self.connection, claims.Request(self.me.id, self.epoch, "work"), outcomes)
        return rows

    def settle(self, **threads):
        """The jobs that start before the group has nothing to do for half a second. Then one passes."""
        started = []
        for _ in range(40):
            started += self.trip(**threads)
            if self.due > self.now + 0.5:
                self.now += 1
                self.connection.query("UPDATE dramatiq.limit_state SET line = '{}'")
                return started
            self.now = max(self.due, self.now) + 1e-5
        raise AssertionError("it never comes to rest")


@pytest.fixture
def driver(database):
    with database.connect() as connection:
        yield Driver(connection)


def limit_rate(database, count):
    database.query("DELETE FROM dramatiq.rate_rule")
    database.query("INSERT INTO dramatiq.rate_rule VALUES ('a', false, %s, '1 day')", [count])


def test_a_group_comes_to_rest_while_a_rate_limit_holds_several_lanes(driver, database):
    limit_rate(database, 1)
    driver.send("s", "s", "t", "t")
    assert len(driver.settle()) == 1
    assert driver.settle() == []


def test_a_full_group_with_nothing_to_claim_ahead_does_not_go_straight_back(driver, database):
    limit_rate(database, 1)
    driver.send(None, None)
    driver.settle()
    assert driver.trip() == []  # A second has passed, so it is refused afresh.
    for _ in range(2):
        driver.trip(free=0, ahead=8)
        assert driver.due > driver.now


@pytest.mark.parametrize("freed_key", [False, True])
def test_a_kind_whose_next_job_does_not_fit_stays_stopped_until_the_time_that_it_was_given(
    driver, database, freed_key
):
    limit_rate(database, 10)
    driver.send("s", cost=6)
    assert len(driver.settle()) == 1
    driver.send("s", "t", cost=6)
    for _ in range(4):
        driver.trip()
    # So that the refusal still stands in the database, however slow this machine is.
    database.query("UPDATE dramatiq.limit_state SET line = jsonb_set(line, '{work a, wait}', '600')")
    for _ in range(3):
        driver.now += 0.2
        request = driver.planner.request(
            claims.Request(driver.me.id, driver.epoch, "work", 4), [], 4, driver.now
        )
        assert request.look
        assert not request.kinds
        rows, report = claims.trip(driver.connection, request)
        if freed_key:  # The database does not check such a lane against any limit.
            report["unparked"] = [("a", 0, "s", report["now"], None, False)]
            report["look"] = None
        driver.planner.learn(request, rows, report, driver.now)


def test_a_kind_goes_on_once_the_deploy_with_the_stricter_rate_limit_has_gone(driver, database):
    limit_rate(database, 1)
    driver.send(None, None, None)
    assert len(driver.settle()) == 1
    limit_rate(database, 100)
    assert len(driver.settle()) == 2


def test_a_group_claims_however_long_it_is_kept_waiting_between_trips(driver):
    driver.send(*"st" * 10)
    started = []
    for _ in range(4):
        started += driver.trip()
        driver.now += 0.05
    assert started


def test_a_tenant_that_is_resumed_behind_a_sweep_is_found_without_a_pause(driver, database, monkeypatch):
    monkeypatch.setattr(tuning, "PAGE", 32)
    database.query("INSERT INTO dramatiq.paused (scope, name) SELECT 'tenant', generate_series(100, 299)")
    driver.send(*map(str, range(100, 300)))
    database.query("UPDATE dramatiq.queue SET mtime = mtime - interval '1 hour'")
    for _ in range(4):
        driver.trip()
    database.query("DELETE FROM dramatiq.paused WHERE name = '140'")
    driver.planner.start_over()
    assert [row.tenant for row in driver.settle()] == ["140"]


def test_a_crowd_is_swept_to_its_end_although_others_keep_emptying_its_first_lanes(
    driver, database, monkeypatch
):
    monkeypatch.setattr(tuning, "PAGE", 100)
    monkeypatch.setattr(tuning, "URGENT_SWEEP_SHARE", 1e-9)  # Only a group with nothing to claim sweeps.
    driver.send(*map(str, range(100, 500)), "last")
    database.query("UPDATE dramatiq.queue SET mtime = mtime - interval '1 hour'")
    database.query("UPDATE dramatiq.queue SET run_at = run_at - interval '1 hour' WHERE tenant = 'last'")
    started = []
    for _ in range(12):
        started += driver.trip(free=80)
        # Other workers take every job, and each tenant then sends another.
        database.query("UPDATE dramatiq.queue SET state = 'done' WHERE tenant <> 'last' AND tenant > '120'")
        known = driver.planner._lanes.open_count > tuning.SURVEY_LANES + 1
        started += driver.trip(free=100) if known else []
        database.query(
            "UPDATE dramatiq.queue SET state = 'queued', mtime = '2020-01-01' WHERE tenant <> 'last'"
        )
    assert "last" in [row.tenant for row in started]


def test_a_key_whose_turn_version_1_gave_to_a_later_job_is_not_stranded(driver, database):
    earlier, later = (driver.send(None, concurrency_key="k")[0] for _ in range(2))
    database.query("UPDATE dramatiq.queue SET hold = 'key' WHERE message_id = %s", [earlier])
    assert driver.settle() == []
    database.query("UPDATE dramatiq.changed_key SET due = now()")
    assert [row.id for row in driver.settle() + driver.settle() + driver.settle()] == [earlier, later]


def test_a_child_starts_although_an_operator_had_its_edge_locked_as_its_parent_ended(driver, database):
    [parent] = driver.send(None)
    [child] = driver.send(None, after=[parent])
    driver.trip(free=0)
    with database.connect() as operator:
        operator.query("BEGIN; SELECT dramatiq.move(%s::uuid[], 'work')", [[child]])
        assert [row.id for row in driver.settle() + driver.settle()] == [parent]
        operator.query("COMMIT")
    database.query("UPDATE dramatiq.changed_parent SET noted_at = now()")
    assert [row.id for row in driver.settle()] == [child]


def test_a_job_that_commits_late_is_not_left_to_the_sweep_of_a_held_crowd(driver, database, monkeypatch):
    monkeypatch.setattr(tuning, "PAGE", 32)
    database.query("INSERT INTO dramatiq.paused (scope, name) SELECT 'tenant', generate_series(100, 399)")
    driver.send(*map(str, range(100, 400)))
    database.query("UPDATE dramatiq.queue SET mtime = mtime - interval '2 min'")
    driver.settle()
    driver.send("late")
    database.query("UPDATE dramatiq.queue SET mtime = mtime - interval '1 min' WHERE tenant = 'late'")
    assert [row.tenant for row in driver.settle()] == ["late"]


def test_a_flood_of_held_jobs_does_not_keep_an_idle_group_sweeping(driver, database, monkeypatch):
    monkeypatch.setattr(tuning, "PAGE", 32)
    database.query("INSERT INTO dramatiq.paused (scope, name) SELECT 'tenant', generate_series(100, 399)")
    driver.send(*map(str, range(100, 400)))
    database.query("UPDATE dramatiq.queue SET mtime = mtime + interval '1 hour'")  # Always the latest.
    driver.settle()
    for _ in range(3):
        driver.now += 1
        driver.trip()
        assert driver.due > driver.now


@pytest.mark.parametrize(
    "rivals", [[("a", "s"), ("a", "t")], [("a", "s"), ("b", "s")]], ids=["tenants", "kinds"]
)
def test_jobs_are_claimed_ahead_in_numbers_that_even_out_their_time(driver, rivals):
    for kind, tenant in rivals:
        driver.send(*[tenant] * 80, kind=kind)
    lengths = dict(zip(rivals, (0.0004, 0.004), strict=True))
    first = [row for _ in range(3) for row in driver.trip(free=2)]
    driver.planner.note_ends(
        (row, Outcome(row.id, 1, "done", 1, 1 + lengths[row.kind, row.tenant])) for row in first
    )
    claimed = [(row.kind, row.tenant) for row in driver.trip(free=0, ahead=60)]
    # A short job takes a tenth as long, so each lane gets between 21 and 28 ms of work.
    assert [claimed.count(rival) for rival in rivals] == [53, 7]


def test_a_worker_that_is_claiming_ahead_is_left_out_of_the_count_of_threads(driver, database):
    driver.send("busy", "busy", "settled", "settled")
    database.query("""
        UPDATE dramatiq.queue SET state = 'consumed', claim = 1, worker = tenant, ahead = true,
            mtime = now() + CASE tenant WHEN 'busy' THEN interval '1 min' ELSE interval '-1 s' END
    """)
    request = claims.Request(driver.me.id, driver.epoch, "work", 1, census="full", shared=True)
    assert claims.trip(driver.connection, request)[1]["census"]["others"] == [["a", "settled", 2]]


def test_a_queue_that_is_not_fair_goes_on_through_jobs_that_came_due_together(driver):
    driver.planner = Claimer(Queue("work", 4, fair=False), "ab").planner
    driver.send(None, run_at="2020-01-01T00:00Z")
    driver.send(*[None] * 10, run_at="2020-01-02T00:00Z")
    assert len(driver.settle()) == 11
