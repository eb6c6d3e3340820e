"""The figures that the jobs, the storm and the audit must agree on. Times are in seconds."""

from datetime import timedelta
from typing import NamedTuple

from mainline_jobs import Timings

# The only timing that is not the default: at 90 s, one long freeze would fill most of the storm.
SILENT = 12.0
TIMINGS = Timings(silent=timedelta(seconds=SILENT))
STALE = TIMINGS.stale.total_seconds()
HEARTBEAT = TIMINGS.heartbeat.total_seconds()
GRACE = 1.5  # Shorter than the slow jobs, so that shutdowns interrupt some.


class Rate(NamedTuple):
    starts: int
    seconds: float


FLEET_LIMIT = 4
TENANT_LIMIT = 2
RATE = Rate(30, 3.0)
TENANT_RATE = Rate(8, 2.0)
OWN_TENANT_LIMITS = {"a": 1, "b": 3}
# A named limit, and the kinds that share it. Its rate is of their costs.
SHARED_RATE, SHARED_CONCURRENCY, SHARING = Rate(200, 2.0), 3, ("cheap_call", "costly_call")
# It is never reached. A job under a rate limit is not claimed ahead, so each of its crashes is charged.
POISON_RATE = Rate(100, 1)
TICK = 2
DOOMED_ATTEMPTS = 3
STEPS = 5
LONGEST_DELAY = 30.0  # For a well-behaved job, unless a worker reports that it is unhealthy.
STORED_SCHEDULES = [f"stored-{number}" for number in range(10)]

BUDGETS = {
    **{"bulk": 8, "slow": 4, "flow": 4, "fleet": 3, "keys": 4, "gate": 2, "clock": 2, "calendar": 2},
    **{"tenants": 6, "steps": 6, "sagas": 6, "hostile": 6},
}
KINDS = {
    "bulk": ["plain", "delayed", "committed", "rolled_back", "fan_in_child", "neighbour"],
    "slow": ["slow", "endless"],
    "flow": ["flaky", "doomed", "snoozer", "step", "member", "callback", "fan_in_parent", "called"],
    "fleet": ["capped"],
    "keys": ["keyed", "rated", "unique", "disputed", "cheap_call"],
    "gate": ["paused", "costly_call"],
    "clock": ["tick_all", "tick_latest", "tick_retimed"],
    "calendar": ["tick_stored"],
    "tenants": ["tenant_capped", "tenant_rated"],
    "steps": ["durable"],
    "sagas": ["saga", "async_saga", "parcel"],
    "hostile": ["bystander", "chatter", "locker", "odd", "refused", "program", "poison"],
}


class Deploy(NamedTuple):
    """What the two versions of the app disagree about."""

    routes: dict[str, str]  # Beyond KINDS.
    fleet_limit: int
    disputed_rate: Rate
    retimed_tick: int
    async_kinds: list[str]  # Beside the async sagas. Most share a queue with blocking jobs.


DEPLOYS = {
    "old": Deploy(
        {"moved": "bulk", "tick_moved": "clock", "tick_dropped": "clock"},
        4,
        Rate(20, 4.0),
        2,
        ["delayed", "endless", "snoozer", "member", "rated"],
    ),
    "new": Deploy(
        {"moved": "flow", "tick_moved": "calendar", "added": "flow"},
        3,
        Rate(4, 0.5),
        3,
        ["neighbour", "slow", "flaky", "doomed", "step", "capped", "keyed"],
    ),
}
LAST_DEPLOY = "new"


def routes(deploy):
    return {kind: queue for queue, kinds in KINDS.items() for kind in kinds} | DEPLOYS[deploy].routes


def rates(deploy):
    return {"rated": RATE, "disputed": DEPLOYS[deploy].disputed_rate}


def periods(deploy):
    """Those of its declared schedules, by kind."""
    declared = [kind for kind in routes(deploy) if kind.startswith("tick_") and kind != "tick_stored"]
    return dict.fromkeys(declared, TICK) | {"tick_retimed": DEPLOYS[deploy].retimed_tick}


def catalog(deploy):
    """What the database should say once every worker is of this deploy."""
    return {
        "routes": routes(deploy),
        "rates": {
            kind: [list(rate)]
            for kind, rate in (rates(deploy) | {"tenant_rated": TENANT_RATE, "poison": POISON_RATE}).items()
        }
        | {kind: [[SHARED_CONCURRENCY, 0], list(SHARED_RATE)] for kind in SHARING},
        "periods": periods(deploy),
        "fleet_limits": {"fleet": DEPLOYS[deploy].fleet_limit},
    }
