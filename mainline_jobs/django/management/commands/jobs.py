"""`manage.py jobs`: the `mainline-jobs` command, on the project's broker."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from mainline_jobs.cli import main
from mainline_jobs.cli.naming import Launcher


class Command(BaseCommand):
    help = "Run workers, and inspect and control jobs."
    # No system checks: each worker process would repeat them, and an operator needs these commands most when
    # a check fails.
    requires_system_checks = ()

    def run_from_argv(self, argv: list[str]) -> None:
        # Django has applied these two already, and its parser would refuse our options.
        djangos = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        djangos.add_argument("--settings")
        djangos.add_argument("--pythonpath")
        _run(djangos.parse_known_args(argv[2:])[1])

    def print_help(self, prog_name: str, subcommand: str) -> None:
        _run(["--help"])

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER)

    def handle(self, *args: str, **options: Any) -> None:
        """For `call_command`."""
        if args[:1] == ("worker",):
            raise CommandError("a worker takes over its process. Start it with `manage.py jobs worker`.")
        try:
            with (
                redirect_stdout(options.get("stdout") or sys.stdout),
                redirect_stderr(options.get("stderr") or sys.stderr),
            ):
                _run(args)
        except SystemExit as end:
            if end.code:
                raise CommandError(f"`jobs {' '.join(args[:1])}` failed, as it has printed.") from None


def _run(arguments: Sequence[str]) -> None:
    script = sys.argv[0] if sys.argv[0].endswith("manage.py") else "manage.py"
    launcher = Launcher(app="mainline_jobs.django", command=f"python {script} jobs")
    main(arguments, prog_name="manage.py jobs", obj=launcher)
