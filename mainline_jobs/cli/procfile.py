"""`procfile`: a process for each queue, written from the registry."""

import re
import shlex
from collections.abc import Collection
from pathlib import Path

import click

from mainline_jobs.cli.app import app_name, app_option, load_broker
from mainline_jobs.errors import ConfigurationError

_OURS = re.compile(r"[^:#]+:\s*mainline-jobs\s+(?:worker\s+(?P<queue>\S+)|web)(?P<options>\s*|\s+[-#].*)")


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
    try:
        old = path.read_text(encoding="utf-8-sig") if path.exists() else ""
        new = rewrite(old, broker.registry.queues, app_name() or "")
        if check and new != old:
            raise ConfigurationError("the Procfile is out of date. Run this again without --check.")
        if new != old:
            path.write_text(new, encoding="utf-8")
    except UnicodeDecodeError:
        raise ConfigurationError("the Procfile is not UTF-8. Save it in that encoding.") from None
    except OSError as error:
        raise click.FileError(str(path), error.strerror) from None
    click.echo(new, nl=False)


def rewrite(old: str, queues: Collection[str], app: str) -> str:
    """Bring our lines up to date where they stand, and add the missing ones at the end."""
    missing = {_process_type(queue): f"worker {queue}" for queue in queues}
    if len(missing) < len(queues):
        raise ConfigurationError(
            "two queues differ only by '.' and '_', which a Procfile cannot tell apart. Rename one."
        )
    missing["dashboard"] = "web"

    def ours(name: str, options: str = "") -> str:
        return f"{name}: mainline-jobs {missing.pop(name)} --app {shlex.quote(app)}{options}"

    lines = []
    for line in old.splitlines():
        name = line.partition(":")[0].strip()
        match = _OURS.fullmatch(line)
        if not match or name != (_process_type(match["queue"]) if match["queue"] else "dashboard"):
            missing.pop(name, None)
            lines.append(line)
        elif name in missing:
            lines.append(ours(name, re.sub(r"\s+--app[ =]\s*\S+", "", match["options"]).rstrip()))
    return "".join(f"{line}\n" for line in [*lines, *map(ours, list(missing))])


def _process_type(queue: str) -> str:
    # Heroku reserves some process types, `release` among them, so none is a bare queue's name.
    return f"worker-{queue.replace('.', '_')}"
