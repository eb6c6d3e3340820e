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
    """Make a repeatable option of the form KEY=VALUE, which the command receives as a dict."""

    def parse(ctx: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, object]:
        pairs = {}
        for pair in given:
            key, _, value = pair.rpartition("=")
            if not (key and value):
                raise click.BadParameter(f"{pair!r} is not of the form {form}.")
            pairs[key] = convert(value)
        return pairs

    return click.option(flag, name, metavar=form, multiple=True, callback=parse, help=f"{help} Repeatable.")


_PLAN_DETAILS = """
It replays the latest 1,000,000 attempts that have ended. Each arrives when it did, and runs for as long as it
did. In a very long history the search for a budget stops when it is close: within 5% at a million attempts.

\b
What the replay assumes:
  Threads    The budget times the workers, up to the fleet limit.
  Workers    As many as are live, or else as usually ran. A new queue gets
             as many as the queue that its jobs come from.
  Order      The same as a worker's, from the same code.
  Limits     Concurrency keys, tenant limits and both rate limits apply as
             in a worker. The rates are those that the workers have
             published.
  Retries    A retry or a snooze comes its recorded delay after the replayed
             end of the attempt before.
  after      A job is ready when its last parent ends in the replay.
  queue=     A job that was sent with queue= stays there, if its kind also
             ran on its route and that route is unchanged.
  Pick-up    The time to reach a free thread is drawn from the jobs that
             found one.
  Hand-over  The time to pass a thread from one job to the next is the
             recorded median.

It names a kind as a slow neighbour if that runs over ten times as long as another in its queue, and can make
the other miss the max_wait. In a queue with no max_wait, it does so if the quick kind's p95 wait is over 250
ms and over ten times its own duration.

\b
--json prints:
  since, until, attempts  What was replayed.
  enough_history          Whether any queue has the 20 attempts that advice
                          needs.
  pickup, handover        The two times above.
  slow_neighbours         Each with queue, kind, text, and the kinds that it
                          delays.
  notes                   What the replay may have missed.
  queues                  A list, with the fields below.

\b
Each queue has:
  name, budget, workers, threads  As proposed.
  attempts, enough_history        As above, for this queue.
  actual_wait, predicted_wait     Each with p50, p95 and max.
  max_wait, meets_max_wait        Its target, and whether the proposal meets
                                  it.
  recommended_budget, advice      The smallest budget that does, and that in
                                  words.
  kinds                           Each kind's attempts, duration and waits.
"""


@click.command(epilog=_PLAN_DETAILS)
@_pairs("--budget", "budgets", "QUEUE=N", _COUNT, "Try this budget for a queue.")
@_pairs(
    "--route", "routes", "KIND=QUEUE", str, "Try sending a kind to this queue. A new queue needs a --budget."
)
@_pairs("--workers", "workers", "QUEUE=N", _COUNT, "Try this many workers for a queue.")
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
    """Predict the waits under other budgets or routes.

    It replays the history, and finds the smallest budget that meets each max_wait. It changes nothing.

    It starts from the queues and routes that the workers have published, with any budget override. With --app
    it starts from that app's, including fair and tenant_limit. MAINLINE_APP alone does not do that.
    """
    registry = None
    if app_was_typed():
        broker = load_broker()
        registry = broker.registry
        registry.check(broker)
    within = timedelta(hours=hours) if hours else None
    # A replay makes millions of objects and no cycles. The garbage collector would add a third to its time.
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
