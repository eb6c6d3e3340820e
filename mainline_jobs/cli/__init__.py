"""The `mainline-jobs` command."""

import importlib
import sys

import click

from mainline_jobs.cli.naming import app_option, as_launched

# Each command's module, imported on demand so that a worker loads neither the web stack nor rich.
# The errors are imported late too, so that a supervisor starts without loading Dramatiq.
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


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            if ctx.resilient_parsing:
                return None
            from mainline_jobs.errors import nearest

            ctx.fail(f"No such command {cmd_name!r}.{nearest(cmd_name, COMMANDS)}")
        module = importlib.import_module(f"mainline_jobs.cli.{COMMANDS[cmd_name]}")
        commands = (value for value in vars(module).values() if isinstance(value, click.Command))
        return next(command for command in commands if command.name == cmd_name)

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


@click.group("mainline-jobs", cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="mainline-jobs")
@app_option
def main() -> None:
    """Background jobs on Dramatiq and PostgreSQL, where one kind of job can never starve another.

    The database is DATABASE_URL, and the app is MAINLINE_APP or --app. Under manage.py, both are Django's.
    If the app has shards, MAINLINE_SHARD chooses one.
    """
    ctx = click.get_current_context()
    if ctx.invoked_subcommand != "worker":  # Its jobs act in their own names.
        from mainline_jobs.operators import acting_as, login

        ctx.with_resource(acting_as(login(), "command"))
