"""One replay of the incident: the same workload, whatever the layout."""

import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from dramatiq import Actor

from mainline_actors import sample
from mainline_actors.apprank import apprank_daily_scan, apprank_scan_country
from mainline_actors.demo.fleet import Fleet
from mainline_actors.demo.layouts import Layout
from mainline_actors.housekeeping import stale_task_check, trunk_import
from mainline_actors.one_pool import SETTING
from mainline_actors.release import release_status_poll
from mainline_actors.standin import COUNTRIES, StandIn
from mainline_jobs import Broker
from mainline_jobs.store import Database, migrate

SCANS = len(COUNTRIES)
CRON_JOBS = 100
SCAN_SECONDS = 1.2
# For how long cron jobs keep arriving, as a multiple of one scan's length. 36 threads need that long for all
# the scans.
STREAM_LENGTH = 3

_CRON: list[Actor[..., None]] = [stale_task_check, trunk_import, release_status_poll]
_SHOWN = ("river_job_active", "river_job_count_total", "river_queue_budget", "river_queue_depth")


@dataclass(frozen=True)
class Measured:
    """Times are in seconds, from the jobs' recorded history."""

    cron_waits: list[float]
    scan_time: float  # From the fan-out to the end of the last scan.
    peak_scans: int  # Counted by the App Store stand-in, not by the workers.
    metrics: dict[str, list[str]]  # By address, read mid-burst.

    def cron_wait(self, percentile: int) -> float:
        return statistics.quantiles(self.cron_waits, n=100, method="inclusive")[percentile - 1]


def run_phase(
    layout: Layout,
    url: str,
    *,
    scan_seconds: float = SCAN_SECONDS,
    progress: Callable[[int], None] = lambda done: None,
) -> Measured:
    """Replay the incident in the empty database at `url`, and leave its history there.

    To look at that history in the dashboard, run this in an empty folder:

        mainline-jobs local -- python -c "
        import os
        from mainline_actors.demo.layouts import ARRIVAL  # or FAIR, or ISOLATED
        from mainline_actors.demo.phase import run_phase
        run_phase(ARRIVAL, os.environ['DATABASE_URL'])"
        mainline-jobs local -- mainline-jobs web
    """
    with (
        tempfile.TemporaryDirectory(prefix="mainline-demo-") as folder,
        StandIn(chart_seconds=scan_seconds) as app_store,
        closing(Broker(url, registry=layout.registry)) as broker,
    ):
        database = broker.database
        migrate(database)
        sample.load(url, Path(folder))
        # The user's own OTEL_* settings could switch the metrics off, or export the demo's traces.
        env = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
        env |= {"DATABASE_URL": url, "APP_STORE_URL": app_store.url, "MAINLINE_FILES": folder}
        env[SETTING] = layout.one_pool
        cron_ids: list[str] = []

        def finished() -> bool:
            done = _done(database, cron_ids)
            progress(done)
            return done >= SCANS + CRON_JOBS and not _count(database, "state <> 'done'")

        with Fleet(layout, database, Path(folder), env) as fleet:
            fleet.start()
            broker.enqueue(apprank_daily_scan.message())
            fleet.wait_until(lambda: _count(database, "kind = 'apprank_scan_country'") > 0, "the fan-out")

            began = time.monotonic()
            kinds = itertools.cycle(_CRON)
            for number in range(CRON_JOBS):
                due = began + number / CRON_JOBS * STREAM_LENGTH * scan_seconds
                time.sleep(max(0, due - time.monotonic()))
                cron_ids.append(broker.enqueue(next(kinds).message()).message_id)
                if number % 5 == 0:
                    finished()
                if number == CRON_JOBS // 2:
                    metrics = _read_metrics(fleet, layout)
            fleet.wait_until(finished, "the jobs to finish")

        waits = database.query(
            """
            SELECT date_part('epoch', started_at - ready_at) FROM dramatiq.history
            WHERE id = ANY (%s::uuid[])
            """,
            [cron_ids],
        )
        [(scan_time,)] = database.query(
            """
            SELECT date_part('epoch', max(ended_at) - min(ready_at)) FROM dramatiq.history
            WHERE kind = 'apprank_scan_country'
            """
        )
        return Measured([wait for (wait,) in waits], scan_time, app_store.peak_charts_in_flight, metrics)


def _count(database: Database, condition: str, *parameters: object) -> int:
    [(count,)] = database.query(f"SELECT count(*) FROM dramatiq.job WHERE {condition}", parameters)
    return int(count)


def _done(database: Database, cron_ids: list[str]) -> int:
    ours = "kind = 'apprank_scan_country' OR id = ANY (%s::uuid[])"
    return _count(database, f"state = 'done' AND ({ours})", cron_ids)


def _read_metrics(fleet: Fleet, layout: Layout) -> dict[str, list[str]]:
    actors = (apprank_scan_country, stale_task_check)
    queues = dict.fromkeys(layout.registry.queue_for(actor.actor_name) for actor in actors)
    return {
        url: [line for line in lines if line.startswith(_SHOWN) and not _is_empty_depth(line)]
        for url, lines in map(fleet.metrics, queues)
    }


def _is_empty_depth(line: str) -> bool:
    return line.startswith("river_queue_depth") and line.endswith(" 0.0")
