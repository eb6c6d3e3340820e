"""The FastAPI project of docs/how-to/async.md, copied from the page and run by the page's commands."""

import os
import re
import shlex
import sys
from pathlib import Path

import httpx2
import pytest

from mainline_jobs.local import temporary_postgres
from tests.support import App, count_states, wait_until

PAGE = (Path(__file__).parents[2] / "docs" / "how-to" / "async.md").read_text()


@pytest.fixture
def server():
    with temporary_postgres() as server:
        yield server


@pytest.fixture
def project(server, tmp_path):
    for source, name in re.findall(r"^```python\n(# (\S+)\n.*?)^```", PAGE, re.M | re.S):
        (tmp_path / name).write_text(source)
    project = App(tmp_path, server.url)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    project.env |= {"PATH": path, "JOBS_PASSWORD": "a long password", "UVICORN_PORT": "0"}
    del project.env["MAINLINE_APP"]
    yield project
    project.close()


def test_the_project_runs_through_a_rollback_and_a_database_restart(project, server):
    migrate, work, serve = map(
        shlex.split, re.search(r"^```sh\n(.*?)^```", PAGE, re.M | re.S)[1].splitlines()
    )
    assert project.start(migrate).wait() == 0
    assert project.start(["pytest"]).wait() == 0
    project.start(work)
    address = project.start(serve).wait_for_log(r"running on (http://\S+)")[1]

    def receipt_for(total):
        job = client.post("/orders", params={"total": total}).json()["receipt"]
        wait_until(lambda: client.get(f"/receipts/{job}").is_success)
        return client.get(f"/receipts/{job}").json()

    with httpx2.Client(base_url=address, timeout=30, trust_env=False) as client:
        assert receipt_for(30) == "Order 1 came to 30."
        assert client.post("/orders", params={"total": 0}).status_code == 422
        server.stop()
        server.start()
        assert receipt_for(40) == "Order 3 came to 40."
        assert count_states(project.database) == {"done": 2}
        assert project.database.query("SELECT max(attempt) FROM dramatiq.job") == [(1,)]
        assert project.database.query("SELECT total FROM orders ORDER BY id") == [(30,), (40,)]

        assert 'route="/receipts/{job}"' in client.get("/metrics").text
        assert client.get("/admin/jobs/jobs").status_code == 401
        assert "mail" in client.get("/admin/jobs/", auth=("me", "a long password")).text
