"""Jobs that the last release left half done finish on this one, and repeat nothing that they had stored."""

import json
import re
from datetime import timedelta
from typing import NamedTuple

import pytest

from mainline_jobs.store import sandbox
from mainline_jobs.store.databases import scratch_database_on
from tests import released
from tests.support import App, state_of, wait_until

SHARED = """
import psycopg
from dramatiq.results import ResultFailure
from mainline_jobs import step

HOUR = timedelta(hours=1)
UPGRADED = "UPGRADED" in os.environ
if UPGRADED:
    from mainline_jobs import Cancelled
else:
    Cancelled = ()

registry.add_queue("work", budget=4)
JOBS = []

def job(fn):
    registry.add_kind(fn.__name__, queue="work")
    JOBS.append(actor(fn, min_backoff=HOUR, max_backoff=HOUR, store_results=True))

def tries(what):
    with open("notes") as notes:
        return notes.read().splitlines().count(f"{current_job().kind} {what}")

def do(what, failures=0):
    '''Note an effect, whose first so many tries fail.'''
    note(current_job().kind, what)
    if tries(what) <= failures:
        raise ConnectionError(what)
    return what

registry.add_kind("child", queue="work")

@actor(max_retries=0)
def child(parent, name):
    step.run("start", note, parent, name)
    if name == "slow":
        step.sleep("work", HOUR)
    if name == "broken" and not UPGRADED:
        raise ValueError(name)
    return name

def children(*names):
    return [child.message(current_job().kind, name) for name in names]
"""

# Their blocking twins are made by `blocking`.
AWAITED = """
@job
async def async_asleep():
    done = [await step.arun("pack", do, f"pack-{n}") for n in range(2)]
    await step.asleep("rest", timedelta(0))
    await step.asleep("rest", HOUR)
    return [*done, await step.arun("pack", do, "pack-2")]

@job
async def async_waiting():
    first = await step.await_for("answer")
    try:
        await step.await_for("objection", timeout=timedelta(0))
    except TimeoutError:
        await step.arun("remind", do, "remind")
    return [first, await step.await_for("answer"), await step.await_for("early")]

@job
async def async_timing_out():
    await step.arun("ask", do, "ask")
    try:
        await step.await_for("nothing", timeout=HOUR)
    except TimeoutError:
        return await step.arun("give up", do, "give-up")

@job
async def async_calling():
    first = await step.acall("children", children("first"))
    return first + await step.acall("children", children("quick", "slow"))

@job
async def async_calling_with_a_dead_child():
    dead, slow = await step.acall("children", children("broken", "slow"), return_exceptions=True)
    return [dead.orig_exc_type, slow]

@job
async def async_failing_of_a_child_that_is_then_retried():
    return await step.acall("children", children("quick", "broken"))

@job
async def async_gone_on_from_a_child_that_is_then_retried():
    try:
        return await step.acall("children", children("broken"))
    except ResultFailure as failure:
        await step.arun("refund", do, "refund")
        await step.asleep("rest", HOUR)
        return failure.orig_exc_type

@job
async def async_retrying_a_step():
    return [await step.arun("send", do, "first"), await step.arun("send", do, "second", failures=1)]

@job
async def async_retrying_after_a_loop_of_tries():
    for _ in range(3):
        try:
            charged = await step.arun("charge", do, "charge", failures=1)
            break
        except ConnectionError:
            pass
    return [charged, await step.arun("ship", do, "ship", failures=1)]

async def async_debit(connection):
    await connection.execute("INSERT INTO debit VALUES (%s)", [current_job().kind])
    return do("debit")

@job
async def async_retrying_after_a_second_transaction():
    async with await psycopg.AsyncConnection.connect(os.environ["DATABASE_URL"]) as connection:
        for _ in range(3):
            async with broker.using(connection):
                debited = await step.arun("debit", async_debit, connection)
            if tries("debit") > 1:
                await connection.commit()
                break
            await connection.rollback()
    return [debited, await step.arun("ship", do, "ship", failures=1)]

@job
async def async_cancelled():
    await step.arun("reserve", do, "reserve")
    try:
        await step.await_for("payment")
        await step.arun("ship", do, "ship")
    except Cancelled:
        await step.arun("release", do, "release")
        await step.await_for("early")
        await step.arun("apologise", do, "apologise")
        raise
"""

SIDE_BY_SIDE = """
@job
async def async_side_by_side():
    async def after(name, wait):
        await wait
        return await step.arun(name, do, name)

    return await asyncio.gather(
        after("slept", step.asleep("rest", HOUR)),
        after("signalled", step.await_for("payment")),
        step.arun("get", do, "left"),
        step.arun("get", do, "right"),
    )
"""


def blocking(source):
    source = source.replace("await step.a", "step.").replace("AsyncConnection.", "")
    return re.sub(r"\b(async|await) ", "", source).replace("async_", "sync_")


class Case(NamedTuple):
    left: str  # The state in which the last release leaves it.
    effects: str  # All of them, on both releases.
    result: object
    state: str = "done"


CASES = {
    "asleep": Case("scheduled", "pack-0 pack-1 pack-2", ["pack-0", "pack-1", "pack-2"]),
    "waiting": Case("scheduled", "remind", ["before", "after", "kept"]),
    "timing_out": Case("scheduled", "ask give-up", "give-up"),
    "calling": Case("blocked", "first quick slow", ["first", "quick", "slow"]),
    "calling_with_a_dead_child": Case("blocked", "broken slow", ["ValueError", "slow"]),
    "failing_of_a_child_that_is_then_retried": Case("retrying", "broken quick", ["quick", "broken"]),
    "gone_on_from_a_child_that_is_then_retried": Case("scheduled", "broken refund", "ValueError"),
    "retrying_a_step": Case("retrying", "first second second", ["first", "second"]),
    "retrying_after_a_loop_of_tries": Case("retrying", "charge charge ship ship", ["charge", "ship"]),
    "retrying_after_a_second_transaction": Case("retrying", "debit debit ship ship", ["debit", "ship"]),
    "cancelled": Case("scheduled", "apologise release reserve", None, "cancelled"),
}
KINDS = {f"{sort}_{name}": case for name, case in CASES.items() for sort in ("sync", "async")}
KINDS["async_side_by_side"] = Case(
    "scheduled", "left right signalled slept", ["slept", "signalled", "left", "right"]
)

BEFORE = """
from mainline_jobs.testing import open_sandbox

assert not hasattr(step, "with_options"), "this is not the last release"
with open_sandbox(broker, os.environ["DATABASE_URL"]) as jobs:
    ids = {one.actor_name: one.send().message_id for one in JOBS}
    for id in ids.values():
        broker.signal(id, "answer", "before")
        broker.signal(id, "early", "kept")
    jobs.drain(raise_errors=False)
    print(json.dumps({kind: (id, broker.job(id).state) for kind, id in ids.items()}))
"""

AFTER = """
ids = {ids!r}
for kind, id in ids.items():
    if kind.endswith("_waiting"):
        broker.signal(id, "answer", "after")
    elif kind.endswith("_side_by_side"):
        broker.signal(id, "payment")
    elif kind.endswith("_cancelled"):
        assert broker.control.cancel(id) == 1
assert broker.control.retry(*{children!r}) == 4
"""


class Upgrade(NamedTuple):
    app: App
    ids: dict
    left: dict


@pytest.fixture(scope="module")
def upgrade(server_url, tmp_path_factory):
    """The last release has run each job as far as it would go, and an hour later this one has a worker."""
    last_release = released.unpack(tmp_path_factory.mktemp("release"))
    with scratch_database_on(server_url) as url:
        app = App(tmp_path_factory.mktemp("app"), url)
        try:
            app.write(SHARED + AWAITED + blocking(AWAITED) + SIDE_BY_SIDE)
            app.database.query("CREATE TABLE debit (kind text)")
            found = json.loads(app.python(BEFORE, **last_release))
            ids = {kind: id for kind, (id, _) in found.items()}

            app.env["UPGRADED"] = "1"
            migrated = app.run("migrate")
            assert migrated.returncode == 0, migrated.stderr
            dead = app.database.query(
                "SELECT id::text FROM dramatiq.job WHERE state = 'dead' AND message::text ~ 'then_retried'"
            )
            app.python(AFTER.format(ids=ids, children=[id for (id,) in dead]))
            with app.database.connect() as connection:
                sandbox.skip(connection, timedelta(hours=1))
            app.worker()
            yield Upgrade(app, ids, {kind: state for kind, (_, state) in found.items()})
        finally:
            app.close()


@pytest.mark.parametrize("kind", KINDS)
def test_a_job_of_the_last_release_finishes_with_no_effect_repeated(upgrade, kind):
    app, id, case = upgrade.app, upgrade.ids[kind], KINDS[kind]
    assert upgrade.left[kind] == case.left

    wait_until(
        lambda: state_of(app.database, id) in ("done", "dead", "cancelled"),
        what=lambda: app.run("show", id).stdout,
    )

    [(state, result)] = app.database.query("SELECT state, result FROM dramatiq.job WHERE id = %s", [id])
    assert (state, result) == (case.state, case.result), app.run("show", id).stdout
    effects = sorted(line.split()[1] for line in app.notes if line.split()[0] == kind)
    assert effects == case.effects.split()
    debits = app.database.query("SELECT kind FROM debit WHERE kind = %s", [kind])
    assert len(debits) == ("debit" in effects)
