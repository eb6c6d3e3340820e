import json
import shutil
import sys
from pathlib import Path

import pytest

from mainline_jobs.store import Database
from tests.support import App

# Django can be set up once in a process, so the project and its own tests run in others.
collect_ignore = ["project"]


class Project(App):
    """A copy of ./project. `configure` adds lines to its settings."""

    def __init__(self, folder, url):
        super().__init__(folder, url)
        shutil.copytree(Path(__file__).parent / "project", folder, dirs_exist_ok=True)
        del self.env["MAINLINE_APP"]
        # DATABASE_URL is a decoy: only Django's settings say where the jobs are.
        decoy = f"postgresql:///decoy?host={folder}"
        self.env |= {"DATABASE_URL": decoy, "PROJECT_DATABASE": json.dumps(Database(url).parameters)}

    def configure(self, *lines):
        with (self.folder / "settings.py").open("a") as file:
            file.writelines(f"{line}\n" for line in lines)
        return self

    def manage(self, *arguments, status=0):
        done = self._run([sys.executable, "manage.py", *arguments], {})
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def worker(self, *arguments):
        worker = self.start([sys.executable, "manage.py", "jobs", "worker", *arguments])
        worker.wait_for_log("Working on")
        return worker


@pytest.fixture
def project(tmp_path, empty_url):
    project = Project(tmp_path, empty_url)
    yield project
    # Django leaves its test databases behind when a parallel run fails.
    left = "SELECT datname FROM pg_database WHERE starts_with(datname, 'test_' || current_database())"
    with project.database.connect() as connection:
        for (name,) in connection.query(left):
            connection.query_alone(f"DROP DATABASE {name} WITH (FORCE)")
    project.close()
