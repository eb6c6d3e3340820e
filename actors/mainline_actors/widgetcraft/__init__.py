"""WidgetCraft adds its own queue and routes here, without touching the central ones."""

from datetime import timedelta

from mainline_actors.routing import registry

registry.add_queue("publish", budget=3, max_wait=timedelta(seconds=10))
registry.add_kind("widget_publish", queue="publish")
registry.add_kind("widget_go_live", queue="publish")

from mainline_actors.widgetcraft.publish import start_publish  # noqa: E402 (its actors need the routes)

__all__ = ["start_publish"]
