"""Real things that break on request, and the jobs that the fault tests share."""

import dataclasses
import os
import shutil
import socket
import subprocess
import tempfile
import textwrap
import threading
import uuid
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from urllib.parse import quote, urlencode

import dramatiq

from mainline_jobs.local.programs import Account
from mainline_jobs.model import NewJob
from mainline_jobs.store import Database, sending
from tests.support import QUICK, wait_for_socket, wait_until

HOUR = 3600

JOBS = """
import ctypes

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)

def block_in_c(name, hold_gil=False):
    # No interrupt reaches it, and under gevent it holds the hub.
    libc = (ctypes.PyDLL if hold_gil else ctypes.CDLL)(None)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
    libc.open(name.encode(), os.O_RDONLY)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGURG])

def job(queue="work", **options):
    def declare(fn):
        registry.add_kind(fn.__name__, queue=queue)
        return actor(fn, **options)
    return declare

registry.add_queue("work", budget=BUDGET)
for name in QUEUES:
    registry.add_queue(name, budget=1)
    registry.add_kind(f"only_{name}", queue=name)
    actor(lambda: None, actor_name=f"only_{name}")

@job()
def quick(name):
    note("ran", name)

@job()
def gated(name):
    note("start", name)
    wait_for("open")
    note("end", name)
"""

# With `poll=HOUR`, a worker then claims only for a notification, an outcome or a timer.
NO_SECOND_LOOKS = """
from mainline_jobs.worker.claiming import dispatcher
dispatcher.FIRST_LOOK += 3600
"""


def write(app, source="", budget=2, queues=(), **seconds):
    """An app of `quick` and `gated` on `work`, more `queues`, and `source`. `seconds` are timings."""
    settings = f"BUDGET, QUEUES = {budget}, {list(queues)}"
    if seconds.get("poll") == HOUR:
        settings += NO_SECOND_LOOKS
    return app.write(settings + JOBS + textwrap.dedent(source), timings(**seconds))


def timings(**seconds):
    return dataclasses.replace(QUICK, **{name: timedelta(seconds=value) for name, value in seconds.items()})


def send(app, kind, *args, queue="work"):
    """Send without the cost of starting a producer. Returns the job's id."""
    message = dramatiq.Message(queue, kind, args, {}, {}, str(uuid.uuid4()))
    job = NewJob(message.message_id, queue, kind, 0, message.encode().decode())
    app.database.retrying(lambda connection: sending.send(connection, [job], 0))
    return job.id


def open_gate(app, name="open"):
    (app.folder / name).touch()


def pipe(app, name="pipe"):
    """Make what `block_in_c` blocks on. Returns the function that lets it go."""
    os.mkfifo(app.folder / name)
    return lambda: (app.folder / name).open("w").close()


def wait_for_note(app, note, times=1):
    wait_until(lambda: app.notes.count(note) >= times, what=lambda: f"{times} of {note!r} in {app.notes}")


def wait_for_health(worker, status, text):
    def matches():
        found = worker.get("/healthz")
        return found[0] == status and text in found[1]

    wait_until(matches, what=lambda: worker.get("/healthz"))


def groups(database):
    """The pid of each group that the database takes for alive."""
    return sorted(pid for (pid,) in database.query("SELECT pid FROM dramatiq.worker"))


def start(app, *arguments, **env):
    """Start a worker, and return once a group of its has entered."""
    worker = app.worker(*arguments, "--metrics-port", "0", **env)
    wait_until(lambda: worker.pid in groups(app.database))
    return worker


def wait_to_be_judged(database, quiet, judge, seconds=2):
    """Until `quiet` has sent no heartbeat for `seconds` in which `judge` has, or has been taken for dead."""
    sql = """
        SELECT 1 FROM dramatiq.worker AS quiet, dramatiq.worker AS judge
        WHERE quiet.pid = %s AND judge.pid = %s
            AND judge.heartbeat_at > greatest(quiet.heartbeat_at, judge.started_at) + %s
    """
    parameters = (quiet.pid, judge.pid, timedelta(seconds=seconds))
    wait_until(lambda: database.query(sql, parameters) or quiet.pid not in groups(database))


def wait_for_heartbeats(database, seconds):
    """Until every group that is left has beaten `seconds` from now."""
    [(then,)] = database.query("SELECT now() + %s", [timedelta(seconds=seconds)])
    wait_until(lambda: database.query("SELECT min(heartbeat_at) > %s FROM dramatiq.worker", [then])[0][0])


def changed_url(url, **changes):
    parameters = Database(url).parameters | changes
    return "postgresql://?" + urlencode(parameters, quote_via=quote)


class Link:
    """One connection through a proxy. A silent one passes nothing on, not even a close."""

    def __init__(self, client, server):
        self.client, self.server = client, server
        self.request = b""
        self.listening = False
        self.silent = False
        self.answered_in_vain = False


class Proxy:
    """A loopback proxy to the test's database."""

    def __init__(self, url):
        parameters = Database(url).parameters
        self._host, self._port = parameters.get("host", "localhost"), int(parameters.get("port", 5432))
        self._listener = socket.create_server(("127.0.0.1", 0))
        port = self._listener.getsockname()[1]
        self.url = changed_url(url, host="127.0.0.1", port=port, sslmode="disable")
        self.links = []
        self.silent = False
        self.refusing = False
        self.lost = threading.Event()
        self._losing = None
        self._holding = None
        self._late = None
        threading.Thread(target=self._accept, daemon=True).start()

    def lose_reply(self, request=b"", reply=b"", then=lambda: None):
        """Swallow the next reply that matches, call `then`, and drop its connection."""
        self._losing = (request, reply, then)

    def delay_request(self, request):
        """Hold back the next request that matches, and drop its client."""
        self._holding = request

    def deliver_late(self):
        link, data = self._late
        link.server.sendall(data)
        wait_until(lambda: link.answered_in_vain)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                if self.refusing:
                    client.close()
                    continue
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if self._host.startswith("/"):
                    server = socket.socket(socket.AF_UNIX)
                    server.connect(f"{self._host}/.s.PGSQL.{self._port}")
                else:
                    server = socket.create_connection((self._host, self._port))
                self.links.append(link := Link(client, server))
                for pump in (self._requests, self._replies):
                    threading.Thread(target=pump, args=[link], daemon=True).start()

    def _requests(self, link):
        with suppress(OSError):
            while data := link.client.recv(2**16):
                link.request = data
                link.listening |= b"LISTEN" in data
                if self._holding and self._holding in data:
                    self._holding, self._late, link.silent = None, (link, data), True
                    link.client.shutdown(socket.SHUT_RDWR)
                    self.lost.set()
                elif not (self.silent or link.silent):
                    link.server.sendall(data)
        self._drop(link)

    def _replies(self, link):
        with suppress(OSError):
            while data := link.server.recv(2**16):
                if self.silent or link.silent:
                    link.answered_in_vain = True
                elif (losing := self._losing) and losing[0] in link.request and losing[1] in data:
                    self._losing = None
                    losing[2]()
                    self.lost.set()
                    break
                else:
                    link.client.sendall(data)
        self._drop(link)

    def _drop(self, link):
        if not (self.silent or link.silent):
            _shut(link.client, link.server)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for end in [self._listener, *(end for link in self.links for end in (link.client, link.server))]:
            _shut(end)
            end.close()


def _shut(*sockets):
    for end in sockets:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


@contextmanager
def pgbouncer(url):
    """The URL of a PgBouncer in transaction mode, on a socket, with few server connections."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    assert program, "These tests need pgbouncer. Run scripts/install-programs."
    parameters, account = Database(url).parameters, Account.for_server()
    target = " ".join(
        f"{key}='{parameters[key]}'"
        for key in ("host", "port", "dbname", "user", "password")
        if key in parameters
    )
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chown(folder, account.uid, account.gid)
        settings = Path(folder, "pgbouncer.ini")
        settings.write_text(
            f"[databases]\npooled = {target}\n[pgbouncer]\nunix_socket_dir = {folder}\nlisten_port = 6432\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"
        )
        settings.chmod(0o644)
        as_account = {"user": account.uid, "group": account.gid} if os.geteuid() == 0 else {}
        process = subprocess.Popen([program, "--quiet", settings], **as_account)
        try:
            wait_for_socket(Path(folder, ".s.PGSQL.6432"))
            yield f"postgresql://anyone@/pooled?host={folder}&port=6432"
        finally:
            process.kill()
            process.wait()
