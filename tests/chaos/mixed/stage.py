"""Where the scripted jobs run for real. What they do and see goes into the ledger."""

import secrets
import time
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from random import random

from mainline_jobs import Broker, Registry, current_job
from tests.chaos import settings
from tests.chaos.connections import Connections
from tests.lifecycle import app

# Short enough that jobs are pruned all through the storm.
TIMINGS = replace(settings.TIMINGS, keep=timedelta(seconds=10))


class Stage:
    def __init__(self, url, ledger):
        self._ledger = ledger
        self._connections = Connections(url)
        self.broker = Broker(url, registry=Registry(), timings=TIMINGS)
        app.declare(self.broker, self, schedule={"catch_up": "latest"})

    def pause(self):
        time.sleep(0.05 * random() ** 2)

    def first_time(self, what):
        try:
            (self._ledger.folder / "firsts" / f"{current_job().id}-{what}").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def note(self, event, *details):
        if event in ("began", "items", "finished", "saw", "took", "wrote"):
            self._ledger.write(event, id=current_job().id, details=details)
        return secrets.randbits(48)

    def message(self, order, caller):
        return app.message(self.broker, order, caller)

    @contextmanager
    def transaction(self):
        with self._connections.transaction() as connection, self.broker.using(connection):
            yield connection
