"""What tests share besides fixtures."""

import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from mainline_jobs import Timings
from mainline_jobs.store import Database, migrate
from mainline_jobs.store.databases import scratch_database_on
from mainline_jobs.supervisor.sessions import signal_session
from mainline_middleware import current_job
from mainline_middleware.interrupts import watchdog

QUICK = Timings(
    poll=timedelta(seconds=0.1),
    heartbeat=timedelta(seconds=0.1),
    stale=timedelta(seconds=1),
    stuck=timedelta(seconds=0.5),
)
COMMAND = [sys.executable, "-m", "mainline_jobs"]


@contextmanager
def migrated_template(server_url):
    """The options of CREATE DATABASE that copy a migrated one, which is quicker than building the schema."""
    with scratch_database_on(server_url) as url:
        with Database(url) as database:
            migrate(database)
            [(version,)] = database.query("SELECT current_setting('server_version_num')::integer")
        yield f"TEMPLATE {database.parameters['dbname']}" + (
            " STRATEGY FILE_COPY" if version >= 150000 else ""
        )


def wait_until(condition, timeout=30, what=None):
    """The first true value of `condition`. The timeout is a backstop, never a measure."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, (
            f"gave up waiting: {what() if callable(what) else what or condition}"
        )
        time.sleep(0.02)
    return value


class Gate(threading.Event):
    """An event that holds jobs, and knows which of them have reached it.

    A job is "running" in the database from its claim on, and a worker may still hand it back unstarted. A
    test that goes on to stop a worker, pause or lower a budget must wait for its jobs here instead.
    """

    def __init__(self):
        super().__init__()
        self._arrived = set()

    def wait(self, timeout=None):
        self._arrived.add(current_job().id)
        return super().wait(timeout)

    def wait_for_jobs(self, count):
        """Return once `count` different jobs have started and reached the gate."""
        wait_until(lambda: len(self._arrived) >= count, what=lambda: f"{count} jobs, of {self._arrived}")


def reach_time_limit():
    """Make the calling job's time limit expire now. A short limit might expire before the job got here."""
    job = current_job()
    job._deadline = time.perf_counter()
    watchdog.wake_by(job._deadline)


def wait_for_socket(path):
    """Until it accepts: the file is there a moment before its server listens."""

    def accepts():
        with socket.socket(socket.AF_UNIX) as client:
            return client.connect_ex(str(path)) == 0

    wait_until(accepts, what=path)


def job_row(database, message):
    """A job's row of the dramatiq.job view, without its message and result, or None."""
    columns = (
        "state, queue, kind, attempt, crashes, priority, worker, hold::text, run_at, scheduled_at, started_at"
    )
    rows = database.query(
        f"SELECT {columns} FROM dramatiq.job WHERE id = %s", [getattr(message, "message_id", message)]
    )
    return dict(zip(columns.replace("::text", "").split(", "), rows[0], strict=True)) if rows else None


def state_of(database, message):
    return (job_row(database, message) or {}).get("state")


def wait_for_state(database, message, state, timeout=30):
    wait_until(
        lambda: state_of(database, message) == state,
        timeout,
        lambda: f"{state}: {job_row(database, message)}",
    )


def count_states(database):
    return dict(database.query("SELECT state, count(*) FROM dramatiq.job GROUP BY state"))


def endings(database, message):
    """Each ended attempt of a job, as its ending and its error's type."""
    sql = "SELECT ending, error_type FROM dramatiq.history WHERE id = %s ORDER BY ended_at"
    return database.query(sql, [getattr(message, "message_id", message)])


def children_of(pid):
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if stat.read_bytes().rpartition(b")")[2].split()[1:2] == [b"%d" % pid]:
                found.append(int(stat.parent.name))
    return found


class Process:
    """A child in its own process group, with its output in a file."""

    def __init__(self, command, folder, env, log):
        self.log_path = log
        with log.open("wb") as output:
            self.popen = subprocess.Popen(
                command, cwd=folder, env=env, stdout=output, stderr=output, start_new_session=True
            )

    @property
    def pids(self):
        """Those of a worker's processes, in the order in which they began to work."""
        return [int(pid) for pid in re.findall(r"Working on .* as pid (\d+)", self.log)]

    def wait_for_pids(self, count):
        """Return `pids` once it has `count` or more. A process may finish a job before it logs its pid."""
        return wait_until(lambda: len(pids := self.pids) >= count and pids, what=lambda: self.log)

    @property
    def pid(self):
        """The pid of a worker's latest process, which the database has, or else of the command."""
        return [self.popen.pid, *self.pids][-1]

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def wait_for_log(self, pattern, timeout=30):
        return wait_until(
            lambda: re.search(pattern, self.log), timeout, lambda: f"{pattern!r} in:\n{self.log}"
        )

    @property
    def address(self):
        return self.wait_for_log(r"Metrics at (http://\S+)/metrics")[1]

    def get(self, path):
        try:
            with urllib.request.urlopen(self.address + path, timeout=10) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def metric(self, name, **labels):
        """The sum of the matching samples on /metrics, or None if there is none."""
        families = text_string_to_metric_families(self.get("/metrics")[1])
        samples = [
            s for f in families for s in f.samples if s.name == name and labels.items() <= s.labels.items()
        ]
        return sum(sample.value for sample in samples) if samples else None

    def signal(self, number):
        """A freeze or a thaw is for a supervisor's children too, as when a machine is paused."""
        self.popen.send_signal(number)
        if number in (signal.SIGSTOP, signal.SIGCONT):
            for child in children_of(self.popen.pid):
                signal_session(child, number)

    def wait(self, timeout=30):
        return self.popen.wait(timeout)

    def kill(self):
        if self.popen.poll() is None:
            children = children_of(self.popen.pid)
            os.killpg(self.popen.pid, signal.SIGKILL)
            for child in children:
                signal_session(child, signal.SIGKILL)
            self.popen.wait()


class App:
    """An app in a folder of its own, run by real processes.

    Its source follows a preamble that imports the public names and sets `broker` up. Jobs call
    `note(...)`, and the test reads `app.notes`.
    """

    PREAMBLE = """\
import asyncio, json, os, signal, sys, time
from datetime import UTC, datetime, timedelta
import dramatiq
from mainline_jobs import Broker, Snooze, Timings, actor, current_job, registry

broker = Broker(timings=Timings({timings}))
dramatiq.set_broker(broker)

def note(*words):
    with open("notes", "a") as file:
        file.write(" ".join(map(str, words)) + "\\n")
"""

    def __init__(self, folder, url):
        self.folder = folder
        self.database = Database(url)
        self.env = os.environ | {"DATABASE_URL": url, "MAINLINE_APP": "app", "PYTHONDONTWRITEBYTECODE": ""}
        self.processes = []

    def write(self, source, timings=QUICK, name="app"):
        seconds = ", ".join(
            f"{key}=timedelta(seconds={value.total_seconds()})" for key, value in vars(timings).items()
        )
        (self.folder / f"{name}.py").write_text(
            self.PREAMBLE.format(timings=seconds) + textwrap.dedent(source)
        )
        return self

    @property
    def notes(self):
        path = self.folder / "notes"
        return path.read_text().splitlines() if path.exists() else []

    def run(self, *arguments, **env):
        """Run a `mainline-jobs` command to its end."""
        return self._run([*COMMAND, *arguments], env)

    def python(self, code, **env):
        """Run code after `from app import *`, and return what it prints."""
        done = self._run([sys.executable, "-c", "from app import *\n" + textwrap.dedent(code)], env)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def _run(self, command, env):
        return subprocess.run(
            command, cwd=self.folder, env=self.env | env, capture_output=True, text=True, timeout=90
        )

    def start(self, command, **env):
        log = self.folder / f"process-{len(self.processes)}.log"
        self.processes.append(Process(command, self.folder, self.env | env, log))
        return self.processes[-1]

    def worker(self, *arguments, **env):
        """Start a worker, and return once it has booted."""
        worker = self.start([*COMMAND, "worker", *arguments], **env)
        worker.wait_for_log("Working on")
        return worker

    def close(self):
        for process in self.processes:
            process.kill()
            print(f"--- process {process.pid}\n{process.log[-6000:]}")
        self.database.close()
