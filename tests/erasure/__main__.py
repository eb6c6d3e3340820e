"""Erase a large tenant under load, and search a dump for it: `python -m tests.erasure --jobs 100000`."""

import argparse
import logging
from contextlib import closing

import dramatiq

from mainline_jobs import Broker, Registry
from mainline_jobs.local.scratch import scratch_database
from mainline_jobs.store import migrate
from tests.erasure import trial

parser = argparse.ArgumentParser(prog="python -m tests.erasure", description=__doc__)
parser.add_argument("--jobs", type=int, default=100_000, help="how many the tenant has, a multiple of 100")
jobs = parser.parse_args().jobs
logging.disable(logging.CRITICAL)  # Many of the jobs fail on purpose.
with scratch_database() as url, closing(Broker(url, registry=Registry())) as broker:
    migrate(broker.database)
    dramatiq.set_broker(broker)
    for name, value in trial.run(broker, url, jobs).items():
        print(f"{name}: {value}")
print("The dump has neither the tenant's name nor its data.")
