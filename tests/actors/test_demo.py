from rich.console import Console

from mainline_actors.demo.command import report
from mainline_actors.demo.layouts import ARRIVAL, FAIR, ISOLATED, LAYOUTS
from mainline_actors.demo.phase import run_phase
from mainline_jobs.store import Database
from mainline_jobs.store.databases import scratch_database_on


def test_all_phases_run_the_same_workload_and_report_what_they_measured(server_url):
    measured, jobs, queues = {}, {}, {}
    for layout in LAYOUTS:
        with scratch_database_on(server_url) as url, Database(url) as database:
            measured[layout.title] = run_phase(layout, url, scan_seconds=0.1)
            jobs[layout.title] = dict(
                database.query("SELECT queue, count(*) FROM dramatiq.history GROUP BY 1")
            )
            queues[layout.title] = database.query(
                "SELECT sum(budget), bool_and(fair) FROM dramatiq.declared_queue"
            )
    arrival, fair, isolated = measured.values()

    assert list(queues.values()) == [[(36, False)], [(36, True)], [(36, True)]]

    # At least, since the app's own schedules tick during the replay too.
    for pool in (ARRIVAL, FAIR):
        assert jobs[pool.title].keys() == {"shared"}
        assert jobs[pool.title]["shared"] >= 202
    assert jobs[ISOLATED.title]["apprank_scan"] >= 100
    assert jobs[ISOLATED.title]["cron_short"] >= 101
    assert len(arrival.cron_waits) == len(fair.cron_waits) == len(isolated.cron_waits) == 100
    assert isolated.peak_scans <= 10

    console = Console(record=True, markup=False, width=80)
    report(console, arrival, fair, isolated)
    printed = console.export_text()
    [row] = [line for line in printed.splitlines() if "Cron wait, p95" in line]
    assert row.split()[3::2] == [f"{run.cron_wait(95) * 1000:,.1f}" for run in measured.values()]
    assert 'river_queue_budget{queue="shared"} 36.0' in printed
    assert 'river_queue_budget{queue="apprank_scan"} 10.0' in printed
