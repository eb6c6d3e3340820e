"""`send`: one job from the command line."""

import json
import math
import re
from datetime import timedelta

import click

from mainline_jobs.cli.app import app_option, load_broker
from mainline_jobs.sending.messages import assemble, clock, new_id
from mainline_jobs.store import Connection, audit


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("kind")
@click.argument("arguments", nargs=-1)
@app_option
@click.option("--queue", help="Pin the job to this declared queue.")
@click.option(
    "--delay", type=click.FloatRange(0, 3e9), metavar="S", help="Seconds to wait before it may run."
)
@click.option("--run-at", metavar="TIME", help="When it may run, with a timezone: 2030-01-31T02:00Z.")
@click.option("--priority", type=int, help="Lower runs first.")
@click.option("--tenant", help="Whose job it is.")
@click.option("--unique-key", metavar="KEY")
@click.option(
    "--debounce",
    type=click.FloatRange(0, 3e9),
    metavar="S",
    help="With --unique-key, run once its sends are quiet for so long.",
)
@click.option(
    "--idempotency-key", metavar="KEY", help="If a job has this key, print its id and send nothing."
)
@click.option("--concurrency-key", metavar="KEY")
@click.option("--cost", type=int, help="What it counts for against a rate limit.")
def send(
    kind: str, arguments: tuple[str, ...], delay: float | None, debounce: float | None, **options: object
) -> None:
    """Send a job of KIND, and print its id.

    Each argument is VALUE or NAME=VALUE. A value is read as JSON if it is JSON, and as text if not.
    Where the actor annotates it as a str, a UUID, a date, a dataclass or the like, it is then made into one.
    """
    for option, seconds in (("--delay", delay), ("--debounce", debounce)):
        if seconds is not None and math.isnan(seconds):
            raise click.BadParameter("Give a number of seconds.", param_hint=option)
    broker = load_broker()
    args: list[object] = []
    kwargs = {}

    def read(place: int | str, text: str) -> object:
        known = broker.kinds.get(kind)
        return known.types.parse(place, text, _value(text)) if known else _value(text)

    for argument in arguments:
        if re.match(r"--[a-z]", argument):  # Let through only so that a negative number is an argument.
            known = [name for parameter in send.params for name in parameter.opts]
            raise click.NoSuchOption(argument.partition("=")[0], possibilities=known)
        name, equals, value = argument.partition("=")
        if equals and name.isidentifier():
            if name in kwargs:
                raise click.UsageError(f"The argument {name!r} is given twice. Keep one of them.")
            kwargs[name] = read(name, value)
        else:
            args.append(read(len(args), argument))
    options["debounce"] = None if debounce is None else timedelta(seconds=debounce)
    given = {name: value for name, value in options.items() if value is not None}
    made = clock.milliseconds()
    message = assemble("", kind, tuple(args), kwargs, given, new_id(made), made)

    def enqueue(connection: Connection) -> str:
        with broker.using(connection):
            return broker.enqueue(
                message, delay=None if delay is None else timedelta(seconds=delay)
            ).message_id

    click.echo(audit.record_send(broker.database, audit.entry("send", kind=kind), enqueue))


def _value(text: str) -> object:
    try:
        return json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        if text.startswith(("{", "[")):  # Most likely JSON whose quotes the shell took.
            raise click.UsageError(
                f"{text[:80]!r} is not valid JSON. If it is text, give it as a JSON string: '\"...\"'."
            ) from None
        return text
