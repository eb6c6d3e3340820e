"""Dramatiq's interface and the public API. It only wires the layers below together."""

from mainline_jobs.broker.broker import Broker
from mainline_jobs.control import Control

__all__ = ["Broker", "Control"]
