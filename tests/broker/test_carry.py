import asyncio
from contextvars import ContextVar, copy_context
from datetime import timedelta
from uuid import uuid4

import dramatiq
import pytest

from mainline_jobs import ConfigurationError, MessageError, step
from mainline_jobs.testing import open_sandbox
from tests.support import wait_for_state, wait_until

request = ContextVar("request", default="none")


def within(value, send, *args, **kwargs):
    context = copy_context()
    context.run(request.set, value)
    return context.run(send, *args, **kwargs)


@pytest.fixture(autouse=True)
def carrying(broker):
    broker.carry(request)


@pytest.fixture(params=["plain", "async"])
def family(request, routed, ran):
    """Sends a job of every sort that can follow from one send. Each notes its label."""
    is_async = request.param == "async"
    return lambda: _family(routed, ran, is_async)


def _family(routed, ran, is_async):
    def note(label, *_):
        ran.append((label if isinstance(label, str) else "callback", request.get()))

    async def anote(label, *_):
        await asyncio.sleep(0)
        note(label)

    noter = routed(actor_name="note")(anote if is_async else note)

    def fail_once():
        if ("first try", request.get()) not in ran:
            note("first try")
            raise KeyError
        note("retry")

    def parent():
        fail_once()
        step.run("send", lambda: noter.send("child") and None)
        step.call("call", [noter.message("called")])
        note("resumed")
        request.set("changed")

    async def aparent():
        async def send():
            await noter.asend("child")

        fail_once()
        await step.arun("send", send)
        await step.acall("call", [noter.message("called")])
        note("resumed")
        request.set("changed")

    first = routed(actor_name="parent", min_backoff=1, max_backoff=1)(aparent if is_async else parent)
    (first.message_with_options(on_success=noter) | noter.message("piped")).run()
    group = dramatiq.group([noter.message("member")])
    group.add_completion_callback(noter.message("completed"))
    group.run()
    return noter


EVERY = {"first try", "retry", "child", "called", "resumed", "callback", "piped", "member", "completed"}


def test_a_value_reaches_everything_that_follows_from_a_send_and_no_other_job(
    family, ran, start_either_worker, database
):
    noter = within("r1", family)
    start_either_worker()
    wait_until(lambda: {label for label, _ in ran} == EVERY, what=lambda: ran)
    assert {value for _, value in ran} == {"r1"}
    for message in [noter.send("stranger") for _ in range(4)]:
        wait_for_state(database, message, "done")
    assert ran[-4:] == [("stranger", "none")] * 4


def test_the_sandbox_carries_as_a_worker_does(broker, url, family, ran):
    with open_sandbox(broker, url) as jobs:
        within("r1", family)
        within("the test's", jobs.drain, ahead=timedelta(seconds=1), raise_errors=False, replay=True)
    assert set(ran) == {(label, "r1") for label in EVERY}


def test_each_send_has_the_value_of_its_moment_with_its_type(broker, url, routed, ran):
    @routed()
    def note():
        ran.append(request.get())

    @routed()
    def relay():
        request.set("the job's")
        note.send()

    values = [uuid4(), 7, None, "\0é"]
    with open_sandbox(broker, url) as jobs:
        within("a schedule's", broker.schedules.set, "hourly", note.message(), every=timedelta(hours=1))
        message = note.message()
        for value in values:
            within(value, broker.enqueue_many, [message])
            jobs.drain()
        within("r1", relay.send)
        within("the test's", jobs.drain, ahead=timedelta(hours=1))
    assert ran == [*values, "the job's", "none"]


def test_what_cannot_be_carried_is_refused_by_name(broker, routed):
    with pytest.raises(MessageError, match="variable 'request' holds a list"):
        within([], routed(actor_name="note")(lambda: None).send)
    with pytest.raises(ConfigurationError, match="another ContextVar called 'request'"):
        broker.carry(ContextVar("request"))
    with pytest.raises(ConfigurationError, match="not a str"):
        broker.carry("request")


def test_an_async_job_that_carries_holds_no_thread(broker, routed):
    @routed()
    async def note(): ...

    assert not broker.thread_needs.needs_thread("note")
