"""`doctor`: what is wrong, and how to fix it."""

import sys

import click

from mainline_jobs.cli.app import app_option, app_was_typed, find_database, load_broker
from mainline_jobs.cli.naming import as_launched
from mainline_jobs.cli.output import TextTable, console, json_option, print_json, text
from mainline_jobs.insight.doctor import CHECKS, Diagnosis, examine
from mainline_jobs.insight.text import counted

_FOUND_ERRORS = 3  # 1 is a failure of the command, and 2 a mistake in the command line.
_STYLES = {"ok": "green", "warning": "yellow", "error": "bold red", "skipped": "dim"}


_DOCTOR_DETAILS = """
An error means that jobs are not running, or soon will not be. A warning leaves time to act.

\b
Exit codes:
  0  It found no error. There may be warnings.
  1  It could not start, as without a database URL.
  3  It found an error.

\b
--json prints:
  ok        Whether it found no error.
  checks    Each check's name, with ok, warning, error or skipped.
  findings  A list, each with check, severity, problem and fix.

PostgreSQL shows when another role's transaction began only to members of pg_read_all_stats. Without that
role, doctor reports an old transaction once 100,000 later ones have begun. It never prints a session's query,
or the value of a job's argument.
"""


@click.command(epilog=_DOCTOR_DETAILS)
@json_option
@app_option
def doctor(as_json: bool) -> None:
    """Check the schema, workers and PostgreSQL, and suggest fixes.

    It changes nothing. With --app, it also compares the workers with that app, and the arguments of waiting
    jobs and stored schedules with its actors. MAINLINE_APP alone does not do that.
    """
    if app_was_typed():
        broker = load_broker()
        report = examine(find_database(), broker.registry, kinds=broker.kinds)
    else:
        report = examine(find_database())
    if as_json:
        print_json(report)
    else:
        _print(report)
    if not report.ok:
        sys.exit(_FOUND_ERRORS)


def _print(report: Diagnosis) -> None:
    table = TextTable("", "")
    for check, result in report.checks.items():
        findings = [finding for finding in report.findings if finding.check == check]
        if not findings:
            table.add(text(result, _STYLES[result]), text(CHECKS[check], "" if result == "ok" else "dim"))
        for finding in findings:
            table.add(text(finding.severity, _STYLES[finding.severity]), text(finding.problem, "bold"))
            table.add("", f"Fix: {as_launched(finding.fix)}")
    if "arguments" not in report.checks:
        note = "Waiting jobs' arguments are checked only with --app MODULE"
        table.add(text("skipped", _STYLES["skipped"]), text(note, "dim"))
    errors = sum(finding.severity == "error" for finding in report.findings)
    out = console()
    out.print(table)
    out.print(f"\n{counted(errors, 'error')}, {counted(len(report.findings) - errors, 'warning')}.")
