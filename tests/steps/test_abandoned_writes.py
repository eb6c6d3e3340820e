"""A step's write that fails after its task has been cancelled."""

import asyncio
import threading

from mainline_jobs import step
from mainline_jobs.steps import waiting
from mainline_jobs.steps.driver import Driver
from tests.support import wait_for_state


def test_asyncio_logs_no_error_for_a_call_that_fails_after_it_was_cancelled(
    routed, start_worker, database, caplog, monkeypatch
):
    sending, cancelled = threading.Event(), threading.Event()

    writes, in_thread = [], Driver.in_thread

    def recorded(driver, work):
        writes.append(write := in_thread(driver, work))
        return write

    monkeypatch.setattr(Driver, "in_thread", recorded)

    def begin(*arguments):
        sending.set()
        cancelled.wait(30)
        raise ValueError("refused")

    monkeypatch.setattr(waiting, "begin", begin)

    @routed()
    def child():
        pass

    @routed(max_retries=0)
    async def parent():
        call = asyncio.create_task(step.acall("call", [child.message()]))
        await asyncio.to_thread(sending.wait, 30)
        call.cancel()
        await asyncio.wait([call])
        cancelled.set()

    start_worker()
    wait_for_state(database, parent.send(), "done")
    for write in writes:
        write.__del__()  # asyncio reports the error when the future is freed, which may be much later.
    assert "refused" in [str(write.exception()) for write in writes]
    assert "never retrieved" not in caplog.text
