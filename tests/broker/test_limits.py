import threading
import time
from collections import defaultdict
from dataclasses import replace
from datetime import timedelta
from itertools import accumulate

import dramatiq
import pytest

from mainline_jobs import Broker, OptionError, Registry, Snooze, actor
from mainline_jobs.local import temporary_postgres
from mainline_jobs.store import migrate
from mainline_jobs.testing import open_sandbox
from tests.store.claiming import claim_now
from tests.support import QUICK, App, count_states, job_row, state_of, wait_for_state, wait_until

HOUR = timedelta(hours=1)


def most_at_once(notes):
    return max(accumulate(1 if line.startswith("start") else -1 for line in notes), default=0)


def test_three_workers_with_three_threads_fill_a_fleet_limit_of_four_and_never_pass_it(app):
    app.write("""
        registry.add_queue("work", budget=3, fleet_limit=4)
        registry.add_kind("work", queue="work")

        @actor
        def work(seconds):
            note("start")
            while not os.path.exists("go"):
                time.sleep(0.01)
            time.sleep(seconds)
            note("end")
    """)
    for _ in range(3):
        app.worker()
    app.python("for n in range(300): work.send(n % 4 / 200)")
    wait_until(lambda: len(app.notes) == 4)
    assert count_states(app.database) == {"running": 4, "ready": 296}
    (app.folder / "go").touch()
    wait_until(lambda: count_states(app.database) == {"done": 300})
    assert most_at_once(app.notes) == 4
    assert app.database.query("SELECT max(attempt) FROM dramatiq.job") == [(1,)]


def test_a_concurrency_key_runs_its_jobs_one_at_a_time_in_order_across_workers_and_queues(
    broker, database, routed, start_worker
):
    notes = defaultdict(list)
    routed("other", actor_name="unused")(lambda: None)

    @routed(budget=3)
    def work(key, n):
        notes[key].append(f"start {n}")
        time.sleep(0.002)
        notes[key].append(f"end {n}")

    for _ in range(3):
        start_worker()
    for n in range(25):
        for key in "abcd":
            work.send_with_options(args=[key, n], concurrency_key=key, queue=("work", "other")[n % 2])
    wait_until(lambda: count_states(database) == {"done": 100})
    assert notes == {key: [f"{edge} {n}" for n in range(25) for edge in ("start", "end")] for key in "abcd"}


def test_jobs_held_by_a_key_take_no_thread_from_other_keys_or_kinds(broker, database, routed, start_worker):
    finish = threading.Event()
    work = routed(budget=2, actor_name="work")(lambda wait=False: wait and finish.wait(30))
    other = routed(actor_name="other")(lambda: None)
    broker.enqueue_many(work.message_with_options(args=[True], concurrency_key="a") for _ in range(2000))
    start_worker()
    behind = [
        work.send(),
        work.send_with_options(concurrency_key="b"),
        other.send_with_options(concurrency_key="a"),
    ]
    for message in behind:
        wait_for_state(database, message, "done")
    assert count_states(database) == {"done": 3, "running": 1, "ready": 1999}
    finish.set()


def test_a_backlog_on_some_keys_is_passed_in_a_few_claims(broker, database, routed):
    work = routed(actor_name="work")(lambda: None)
    broker.enqueue_many(work.message_with_options(concurrency_key=n % 2) for n in range(3000))
    behind = work.send_with_options(concurrency_key="another")
    trips = claim_now(database, broker.registry.queues["work"], ["work"], free=3)
    assert [row.id for rows in trips for row in rows][2:] == [behind.message_id]
    assert len(trips) < 10
    assert database.query("SELECT count(*) FROM dramatiq.job WHERE hold = 'key'") == [(2998,)]


@pytest.mark.parametrize("how", ["retrying", "snoozed", "dead", "cancelled", "discarded"])
def test_a_key_passes_on_however_its_holder_leaves_off(broker, database, url, routed, how):
    @routed(min_backoff=HOUR, throws=KeyError)
    def work(how=None):
        if how:
            raise {"retrying": ValueError(), "snoozed": Snooze(HOUR), "dead": KeyError()}[how]

    with open_sandbox(broker, url) as sandbox:
        holder = work.send_with_options(args=[how], concurrency_key="k")
        following = work.send_with_options(concurrency_key="k")
        database.query("UPDATE dramatiq.queue SET hold = 'key' WHERE message_id = %s", [following.message_id])
        assert (job_row(database, holder)["hold"], job_row(database, following)["hold"]) == (None, "key")
        if how in ("cancelled", "discarded"):
            (broker.control.cancel if how == "cancelled" else broker.control.discard)(holder)
        sandbox.drain(raise_errors=False)
    assert state_of(database, following) == "done"


def test_a_rate_limit_holds_in_every_window_across_workers(broker, database, routed, start_worker):
    limited = routed(budget=3, actor_name="limited", rate_limit=(10, timedelta(seconds=0.3)))(lambda: None)
    # The claims' own times: a finished job's started_at is its thread's, which load can delay.
    database.query("""
        CREATE TABLE start (at timestamptz);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN INSERT INTO start VALUES (NEW.started_at); RETURN NULL; END';
        CREATE TRIGGER note AFTER UPDATE ON dramatiq.queue
        FOR EACH ROW WHEN (NEW.state = 'consumed') EXECUTE FUNCTION note()
    """)
    for _ in range(3):
        start_worker()
    broker.enqueue_many(limited.message() for _ in range(45))
    wait_until(lambda: count_states(database) == {"done": 45})
    starts = [at for (at,) in database.query("SELECT at FROM start ORDER BY 1")]
    assert len(starts) == 45
    assert min(later - at for at, later in zip(starts, starts[10:], strict=False)) >= timedelta(seconds=0.3)


def test_jobs_held_by_a_rate_limit_take_no_thread_and_no_attempt(broker, database, routed, start_worker):
    limited = routed(budget=1, actor_name="limited", priority=-1, rate_limit=(3, HOUR))(lambda: None)
    other = routed(actor_name="other")(lambda: None)
    broker.enqueue_many(limited.message() for _ in range(2000))
    behind = other.send()
    first = start_worker()
    wait_for_state(database, behind, "done")
    first.stop()
    start_worker()
    wait_for_state(database, other.send(), "done")
    assert count_states(database) == {"done": 5, "ready": 1997}
    assert database.query("SELECT max(attempt), count(started_at) FROM dramatiq.job") == [(1, 5)]


def test_limits_graphs_and_schedules_hold_through_a_kill_and_a_database_crash(tmp_path):
    with temporary_postgres() as server:
        app = App(tmp_path, server.url).write(
            """
            registry.add_queue("limited", budget=2, fleet_limit=2)
            registry.add_queue("open", budget=4)
            registry.add_kind("scan", queue="limited")
            for kind in ("keyed", "rated", "last", "tick"):
                registry.add_kind(kind, queue="open")

            def work():
                note("start", current_job().kind, os.getpid())
                while not os.path.exists("go"):
                    time.sleep(0.01)
                note("end", current_job().kind, os.getpid())

            scan, keyed = (actor(work, actor_name=kind) for kind in ("scan", "keyed"))
            rated = actor(lambda: None, actor_name="rated", rate_limit=(2, timedelta(hours=1)))
            last = actor(lambda: note("last"), actor_name="last")
            actor(lambda: None, actor_name="tick", every=timedelta(seconds=0.5), catch_up="all")
        """,
            replace(QUICK, stale=timedelta(seconds=2.5)),
        )

        def count(condition):
            return app.database.query(f"SELECT count(*) FROM dramatiq.job WHERE {condition}")[0][0]

        try:
            migrate(app.database)
            app.python("""
                parents = [scan.message() for _ in range(6)]
                parents += [keyed.message_with_options(concurrency_key="k") for _ in range(4)]
                group = dramatiq.group(parents)
                group.add_completion_callback(last.message())
                group.run()
                last.send_with_options(after=parents, unique_key="k")
                broker.enqueue_many(rated.message() for _ in range(5))
            """)
            victim = app.worker()
            wait_until(lambda: len(app.notes) == 3 and count("kind = 'rated' AND state = 'done'") == 2)
            app.worker()
            app.worker()
            victim.kill()
            wait_until(lambda: len(app.notes) == 6)
            server.stop("immediate")
            (tmp_path / "go").touch()
            wait_until(lambda: len(app.notes) == 9)
            server.start()
            [(back,)] = app.database.query("SELECT now()")
            wait_until(lambda: count("kind = 'last' AND state = 'done'") == 2)
            wait_until(lambda: count(f"kind = 'tick' AND scheduled_at > '{back}'"))

            survivors = [line for line in app.notes if not line.endswith(f" {victim.pid}")]
            for kind, jobs, limit in [("scan", 6, 2), ("keyed", 4, 1)]:
                notes = [line for line in survivors if kind in line]
                assert (len(notes), most_at_once(notes)) == (2 * jobs, limit)
            assert survivors[20:] == ["last", "last"]
            assert count("kind = 'rated' AND state = 'ready'") == 3
            steps = app.database.query(
                "SELECT scheduled_at - lag(scheduled_at) OVER (ORDER BY scheduled_at) "
                "FROM dramatiq.job WHERE kind = 'tick'"
            )
            assert set(steps) == {(None,), (timedelta(seconds=0.5),)}
        finally:
            app.close()


@pytest.mark.dramatiq
@pytest.mark.parametrize("decorator", [actor, dramatiq.actor], ids=["ours", "dramatiq"])
@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"ratelimit": (1, HOUR)}, "Did you mean 'rate_limit'"),
        ({"rate_limit": "10/s"}, r"a count and a period, such as \(100, timedelta"),
        ({"rate_limit": (10, 60)}, "a count and a period"),
        ({"rate_limit": (0, HOUR)}, "a count and a period"),
        ({"rate_limit": (1, timedelta(0))}, "a count and a period"),
        ({"rate_limit": (1, timedelta.max)}, "a count and a period"),
        ({"concurrency_key": "k"}, "pass it to send_with_options"),
        ({"fleet_limit": 2}, "pass it to registry.add_queue"),
        ({"retry_when": 3}, "retry_when is a function"),
        ({"throws": [KeyError]}, "throws is an exception class or a tuple"),
    ],
)
def test_a_bad_limit_is_refused_at_import_with_its_fix(decorator, options, fix):
    broker = Broker(registry=Registry())
    broker.registry.add_kind("work", queue="work")
    with pytest.raises(OptionError, match=fix):
        decorator(lambda: None, actor_name="work", queue_name="work", broker=broker, **options)
