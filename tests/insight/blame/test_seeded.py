"""The blame against histories whose causes are known, at every zoom."""

import random
from collections import Counter

import pytest

from mainline_jobs.insight.status import read_status
from tests.insight.blame.past import Past, shares
from tests.insight.blame.simulation import SECONDS, Simulation

SEEDS = (*range(5, 12), 24)  # In the last, a worker that has gone fills the fleet limit.
MAX_WAIT = 5
FIVE_POINTS = 0.05


def store(database, simulation, jitter):
    """As workers would have: each job starts a little late, and ends a little early."""
    past, ids = Past(database, ago=1000, max_wait=MAX_WAIT), {}
    for job in simulation.jobs:
        for number, turn in enumerate(job.turns):
            times = [turn.ready, None, None]
            if turn.started is not None:
                times[1:] = turn.started + jitter.uniform(0, 0.01), turn.ended - jitter.uniform(0, 0.01)
            if turn is job.turn:
                first = job.turns[0].ready
                again = turn.ready if number else None
                ids[job] = past.job(job.kind, first, *times[1:], turn.worker, job.tenant, job.key, again)
            turn.times = times
        for number, turn in enumerate(job.turns[:-1]):
            database.query(
                "INSERT INTO dramatiq.attempt (message_id, claim, attempt, queue_name, kind, tenant, worker, "
                "ending, ready_at, started_at, ended_at) "
                "VALUES (%s, %s, 1, 'work', %s, %s, %s, %s, %s, %s, %s)",
                [ids[job], number, job.kind, job.tenant, turn.worker, turn.ending, *map(past.at, turn.times)],
            )
    for order, (second, deed, *details) in enumerate(simulation.log):
        second += order * 2e-6
        match deed, details:
            case "enter" | "pause" | "resume", _:
                getattr(past, deed)(second, *details)
            case "limit", [name, value]:
                past.change(second, f"UPDATE dramatiq.declared_queue SET {name} = %s", value)
            case "rate", [kind, per_tenant, count, period]:
                past.limit_rate(second, kind, count, period, per_tenant)
            case "unrate", _:
                past.change(
                    second, "DELETE FROM dramatiq.rate_rule WHERE (kind, per_tenant) = (%s, %s)", *details
                )
            case "stop", [name]:
                past.change(second, "UPDATE dramatiq.worker SET stopping = true WHERE id = %s", name)
            case "resize", [name, budget]:
                past.change(second, "UPDATE dramatiq.worker SET budget = %s WHERE id = %s", budget, name)
            case "leave", [name, heard]:
                database.query(
                    "UPDATE dramatiq.worker SET heartbeat_at = %s WHERE id = %s", (past.at(heard), name)
                )
                past.change(second, "DELETE FROM dramatiq.worker WHERE id = %s", name)
            case "cancel", [jobs]:
                past.cancel(second, [ids[job] for job in jobs])
    return past


def true_longest(simulation, since, until):
    """For each kind, its longest wait in a period, and the shares of each job that waited as long."""
    found = {}
    for job in simulation.jobs:
        for turn in job.turns:
            if turn.waited_until >= since and (seconds := min(turn.waited_until, until) - turn.ready) > 0:
                truth = Counter()
                for number, parts in enumerate(turn.refusals):
                    for cause, part in parts.items():
                        truth[cause] += part * min(max(seconds - number, 0), 1) / seconds
                found.setdefault(job.kind, {}).setdefault(seconds, []).append(truth)
    return {kind: max(waits.items()) for kind, waits in found.items()}


def error(causes, truths):
    told = shares(causes)
    told |= {f"{c.reason} {c.kind} {tenant}": share for c in causes for tenant, share in c.tenants.items()}
    return min(max(abs(told.get(cause, 0) - truth[cause]) for cause in {*told, *truth}) for truth in truths)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_blame_is_right_within_five_points_at_every_zoom(database, seed):
    simulation, chance = Simulation(seed), random.Random(seed)
    past = store(database, simulation, chance)

    # Half seconds, so that no period's edge is within the jitter of a start.
    zooms = [(span, chance.randrange(30, SECONDS) + 0.5) for span in (1, 10, 60, 200, 900) for _ in range(3)]
    zooms += [(span, 900.5) for span in (3600, 21_600, 86_400, 604_800)]
    for span, until in zooms:
        truths = {k: v for k, v in true_longest(simulation, until - span, until).items() if v[0] > MAX_WAIT}
        lane = past.lane(span, until)
        blames = {blame.wait.kind: blame for blame in lane.blames} if lane else {}
        assert bool(truths) <= bool(lane and lane.missed)
        for kind, (seconds, candidates) in truths.items():
            assert blames[kind].wait.seconds == pytest.approx(seconds, abs=0.02), (span, until, kind)
            assert error(blames[kind].causes, candidates) < FIVE_POINTS, (
                span,
                until,
                blames[kind],
                candidates,
            )

    missed, truths = read_status(database).queues[0].missed, true_longest(simulation, 0, 900)
    assert missed.waited == pytest.approx(max(seconds for seconds, _ in truths.values()), abs=0.02)
    assert error(missed.causes, truths[missed.kind][1]) < FIVE_POINTS
    assert error(past.lane().blames[0].causes, truths[past.lane().blames[0].wait.kind][1]) < FIVE_POINTS


def test_the_seeds_cover_every_cause_and_ending():
    causes, endings = set(), set()
    for simulation in map(Simulation, SEEDS):
        endings |= {turn.ending for job in simulation.jobs for turn in job.turns}
        for _, (truth, *_) in true_longest(simulation, 0, 900).values():
            causes |= {cause.split()[0] for cause, share in truth.items() if share > 2 * FIVE_POINTS}
    assert endings == {"done", "interrupted", "crashed", None}
    assert causes == {
        *("queue_paused", "kind_paused", "tenant_paused", "no_worker", "unknown_kind", "key", "threads"),
        *("rate_limit", "tenant_rate_limit", "tenant_limit", "fleet_limit"),
    }
