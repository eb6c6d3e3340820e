"""Mainline Jobs with an `async def` for its job, as PgQueuer has."""

from functools import partial

from benchmarks import probe
from benchmarks.adapters import mainline

setup, fill = mainline.setup, mainline.fill
work = partial(mainline.work, job=probe.async_job)
