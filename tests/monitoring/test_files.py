import shutil
import subprocess
from datetime import timedelta
from pathlib import Path

import pytest

from mainline_jobs.monitoring import render, write
from mainline_jobs.routing import Queue
from tests.cli.in_process import command_fixture  # noqa: F401


def promtool(*arguments):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_alerts_fire_when_they_should_and_only_then(tmp_path):
    queues = [Queue("media", 10, max_wait=timedelta(seconds=5)), Queue("release", 1)]
    write(tmp_path, render(queues, "river", "127.0.0.1:8642"))
    promtool("test", "rules", shutil.copy(Path(__file__).with_name("alerts.yml"), tmp_path))


def test_prometheus_accepts_the_files_whatever_the_names(command, tmp_path):
    more = """
        registry.add_queue("null", budget=1, max_wait=__import__("datetime").timedelta(microseconds=5))
        registry.add_kind("odd", queue="null")
        actor(lambda: None, actor_name="odd")
    """
    (secret := tmp_path / "pass: #word").write_text("hunter2")
    options = ["--dashboard", "https://[::1]:8443/jobs/", "--password-file", secret.name]
    assert command("monitoring", "new/folder", *options, more=more).exit_code == 0
    promtool("check", "config", tmp_path / "new/folder/prometheus.yml")
    config = (tmp_path / "new/folder/prometheus.yml").read_text()
    assert '"https://[::1]:8443/jobs/discovery"' in config
    assert "hunter2" not in config


def test_its_own_files_are_rewritten_and_anyone_elses_are_kept(command, tmp_path):
    assert [command("monitoring", "out").exit_code for _ in range(2)] == [0, 0]
    (tmp_path / "out/prometheus.yml").write_text("mine")
    done = command("monitoring", "out")
    assert (done.exit_code, (tmp_path / "out/prometheus.yml").read_text()) == (1, "mine")
    assert "was not written by this command" in done.stderr


@pytest.mark.parametrize("url", ["http://me:hunter2@localhost", "ftp://localhost", "localhost:port", ""])
def test_an_unusable_dashboard_url_is_refused_without_being_repeated(command, tmp_path, url):
    done = command("monitoring", "out", "--dashboard", url)
    assert (done.exit_code, (tmp_path / "out").exists()) == (1, False)
    assert "--password-file" in done.stderr
    assert "hunter2" not in done.output


def test_a_folder_that_cannot_be_made_is_named(command):
    done = command("monitoring", "shop.py/out")
    assert (done.exit_code, "shop.py/out cannot be written" in done.stderr) == (1, True)
