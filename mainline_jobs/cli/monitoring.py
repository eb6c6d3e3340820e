"""`monitoring`: Prometheus and Grafana configuration for the app's queues."""

from pathlib import Path

import click

from mainline_jobs.cli.app import app_option, load_broker
from mainline_jobs.monitoring import render, write


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@app_option
@click.option(
    "--dashboard",
    default="http://127.0.0.1:8642",
    show_default=True,
    metavar="URL",
    help="Where Prometheus reaches the dashboard, with its path if it is mounted.",
)
@click.option(
    "--password-file",
    type=click.Path(readable=False, path_type=Path),
    metavar="PATH",
    help="The file from which Prometheus reads the dashboard's password, if it has one.",
)
def monitoring(folder: Path, dashboard: str, password_file: Path | None) -> None:
    """Write configuration for Prometheus and Grafana.

    It writes prometheus.yml, rules.yml and grafana.json into the folder DIR. It needs the app, but no
    database. Run it again when the queues or their max_wait change.
    """
    broker = load_broker()
    broker.registry.check(broker)
    write(folder, render(broker.registry.queues.values(), broker.metric_prefix, dashboard, password_file))
    click.echo(
        f"{folder / 'prometheus.yml'}  scrapes the dashboard and the live workers: pass it as --config.file\n"
        f"{folder / 'rules.yml'}       alert rules, which prometheus.yml loads\n"
        f"{folder / 'grafana.json'}    a dashboard to import into Grafana"
    )
