"""Every kind has had another name, and a worker that knows only those comes and goes. No promise changes."""

import json

from tests.lifecycle.app import FORMERLY


class OldWorker:
    """It serves no queue of the app's, and is never taken for dead."""

    def __init__(self, world):
        self._world = world
        self._live = False

    def come_or_go(self):
        world, self._live = self._world, not self._live
        if not self._live:
            world.say("the worker that knows only the old names leaves")
            world.site.own.query("DELETE FROM dramatiq.worker WHERE id = 'old'")
            return
        world.say("a worker that knows only the old names starts")
        body = json.loads(world.broker.declarations.current().body)
        del body["formerly"]
        body["routes"] = {
            kind + FORMERLY: route | {"kind": kind + FORMERLY} for kind, route in body["routes"].items()
        }
        world.site.own.query(
            """
            INSERT INTO dramatiq.declaration VALUES ('old', %s, '2000-01-01') ON CONFLICT DO NOTHING;
            INSERT INTO dramatiq.worker (id, queue_name, host, pid, budget, routes, declaration, heartbeat_at)
            VALUES ('old', 'elsewhere', '', 0, 1, '{}', 'old', now() + interval '1 year')
            """,
            [json.dumps(body)],
        )
