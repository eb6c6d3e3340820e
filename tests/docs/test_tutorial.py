"""The tutorial, followed from top to bottom, and the README's excerpt of it."""

import os
import re
import shlex
import signal
import sys
from pathlib import Path

from click.testing import CliRunner

from mainline_jobs.cli import main
from tests.support import wait_until

ROOT = Path(__file__).parents[2]
TUTORIAL, README = ROOT / "docs/tutorial.md", ROOT / "README.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def commands(page):
    """A page's commands. The test's database stands in for the one that `local` would start."""
    lines = "".join(blocks(page, "sh")).splitlines()
    return [shlex.split(line.removeprefix("mainline-jobs local -- ")) for line in lines]


def test_the_readmes_example_is_the_tutorials():
    assert blocks(README, "python") == blocks(TUTORIAL, "python")
    example = [command for command in commands(README) if command[0] not in ("pip", "make")]
    assert example == commands(TUTORIAL)[4:6]


def test_the_tutorial_keeps_email_moving_under_a_flood_and_its_procfile_runs(app):
    (app.folder / "jobs.py").write_text(blocks(TUTORIAL, "python")[0])
    del app.env["MAINLINE_APP"]
    app.env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    # The first three install the package, and the last three repeat `honcho start` on another server.
    check, work, send, flood, send_again, status, why, web, procfile, honcho = commands(TUTORIAL)[3:-3]

    def run(command):
        process = app.start(command)
        assert process.wait() == 0, process.log
        return process.log

    def ask(command):
        result = CliRunner().invoke(main, command[1:], env={"DATABASE_URL": app.env["DATABASE_URL"]})
        assert result.exit_code == 0, result.output
        return result.output

    assert run(check) == blocks(TUTORIAL, "text")[0]
    worker = app.start(work)
    run(send)
    worker.wait_for_log("Welcome, Ada!")

    run(flood)
    wait_until(lambda: re.search(r"reports +2/2", ask(status)))
    run(send_again)
    worker.wait_for_log("Welcome, Grace!")
    # Both of the reports' threads are still busy, and more reports are waiting.
    wait_until(lambda: re.search(r"jobs ready, .* are held by build_report", ask(why)))
    worker.kill()
    ask(["mainline-jobs", "pause", "reports"])  # Or stopping honcho would wait for the next reports.

    run(procfile)
    written = (app.folder / "Procfile").read_text()
    assert written == blocks(TUTORIAL, "procfile")[0]
    assert f"dashboard: {shlex.join(web)} " in written
    # The default port may be in use on this machine.
    (app.folder / "Procfile").write_text(written.replace(" web ", " web --port 0 "))
    processes = app.start(honcho)
    try:
        for line in "Working on email", "Working on reports", "The dashboard is at":
            processes.wait_for_log(line)
    finally:
        processes.signal(signal.SIGTERM)
        processes.wait()
