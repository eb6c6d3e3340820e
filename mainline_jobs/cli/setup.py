"""`migrate` and `check`: what a deploy runs before it starts workers."""

import click

from mainline_jobs.broker.publishing import describe_strays
from mainline_jobs.cli.app import app_option, load_broker, load_broker_if_any
from mainline_jobs.django_advice import MISSING, lacks_the_app, zone_warnings
from mainline_jobs.store import Database, catalog, schema

_MIGRATE_DETAILS = """
Several hosts may run it at once. It needs no app, but its role needs the right to create a schema.

With an app, it also declares that app's queues and kinds, so you can pause them before their first worker
starts. They stay declared until that worker starts, until the next migrate with an app, or for a week. It
declares the app's named limits too, which live workers obey at once.

With an app, the jobs that dramatiq-pg's producers left in undeclared queues go to their routes at once.
Without one, they do when the first worker starts.
"""


@click.command(epilog=_MIGRATE_DETAILS)
@app_option
@click.option("--dry-run", is_flag=True, help="Print the SQL, and change nothing.")
def migrate(dry_run: bool) -> None:
    """Create or upgrade the schema, also from dramatiq-pg's.

    The last release can keep running meanwhile. It is safe to stop this command and to run it again.
    """
    broker = load_broker_if_any()
    database = broker.database if broker else Database()
    if dry_run:
        click.echo(schema.pending_sql(database) or "-- There is nothing to do.")
        return
    before = schema.migrate(database, click.echo)
    if before > schema.VERSION:
        click.echo(
            f"The schema stays at version {before}, which still serves this release's {schema.VERSION}."
        )
    else:
        done = "is up to date, at" if before == schema.VERSION else "is now at"
        click.echo(f"The schema {done} version {schema.VERSION}.")
    # We publish only routes that pass the check. Others could move jobs to a queue that no worker serves.
    if broker and not broker.registry.problems(broker):
        unrouted = database.retrying(broker.publish)
    else:
        if broker:
            click.echo("The app's routes were not applied: `mainline-jobs check` says what is wrong.")
        unrouted = describe_strays(database.retrying(catalog.strays))
    if unrouted:
        click.echo(unrouted)


@click.command()
@app_option
def check() -> None:
    """Check the app's routing, and list its queues.

    A worker runs the same check as it starts. This needs the app but no database, so it suits CI. It exits
    with 1 if the routing is wrong.
    """
    broker = load_broker()
    if lacks_the_app():
        click.echo(MISSING, err=True)
    for warning in zone_warnings(broker.actors):
        click.echo(f"Warning: {warning}", err=True)
    registry = broker.registry
    registry.check(broker)
    for name, queue in registry.queues.items():
        kinds = ", ".join(route.kind for route in registry.routes.values() if route.queue == name)
        click.echo(f"{name:<{max(map(len, registry.queues))}}  {queue.budget:>3}  {kinds}")
    total = sum(queue.budget for queue in registry.queues.values())
    click.echo(f"The routing is sound. The budgets come to {total}.")
