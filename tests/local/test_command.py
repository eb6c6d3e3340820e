import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from mainline_jobs.local import LocalPostgres
from tests.local.test_server import query

WAIT_FOR_INPUT = ("sh", "-c", 'echo "$DATABASE_URL"; read -r line; exit 3')


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    yield folder
    shutil.rmtree(LocalPostgres(folder / ".mainline").data_dir.parent, ignore_errors=True)


def local(project, *command):
    return subprocess.Popen(
        [Path(sys.executable).with_name("mainline-jobs"), "local", "--", *command],
        cwd=project,
        env={**os.environ, "DATABASE_URL": "not this one", "PGOPTIONS": "-c nonsense=1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def running(project):
    return (LocalPostgres(project / ".mainline").data_dir / "postmaster.pid").exists()


def test_commands_in_one_folder_share_a_migrated_server_until_the_last_one_ends(project):
    with local(project, *WAIT_FOR_INPUT) as first, local(project, *WAIT_FOR_INPUT) as second:
        url = first.stdout.readline().strip()
        assert second.stdout.readline().strip() == url

        first.communicate("\n")
        assert first.returncode == 3
        assert query(url, "SELECT count(*) FROM dramatiq.queue") == [(0,)]

    assert not running(project)
    assert (project / ".mainline" / ".gitignore").read_text() == "*\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_reaches_the_command(project, number):
    program = "import signal; signal.signal(2, signal.SIG_DFL); print(flush=True); input()"
    with local(project, sys.executable, "-c", program) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(60) == 128 + number
    assert not running(project)


def test_a_missing_command_is_named(project):
    process = local(project, "no-such-program")
    _, errors = process.communicate()
    assert process.returncode == 127
    assert "Cannot run 'no-such-program'" in errors
    assert not running(project)
