import threading

import pytest

from mainline_actors.apprank import apprank_daily_scan
from mainline_actors.housekeeping import stale_task_check
from tests.support import wait_for_state, wait_until


@pytest.mark.dramatiq
def test_a_burst_of_scans_holds_ten_threads_while_cron_goes_on(mainline, database, app_store, send):
    def states(kind):
        return dict(
            database.query("SELECT state, count(*) FROM dramatiq.job WHERE kind = %s GROUP BY 1", [kind])
        )

    gate = threading.Event()
    app_store.take_time = lambda: gate.wait(60)
    worker = mainline.worker()
    send(apprank_daily_scan.message())
    wait_until(lambda: app_store.charts_in_flight == 10)

    for job in [send(stale_task_check.message()) for _ in range(20)]:
        wait_for_state(database, job, "done")
    assert states("apprank_scan_country") == {"running": 10, "ready": 90}
    assert worker.metric("river_job_active", queue="apprank_scan") == 10
    assert states("apprank_daily_trend") == {"blocked": 1}

    gate.set()
    wait_until(lambda: states("apprank_daily_trend") == {"done": 1})
    assert app_store.peak_charts_in_flight == 10
    assert database.query("SELECT DISTINCT countries FROM mainline.trends") == [(100,)]
