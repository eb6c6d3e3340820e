import asyncio
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta

import dramatiq
import psycopg
import pytest

from mainline_jobs import (
    Broker,
    ConfigurationError,
    MessageError,
    OptionError,
    Registry,
    RoutingError,
    Snooze,
    current_job,
)
from mainline_jobs.store import Database, claims, sandbox
from mainline_jobs.store.databases import scratch_database_on
from mainline_jobs.testing import open_sandbox
from mainline_middleware import Panic
from tests.support import count_states

pytest_plugins = ["pytester"]

MINUTE, HOUR, DAY = timedelta(minutes=1), timedelta(hours=1), timedelta(days=1)
APP = """
    import dramatiq
    from mainline_jobs import Broker, actor, registry

    dramatiq.set_broker(Broker())
    registry.add_queue("mail", budget=2)
    registry.add_kind("welcome", queue="mail")

    @actor
    def welcome(user):
        if user == "nobody":
            raise LookupError(user)
"""


@pytest.fixture(scope="module")
def mainline_database_url(server_url):
    with scratch_database_on(server_url) as url:
        yield url


@pytest.fixture
def broker(monkeypatch):
    """With no database of its own, so that only the sandbox's can be reached."""
    broker = Broker(registry=Registry())
    monkeypatch.setattr(dramatiq.broker, "global_broker", broker)
    return broker


@pytest.fixture
def jobs(broker, mainline_sandbox):
    return mainline_sandbox


@pytest.fixture
def mail(routed):
    return routed(actor_name="mail")(lambda user, subject="Hello": None)


def test_an_apps_tests_get_a_private_database_that_each_finds_empty(pytester, monkeypatch, url, database):
    database.query("CALL dramatiq.send_one(gen_random_uuid(), 'mail', 'welcome', 0, '{}', 0, false)")
    monkeypatch.setenv("DATABASE_URL", url)
    pytester.makepyfile(
        shop=APP,
        test_shop="""
        import pytest
        from mainline_jobs.testing import assert_routing
        from shop import welcome

        def test_the_app_has_already_connected():
            assert welcome.broker.database.query("SELECT count(*) FROM dramatiq.job") == [(1,)]

        @pytest.mark.parametrize("user", ["ada", "bo", "nobody"])
        def test_welcome(mainline_sandbox, user):
            assert mainline_sandbox.sent() == []
            welcome.send(user)
            assert [run.ending for run in mainline_sandbox.drain()] == ["done"]
            welcome.broker.control.pause("mail")

        def test_the_broker_is_pointed_back():
            assert welcome.broker.database.query("SELECT state FROM dramatiq.job") == [("ready",)]

        def test_routing(mainline_broker):
            assert_routing(mainline_broker, total_budget=2)
        """,
    )
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=5, failed=1)
    result.stdout.fnmatch_lines(["E*LookupError: nobody", "E*Raised by attempt 1 of welcome (job *)."])
    assert count_states(database) == {"ready": 1}
    assert database.query("SELECT * FROM dramatiq.paused") == []


def test_the_plugin_does_nothing_for_tests_that_do_not_ask_and_says_what_is_missing(pytester):
    pytester.makepyfile("""
        import sys, threading
        import dramatiq.broker

        def test_untouched(request):
            assert request.config.pluginmanager.has_plugin("mainline_jobs")
            assert not [name for name in request.fixturenames if "mainline" in name]
            assert dramatiq.broker.global_broker is None
            assert threading.active_count() == 1
            assert "mainline_jobs.local" not in sys.modules

        def test_no_broker(mainline_broker):
            pass
    """)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines(["No Mainline Jobs broker is set. Import the module*"])


def test_the_package_imports_without_pytest():
    code = "import sys; sys.modules['pytest'] = None; from mainline_jobs.testing import open_sandbox"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_sandboxs_broker_is_the_global_one_while_it_is_open(broker, mainline_database_url):
    other = Broker(registry=Registry())
    with open_sandbox(other, mainline_database_url):
        assert dramatiq.get_broker() is other
    assert dramatiq.get_broker() is broker


def test_a_database_that_is_in_use_is_refused_and_left_alone(broker, url, database, mail):
    with Database(url) as real:
        Broker(url, registry=broker.registry).enqueue(mail.message(1))
        with pytest.raises(ConfigurationError, match="a database of their own"), open_sandbox(broker, url):
            pass
        assert count_states(real) == {"ready": 1}


def test_a_transaction_on_another_database_cannot_send_a_real_job(broker, jobs, url, database, mail):
    with psycopg.connect(url) as real, broker.using(real), pytest.raises(ConfigurationError, match="another"):
        mail.send(1)
    assert count_states(database) == {}


def test_a_transactions_sends_show_once_it_commits_and_drained_jobs_do_not_join_it(
    broker, jobs, routed, mail
):
    routed(actor_name="signup")(lambda: mail.send("from the job")).send()
    with psycopg.connect(jobs.url) as connection, broker.using(connection):
        mail.send("from the test")
        jobs.drain()
        assert [job.args for job in jobs.sent(mail)] == [("from the job",)]
    assert jobs.assert_sent(mail, "from the test").state == "ready"


def test_sent_jobs_are_matched_by_any_of_their_arguments_however_those_were_passed(jobs, mail):
    mail.send(7, subject="Hi")
    message = mail.send_with_options(kwargs={"user": 8}, delay=HOUR, priority=3, unique_key="k")
    assert jobs.assert_sent(mail, user=7) == jobs.assert_sent("mail", 7, "Hi") == jobs.sent()[0]
    jobs.assert_not_sent(mail, 7, subject="Bye")
    job = jobs.assert_sent(mail, 8)
    assert (job.id, job.queue, job.state, job.priority) == (message.message_id, "work", "scheduled", 3)
    assert 50 * MINUTE < job.due_in <= HOUR
    assert job.options["unique_key"] == "k"
    assert jobs.broker.control.cancel(job) == 1


def test_a_failed_assertion_lists_what_was_sent(jobs, mail):
    with pytest.raises(AssertionError, match="Nothing was sent"):
        jobs.assert_sent(mail)
    mail.send(7, subject=["Hi"])
    mail.send(8)
    with pytest.raises(
        AssertionError, match=r"like mail\(9\), and found 0.*\n  mail\(7, subject=\['Hi'\]\), ready"
    ):
        jobs.assert_sent(mail, 9)
    with pytest.raises(AssertionError, match="and found 2"):
        jobs.assert_sent(mail)
    with pytest.raises(AssertionError, match=r"no job like mail\(subject="):
        jobs.assert_not_sent(mail, subject=["Hi"])


def test_a_misspelt_name_cannot_make_an_assertion_pass(jobs, mail):
    with pytest.raises(RoutingError, match="Did you mean 'mail'"):
        jobs.assert_not_sent("mial")
    with pytest.raises(MessageError, match="Did you mean 'user'"):
        jobs.assert_not_sent(mail, usr=7)
    with pytest.raises(RoutingError, match="Did you mean 'mail'"):
        jobs.drain("mial")
    with pytest.raises(OptionError, match="ahead is a timedelta"):
        jobs.drain(ahead=60)


@pytest.mark.dramatiq
def test_a_drain_runs_jobs_and_what_follows_in_this_thread_through_the_chain(broker, jobs, routed):
    seen = []
    broker.chain.add_layer(
        lambda job, proceed: seen.append((job.queue, threading.get_ident())) or proceed(job)
    )
    double = routed("first", actor_name="double")(lambda n: 2 * n)

    @routed("second", store_results=True)
    async def add_one(n):
        await asyncio.sleep(0)
        return n + 1

    pipeline = (double.message(3) | add_one.message()).run()
    assert [(run.kind, run.ending) for run in jobs.drain()] == [("double", "done"), ("add_one", "done")]
    assert pipeline.get_result() == 7
    assert seen == [("first", threading.get_ident()), ("second", threading.get_ident())]
    assert jobs.drain() == broker.database.query("SELECT * FROM dramatiq.worker") == []


@pytest.mark.dramatiq
def test_a_drain_raises_a_jobs_own_error_after_storing_its_retry(jobs, routed):
    error = ValueError("no")

    @routed(max_retries=2, min_backoff=HOUR)
    def flaky():
        raise error

    flaky.send()
    with pytest.raises(ValueError, match="no") as raised:
        jobs.drain()
    assert (raised.value, jobs.assert_sent(flaky).state) == (error, "retrying")
    assert jobs.drain() == []
    runs = jobs.drain(ahead=DAY, raise_errors=False)
    assert [run[2:] for run in runs] == [(2, "retry", error), (3, "dead", error)]


@pytest.mark.dramatiq
def test_a_retry_that_the_job_asks_for_is_an_error_only_once_none_is_left(jobs, routed):
    @routed(max_retries=1)
    def busy():
        raise dramatiq.Retry(delay=60_000)

    busy.send()
    assert [run.ending for run in jobs.drain()] == ["retry"]
    with pytest.raises(dramatiq.Retry):
        jobs.drain(ahead=MINUTE)


def test_what_kills_a_job_outside_its_own_code_is_raised_too(jobs, routed):
    routed(actor_name="exits", max_retries=0)(lambda: sys.exit(3)).send()
    with pytest.raises(Panic, match="SystemExit"):
        jobs.drain()
    routed(actor_name="unstorable", store_results=True)(lambda: object()).send()
    with pytest.raises(MessageError, match="its result cannot be encoded"):
        jobs.drain()
    routed(actor_name="fails")(lambda: pytest.fail("from the job")).send()
    with pytest.raises(pytest.fail.Exception, match="from the job"):
        jobs.drain(raise_errors=False)


def test_skipping_ahead_runs_each_job_at_its_moment_and_no_further(jobs, routed):
    ran = []

    @routed()
    def remind(name, snoozes=0):
        ran.append(name)
        if ran.count(name) <= snoozes:
            raise Snooze(HOUR)

    at = datetime.now(UTC) + 90 * MINUTE
    remind.send_with_options(args=["tomorrow"], delay=DAY, priority=-1)
    remind.send_with_options(args=["at"], run_at=at)
    remind.send("poll", snoozes=2)
    jobs.drain(ahead=3 * HOUR)
    assert ran == ["poll", "poll", "at", "poll"]
    assert jobs.assert_sent(remind, "at").scheduled_at == at
    assert 20 * HOUR < jobs.assert_sent(remind, "tomorrow").due_in <= 21 * HOUR
    assert len(jobs.drain(ahead=21 * HOUR)) == 1


def test_skipping_ahead_frees_a_rate_limit_one_period_at_a_time(broker, jobs, routed):
    limited = routed(actor_name="limited", rate_limit=(3, HOUR))(lambda: None)
    broker.enqueue_many(limited.message() for _ in range(20))
    assert [len(jobs.drain(ahead=n * HOUR)) for n in (0, 0.5, 0.5, 2)] == [3, 0, 3, 6]


def test_skipping_ahead_stops_for_a_job_that_comes_due_just_after_a_look(broker, jobs, routed, monkeypatch):
    limited = routed(actor_name="limited", rate_limit=(1, HOUR))(lambda: None)
    broker.enqueue_many(limited.message() for _ in range(5))
    assert len(jobs.drain(ahead=55 * MINUTE)) == 1

    def slow_look(connection, request):
        monkeypatch.setattr(claims, "trip", trip)
        found = trip(connection, request)
        sandbox.skip(connection, 5 * MINUTE)
        return found

    trip = claims.trip
    monkeypatch.setattr(claims, "trip", slow_look)
    assert len(jobs.drain(ahead=90 * MINUTE)) == 2


@pytest.mark.parametrize("key", [None, "shared"])
def test_siblings_run_in_the_order_in_which_they_were_sent(broker, jobs, routed, key):
    order = []
    step = routed(actor_name="step")(lambda n: order.append(n))
    parent = step.send(0)
    for n in range(1, 20):
        step.send_with_options(args=[n], after=[parent], concurrency_key=key)
    jobs.drain()
    assert order == list(range(20))


@pytest.mark.dramatiq
def test_a_backoff_is_the_same_in_every_run(jobs, routed):
    fails = routed(actor_name="fails", min_backoff=HOUR)(lambda: 1 / 0)
    for _ in range(10):
        fails.send()
    jobs.drain(raise_errors=False)
    waits = [job.due_in for job in jobs.sent()]
    assert 30 * MINUTE < min(waits) <= max(waits) < min(waits) + MINUTE


def test_schedules_tick_only_while_skipping_ahead_from_a_time_that_the_test_may_set(broker, jobs, routed):
    ticks = []
    options = {"cron": "30 2 * * *", "timezone": "Europe/Berlin"}
    nightly = routed(actor_name="nightly", **options)(lambda: ticks.append(current_job().scheduled_at))
    often = routed(actor_name="often", every=timedelta(seconds=0.1))(lambda: None)
    assert jobs.drain() == []
    assert len(jobs.drain(often, ahead=timedelta(seconds=1))) == 10

    jobs.now = datetime(2025, 10, 25, 12, tzinfo=UTC)
    jobs.drain(nightly, ahead=2 * DAY)
    assert [f"{tick:%d %H:%M}" for tick in ticks] == ["26 00:30", "27 01:30"]
    broker.control.pause(kind="nightly")
    jobs.drain(nightly, ahead=3 * DAY)
    assert [job.state for job in jobs.sent(nightly)] == ["done", "done", "ready"]


def test_a_drain_that_would_never_end_fails(jobs, routed):
    again = routed(actor_name="again")(lambda: again.send())
    again.send()
    with pytest.raises(AssertionError, match="more than 10 jobs, the last of them again"):
        jobs.drain(limit=10)


def test_a_sent_job_has_its_tenant_even_if_it_inherited_it(routed, jobs, mail):
    @routed()
    def export():
        mail.send("ada")

    export.send_with_options(tenant=7)
    mail.send("bo")
    jobs.drain()
    assert (jobs.assert_sent(mail, "ada").tenant, jobs.assert_sent(mail, "bo").tenant) == ("7", None)
