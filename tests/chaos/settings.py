"""The figures that the jobs, the storm and the audit must agree on. Times are in seconds."""

from datetime import timedelta

from mainline_jobs import Timings

# The only timing that is not the default: at 90 s, one long freeze would fill most of the storm.
SILENT = 12.0
TIMINGS = Timings(silent=timedelta(seconds=SILENT))
STALE = TIMINGS.stale.total_seconds()
HEARTBEAT = TIMINGS.heartbeat.total_seconds()
GRACE = 1.5  # Shorter than the slow jobs, so that shutdowns interrupt some.

FLEET_LIMIT = 4
RATE, RATE_PERIOD = 30, 3.0
TICK = 2
DOOMED_ATTEMPTS = 3

BUDGETS = {"bulk": 8, "slow": 4, "flow": 4, "fleet": 3, "keys": 4, "gate": 2, "clock": 2}
KINDS = {
    "bulk": ["plain", "delayed", "committed", "rolled_back", "fan_in_child"],
    "slow": ["slow", "endless"],
    "flow": ["flaky", "doomed", "snoozer", "step", "member", "callback", "fan_in_parent"],
    "fleet": ["capped"],
    "keys": ["keyed", "rated", "unique"],
    "gate": ["paused"],
    "clock": ["tick_all", "tick_latest"],
}
