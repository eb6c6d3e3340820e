"""A worker claims ahead of its threads only while that holds no job up."""

import itertools
import random
import signal
import threading
from datetime import timedelta

import pytest

from mainline_jobs.model import Outcome
from mainline_jobs.worker.claiming.prefetch import Prefetch
from tests.faults.support import open_gate, start, wait_for_note, write
from tests.support import count_states, wait_until

# Empty jobs, and one among them that stops the only thread with others claimed behind it.
STREAM = """
from mainline_jobs.worker.claiming import tuning
tuning.HAND_BACK_AFTER = float(os.environ.get("PATIENCE", tuning.HAND_BACK_AFTER))
tuning.PREFETCH_PAUSE = 0  # Or a stall on a busy machine could switch it off for the whole stream.

@job()
def step(n):
    if n == 300 and not os.path.exists("open"):
        note("stopped")
        wait_for("open")
"""
HELD = "SELECT message_id::text FROM dramatiq.queue WHERE state = 'consumed' AND ahead"
both_modes = pytest.mark.parametrize("mode", [(), ("--gevent",)], ids=["threads", "gevent"])


def stop_mid_stream(app, *arguments, **env):
    write(app, STREAM, budget=1, stale=0.3).python("broker.enqueue_many(step.message(n) for n in range(900))")
    worker = start(app, *arguments, **env)
    wait_for_note(app, "stopped")
    return worker


def assert_handed_back_for_nothing(database):
    wait_until(lambda: count_states(database) == {"done": 300, "running": 1, "ready": 599})
    returned = "FROM dramatiq.job WHERE state = 'ready' AND worker IS NOT NULL"
    assert database.query(f"SELECT DISTINCT attempt, crashes, started_at {returned}") == [(1, 0, None)]
    assert not database.query("SELECT 1 FROM dramatiq.attempt")


@both_modes
def test_jobs_claimed_ahead_go_back_unstarted_when_the_thread_is_held_up(app, mode):
    stop_mid_stream(app, *mode)
    assert_handed_back_for_nothing(app.database)


@both_modes
def test_sigterm_hands_back_the_unstarted_jobs_while_a_running_one_goes_on(app, mode):
    worker = stop_mid_stream(app, *mode, PATIENCE="3600")
    wait_until(lambda: count_states(app.database)["running"] > 1)
    worker.signal(signal.SIGTERM)
    assert_handed_back_for_nothing(app.database)


def test_a_job_claimed_ahead_is_not_charged_for_a_crash_nor_claimed_ahead_again(app):
    worker = stop_mid_stream(app, PATIENCE="3600")
    # Or a trip that is under way at the kill could still finish some of the jobs that seem to be caught.
    wait_until(lambda: count_states(app.database).get("done") == 300)
    wait_until(lambda: len(app.database.query(HELD)) > 1)
    worker.kill()
    caught = [id for (id,) in app.database.query(HELD)]
    open_gate(app)
    start(app)
    wait_until(lambda: count_states(app.database) == {"done": 900})
    sql = "SELECT DISTINCT crashes, attempt, ahead FROM dramatiq.queue WHERE message_id = ANY (%s::uuid[])"
    assert app.database.query(sql, [caught]) == [(0, 1, False)]


@pytest.mark.parametrize(
    ("actor_options", "send_options"),
    [
        ({"fleet_limit": 1000}, lambda n: {}),
        ({"rate_limit": (10_000, timedelta(seconds=1))}, lambda n: {}),
    ],
    ids=["fleet limit", "rate limit"],
)
def test_jobs_under_a_limit_are_never_claimed_ahead(
    routed, broker, start_worker, database, actor_options, send_options
):
    empty = routed(budget=1, actor_name="empty", **actor_options)(lambda: None)
    broker.enqueue_many(empty.message_with_options(**send_options(n)) for n in range(100))
    start_worker()
    wait_until(lambda: count_states(database) == {"done": 100})
    assert database.query("SELECT count(*) FROM dramatiq.queue WHERE ahead") == [(0,)]


def test_a_job_that_goes_back_unstarted_has_its_keys_as_before(app):
    write(app, STREAM, budget=1).python(
        "broker.enqueue_many(step.message_with_options(args=[n], unique_key=n,"
        " concurrency_key=n // 500 or -n) for n in range(900))"
    )
    start(app)
    wait_for_note(app, "stopped")
    assert_handed_back_for_nothing(app.database)
    app.python(
        "broker.enqueue_many(step.message_with_options(args=[n], unique_key=n) for n in range(301, 900))"
    )
    assert count_states(app.database) == {"done": 300, "running": 1, "ready": 599}


def test_slow_jobs_claimed_ahead_take_no_more_than_their_share_of_the_threads(
    broker, database, routed, start_worker
):
    finish = threading.Event()
    quick = routed(budget=4, actor_name="quick")(
        lambda n: n == 500 and broker.enqueue_many(slow.message() for _ in range(50)) and None
    )
    slow = routed(actor_name="slow")(lambda: finish.wait(60))
    broker.enqueue_many(quick.message(n) for n in range(5000))
    start_worker()
    wait_until(lambda: count_states(database).get("done") == 5000)
    finish.set()


def after_jobs_of(*lengths, cut=False):
    prefetch = Prefetch()
    prefetch.note_trip([Outcome("id", 1, "done", 1, 1 + length) for length in lengths], 4, cut, now=1)
    return prefetch


def size(prefetch):
    return next(waiting for waiting in itertools.count() if not prefetch.room(waiting))


@pytest.mark.parametrize(
    ("lengths", "jobs"),
    [
        ([0], 640),
        ([0.0035] * 20, 8),
        ([0.005] * 20, 4),
        ([0.011] * 20, 4),
        ([0.013] * 20, 0),
        ([0.001, 0.03, 0.03], 0),
        ([], 0),
    ],
)
def test_how_many_are_claimed_ahead_follows_the_length_of_the_jobs(lengths, jobs):
    assert size(after_jobs_of(*lengths)) == jobs


@pytest.mark.parametrize("seed", range(20))
def test_a_few_quick_jobs_among_slow_ones_start_no_prefetch_however_trips_divide_them(seed):
    rng, prefetch = random.Random(seed), after_jobs_of(*[0.02] * 16)
    lengths = iter(rng.sample([0.0001] * 7 + [0.02] * 9, 16) * 50)
    while batch := list(itertools.islice(lengths, rng.randint(1, 10))):
        prefetch.note_trip([Outcome("id", 1, "done", 1, 1 + length) for length in batch], 4, False, now=1)
        assert size(prefetch) == 0


def test_prefetching_stops_at_the_first_trip_of_slow_jobs_and_starts_once_most_are_quick():
    prefetch, sizes = after_jobs_of(*[0.005] * 20), []
    for length in [0.02] * 16 + [0.005] * 9:
        prefetch.note_trip([Outcome("id", 1, "done", 1, 1 + length)], 4, False, now=1)
        sizes.append(size(prefetch))
    assert sizes == [0] * 24 + [4]


def test_a_group_claims_no_more_ahead_than_its_real_pace_will_start():
    assert [size(after_jobs_of(*[2**-13] * ended)) for ended in (1, 200, 1000)] == [97, 200, 388]


def test_one_claim_takes_half_of_the_prefetched_jobs_at_most():
    assert [after_jobs_of(*[0.0035] * 20).room(waiting) for waiting in (0, 4, 6)] == [4, 4, 2]


def test_one_job_for_each_thread_is_claimed_at_once():
    assert after_jobs_of(*[0.005] * 20).room(0) == 4


def test_nothing_is_claimed_ahead_of_a_job_that_needs_a_free_thread():
    assert size(after_jobs_of(0.001, cut=True)) == 0


def test_a_group_that_has_handed_jobs_back_claims_none_ahead_for_a_while():
    prefetch, sizes = after_jobs_of(0.005), []
    prefetch.note_hand_back(now=1)
    for now in (1.4, 1.6):
        prefetch.note_trip([Outcome("id", 1, "done", 1, 1.005)], 4, False, now)
        sizes.append(size(prefetch))
    assert sizes == [0, 1]


def test_a_trip_is_put_off_only_while_the_threads_have_jobs_in_hand():
    prefetch = after_jobs_of(*[0.0035] * 20)
    assert [prefetch.delay_next_trip(4 + waiting, 4, 1) for waiting in (0, 4, 5)] == [0, 0, 0.005]
    prefetch = after_jobs_of(*[0.005] * 20)
    assert [prefetch.delay_next_trip(4 + waiting, 4, 1) for waiting in (0, 1)] == [0, 0.005]


@pytest.mark.parametrize(("length", "outcomes", "delay"), [(0.0001, 1, 0.001), (0.0001, 0, 0), (0.001, 1, 0)])
def test_outcomes_wait_for_a_second_batch_only_if_that_is_about_to_end(length, outcomes, delay):
    assert after_jobs_of(length).delay_next_trip(3, 4, outcomes) == delay


def test_many_outcomes_are_split_among_trips_only_while_their_threads_are_idle():
    assert [after_jobs_of(length).outcomes_per_trip(500) for length in (0.001, 0.05)] == [500, 250]


def test_outcomes_that_send_further_jobs_are_not_left_to_gather():
    prefetch = after_jobs_of(*[0.0035] * 20)
    prefetch.note_trip([Outcome("id", 1, "done", 1, 1.0035, followers=["next"])] * 20, 4, False, now=0)
    assert prefetch.delay_next_trip(9, 4, 1) == 0
