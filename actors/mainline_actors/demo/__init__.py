"""`mainline-demo`: the night the scan starved cron, replayed in one pool, a fair pool and nine queues."""

from mainline_actors.demo.command import demo as main

__all__ = ["main"]
