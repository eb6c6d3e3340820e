"""What follows a kind to its new name, and back."""

import threading
from dataclasses import dataclass
from datetime import timedelta

import psycopg
import pytest

from mainline_jobs import RoutingError, step
from mainline_jobs.insight.doctor import examine
from mainline_jobs.insight.jobs import show_job
from mainline_jobs.insight.status import why_queue
from mainline_jobs.store import claims
from mainline_jobs.store.claims import BEGINNING, Request
from tests.support import job_row, state_of, wait_for_state, wait_until

HOUR = timedelta(hours=1)


@dataclass
class Receipt:
    order: int


def stored_names(database):
    return dict(database.query("SELECT name, kind FROM dramatiq.kind_name"))


def kinds(database):
    return {kind for (kind,) in database.query("SELECT kind FROM dramatiq.job WHERE state <> 'done'")}


def claim(release, kind):
    """The ids of the jobs that the release's worker gets under this name."""
    member = release.group.membership
    lane = {"kinds": [kind], "priorities": [0], "tenants": [""], "heads": [BEGINNING], "quotas": [9]}
    with release.broker.database.connect() as connection:
        rows, _ = claims.trip(connection, Request(member.id, member.epoch, "work", free=9, **lane))
    return [row.id for row in rows]


@pytest.fixture
def both(release):
    """Makes a release that has `old`, and one that has renamed it to `new`. Only the first has a worker."""

    def both(**options):
        before, after = release(), release()
        old, new = before.add("old", **options), after.add("new", formerly=["old"], **options)
        return before.enter(), old, after, new

    return both


@pytest.mark.parametrize(
    ("live", "stored"),
    [
        (["a", "a b"], "a"),
        (["a b", "a b c"], "b"),
        (["a b", "b c"], "b"),
        (["a", "a b c"], "a"),
        (["a b", "b"], "b"),
        (["a b c"], "c"),
    ],
)
def test_jobs_are_stored_under_the_newest_name_that_every_live_worker_knows(release, database, live, stored):
    actors = []
    for names in live:
        *formerly, name = names.split()
        actors.append((one := release()).add(name, formerly=formerly))
        one.enter()
    for actor in actors:
        actor.send()
        actor.send_with_options(delay=HOUR)
    assert kinds(database) == {stored}
    assert database.query("SELECT kind FROM dramatiq.route") == [(stored,)]
    assert examine(database).checks["routing"] == "ok"


def test_a_new_sender_needs_no_new_worker(both, database):
    before, _, _, new = both()
    message = new.send()
    assert message.actor_name == "new"
    assert claim(before, "old") == [message.message_id]


def test_jobs_schedules_and_pauses_follow_a_kind_and_follow_it_back(both, database, rename):
    before, old, after, new = both(every=HOUR)
    running = old.send()
    claim(before, "old")
    sent = [running, old.send(), old.send_with_options(delay=HOUR), old.send_with_options(after=[running])]
    before.broker.control.cancel(cancelled := old.send())
    before.broker.schedules.set("routed", old.message(), every=HOUR)
    before.broker.schedules.set("pinned", old.message_with_options(queue="work"), every=HOUR)
    before.broker.control.pause(kind="old")
    ticks = database.query("SELECT next_tick FROM dramatiq.timetable ORDER BY stored, name")

    def everything_is_named(name):
        rename()
        assert kinds(database) == {name}
        assert database.query("SELECT name FROM dramatiq.paused") == [(name,)]
        timetable = database.query("SELECT kind, next_tick FROM dramatiq.timetable ORDER BY stored, name")
        assert timetable == [(name, tick) for (tick,) in ticks]
        assert [(one.name, one.kind) for one in after.broker.schedules.list(kind=new)] == [
            ("pinned", "new"),
            ("routed", "new"),
        ]
        assert examine(database).checks["schedules"] == examine(database).checks["stranded"] == "ok"

    after.enter()
    everything_is_named("old")
    before.leave()
    old.send()
    before.broker.schedules.set("routed", old.message(), every=HOUR)
    everything_is_named("new")
    before.enter()
    everything_is_named("old")

    after.broker.control.resume(kind="new")
    assert database.query("SELECT FROM dramatiq.paused") == []
    assert after.broker.control.retry(kind="new", state="cancelled") == 1
    assert state_of(database, cancelled) == "ready"
    assert before.broker.control.cancel(kind="new") == len(sent) + 2


def test_a_key_is_one_key_under_both_names_even_while_jobs_are_being_renamed(both, database, rename):
    before, old, after, new = both()
    holder, *waiters = [old.send_with_options(concurrency_key=1) for _ in range(4)]
    unique = old.send_with_options(unique_key=1, delay=HOUR)
    after.enter()
    assert claim(after, "old") == [holder.message_id]
    before.leave()

    late, twin = new.send_with_options(concurrency_key=1), new.send_with_options(unique_key=1, delay=HOUR)
    assert why_queue(database, "work").reason == "renaming"
    while database.query("SELECT dramatiq.rename_some(1)")[0][0]:
        assert claim(after, "new") + claim(after, "old") == []
    assert claim(after, "new") == []
    assert after.broker.job(twin).id == unique.message_id
    assert job_row(database, late)["hold"] == "key"

    after.broker.control.cancel(holder)
    after.leave()
    after.work()
    wait_for_state(database, late, "done")
    starts = [job_row(database, message)["started_at"] for message in (*waiters, late)]
    assert starts == sorted(starts)


def test_a_rate_limit_remembers_the_starts_under_the_old_name(both, rename):
    before, old, after, new = both(rate_limit=(3, HOUR))
    for _ in range(2):
        old.send()
    after.enter()
    assert len(claim(after, "old")) == 2
    before.leave()
    rename()
    for _ in range(2):
        new.send()
    assert len(claim(after, "new")) == 1


def test_a_kind_does_not_wait_behind_its_old_name_for_a_named_limit(both, database, rename):
    before, old, after, new = both(limit="api")
    for release in before, after:
        release.broker.registry.add_limit("api", rate=(10, HOUR))
    after.enter()
    old.send_with_options(cost=3)
    costly = old.send_with_options(cost=8)
    assert (len(claim(after, "old")), claim(after, "old")) == (1, [])
    database.query("UPDATE dramatiq.limit_state SET line = jsonb_set(line, '{work old, patience}', '60')")
    database.query("SELECT dramatiq.cancel(%s::uuid[])", [[costly.message_id]])
    before.leave()
    rename()
    cheap = new.send()
    assert claim(after, "new") == [cheap.message_id]


def test_a_send_that_commits_after_the_rename_is_not_left_behind(both, database, url, rename):
    before, old, after, _ = both()
    with psycopg.connect(url) as connection:
        with before.broker.using(connection):
            message = old.send_with_options(concurrency_key=1)
        after.enter()
        before.leave()
        rename()
    assert claim(after, "old") == []
    rename()
    assert claim(after, "new") == [message.message_id]


@pytest.mark.parametrize("names", [["old"], ["old", "other"]])
def test_a_former_name_cannot_go_to_another_kind(both, release, database, names):
    before, _, after, _ = both()
    after.enter()
    before.leave()
    reuser = release()
    reuser.add("new")
    reuser.add(names[-1], formerly=names[:-1])
    with pytest.raises(RoutingError, match="'old' and 'new' are names of one renamed kind"):
        reuser.enter()
    assert stored_names(database) == {"old": "new", "new": "new"}
    assert "names of one renamed kind" in str(examine(database, reuser.broker.registry))


def test_a_new_secret_is_masked_in_jobs_of_a_name_that_formerly_has_dropped(both, release, database):
    before, old, after, _ = both()
    message = old.send("4111-1111")
    after.enter()
    before.leave()
    later = release()
    later.add("new", lambda card: None, secret=["card"])
    later.enter()
    assert "4111" not in str(show_job(database, message.message_id))


@pytest.mark.parametrize("rolling", [False, True])
def test_a_merge_of_two_kinds_can_be_rolled_back(release, database, rename, rolling):
    before, after = release(), release()
    old, _ = before.add("old"), before.add("new")
    new = after.add("new", formerly=["old"])
    before.enter()
    for change in (after.enter, before.leave) if rolling else (before.leave, after.enter):
        change()
    rename()
    assert stored_names(database) == {"old": "new", "new": "new"}
    message = new.send()
    before.enter()
    after.leave()
    assert stored_names(database) == {}
    assert [job_row(database, one)["kind"] for one in (message, old.send())] == ["new", "old"]


@pytest.mark.parametrize(
    ("sender", "worker"),
    [("old", "old new"), ("old new", "old"), ("old", "new"), ("new", "old")],
    ids=["renamed", "rolled back", "formerly dropped", "rolled back further"],
)
def test_callbacks_pipelines_schedules_results_and_calls_under_way_survive(
    release, database, ran, sender, worker
):
    may_end = threading.Event()

    def declare(names):
        *formerly, name = names.split()
        one = release()

        def receipt(*args) -> Receipt:
            ran.append((name, args[0] if isinstance(args[0], str) else "callback"))
            return Receipt(7)

        def caller():
            [called] = step.call("ask", [one.receipt.message("called")])
            if not may_end.is_set():
                step.sleep("until the deploy", HOUR)
            ran.append((name, called))

        one.receipt = one.add(name, receipt, formerly, store_results=True)
        one.caller, one.first = one.add("caller", caller), one.add("first")
        return one

    declare("old new").enter().leave()  # The database has seen the rename.
    before, after = declare(sender), declare(worker)
    before.work()
    caller = before.caller.send()
    wait_until(lambda: before.broker.job(caller).step == "until the deploy")
    before.stop()
    ran.clear()
    receipt = before.receipt
    direct = receipt.send("direct")
    head = before.first.message_with_options(
        on_success=receipt, pipe_target=receipt.message("piped").asdict()
    )
    before.broker.enqueue(head)
    before.broker.schedules.set("often", receipt.message("tick"), every=HOUR)
    database.query("UPDATE dramatiq.stored_schedule SET next_tick = now() - interval '1 hour'")
    may_end.set()
    after.work()
    after.broker.control.retry(caller)

    name = worker.split()[-1]
    expected = [(name, what) for what in ("direct", "callback", "piped", "tick", Receipt(7))]
    wait_until(lambda: all(one in ran for one in expected), what=lambda: ran)
    wait_for_state(database, direct, "done")
    reader = declare(sender).broker  # It has never been a worker.
    assert reader.job(direct).result == Receipt(7)
    assert reader.job(direct).kind == receipt.actor_name


def test_an_idempotency_key_is_taken_under_every_name_that_the_kind_has_had(both, release, rename):
    before, old, after, new = both()
    first = old.send_with_options(idempotency_key=1)
    assert new.send_with_options(idempotency_key=1).message_id == first.message_id
    after.enter()
    before.leave()
    rename()
    second = new.send_with_options(idempotency_key=2)
    for actor in (old, new, release().add("new")):
        repeats = [actor.send_with_options(idempotency_key=key).message_id for key in (1, 2)]
        assert repeats == [first.message_id, second.message_id]
        assert actor.broker.find(actor, 1).message_id == first.message_id
