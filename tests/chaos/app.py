"""The module that the workers load."""

import os
from pathlib import Path

import dramatiq

from tests.chaos.jobs import make_broker
from tests.chaos.ledger import Ledger

ledger = Ledger(Path(os.environ["CHAOS_FOLDER"]), os.environ["PGAPPNAME"])
dramatiq.set_broker(make_broker(os.environ["DATABASE_URL"], ledger))
