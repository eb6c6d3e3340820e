"""`plan`: the waits that other budgets and routes would have given."""

import gc
from collections.abc import Callable
from datetime import timedelta

import click

from mainline_jobs.cli.app import F, app_option, app_was_typed, load_broker, open_database
from mainline_jobs.cli.output import TextTable, console, duration, json_option, print_json, text
from mainline_jobs.insight.plan import Changes, Plan, read_plan
from mainline_jobs.insight.text import counted, moment

_COUNT = click.IntRange(1, 2**31 - 1)


def _pairs(flag: str, name: str, form: str, convert: Callable[[str], object], help: str) -> Callable[[F], F]:
    def parse(ctx: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, object]:
        pairs = {}
        for pair in given:
            key, _, value = pair.rpartition("=")
            if not (key and value):
                raise click.BadParameter(f"{pair!r} is not of the form {form}.")
            pairs[key] = convert(value)
        return pairs

    return click.option(flag, name, metavar=form, multiple=True, callback=parse, help=f"{help} Repeatable.")


@click.command()
@_pairs("--budget", "budgets", "QUEUE=N", _COUNT, "Try this budget.")
@_pairs("--route", "routes", "KIND=QUEUE", str, "Try this route. A new queue needs a --budget.")
@_pairs("--workers", "workers", "QUEUE=N", _COUNT, "Try this many workers.")
@click.option(
    "--hours",
    type=click.IntRange(1, 1_000_000),
    metavar="N",
    help="Replay only the last N hours. [default: all that is kept]",
)
@json_option
@app_option
@click.pass_context
def plan(
    ctx: click.Context,
    budgets: dict[str, int],
    routes: dict[str, str],
    workers: dict[str, int],
    hours: int | None,
    as_json: bool,
) -> None:
    """Replay the history under other budgets or routes, and find the least that meets each max_wait.

    It starts from the queues and routes in the database or, with --app, from that app's. It changes nothing.
    """
    registry = None
    if app_was_typed():
        broker = load_broker()
        registry = broker.registry
        registry.check(broker)
    within = timedelta(hours=hours) if hours else None
    # A replay makes millions of objects and no cycles: looking for some would add a third to its time.
    gc.disable()
    ctx.call_on_close(gc.enable)
    found = read_plan(open_database(), Changes(registry, budgets, routes, workers), within)
    if as_json:
        print_json(found)
    else:
        _print(found)


def _print(found: Plan) -> None:
    out = console()
    if found.queues:
        span = f"from {moment(found.since)} to {moment(found.until)}"
        out.print(f"Replayed {counted(found.attempts, 'attempt')} {span}.\n")
        waits = (
            f">{source}\n{figure}" for figure in ("p95", "longest") for source in ("Actual", "Predicted")
        )
        table = TextTable("Queue", ">Threads", ">Attempts", *waits)
        for queue in found.queues:
            actual, predicted = queue.actual_wait, queue.predicted_wait
            style = {True: "green", False: "red", None: ""}[queue.meets_max_wait]
            table.add(
                queue.name,
                queue.threads if queue.workers == 1 else f"{queue.threads} in {queue.workers}",
                f"{queue.attempts:,}",
                duration(actual.p95),
                text(duration(predicted.p95), "bold"),
                duration(actual.max),
                text(duration(predicted.max), style),
            )
        out.print(table, "")
    for queue in found.queues:
        if queue.advice:
            out.print(text(queue.advice, "" if queue.meets_max_wait else "red"))
    for slow in found.slow_neighbours:
        out.print(text(slow.text, "yellow"))
    if found.queues and not any(queue.max_wait for queue in found.queues):
        out.print("Give a queue a max_wait to learn the smallest budget that meets it.")
    for note in found.notes:
        out.print(text(note, "dim" if found.enough_history else "yellow"))
