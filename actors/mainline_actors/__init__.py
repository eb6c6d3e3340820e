"""Mainline's own jobs: the reference app. Importing it sets up the broker, the routes and the actors."""

from mainline_actors import apprank, housekeeping, media, products, release, signing, widgetcraft
from mainline_actors.routing import broker

__all__ = ["apprank", "broker", "housekeeping", "media", "products", "release", "signing", "widgetcraft"]
