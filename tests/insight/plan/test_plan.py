"""Plans from histories whose right answers can be worked out by hand."""

from datetime import timedelta

import pytest

from mainline_jobs import RoutingError
from mainline_jobs.insight.plan import Changes, make_plan
from mainline_jobs.insight.plan.history import assemble
from mainline_jobs.insight.plan.proposal import Setup
from mainline_jobs.routing import Queue
from mainline_jobs.store.reading.plan import Dependant, Recorded

SECOND = timedelta(seconds=1)
EPOCH = 1_700_000_000
PICKUP, HANDOVER = 0.004, 0.002


def ran(kind, times, queue="shared", worker="w", jobs=None, key=None):
    """`times` are each attempt's ready, started and ended."""
    columns = ([EPOCH + moment for moment in column] for column in zip(*times, strict=True))
    jobs = jobs or [hash((kind, queue, worker, n)) for n in range(len(times))]
    return Recorded(
        queue, kind, worker, jobs, *columns, [0] * len(times), [key] * len(times), [""] * len(times)
    )


def steady(kind, first=0, count=30, **more):
    return ran(kind, [(n, n + PICKUP, n + 0.1) for n in range(first, first + count)], **more)


def incident():
    """Four threads: 40 scans of 10 s at once, and then a short job every 3 s, which waits for them all."""
    free, times = [0.0] * 4, []
    for ready, lasts in [(1.0, 10)] * 40 + [(2.0 + 3 * n, 0.01) for n in range(60)]:
        started = ready + PICKUP if free[0] < ready else free[0] + HANDOVER
        free = sorted([*free[1:], started + lasts])
        times.append((ready, started, started + lasts))
    return [ran("scan", times[:40]), ran("cron", times[40:])]


def plan(recorded, queue=None, children=(), routed=None, live=None, **changes):
    queue = queue or Queue("shared", 4, max_wait=SECOND, fair=False)
    routes = routed or {part.kind: queue.name for part in recorded}
    queues = {name: Queue(name, 1) for name in routes.values()} | {queue.name: queue}
    return make_plan(assemble(recorded, children, ()), Setup(queues, routes, live or {}), Changes(**changes))


def test_an_unchanged_setup_replays_to_the_waits_that_were_recorded():
    found = plan(incident())
    assert (found.pickup, found.handover) == pytest.approx((PICKUP, HANDOVER), abs=1e-5)
    for kind in found.queues[0].kinds:
        assert vars(kind.predicted_wait) == pytest.approx(vars(kind.actual_wait), abs=1e-4)


def test_one_wait_for_a_worker_to_boot_does_not_set_the_predictions_from_a_short_history():
    boot = ran("mail", [(-20, -19.2, -19.1)])
    few = steady("mail", first=-10, count=3, jobs=[1, 2, 3])
    scans = ran("scan", [(0, PICKUP, 10)] * 4)
    behind = ran("cron", [(1 + n, 10 + HANDOVER + n / 50, 10.01 + n / 50) for n in range(8)])
    found = plan([boot, few, scans, behind], budgets={"shared": 100})
    cron = next(kind for kind in found.queues[0].kinds if kind.kind == "cron")
    assert cron.predicted_wait.max == pytest.approx(PICKUP, abs=1e-4)


def test_a_new_queue_frees_the_quick_kind_and_shows_the_slow_one_its_price():
    found = plan(incident(), budgets={"scans": 2}, routes={"scan": "scans"})
    scans, shared = found.queues
    assert scans.predicted_wait.max == pytest.approx(19 * (10 + HANDOVER) + PICKUP, abs=1e-3)
    assert shared.actual_wait.p95 > 80
    assert shared.predicted_wait.p95 == pytest.approx(PICKUP, abs=1e-4)
    assert (shared.meets_max_wait, shared.recommended_budget, found.slow_neighbours) == (True, 1, [])


@pytest.mark.parametrize("max_wait", [SECOND, None])
def test_a_slow_kind_beside_a_quick_one_is_pointed_out(max_wait):
    [slow] = plan(incident(), Queue("shared", 4, max_wait=max_wait)).slow_neighbours
    assert (slow.kind, slow.delays) == ("scan", ["cron"])
    assert "--route scan=" in slow.text


def test_the_recommended_budget_meets_the_target_and_one_less_does_not():
    assert plan(incident()).queues[0].recommended_budget == 41
    assert plan(incident(), budgets={"shared": 41}).queues[0].meets_max_wait
    assert not plan(incident(), budgets={"shared": 40}).queues[0].meets_max_wait


def test_the_budget_is_for_each_of_the_workers():
    assert plan(incident(), live={"shared": 2}).queues[0].recommended_budget == 21
    assert plan(incident(), live={"shared": 2}, workers={"shared": 4}).queues[0].recommended_budget == 11


def test_workers_count_when_they_ran_side_by_side_and_not_when_one_replaced_another():
    assert plan([steady("a", worker="old"), steady("a", 28, worker="new")]).queues[0].workers == 1
    assert plan([steady("a", worker="one"), steady("a", worker="two")]).queues[0].workers == 2


def test_no_budget_is_recommended_past_a_fleet_limit():
    [queue] = plan(incident(), Queue("shared", 50, fleet_limit=4, max_wait=SECOND)).queues
    assert (queue.threads, queue.recommended_budget) == (4, None)
    assert "fleet limit of 4" in queue.advice


def test_no_budget_is_recommended_when_a_concurrency_key_is_the_cause():
    [queue] = plan([ran("sync", [(0, n, n + 1) for n in range(30)], key="x")]).queues
    assert (queue.meets_max_wait, queue.recommended_budget) == (False, None)


def test_a_retry_never_overtakes_the_attempt_before_it():
    tries = ran("flaky", [(n, n, n + 1) for n in range(30)], jobs=[7] * 30)
    blocker = ran("blocker", [(-1, -1, 100)])
    kinds = plan([blocker, tries], budgets={"shared": 1}).queues[0].kinds
    assert (kinds[1].predicted_wait.max, kinds[1].predicted_wait.p95) == pytest.approx((100, 0), abs=0.01)


def test_a_child_does_not_wait_while_its_parent_does():
    recorded = [
        ran("blocker", [(0, 0, 50)]),
        ran("parent", [(1, 1, 2)], jobs=[1]),
        ran("child", [(2, 2, 3)], jobs=[2]),
    ]
    kinds = plan(recorded, children=[Dependant(2, [1], EPOCH + 1)], budgets={"shared": 1}).queues[0].kinds
    assert {kind.kind: kind.predicted_wait.max for kind in kinds} == {"blocker": 0, "parent": 49, "child": 0}


def test_a_pause_is_not_taken_for_overhead():
    paused = ran("a", [(100 + n, 1000 + n, 1000.1 + n) for n in range(5)], worker="later")
    assert plan([steady("a"), paused]).queues[0].predicted_wait.max == pytest.approx(PICKUP, abs=1e-4)


def test_the_time_that_a_batch_took_to_send_is_not_charged_to_other_jobs():
    batch = ran("scan", [(10 + n / 1e5, 10.3, 20) for n in range(30)])
    starved = ran("cron", [(0, PICKUP, 0.1), *((11 + n / 4, 20 + HANDOVER, 20.1) for n in range(30))])
    cron = plan([batch, starved], budgets={"new": 1}, routes={"cron": "new"}).queues[0]
    assert cron.predicted_wait.max == pytest.approx(PICKUP, abs=1e-4)


def test_history_follows_a_changed_route_but_jobs_sent_to_a_queue_stay_there():
    routes = {"a": "shared", "b": "other"}
    rerouted = plan([steady("a", queue="other"), steady("a", 40)], routed=routes)
    assert {queue.name: queue.attempts for queue in rerouted.queues} == {"shared": 60}
    pinned = plan([steady("a", 10, queue="other"), steady("a")], routed=routes)
    assert {queue.name: queue.attempts for queue in pinned.queues} == {"other": 30, "shared": 30}


def test_a_kind_whose_queue_and_route_are_gone_is_left_out_by_name():
    found = plan([steady("a"), steady("retired", queue="old")], routed={"a": "shared"})
    assert found.attempts == 30
    assert "Left out, for want of a route: retired." in found.notes


def test_too_little_history_gets_no_recommendation():
    found = plan([steady("a", count=5)])
    assert (found.enough_history, found.queues[0].recommended_budget) == (False, None)
    assert found.notes[0].startswith("Too little history for shared")


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        (Changes(budgets={"shard": 2}), "Did you mean 'shared'"),
        (Changes(workers={"shard": 2}), "Did you mean 'shared'"),
        (Changes(budgets={"zzz": 2}), "add --route KIND=zzz"),
        (Changes(routes={"scna": "shared"}), "Did you mean 'scan'"),
        (Changes(routes={"scan": "new"}), "add --budget new=N"),
    ],
)
def test_an_unknown_name_is_refused_with_the_fix(changes, error):
    with pytest.raises(RoutingError, match=error):
        make_plan(assemble([], (), ()), Setup({"shared": Queue("shared", 1)}, {"scan": "shared"}), changes)
