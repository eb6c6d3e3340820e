"""`send`: one job from the command line."""

import json
import math
import re
from datetime import timedelta

import click

from mainline_jobs.cli.app import app_option, load_broker
from mainline_jobs.sending.messages import assemble, clock, new_id
from mainline_jobs.store import Connection, audit

_SEND_DETAILS = """
A value is read as JSON if it is JSON, and as text if not. If the actor annotates the parameter as a str, a
UUID, a date, a dataclass or the like, the value is converted to that. A value that starts with { or [ must be
valid JSON.
"""


@click.command(context_settings={"ignore_unknown_options": True}, epilog=_SEND_DETAILS)
@click.argument("kind")
@click.argument("arguments", nargs=-1)
@app_option
@click.option("--queue", help="Send it to this declared queue, and not to its kind's.")
@click.option(
    "--delay", type=click.FloatRange(0, 3e9), metavar="S", help="Seconds to wait before it may run."
)
@click.option("--run-at", metavar="TIME", help="When it may run, with a timezone: 2030-01-31T02:00Z.")
@click.option("--priority", type=int, help="Its priority in its queue. A lower number runs first.")
@click.option("--tenant", help="The tenant that the job belongs to.")
@click.option(
    "--unique-key", metavar="KEY", help="Merge it into a waiting job of its kind that has this key."
)
@click.option(
    "--debounce",
    type=click.FloatRange(0, 3e9),
    metavar="S",
    help="With --unique-key, wait until that key has had no send for S seconds.",
)
@click.option(
    "--idempotency-key", metavar="KEY", help="If a job has this key, print its id and send nothing."
)
@click.option(
    "--concurrency-key", metavar="KEY", help="Never run it beside another job of its kind with this key."
)
@click.option("--cost", type=int, help="How much it counts against a rate limit. [default: 1]")
def send(
    kind: str, arguments: tuple[str, ...], delay: float | None, debounce: float | None, **options: object
) -> None:
    """Send one job, and print its id.

    KIND is the job's kind. Each of ARGUMENTS is VALUE or NAME=VALUE, as in `mainline-jobs send resize a.png
    width=200`. It needs the app.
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
        # We have click pass unknown options on so that -1 can be an argument. This is a mistyped option.
        if re.match(r"--[a-z]", argument):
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
    # Check before connecting, so that a bad send is explained even without a database.
    broker.sender.check(message, None if delay is None else delay * 1000)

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
        if text.startswith(("{", "[")):  # This is probably JSON whose quotes the shell removed.
            raise click.UsageError(
                f"{text[:80]!r} is not valid JSON. If it is text, give it as a JSON string: '\"...\"'."
            ) from None
        return text
