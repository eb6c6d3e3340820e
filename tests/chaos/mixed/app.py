"""The module that the workers load."""

import os
from pathlib import Path

import dramatiq

from tests.chaos.ledger import Ledger, process_name
from tests.chaos.mixed.stage import Stage

ledger = Ledger(Path(os.environ["CHAOS_FOLDER"]), process_name(os.environ["PGAPPNAME"], os.getpid()))
broker = Stage(os.environ["DATABASE_URL"], ledger).broker
dramatiq.set_broker(broker)
