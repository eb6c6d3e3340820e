"""The ways to start workers: several processes, other command lines, and again after a change."""

import re
import signal
import subprocess
import sys
import urllib.request
from collections import Counter

import pytest

from mainline_jobs.supervisor.launch import _split
from mainline_jobs.web.app import build
from tests.faults.support import open_gate, send, start, wait_for_note, write
from tests.support import COMMAND, count_states, endings, wait_for_state, wait_until


def test_each_queue_gets_its_own_processes_with_its_budget_and_a_port_that_discovery_lists(app, mode):
    write(app, queues=["other"])
    for _ in range(5):
        send(app, "gated", "a")
    worker = start(app, *mode, "--processes", "2")
    wait_until(lambda: count_states(app.database) == {"running": 4, "ready": 1})
    sql = "SELECT queue_name, pid, metrics_address FROM dramatiq.worker"
    rows = wait_until(lambda: len(rows := app.database.query(sql)) == 4 and rows)
    assert Counter(queue for queue, _, _ in rows) == {"work": 2, "other": 2}
    assert len({pid for _, pid, _ in rows}) == 4

    found = build(app.database, None, None, "river").test_client().get("/discovery").json
    assert sorted(target for one in found for target in one["targets"]) == sorted(row[2] for row in rows)
    for queue, _, address in rows:
        with urllib.request.urlopen(f"http://{address}/metrics") as page:
            assert re.findall(r'river_queue_budget\{.*queue="(\w+)"', page.read().decode()) == [queue]
    open_gate(app)
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0
    assert app.database.query(sql) == []


def test_when_one_of_several_processes_cannot_boot_the_command_fails(app):
    source = """
    if os.path.exists("first"):
        sys.exit(3)
    open("first", "w").close()
    """
    assert write(app, source).run("worker", "--processes", "2", "--metrics-port", "0").returncode == 3
    assert app.database.query("SELECT pid FROM dramatiq.worker") == []


def test_a_script_that_leads_to_the_command_is_run_again_for_each_worker(app, mode):
    write(app)
    (app.folder / "site").mkdir()
    (app.folder / "site/settings.py").write_text("import sys\nPATCHED = 'gevent.monkey' in sys.modules")
    (app.folder / "site/manage.py").write_text(
        "import sys, settings\n"
        "from app import note\n"
        "from mainline_jobs.cli import main\n"
        "note(__name__, settings.PATCHED, sys.flags.optimize)\n"
        "main(sys.argv[2:])\n"
    )
    command = [sys.executable, "-O", "site/manage.py", "jobs", "worker", "--metrics-port", "0", *mode]
    app.start(command, PYTHONPATH=str(app.folder), PYTHONOPTIMIZE="")
    wait_for_state(app.database, send(app, "quick", "a"), "done")
    assert app.notes == ["__main__ False 1", f"__main__ {bool(mode)} 1", "ran a"]


@pytest.mark.parametrize(
    ("line", "flags", "program"),
    [
        ("manage.py jobs -m", "", "manage.py jobs -m"),
        ("-X dev -Wignore -m shop worker", "-X dev -W ignore", "-m shop worker"),
        ("-umshop worker", "-u", "-m shop worker"),
        ("-B -c go() worker", "-B", "-c go() worker"),
    ],
)
def test_pythons_flags_are_told_from_its_program(line, flags, program):
    assert _split(line.split()) == (flags.split(), program.split())


def test_neither_the_command_nor_the_supervisor_imports_the_engine():
    code = "import sys, mainline_jobs.cli.worker, mainline_jobs.supervisor.parent; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"dramatiq", "psycopg2", "mainline_middleware", "gevent"} & set(modules)


def test_reload_runs_new_code_lets_old_jobs_finish_and_outlasts_a_mistake(app, mode):
    version = "@job()\ndef version():\n    note({!r})".format
    write(app, version("one"))
    worker = start(app, *mode, "--reload")
    old = send(app, "gated", "a")
    wait_for_note(app, "start a")

    write(app, "def (")
    worker.wait_for_log(r"(?s)Reloading: app.py has changed.*SyntaxError.*failed to start")
    write(app, version("the second"))
    send(app, "version")
    wait_for_note(app, "the second")
    assert worker.get("/healthz") == (200, "ok\n")
    open_gate(app)
    wait_for_state(app.database, old, "done")
    assert endings(app.database, old) == [("done", None)]
    worker.signal(signal.SIGINT)
    assert worker.wait() == 0


def test_reload_waits_for_an_app_that_never_booted_to_be_mended(app):
    write(app, "def (")
    worker = app.start([*COMMAND, "worker", "--reload", "--metrics-port", "0"])
    worker.wait_for_log("SyntaxError")
    write(app)
    wait_for_state(app.database, send(app, "quick", "a"), "done")
