"""A failure that a job has gone on from is final, and one that ends the attempt is not."""

import asyncio
import enum
import errno
import itertools
import json
import subprocess
import time
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal

import dramatiq
import psycopg
import psycopg2
import pydantic
import pytest
import sqlalchemy

from mainline_jobs import OptionError, Snooze, StepError, current_job, step
from mainline_jobs.steps import stored_errors
from tests.support import endings, job_row, wait_for_state

DAY = timedelta(days=1)


def test_a_saga_that_has_refunded_does_not_ship(routed, jobs, finish, effect, ran):
    @routed()
    def job():
        try:
            step.run("reserve", effect, "reserve", fails=1)
        except OSError:
            step.run("refund", effect, "refund")
            step.sleep("cool-off", DAY)
            return
        step.run("ship", effect, "ship")

    message = job.send()
    assert (finish(replay=True).ending, ran) == ("done", ["reserve", "refund"])
    assert [(one.name, one.state, one.value, one.failures) for one in jobs.steps(message)] == [
        ("reserve", "failed", None, ["OSError"]),
        ("refund", "done", "refund", []),
        ("cool-off", "done", None, []),
    ]


def test_a_failure_that_ends_the_attempt_is_tried_again(routed, jobs, finish, effect, ran):
    message = routed(actor_name="job")(lambda: step.run("flaky", effect, "flaky", fails=2)).send()
    jobs.drain(raise_errors=False)
    assert [(one.state, one.failures) for one in jobs.steps(message)] == [("retrying", ["OSError"])]
    assert (finish().attempt, ran) == (3, ["flaky"] * 3)


def test_a_failure_before_a_snooze_is_tried_again(routed, finish, effect, ran):
    @routed()
    def job():
        try:
            step.run("poll", effect, "poll", fails=1)
        except OSError:
            raise Snooze(DAY) from None

    job.send()
    assert (finish().ending, ran) == ("done", ["poll", "poll"])


@pytest.mark.parametrize("how", ["itself", "from", "timeout"])
def test_a_job_that_fails_of_a_final_error_is_dead_at_once(routed, jobs, finish, effect, how):
    @routed(on_retry_exhausted="exhausted")
    def job():
        try:
            step.wait_for("x", timeout=DAY) if how == "timeout" else step.run("a", effect, "a", fails=1)
        except OSError as error:
            step.run("undo", effect, "undo")
            if how == "from":
                raise ValueError from error
            raise

    routed(actor_name="exhausted")(lambda message, retries: None)
    message = job.send()
    finish()
    assert (jobs.broker.job(message).state, jobs.broker.job(message).attempt) == ("dead", 1)
    jobs.assert_sent("exhausted")


def test_a_compensation_that_fails_is_retried(routed, finish, effect, ran):
    @routed()
    def job():
        try:
            step.run("reserve", effect, "reserve", fails=9)
        except OSError:
            step.run("refund", effect, "refund", fails=1)

    job.send()
    assert (finish().ending, ran) == ("done", ["reserve", "refund", "refund"])


@pytest.mark.parametrize("swallow", [False, True])
def test_no_step_starts_while_a_wait_unwinds(routed, jobs, finish, effect, ran, swallow):
    @routed()
    def job():
        with suppress(*[BaseException] * swallow):
            try:
                step.sleep("wait", DAY)
                step.run("ship", effect, "ship")
            finally:
                step.run("release", effect, "release")

    job.send()
    assert ([run.ending for run in jobs.drain()], ran) == (["snoozed"], [])
    assert (finish().ending, ran) == ("done", ["ship", "release"])


@pytest.mark.parametrize(("how", "ending"), [("shutdown", "interrupted"), ("time limit", "retry")])
def test_no_step_starts_while_an_interrupt_unwinds(routed, jobs, effect, ran, how, ending):
    def work():
        ran.append("work")
        while len(ran) == 1:
            current_job().shut_down() if how == "shutdown" else time.sleep(0.01)

    @routed(time_limit=300 if how == "time limit" else None)
    def job():
        with suppress(BaseException):
            try:
                step.run("work", work)
            except BaseException:
                step.run("refund", effect, "refund")

    job.send()
    assert jobs.drain(raise_errors=False)[0].ending == ending
    assert "refund" not in ran


def test_a_value_that_cannot_be_stored_is_refused_whatever_the_job_catches(routed, refused, effect, ran):
    @routed()
    def job():
        try:
            step.run("charge", lambda: effect("charge") and object())
        except Exception:
            step.run("fallback", effect, "fallback")

    job.send()
    refused("step 'charge' ran, but cannot finish")
    assert ran == ["charge"]


class Reason(enum.Enum):
    FUNDS = 1


class Declined(Exception):
    def __init__(self, amount, *, reason):
        super().__init__(f"declined {amount}")
        self.amount, self.reason, self.detail = amount, reason, {"codes": (1, b"\0"), 2: [float("inf")]}


def _raised(fn, *args):
    try:
        fn(*args)
    except BaseException as error:
        return error


def _refuse(what):
    raise StepError(what)


def _again(error):
    return stored_errors.rebuild(stored_errors.dump(error), _refuse)


@pytest.mark.parametrize(
    ("error", "attributes"),
    [
        (Declined(Decimal("1.50"), reason=Reason.FUNDS), ["amount", "reason", "detail"]),
        (KeyError("a\0\ud800"), []),
        (_raised(open, "/no/such/file"), ["errno", "filename", "strerror"]),
        (OSError(errno.ENOENT, "gone"), ["errno", "filename"]),
        (_raised(json.loads, "{"), ["pos", "doc", "msg"]),
        (_raised(b"\xff".decode), ["start", "object"]),
        (subprocess.CalledProcessError(2, ["ls"], b"out"), ["returncode", "output"]),
        (SystemExit(3), ["code"]),
        (StopIteration(3), ["value"]),
        (dramatiq.Retry("later", delay=5), ["delay"]),
    ],
)
def test_an_error_comes_back_with_its_class_text_and_attributes(error, attributes):
    again = _again(error)
    assert (type(again), str(again), again.args) == (type(error), str(error), error.args)
    assert [getattr(again, name) for name in attributes] == [getattr(error, name) for name in attributes]


def test_drivers_errors_come_back_with_their_codes(url):
    engine = sqlalchemy.create_engine("postgresql+psycopg2://", creator=lambda: psycopg2.connect(url))
    with engine.connect() as connection, psycopg.connect(url) as three:
        errors = [_raised(connection.exec_driver_sql, "SELECT 1/0"), _raised(three.execute, "SELECT 1/0")]
    engine.dispose()
    wrapped, plain = again = [_again(error) for error in errors]
    assert all(
        isinstance(one, type(error)) and str(one) == str(error)
        for one, error in zip(again, errors, strict=True)
    )
    assert (wrapped.orig.pgcode, wrapped.__cause__.pgcode, plain.sqlstate) == ("22012",) * 3


def test_groups_local_classes_and_classes_in_c_come_back():
    class Local(LookupError):
        pass

    group = _again(ExceptionGroup("two", [Local(1), ValueError(2)]))
    assert [type(one) for one in group.subgroup(Local).exceptions] == [Local]
    invalid = _again(error := _raised(pydantic.TypeAdapter(int).validate_python, "x"))
    assert (isinstance(invalid, pydantic.ValidationError), str(invalid)) == (True, str(error))
    with pytest.raises(StepError, match="'errors'"):
        invalid.errors()


def test_a_class_that_is_not_loaded_is_not_imported():
    text = stored_errors.dump(Declined(1, reason=None)).replace(Declined.__module__, "this")
    again = stored_errors.rebuild(text, _refuse)
    assert (type(again).__name__, type(again).__bases__, again.amount) == ("Declined", (Exception,), 1)


def test_an_attribute_that_could_not_be_stored_is_refused(routed, refused):
    def fetch():
        raise Declined(1, reason=object())

    @routed()
    def job():
        try:
            step.run("fetch", fetch)
        except Declined as error:
            with suppress(Exception):
                print(error.reason)
            step.sleep("replay", DAY)

    job.send()
    refused("the attribute 'reason' of a Declined could not be stored")


@pytest.fixture(params=["blocking", "awaited"])
def one_step(request, routed, ran):
    """Sends a job of one step with these options, which notes how the step ends."""

    def send(fn, *args, **options):
        runner = step.with_options(**options)

        def blocking():
            try:
                ran.append(runner.run("it", fn, *args))
            except (TimeoutError, KeyError) as error:
                ran.append(step.run("caught", str, type(error).__name__))

        async def awaited():
            try:
                ran.append(await runner.arun("it", fn, *args))
            except (TimeoutError, KeyError) as error:
                ran.append(await step.arun("caught", str, type(error).__name__))

        return routed(actor_name="job")(locals()[request.param]).send()

    send.awaited = request.param == "awaited"
    return send


def test_a_steps_backoff_holds_no_thread_and_uses_no_attempt(one_step, broker, jobs, effect, ran):
    message = one_step(effect, "a", 2, max_retries=2, min_backoff=timedelta(hours=1))
    assert [run.ending for run in jobs.drain(ahead=timedelta(minutes=59))] == ["snoozed"]
    broker.control.retry(message)  # It runs, and goes on waiting.
    assert [run.ending for run in jobs.drain(ahead=timedelta(hours=2))] == ["snoozed"] * 2
    assert [(run.ending, run.attempt) for run in jobs.drain(ahead=timedelta(minutes=2))] == [("done", 1)]
    assert (ran, jobs.steps(message)[0].failures) == (["a"] * 4, ["OSError"] * 2)


@pytest.mark.parametrize(
    ("options", "tries"),
    [
        ({"max_retries": 2}, 3),
        ({"throws": OSError}, 1),
        ({"retry_when": lambda retries, error: retries < 1}, 2),
    ],
)
def test_a_step_that_is_out_of_retries_gets_one_more_only_from_an_operator(
    one_step, broker, finish, effect, ran, options, tries
):
    message = one_step(effect, "a", tries, **options)
    assert (finish()[2:4], len(ran)) == ((1, "dead"), tries)
    broker.control.retry(message)
    assert finish().ending == "done"


def test_a_steps_last_failure_can_be_caught(one_step, finish, effect, ran):
    one_step(effect, "a", 9, KeyError, max_retries=1)
    assert (finish().ending, ran) == ("done", ["a", "a", "KeyError"])


def test_a_steps_time_limit_fails_only_that_step(one_step, finish, ran):
    def blocking():
        ran.append("slow")
        subprocess.run(["sleep", "60"])

    async def awaited():
        ran.append("slow")
        await asyncio.sleep(60)

    one_step(awaited if one_step.awaited else blocking, time_limit=100, max_retries=1, min_backoff=0)
    assert (finish()[2:4], ran) == ((1, "done"), ["slow", "slow", "TimeoutError"])


def test_the_jobs_time_limit_outlasts_a_steps(routed, jobs):
    @routed(time_limit=500, max_retries=0)
    def job():
        with suppress(TimeoutError):
            step.with_options(time_limit=10).run("slow", lambda: [time.sleep(0.01) for _ in range(3000)])
        while True:
            time.sleep(0.01)

    job.send()
    assert type(jobs.drain(raise_errors=False)[0].error).__name__ == "TimeLimitExceeded"


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"max_retry": 1}, "Did you mean 'max_retries'"),
        ({"throws": 3}, "exception class"),
        ({"time_limit": "1s"}, "timedelta"),
    ],
)
def test_a_bad_option_is_explained(options, text):
    with pytest.raises(OptionError, match=text):
        step.with_options(**options)


def test_a_stored_step_clears_the_count_of_crashes(routed, database, start_worker, ran):
    def crash():
        database.query(
            "SELECT dramatiq.take_back(worker, 'work', '{}', 'crashed', NULL, NULL) FROM dramatiq.queue"
        )

    @routed()
    def job():
        for n in range(6):
            step.run("work", ran.append, n)
            if ran[-1] == n:
                ran.append("crash")
                crash()

    start_worker()
    wait_for_state(database, message := job.send(), "done")
    assert [ending for ending, _ in endings(database, message)] == ["crashed"] * 6 + ["done"]
    assert job_row(database, message)["crashes"] == 1


def test_a_stub_takes_the_place_of_a_steps_function(routed, jobs, effect, ran):
    def price(item) -> Decimal:
        raise AssertionError

    message = routed(actor_name="job")(lambda: ran.append(step.run("price", price, 3))).send()
    jobs.stub("price", lambda item: Decimal(item))
    jobs.drain(replay=True)
    assert (ran, jobs.steps(message)[0].value) == ([Decimal(3)] * 2, "3")


@pytest.fixture(params=["blocking", "awaited"])
def fragile(request, routed, effect, ran):
    """A saga with code outside its steps, which fails in the runs that are given."""

    def send(*failing):
        runs = itertools.count(1)

        def blocking():
            run = next(runs)
            try:
                step.run("charge", effect, "charge")
                effect("connect", fails=99 * (run in failing))
                step.sleep("wait", DAY)
                step.run("ship", effect, "ship")
            except OSError:
                step.run("refund", effect, "refund")
                raise

        async def awaited():
            run = next(runs)
            try:
                await step.arun("charge", effect, "charge")
                effect("connect", fails=99 * (run in failing))
                await step.asleep("wait", DAY)
                await step.arun("ship", effect, "ship")
            except OSError:
                await step.arun("refund", effect, "refund")
                raise

        routed(actor_name="job")(locals()[request.param]).send()

    return send


def test_a_job_that_refunded_for_an_error_of_its_own_does_not_ship(fragile, finish, ran):
    fragile(1)
    last = finish()
    assert (last.ending, [one for one in ran if one != "connect"]) == ("dead", ["charge", "refund"])
    assert "step 'refund' ran because of an error from outside any step" in str(last.error)


def test_an_error_that_only_a_replay_meets_sets_off_no_compensation(fragile, finish, ran):
    fragile(2)
    assert (finish().ending, [one for one in ran if one != "connect"]) == ("done", ["charge", "ship"])
