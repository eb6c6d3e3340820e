"""Errors that the app, Dramatiq or asyncio logs for a job."""

import asyncio
import gc
import logging

from tests.support import wait_for_state, wait_until

TOKEN = "tok_" + "x8Fq2Lw9"
logger = logging.getLogger("shop")


class Unprintable(Exception):
    def __repr__(self):
        raise RuntimeError


def test_an_error_that_a_job_logs_is_masked_however_it_is_passed(routed, start_worker, database, caplog):
    harmless = ValueError("out of stock")

    @routed("shop", max_retries=0)
    def charge(token):
        try:
            raise ValueError(f"declined {token}")
        except ValueError as error:
            logger.exception("attached")
            logger.error("argument %s %r", error, error)
            logger.error(error)
            logger.error("named %(error)s", {"error": error})
        logger.error("harmless", exc_info=harmless)
        logger.error("unprintable %s", Unprintable(token))

    start_worker()
    wait_for_state(database, charge.send(TOKEN), "done")
    assert TOKEN not in caplog.text
    assert caplog.text.count("declined ********") == 5
    assert [record.exc_info[1] for record in caplog.records if record.msg == "harmless"] == [harmless]


def test_the_error_of_a_task_that_nobody_awaited_is_masked(routed, start_worker, database, caplog):
    left_behind = []

    @routed("shop", max_retries=0)
    async def charge(token):
        async def call():
            raise ValueError(f"declined {token}")

        left_behind.append(asyncio.create_task(call()))
        await asyncio.wait(left_behind)

    start_worker()
    wait_for_state(database, charge.send(TOKEN), "done")
    left_behind.clear()

    def reported():
        gc.collect()  # asyncio reports the error when the task is freed.
        return "never retrieved" in caplog.text

    wait_until(reported)
    assert "declined ********" in caplog.text
    assert TOKEN not in caplog.text
