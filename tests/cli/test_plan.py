import json
import threading
from datetime import timedelta

import pytest

from mainline_jobs import current_job
from mainline_jobs.insight.plan.history import assemble
from mainline_jobs.store.reading import plan as reading
from tests.cli.in_process import command_fixture  # noqa: F401
from tests.support import count_states, wait_until


@pytest.fixture
def burst(database):
    """Yesterday, 30 resizes of 10 s each arrived at once and ran in one thread."""
    database.query(
        """
        INSERT INTO dramatiq.declared_queue VALUES ('media', 1, NULL, '25 s');
        INSERT INTO dramatiq.route VALUES ('resize', 'media', 0);
        INSERT INTO dramatiq.queue
            (message_id, queue_name, kind, state, message, worker, sent_at, run_at, started_at, mtime)
        SELECT gen_random_uuid(), 'media', 'resize', 'done', '{}', 'w', t, t, t + n * d, t + (n + 1) * d
        FROM generate_series(0, 29) AS n, (SELECT now() - interval '1 day', interval '10 s') AS _ (t, d)
        """
    )


@pytest.fixture
def plan(command, url):
    return lambda *arguments: command("plan", *arguments, DATABASE_URL=url)


def test_the_table_has_predicted_waits_beside_actual_ones_and_the_smallest_budget(plan, burst):
    output = plan("--budget", "media=15").output
    assert "media 15 30 4.6 min 10 s 4.8 min 10 s" in " ".join(output.split())
    assert "media meets its max_wait of 25 s with a budget of 10 or more." in output


@pytest.mark.parametrize(
    ("arguments", "name", "longest"),
    [
        ([], "media", 290),
        (["--workers", "media=2"], "media", 140),
        (["--route", "resize=new", "--budget", "new=10"], "new", 20),
        (["--app", "shop"], "media", 90),
    ],
)
def test_json_has_the_prediction_for_each_way_of_proposing(plan, burst, arguments, name, longest):
    [queue] = json.loads(plan("--json", *arguments).stdout)["queues"]
    assert (queue["name"], queue["actual_wait"]["max"], queue["predicted_wait"]["max"]) == (
        name,
        290,
        longest,
    )


def test_an_override_is_the_budget_to_start_from(plan, burst, broker):
    broker.database.query("INSERT INTO dramatiq.budget_override VALUES ('media', 30)")
    assert json.loads(plan("--json").stdout)["queues"][0]["predicted_wait"]["max"] == 0
    assert "is overridden to 30" in plan("--app", "shop").output


def test_with_no_history_in_the_period_it_says_so(plan, burst):
    done = plan("--hours", "1")
    assert (done.exit_code, done.output.startswith("Too little history")) == (0, True)


def test_of_a_long_history_the_latest_attempts_are_read(database, burst):
    [everything], [latest] = (reading.attempts(database, None, most) for most in (100, 5))
    assert sorted(latest.started) == sorted(everything.started)[-5:]


@pytest.mark.parametrize("budget", ["media", "media=0", "media=two", "=3"])
def test_a_malformed_budget_is_a_usage_error(plan, budget):
    done = plan("--budget", budget)
    assert (done.exit_code, "--budget" in done.stderr) == (2, True)


def test_a_real_workers_history_keeps_its_retries_parents_keys_and_priorities(routed, start_worker, database):
    sent = threading.Event()

    @routed(min_backoff=1, max_backoff=1, max_wait=timedelta(seconds=1))
    def parent():
        sent.wait(30)
        assert current_job().attempt == 2

    @routed()
    def child(): ...

    start_worker()
    child.send_with_options(after=[parent.send_with_options(priority=-3)], concurrency_key="x")
    sent.set()
    wait_until(lambda: count_states(database) == {"done": 2})

    history = assemble(reading.attempts(database, None, 100), reading.children(database), ())
    failed, retried, following = history.attempts
    assert (failed.after, retried.after.attempts, following.after.attempts) == (None, [failed], [retried])
    assert (failed.priority, following.key, history.workers) == (-3, "x", {"work": 1})


def test_it_names_what_the_jobs_used_that_it_does_not_model(plan, burst, database):
    assert "not modelled" not in plan().output
    database.query(
        """
        INSERT INTO dramatiq.rate_rule
        VALUES ('resize', false, 5, '0', 'gpu'), ('resize', false, 99, '1 s', '');
        INSERT INTO dramatiq.tenant_limit VALUES ('media', 'acme', 1);
        UPDATE dramatiq.queue SET cost = 2, items = 3
        """
    )
    notes = [note for note in json.loads(plan("--json").stdout)["notes"] if "not modelled" in note]
    assert [note.split()[0] for note in notes] == ["Named", "Costs", "Tenants'", "Batching"]
