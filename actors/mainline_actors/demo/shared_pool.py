"""The app as it was on the night of the incident. Importing this re-routes every actor: workers only."""

from mainline_actors import broker
from mainline_actors.demo.layouts import SHARED

broker.registry = SHARED.registry
for kind, actor in broker.actors.items():
    actor.queue_name = SHARED.registry.queue_for(kind)
