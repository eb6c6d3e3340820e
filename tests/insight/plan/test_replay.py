from dataclasses import replace
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mainline_jobs.insight.plan import advice
from mainline_jobs.insight.plan.replay import After, Attempt, Flow, Replay, Rules
from mainline_jobs.routing import Queue


def job(kind, ready=0.0, lasts=1.0, queue="work", **more):
    return Attempt(Flow(queue, kind), ready, ready, ready + lasts, **more)


def rules_for(attempts, threads, **more):
    return Rules({a.flow: a.flow.queue for a in attempts}, {a.flow.queue: threads for a in attempts}, **more)


def waits(attempts, threads, **more):
    replay = Replay(rules_for(attempts, threads, **more)).run(attempts)
    return {kind: waited for (_, kind), waited in replay.waits.items()}


def test_jobs_wait_for_a_thread_in_their_own_queue_only():
    attempts = [*(job("scan") for _ in range(5)), job("cron", ready=0.5, queue="other")]
    assert waits(attempts, 2) == {"scan": [0, 0, 1, 1, 2], "cron": [0]}


def test_a_lower_priority_number_goes_first_but_interrupts_nothing():
    attempts = [job("first"), job("plain", 0.25), job("urgent", 0.5, priority=-1)]
    assert waits(attempts, 1) == {"first": [0], "urgent": [0.5], "plain": [1.75]}


def test_overheads_are_a_pickup_on_a_free_thread_and_a_handover_on_a_busy_one():
    attempts = [job("a", pickup=0.25), job("b", pickup=0.25)]
    assert waits(attempts, 1, handover=0.125) == {"a": [0.25], "b": [1.375]}


def test_jobs_that_share_a_key_take_turns_without_holding_a_thread():
    attempts = [job("sync", key="x"), job("sync", key="x"), job("other", key="x")]
    assert waits(attempts, 2) == {"sync": [0, 1], "other": [0]}


def test_a_rate_limit_holds_back_its_kind_alone():
    attempts = [*(job("mail") for _ in range(5)), job("other", ready=2)]
    assert waits(attempts, 9, rates={"mail": [(2, 10.0)]}) == {"mail": [0, 0, 10, 10, 20], "other": [0]}


@pytest.mark.parametrize(("fair", "wait"), [(True, 0.5), (False, 2.5)])
def test_a_newcomer_gets_the_next_thread_unless_the_queue_goes_by_arrival(fair, wait):
    queues = {"work": Queue("work", 2, fair=fair)}
    backlog = [job("scan", tenant="large") for _ in range(6)]
    assert waits([*backlog, job("cron", 0.5)], 2, queues=queues)["cron"] == [wait]
    by_tenant = waits([*backlog, job("scan", 0.5, tenant="small")], 2, queues=queues)["scan"]
    assert [one for one in by_tenant if one % 1] == [wait]


def test_threads_are_shared_and_not_starts():
    attempts = [*(job("slow", lasts=10) for _ in range(9)), *(job("quick") for _ in range(20))]
    assert max(waits(sorted(attempts, key=lambda one: one.flow.kind), 4)["quick"]) <= 10


@pytest.mark.parametrize("fair", [True, False])
def test_a_tenant_that_is_held_by_a_limit_holds_up_nobody(fair):
    attempts = [*(job("a", tenant="t") for _ in range(3)), *(job("b") for _ in range(3))]
    queues = {"work": Queue("work", 9, tenant_limit=1, fair=fair)}
    assert waits(attempts, 9, queues=queues) == {"a": [0, 1, 2], "b": [0, 0, 0]}
    rates = {"a": [(2, 5.0), (1, 2.0)], "b": [(1, 5.0)]}
    assert waits(attempts, 9, queues=queues, tenant_rates=rates) == {"a": [0, 2, 5], "b": [0, 0, 0]}


def test_a_child_arrives_when_its_last_parent_would_have_ended():
    parents = [job("parent", awaited=True) for _ in range(3)]
    child = job("child", ready=1, queue="other", after=After(parents, lag=0.0))
    attempts = [*parents, child, job("blocker", ready=2.5, queue="other")]
    assert waits(attempts, 3)["child"] == [0]
    assert waits(attempts, 1)["child"] == [0.5]


@st.composite
def workloads(draw, plain=False):
    seconds = st.integers(0, 20).map(float)
    attempts = []
    for ready in sorted(draw(st.lists(seconds, min_size=1, max_size=25))):
        attempt = job(draw(st.sampled_from("abc")), ready, draw(seconds) + 1)
        if not plain:
            attempt.priority, attempt.key = draw(st.integers(0, 2)), draw(st.sampled_from([None, "x", "y"]))
            attempt.tenant = draw(st.sampled_from(["", "s", "t"]))
            if attempts and draw(st.booleans()):
                attempt.after = After([draw(st.sampled_from(attempts))], draw(seconds))
                attempt.after.attempts[0].awaited = True
        attempts.append(attempt)
    return attempts


@settings(deadline=None, database=None)
@given(workloads(), st.integers(1, 4), st.integers(1, 3), st.sampled_from([None, 1, 2]), st.booleans())
def test_every_attempt_is_replayed_once_whatever_holds_it(attempts, threads, rate, tenant_limit, fair):
    limits = {"rates": {"a": [(rate, 7.0)]}, "tenant_rates": {"a": [(1, 3.0)], "b": [(rate, 5.0)]}}
    queues = {"work": Queue("work", 1, tenant_limit=tenant_limit, fair=fair)}
    waited = [wait for kind in waits(attempts, threads, queues=queues, **limits).values() for wait in kind]
    assert len(waited) == len(attempts)
    assert min(waited) >= 0


@settings(deadline=None, database=None)
@given(workloads(plain=True), st.integers(1, 30), st.integers(1, 3), st.none() | st.integers(1, 8))
def test_the_search_finds_what_trying_every_budget_finds(attempts, target, workers, fleet_limit):
    queue = Queue("work", 1, fleet_limit, timedelta(seconds=target))
    rules = rules_for(attempts, 1)

    def meets(budget):
        trial = replace(rules, threads={"work": min(budget * workers, fleet_limit or 99)})
        return max(map(max, Replay(trial).run(attempts).waits.values())) <= target

    expected = next(filter(meets, range(1, 26)), None)
    assert advice.smallest_budget(queue, workers, attempts, rules, {}) == expected


@settings(deadline=None, database=None)
@given(st.integers(1, 5000), st.floats(1.0001, 1000), st.floats(0, 1), st.sampled_from([0, 0.05]))
def test_the_search_ends_close_to_the_least_however_misleading_the_waits(least, over, under, slack):
    tried = []

    def longest(budget):
        tried.append(budget)
        return over if budget < least else under

    found = advice._least(longest, 1, 10_000, slack)
    assert found * (1 - slack) <= least <= found
    assert len(tried) < 80


def test_the_search_sees_a_backlog_that_builds_over_many_slices():
    attempts = [job("a", ready=n, lasts=1.01) for n in range(12_000)]
    queue = Queue("work", 1, max_wait=timedelta(seconds=100))
    assert advice.smallest_budget(queue, 1, attempts, rules_for(attempts, 1), {}) == 2
