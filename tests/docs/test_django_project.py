"""The project of docs/how-to/django.md, copied from the page and run by the page's commands."""

import os
import re
import shlex
import socket
import sys
from contextlib import closing
from pathlib import Path

import django
import httpx2
import pytest

from mainline_jobs.local import temporary_postgres
from mainline_jobs.store import Database
from tests.support import App, count_states, wait_until

PAGE = (Path(__file__).parents[2] / "docs" / "how-to" / "django.md").read_text()


@pytest.fixture
def server():
    with temporary_postgres() as server:
        with Database(server.url).connect() as connection:
            connection.query_alone("CREATE DATABASE shop")
        yield server


@pytest.fixture
def project(server, tmp_path):
    where = {"PGHOST": str(server.socket_dir), "PGPORT": str(server.port), "PGUSER": server.user}
    url = f"dbname=shop host={server.socket_dir} port={server.port} user={server.user}"
    with closing(App(tmp_path, url)) as project:
        project.env |= where | {
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        }
        project.env["PYTHONUNBUFFERED"] = "1"
        del project.env["MAINLINE_APP"], project.env["DATABASE_URL"]
        for command in re.search(r"After `(.*?)` and `(.*?)`", PAGE).groups():
            assert project.start(shlex.split(command)).wait() == 0
        for source, name in re.findall(r"^```python\n(# (\S+)\n.*?)^```", PAGE, re.M | re.S):
            if django.VERSION < (6, 0):  # As the page says.
                source = source.replace("from django.tasks", "from django_tasks")
            with (tmp_path / name).open("a" if name.endswith("settings.py") else "w") as file:
                file.write(source)
        yield project


def test_the_project_runs_through_a_rollback_and_a_database_restart(project, server):
    *steps, work, serve = map(shlex.split, re.search(r"^```sh\n(.*?)^```", PAGE, re.M | re.S)[1].splitlines())
    for step in steps:
        assert project.start(step).wait(60) == 0
    assert "Ran 2 tests" in project.processes[-1].log
    project.start(work)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    project.start([*serve, str(port), "--noreload"]).wait_for_log("Starting .*server")

    def receipt_for(total):
        order = client.post("/orders", data={"total": total}).json()["order"]
        sql = "SELECT receipt FROM shop_order WHERE id = %s"
        return wait_until(lambda: project.database.query(sql, [order])[0][0])

    with httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False) as client:
        assert receipt_for(30) == "Order 1 came to 30."
        assert client.post("/orders", data={"total": 0}).status_code == 400
        wait_until(lambda: count_states(project.database) == {"done": 1})
        server.stop()
        server.start()
        assert receipt_for(40) == "Order 3 came to 40."
        wait_until(lambda: count_states(project.database) == {"done": 2})
        assert project.database.query("SELECT max(attempt) FROM dramatiq.job") == [(1,)]
        assert client.get("/admin/jobs/").headers["Location"] == "/admin/login/?next=/admin/jobs/"

    code = """
from shop.tasks import takings
result = takings.enqueue()
while not result.is_finished:
    result.refresh()
print("Took", result.return_value)
"""
    project.start(["python", "manage.py", "shell", "-c", code]).wait_for_log("Took 70")
