"""Which queue each kind goes to, and how many threads each queue gets. WidgetCraft adds its own."""

from datetime import timedelta

import dramatiq

from mainline_actors.one_pool import chosen_registry
from mainline_jobs import Broker, actor

# The actors' modules import these from here, so that the routes are declared before the actors.
__all__ = ["actor", "broker", "registry"]

registry = chosen_registry()  # The global one, except in the demo.
broker = Broker(registry=registry)
dramatiq.set_broker(broker)

registry.add_queue("apprank_scan", budget=10)
registry.add_kind("apprank_scan_country", queue="apprank_scan")

registry.add_queue("apprank_agg", budget=3)
registry.add_kind("apprank_daily_trend", queue="apprank_agg")
registry.add_kind("apprank_thin_ranks", queue="apprank_agg")
registry.add_kind("apprank_partition_upkeep", queue="apprank_agg")

registry.add_queue("cron_short", budget=6, max_wait=timedelta(seconds=1))
registry.add_kind("stale_task_check", queue="cron_short")
registry.add_kind("trunk_import", queue="cron_short")
registry.add_kind("release_status_poll", queue="cron_short")
registry.add_kind("apprank_daily_scan", queue="cron_short")

registry.add_queue("signing", budget=4, max_wait=timedelta(seconds=30))
registry.add_kind("signing_provision", queue="signing")
registry.add_kind("signing_health_check", queue="signing")

# This kind has its own queue, so that when it keeps failing it takes two threads at most, however many
# workers run.
registry.add_queue("signing_refresh", budget=2, fleet_limit=2)
registry.add_kind("profile_auto_refresh", queue="signing_refresh")

registry.add_queue("release", budget=3, max_wait=timedelta(minutes=1))
registry.add_kind("release_submit", queue="release")

registry.add_queue("media", budget=3)
registry.add_kind("media_process_asset", queue="media")

registry.add_queue("import", budget=2)
registry.add_kind("product_import", queue="import")
