"""`mainline-jobs local`: a command against the project's private PostgreSQL."""

import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import click

from mainline_jobs.local import LocalPostgres
from mainline_jobs.local.programs import without_pg_variables
from mainline_jobs.store import Database, migrate

PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)


_LOCAL_DETAILS = """
It sets DATABASE_URL, and also PGHOST, PGPORT, PGUSER and PGDATABASE so that psql and pg_dump need no
arguments. It exits with
COMMAND's code, or with 127 if COMMAND is not found and 126 if it cannot be run.
"""


@click.command(context_settings={"allow_interspersed_args": False}, epilog=_LOCAL_DETAILS)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def local(command: tuple[str, ...]) -> None:
    """Run a command against a private, migrated PostgreSQL.

    COMMAND is any program with its arguments, as in `mainline-jobs local -- mainline-jobs worker --app jobs`.
    The data stays in ./.mainline. Commands that start in the same folder share the server, and the last one
    to end stops it.
    """
    for name in os.environ.keys() - without_pg_variables(os.environ).keys():
        del os.environ[name]
    with LocalPostgres(Path(".mainline")) as server:
        with closing(Database(server.url)) as database:
            migrate(database)
        os.environ.update(
            DATABASE_URL=server.url,
            # So that psql and pg_dump need no arguments.
            PGHOST=str(server.socket_dir),
            PGPORT=str(server.port),
            PGUSER=server.user,
            PGDATABASE=server.database,
        )
        # Finds `mainline-jobs` and `python` when this was started from a virtualenv that is not activated.
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
        status = _run(command)
    sys.exit(status)


def _run(command: tuple[str, ...]) -> int:
    """Run the command to its end, and return its status as a shell would report it."""
    try:
        child = subprocess.Popen(command)
    except OSError as error:
        click.echo(f"Cannot run {command[0]!r}: {error.strerror}.", err=True)
        return 127 if isinstance(error, FileNotFoundError) else 126

    def pass_on(number: int, frame: object) -> None:
        # A terminal sends Ctrl-C to the child too, and a second one would cut a worker's drain short.
        if not (number in FROM_KEYBOARD and _in_foreground()):
            child.send_signal(number)

    for number in PASSED_ON:
        signal.signal(number, pass_on)
    status = child.wait()
    return status if status >= 0 else 128 - status


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
