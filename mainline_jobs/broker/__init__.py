"""Dramatiq's broker and consumer interfaces over the store."""

from mainline_jobs.broker.broker import Broker
from mainline_jobs.broker.control import Control

__all__ = ["Broker", "Control"]
