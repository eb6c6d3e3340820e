"""The `mainline-jobs` command."""

import gc
import importlib
import sys

import click

from mainline_jobs.cli.naming import app_option, as_launched

# The module of each command. We import it only when it is used, so that a worker loads neither Flask nor
# rich. We import the errors late too, so that a supervisor starts without loading Dramatiq.
COMMANDS = {
    "migrate": "setup",
    "check": "setup",
    "procfile": "procfile",
    "local": "local",
    "worker": "worker",
    "send": "send",
    "status": "status",
    "list": "jobs",
    "show": "jobs",
    "why": "why",
    "schedules": "schedules",
    "retry": "control",
    "cancel": "control",
    "discard": "control",
    "move": "control",
    "erase": "erase",
    "signal": "signal",
    "event": "signal",
    "pause": "control",
    "resume": "control",
    "budget": "control",
    "tenant-limit": "control",
    "audit": "audit",
    "plan": "plan",
    "doctor": "doctor",
    "monitoring": "monitoring",
    "web": "web",
}


def _load(name: str) -> click.Command:
    module = importlib.import_module(f"mainline_jobs.cli.{COMMANDS[name]}")
    commands = (value for value in vars(module).values() if isinstance(value, click.Command))
    return next(command for command in commands if command.name == name)


class Commands(click.Group):
    """Loads commands on demand, and prints the library's errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            if ctx.resilient_parsing:
                return None
            from mainline_jobs.errors import nearest

            ctx.fail(f"No such command {cmd_name!r}.{nearest(cmd_name, COMMANDS)}")
        return _load(cmd_name)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except Exception as error:
            from mainline_jobs.errors import MainlineError
            from mainline_middleware import TelemetryError

            if not isinstance(error, MainlineError | TelemetryError):
                raise
            click.echo(as_launched(f"{type(error).__name__}: {error}"), err=True)
            sys.exit(1)


_MAIN_DETAILS = """
\b
Environment variables, for every command:
  DATABASE_URL    The PostgreSQL database. Under manage.py, it is Django's.
  MAINLINE_APP    The app's module, such as shop.jobs, or MODULE:NAME to
                  name its broker. --app overrides it.
  MAINLINE_SHARD  The shard to use, if the app has shards.
  MAINLINE_USER   Your name in the audit. The default is account@host.

\b
Exit codes, unless a command's help says otherwise:
  0  It succeeded.
  1  It failed, as for an unknown job or queue, or with no database.
  2  The command line is wrong.
  3  `status --check` or `doctor` found a problem.

With --json, times are ISO 8601 in UTC, and durations are seconds. Control characters in jobs' arguments,
errors and names are printed as escapes, so they cannot drive your terminal.
"""


@click.group(
    "mainline-jobs",
    cls=Commands,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=_MAIN_DETAILS,
)
@click.version_option(package_name="mainline-jobs")
@app_option
def main() -> None:
    """Background jobs on Dramatiq and PostgreSQL, where one kind of job can never starve another.

    Run `mainline-jobs COMMAND --help` for a command's options and output.
    """
    ctx = click.get_current_context()
    if ctx.invoked_subcommand != "worker":  # The audit records a job's actions under its kind.
        from mainline_jobs.operators import acting_as, login

        ctx.with_resource(acting_as(login(), "command"))


def run() -> None:
    """Run `main` in a process of its own.

    A command's modules last until it exits, so we spare the garbage collector from walking them. That saves a
    tenth of a short command's time. The app is imported later, so its objects are still finalised at exit.
    """
    gc.disable()
    try:
        for name in COMMANDS.keys() & sys.argv[1:2]:
            _load(name)
    except KeyboardInterrupt:
        sys.exit("\nAborted!")  # As click does, once it runs.
    gc.freeze()
    gc.enable()
    main()
