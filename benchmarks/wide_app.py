"""An app with as many queues and kinds as QUEUES and KINDS say. Each queue has the same BUDGET."""

import os

import dramatiq

from benchmarks.wide_actors import declare
from mainline_jobs import Broker

broker = Broker()
dramatiq.set_broker(broker)
declare(broker, *(int(os.environ[name]) for name in ("QUEUES", "KINDS", "BUDGET")))
