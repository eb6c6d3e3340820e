"""`procfile`: a process for each queue, written from the registry."""

import hashlib
import re
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import click

from mainline_jobs.cli.app import app_name, app_option, load_broker
from mainline_jobs.cli.naming import Launcher, launcher
from mainline_jobs.errors import ConfigurationError

_GENERATED_LINE = re.compile(
    r"[^:#]+:\s*(?:mainline-jobs|python\s+\S*manage\.py\s+jobs)"
    r"\s+(?:worker\s+(?P<queue>\S+)|web)(?P<options>\s*|\s+[-#].*)"
)


_PROCFILE_DETAILS = """
A worker's process type is `worker-` and the queue's name, in a-z, 0-9 and hyphens. If two would clash, one
gets six hex digits more. A valid name is never changed, since a platform keeps a process's scale under it.
"""


@click.command(epilog=_PROCFILE_DETAILS)
@app_option
@click.option("--check", is_flag=True, help="Change nothing, and exit with 1 if the Procfile is out of date.")
def procfile(check: bool) -> None:
    """Write ./Procfile, with each queue's worker and the dashboard.

    It adds and removes the queues' lines, and keeps any options that you have appended to them. It leaves
    other lines alone, including a worker's to which you gave another command. It needs the app, but no
    database.
    """
    broker = load_broker()
    broker.registry.check(broker)
    path = Path("Procfile")
    try:
        old = path.read_text(encoding="utf-8-sig") if path.exists() else ""
        new = rewrite(old, broker.registry.queues, launcher() or app_name() or "")
        if check and new != old:
            raise ConfigurationError("the Procfile is out of date. Run this again without --check.")
        if new != old:
            path.write_text(new, encoding="utf-8")
    except UnicodeDecodeError:
        raise ConfigurationError("the Procfile is not UTF-8. Save it in that encoding.") from None
    except OSError as error:
        raise click.FileError(str(path), error.strerror) from None
    click.echo(new, nl=False)
    before, after = ({_name_of(line) for line in text.splitlines()} for text in (old, new))
    if old and (added := sorted(after - before)):
        click.echo(
            f"New process types, which your platform may need to scale up: {', '.join(added)}", err=True
        )


def rewrite(old: str, queues: Collection[str], app: str | Launcher) -> str:
    """Bring our lines up to date where they stand, and add the missing ones at the end.

    A valid name never changes, since a platform keeps a process's scale under its name.
    """
    taken = {_name_of(line) for line in old.splitlines()}
    users_names = set()
    served: set[str | None] = set()  # Queues, and None for the dashboard.

    def free_name(queue: str | None) -> str:
        for name in _names(queue).valid:
            if name not in taken:
                taken.add(name)
                return name
        raise ConfigurationError(f"the Procfile's {name!r} is needed for queue {queue!r}. Rename that line.")

    def generated_line(name: str, queue: str | None, options: str = "") -> str:
        served.add(queue)
        command = f"worker {queue}" if queue else "web"
        if isinstance(app, Launcher):
            return f"{name}: {app.command} {command}{options}"
        return f"{name}: mainline-jobs {command} --app {shlex.quote(app)}{options}"

    lines = []
    for line in old.splitlines():
        name, match = _name_of(line), _GENERATED_LINE.fullmatch(line)
        if not match or name not in _names(match["queue"]).all:
            users_names.add(name)
            lines.append(line)
        elif (queue := match["queue"]) is None or queue in queues:
            name = name if name in _names(queue).valid else free_name(queue)
            lines.append(
                generated_line(name, queue, re.sub(r"\s+--app[ =]\s*\S+", "", match["options"]).rstrip())
            )
        else:
            taken.discard(name)

    added = {}
    # A queue whose own name is valid has the first claim to it.
    for queue in sorted([*queues, None], key=lambda queue: _names(queue).valid[0] != f"worker-{queue}"):
        if queue in served:
            continue
        if replaced := users_names & _names(queue).all:  # The user runs it with a command of their own.
            users_names -= replaced
        else:
            added[queue] = generated_line(free_name(queue), queue)
    return "".join(f"{line}\n" for line in [*lines, *(added[q] for q in [*queues, None] if q in added)])


class _Names(NamedTuple):
    valid: list[str]  # The names that Heroku accepts, the preferred one first.
    # Also the name that keeps the queue's capitals and underscores, which we recognise and replace.
    all: set[str]


def _names(queue: str | None) -> _Names:
    """Return the process names for a queue, or for the dashboard if it is None.

    Heroku allows a-z, 0-9 and inner hyphens. It reserves names such as `release`, hence the prefix.
    """
    if queue is None:
        return _Names(["dashboard"], {"dashboard"})
    plain = re.sub(r"[^a-z0-9]", "-", f"worker-{queue}".lower()).rstrip("-")
    valid = [plain, f"{plain}-{hashlib.sha256(queue.encode()).hexdigest()[:6]}"]
    return _Names(valid, {*valid, f"worker-{queue.replace('.', '_')}"})


def _name_of(line: str) -> str:
    return line.partition(":")[0].strip()
