"""Finding the app's broker and the database, for every command."""

import importlib
import os
import sys
from typing import TYPE_CHECKING

import dramatiq.broker

from mainline_jobs.cli.naming import F, app_name, app_option, app_was_typed
from mainline_jobs.django_advice import USE_MANAGE, advice, is_about_setup
from mainline_jobs.errors import ConfigurationError
from mainline_jobs.store import Database, schema
from mainline_jobs.store.shards import process_shard

if TYPE_CHECKING:
    from mainline_jobs.broker import Broker

__all__ = [
    "F",
    "app_name",
    "app_option",
    "app_was_typed",
    "find_database",
    "load_broker",
    "load_broker_if_any",
    "open_database",
]


def load_broker() -> "Broker":
    """Import the app that --app or MAINLINE_APP names, and return its broker."""
    # We import this late because it loads the whole worker, which most commands do not need.
    from mainline_jobs.broker import Broker

    name = app_name()
    if name is None:
        raise ConfigurationError(f"no app is given. Pass --app MODULE, or set MAINLINE_APP.{advice()}")
    module_name, _, attribute = name.partition(":")
    if not all(part.isidentifier() for part in module_name.replace("-", "_").split(".")):
        raise ConfigurationError(
            f"{name!r} is not a module's name. Give it as you would import it: shop.jobs."
        )
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # One of the app's own imports failed, so the user needs the traceback.
        raise ConfigurationError(
            f"there is no module {module_name!r}. Install it, or run this from the folder that holds it."
        ) from None
    except Exception as error:
        if not is_about_setup(error):
            raise
        raise ConfigurationError(f"{name!r} needs Django, which is not set up here. {USE_MANAGE}") from None
    broker = getattr(module, attribute, None) if attribute else dramatiq.broker.global_broker
    if not isinstance(broker, Broker):
        raise ConfigurationError(
            f"{name!r} sets up no Mainline Jobs broker. Call dramatiq.set_broker(Broker()) before its actors."
            + advice()
        )
    if shard := process_shard():
        broker.shards.known(shard, "MAINLINE_SHARD")
    return broker


def load_broker_if_any() -> "Broker | None":
    """Return None if no app is named. With MAINLINE_SHARD we need the app, since it has the shard's URL."""
    return load_broker() if app_name() or process_shard() else None


def find_database() -> Database:
    """Return the database. We import the app only for --app, for a shard, or if DATABASE_URL is unset."""
    if app_was_typed() or process_shard() or (app_name() and not os.environ.get("DATABASE_URL", "").strip()):
        return load_broker().database
    return Database()


def open_database() -> Database:
    """Return the database, after checking that its schema serves this release."""
    database = find_database()
    database.retrying(schema.check)
    return database
