"""The blame against histories whose causes are known, at every zoom."""

import random
from collections import Counter
from functools import cache

import pytest

from mainline_jobs.insight import blame as blaming
from mainline_jobs.insight.status import read_status
from tests.insight.blame.past import Past, shares
from tests.insight.blame.simulation import SECONDS, Simulation

SEEDS = (*range(5, 12), 24)  # In the last, a worker that has gone fills the fleet limit.
MAX_WAIT = 5
FIVE_POINTS = 0.05
# Summaries know neither workers nor keys, so they are held only to naming the main cause.
MAIN_CAUSE = 0.6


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
                "ending, ready_at, started_at, ended_at, last_heard_at) "
                "VALUES (%s, %s, 1, 'work', %s, %s, %s, %s, %s, %s, %s, %s)",
                [
                    *(ids[job], number, job.kind, job.tenant, turn.worker, turn.ending),
                    *map(past.at, (*turn.times, turn.last_heard)),
                ],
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


def true_misses(simulation, since, until):
    """For each kind and tenant, its waits that touched a period and were as bad as any."""
    found = {}
    for job in simulation.jobs:
        for turn in job.turns:
            if turn.waited_until >= since and turn.ready < until and len(turn.refusals) > MAX_WAIT:
                found.setdefault((job.kind, job.tenant), []).append(turn)

    def badness(turn):
        return (True, turn.unchosen) if turn.unchosen > MAX_WAIT else (False, 0)

    worst = {whose: max(map(badness, turns)) for whose, turns in found.items()}
    return {whose: [turn for turn in found[whose] if badness(turn) == worst[whose]] for whose in found}


@cache
def true_shares(turn):
    seconds = Counter()
    for causes in turn.refusals:
        seconds.update(causes)
    return Counter({cause: part / len(turn.refusals) for cause, part in seconds.items()})


def error(causes, truth):
    told = shares(causes)
    told |= {f"{c.reason} {c.kind} {tenant}": share for c in causes for tenant, share in c.tenants.items()}
    return max(abs(told.get(cause, 0) - truth[cause]) for cause in {*told, *truth})


def check_exactly(seconds, causes, turns):
    errors = [error(causes, true_shares(turn)) for turn in turns if abs(len(turn.refusals) - seconds) < 0.03]
    assert min(errors) < FIVE_POINTS, (seconds, causes, [true_shares(turn) for turn in turns])


def check_roughly(seconds, causes, turns):
    """A cause that had most of the wait is named first, unless the answer is that it is not known."""
    truths = [true_shares(turn) for turn in turns if abs(len(turn.refusals) - seconds) < 0.03]
    mains = [{cause for cause, share in truth.items() if share > MAIN_CAUSE} for truth in truths]
    told = next(iter(shares(causes)))
    assert any(not main or told in {*main, "no_detail"} for main in mains), (causes, truths)


def check_zoom(past, simulation, span, until, check):
    truths, lane = true_misses(simulation, until - span, until), past.lane(span, until)
    blames = {(blame.wait.kind, blame.wait.tenant): blame for blame in lane.blames} if lane else {}
    assert bool(truths) <= bool(lane and lane.missed)
    for whose, turns in truths.items():
        # With a hundredth of a second of jitter, a wait that is just on the target counts as past it.
        if blames[whose].wait.unchosen != pytest.approx(MAX_WAIT, abs=0.03):
            check(blames[whose].wait.seconds, blames[whose].causes, turns)


def true_thread_seconds(simulation):
    seconds = Counter()
    for job in simulation.jobs:
        for turn in job.turns:
            if turn.started is not None:
                seconds[job.kind] += (turn.last_heard or turn.ended) - turn.started
    return seconds


@pytest.mark.parametrize("seed", SEEDS)
def test_every_victim_is_named_with_the_right_causes_at_every_zoom(database, monkeypatch, seed):
    simulation, chance = Simulation(seed), random.Random(seed)
    past = store(database, simulation, chance)
    # More traffic than an explanation may look through, all along in another queue.
    monkeypatch.setattr(blaming, "MOST_SCANNED", 4000)
    past.traffic(4100, 0, 900)

    def zooms(*spans):
        # Half seconds, so that no period's edge is within the jitter of a start.
        return [(span, 900.5 if span > 900 else chance.randrange(30, SECONDS) + 0.5) for span in spans]

    for second in sorted(chance.sample(range(SECONDS), 3)):
        past.summarise(second)
    for span, until in zooms(1, 10, 60, 200, 86_400):
        check_zoom(past, simulation, span, until, check_exactly)
    past.summarise()
    for span, until in zooms(1, 10, 60, 900, 3600, 21_600, 604_800):
        check_zoom(past, simulation, span, until, check_exactly)

    truths = true_misses(simulation, 0, 900)
    [misses] = [queue.misses for queue in read_status(database).queues if queue.name == "work"]
    assert len(misses) == min(len(truths), 5)
    for miss in misses:
        check_exactly(miss.waited, miss.causes, truths[miss.kind, miss.tenant])

    past.forget_attempts()
    for span, until in zooms(10, 200, 3600):
        check_zoom(past, simulation, span, until, check_roughly)
    drawn = {
        kind: sum(threads) * 10 for kind, threads in past.lane(1200, 900).threads.items() if any(threads)
    }
    assert drawn == pytest.approx(true_thread_seconds(simulation), rel=0.02)


def test_the_seeds_cover_every_cause_and_ending():
    causes, endings, most_victims, hidden = set(), set(), 0, False
    for simulation in map(Simulation, SEEDS):
        endings |= {turn.ending for job in simulation.jobs for turn in job.turns}
        for turn, *_ in true_misses(simulation, 0, 900).values():
            causes |= {cause.split()[0] for cause, share in true_shares(turn).items() if share > 0.1}
        for second in range(0, SECONDS, 10):
            now = {whose: turns[0] for whose, turns in true_misses(simulation, second, second + 1).items()}
            starved = {whose for whose, turn in now.items() if turn.unchosen > MAX_WAIT}
            paused = {kind for (kind, _), turn in now.items() if "tenant_paused" in true_shares(turn)}
            most_victims = max(most_victims, len(starved))
            hidden |= any(kind in paused and tenant != "acme" for kind, tenant in starved)
    assert endings == {"done", "interrupted", "crashed", None}
    assert most_victims >= 5
    assert hidden, "no tenant starved while another of its kind was paused"
    assert causes == {
        *("queue_paused", "kind_paused", "tenant_paused", "no_worker", "unknown_kind", "key", "threads"),
        *("rate_limit", "tenant_rate_limit", "tenant_limit", "fleet_limit"),
    }
