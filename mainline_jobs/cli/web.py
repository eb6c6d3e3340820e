"""`web`: serve the dashboard."""

import logging
import os
import signal
import socket
import sys

import click
from waitress.server import create_server

from mainline_jobs.cli.app import app_option, load_broker_if_any
from mainline_jobs.cli.naming import launcher_command
from mainline_jobs.errors import ConfigurationError, DatabaseUnavailable, SchemaError
from mainline_jobs.store import Database, schema
from mainline_jobs.web.access import is_loopback
from mainline_jobs.web.app import build
from mainline_middleware import HttpMetrics

# Far more than the pool has connections, so that pages which wait for a hung database leave threads for
# /metrics.
_THREADS = 32


_WEB_DETAILS = """
\b
Environment variables:
  MAINLINE_DASHBOARD_PASSWORD  If it is set, every request needs this
                               password, under any user name.

Without a password, it refuses a request that has a proxy's forwarding headers, or a Host other than localhost
or a loopback address. The audit then names the user "anonymous".

It ignores $PORT, which in a Procfile is meant for the app's own web process.

/discovery lists each live worker by the address of its metrics. If workers on several hosts listen on
loopback, those that are not on the dashboard's host are listed by their host's name.
"""


@click.command(epilog=_WEB_DETAILS)
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    metavar="ADDRESS",
    help="The address to listen on. Any but loopback needs a password.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8642,
    show_default=True,
    metavar="N",
    help="The port to listen on.",
)
@app_option
def web(host: str, port: int) -> None:
    """Serve the dashboard.

    It also serves /metrics and /discovery for Prometheus. It needs only DATABASE_URL, and starts even if the
    database is down.
    """
    password = os.environ.get("MAINLINE_DASHBOARD_PASSWORD") or None
    if password is None and not is_loopback(host):
        raise ConfigurationError(
            f"on {host!r}, others could read every job's arguments and cancel jobs. "
            "Set MAINLINE_DASHBOARD_PASSWORD, or leave out --host."
        )
    broker = load_broker_if_any()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # It warns of any request that has to wait.
    with broker.database if broker else Database() as database:
        try:
            database.retrying(schema.check)
        except (DatabaseUnavailable, SchemaError) as error:
            # An outage is when people open the dashboard, and when Prometheus needs it to say so.
            # A first deploy may start it before `migrate`, too.
            click.echo(f"Starting, although {error}", err=True)
    app = build(database, password, None, broker.metric_prefix if broker else "river", launcher_command())
    # We add this here and not in `build`, or a mounted dashboard's routes would be counted among its host's.
    app.wsgi_app = HttpMetrics(app.wsgi_app)  # type: ignore[method-assign]
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise ConfigurationError(
            f"cannot listen on {host} port {port}: {error.strerror}. Choose another with --host or --port."
        ) from None
    # The access check must see a proxy's headers, in order to refuse proxied requests without a password.
    server = create_server(
        app,
        sockets=[listener],
        threads=_THREADS,
        clear_untrusted_proxy_headers=False,
        max_request_body_size=100_000,
    )
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
    click.echo(
        f"The dashboard is at http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    )
    server.run()
