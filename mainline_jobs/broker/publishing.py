"""Storing an app's queues, routes and secret rules in the database, for the tools that lack the app."""

from mainline_jobs.errors import RoutingError
from mainline_jobs.names import Kinds
from mainline_jobs.routing import Registry
from mainline_jobs.store import Connection, catalog
from mainline_jobs.store.secret import publish_secrets


def publish(
    connection: Connection,
    registry: Registry,
    kinds: Kinds,
    declarations: catalog.Declarations,
    booting: bool,
) -> str | None:
    """Also routes the jobs of dramatiq-pg's producers, and returns a warning if any still has no route."""
    if reused := catalog.reused_names(connection, registry):
        raise RoutingError(" ".join([*reused, catalog.REUSE_FIX]))
    catalog.announce(connection, declarations.rebuild(), booting=booting)
    kinds.learn(catalog.kind_names(connection))
    publish_secrets(connection, kinds.secret_rules())
    while catalog.route_strays(connection):
        pass
    return describe_strays(catalog.strays(connection))


def describe_strays(strays: dict[str, int]) -> str | None:
    if not strays:
        return None
    kinds = ", ".join(f"{count:,} of {kind!r}" for kind, count in strays.items())
    return (
        f"Jobs from dramatiq-pg producers are kept, but have no route yet: {kinds}. "
        "They run once a worker starts whose registry routes their kind."
    )
