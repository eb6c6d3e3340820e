"""`procfile`: a process for each queue, written from the registry."""

import re
import shlex
from collections.abc import Iterable
from pathlib import Path

import click

from mainline_jobs.cli.app import app_name, app_option, load_broker
from mainline_jobs.errors import ConfigurationError

_OURS = re.compile(r"\s*(worker-[\w.-]+|dashboard)\s*:\s*(mainline-jobs\s+(?:worker\s+\S+|web))(.*)")


@click.command()
@app_option
@click.option("--check", is_flag=True, help="Change nothing, and exit with 1 if the Procfile is out of date.")
def procfile(check: bool) -> None:
    """Write ./Procfile, with a worker for each queue and the dashboard.

    Other lines are kept, and so are the options that you have added to these.
    """
    broker = load_broker()
    broker.registry.check(broker)
    path = Path("Procfile")
    old = path.read_text(encoding="utf-8-sig", errors="surrogateescape") if path.exists() else ""
    new = rewrite(old, broker.registry.queues, app_name() or "")
    if check and new != old:
        raise ConfigurationError("the Procfile is out of date. Run `mainline-jobs procfile`.")
    if new != old:
        path.write_text(new, encoding="utf-8", errors="surrogateescape")
    click.echo(new, nl=False)


def rewrite(old: str, queues: Iterable[str], app: str) -> str:
    # Heroku reserves some process types, `release` among them, so none is a bare queue's name.
    ours = [(f"worker-{queue.replace('.', '_')}", f"mainline-jobs worker {queue}") for queue in queues]
    ours.append(("dashboard", "mainline-jobs web"))
    if len(dict(ours)) < len(ours):
        raise ConfigurationError(
            "two queues differ only by '.' and '_', which a Procfile cannot tell apart. Rename one."
        )

    kept, added = [], {}
    for line in old.splitlines():
        if match := _OURS.fullmatch(line):
            added[match[1]] = re.sub(r"\s+--app[ =]\s*\S+", "", match[3]).rstrip()
        else:
            kept.append(line)
    taken = {line.partition(":")[0].strip() for line in kept}
    lines = [
        f"{name}: {command} --app {shlex.quote(app)}{added.get(name, '')}"
        for name, command in ours
        if name not in taken
    ]
    return "".join(f"{line}\n" for line in kept + lines)
