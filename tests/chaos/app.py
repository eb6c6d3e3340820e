"""The module that the workers load."""

import os
from pathlib import Path

import dramatiq

from tests.chaos import hostile
from tests.chaos.jobs import make_broker
from tests.chaos.ledger import Ledger, process_name


class Announce(dramatiq.Middleware):
    def after_worker_boot(self, broker, worker):
        ledger.write("booted", worker=ledger.writer)


hostile.configure_logging()
ledger = Ledger(Path(os.environ["CHAOS_FOLDER"]), process_name(os.environ["PGAPPNAME"], os.getpid()))
broker = make_broker(os.environ["DATABASE_URL"], ledger, os.environ["CHAOS_DEPLOY"])
broker.add_middleware(Announce())
if os.environ["PGAPPNAME"].startswith("threads-b"):  # A blocking layer gives each async job a thread.
    broker.chain.add_layer(lambda job, proceed: proceed(job))
dramatiq.set_broker(broker)
