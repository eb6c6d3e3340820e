from rich.console import Console

from mainline_actors.demo.command import report
from mainline_actors.demo.layouts import ISOLATED, SHARED
from mainline_actors.demo.phase import run_phase
from mainline_jobs.store import Database
from mainline_jobs.store.databases import scratch_database_on


def test_both_phases_run_the_same_workload_and_report_what_they_measured(server_url):
    measured, jobs = {}, {}
    for layout in (SHARED, ISOLATED):
        with scratch_database_on(server_url) as url, Database(url) as database:
            measured[layout.title] = run_phase(layout, url, scan_seconds=0.1)
            jobs[layout.title] = dict(
                database.query("SELECT queue, count(*) FROM dramatiq.history GROUP BY 1")
            )
    shared, isolated = measured.values()

    # At least, since the app's own schedules tick during the replay too.
    assert jobs[SHARED.title].keys() == {"shared"}
    assert jobs[SHARED.title]["shared"] >= 202
    assert jobs[ISOLATED.title]["apprank_scan"] >= 100
    assert jobs[ISOLATED.title]["cron_short"] >= 101
    assert len(shared.cron_waits) == len(isolated.cron_waits) == 100
    assert isolated.peak_scans <= 10

    console = Console(record=True, markup=False, width=80)
    report(console, shared, isolated)
    printed = console.export_text()
    assert f"{isolated.cron_wait(95) * 1000:,.1f} ms" in printed
    assert 'river_queue_budget{queue="shared"} 36.0' in printed
    assert 'river_queue_budget{queue="apprank_scan"} 10.0' in printed
