"""The servers that a benchmark runs on, and the peers' processes."""

import json
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.adapters import Target
from benchmarks.child import REPLY
from mainline_jobs.local import LocalPostgres, temporary_postgres
from mainline_jobs.store import Database

ROOT = Path(__file__).parent.parent


@dataclass(frozen=True)
class Servers:
    postgres: LocalPostgres
    redis: str

    @contextmanager
    def scratch(self) -> Iterator[Target]:
        name = f"bench_{uuid.uuid4().hex[:12]}"
        server = self.postgres
        dsn = f"postgresql:///{name}?host={server.socket_dir}&port={server.port}&user={server.user}"
        with Database(server.url).connect() as admin:
            admin.query_alone(f"CREATE DATABASE {name}")
            try:
                yield Target(dsn, f"unix://{self.redis}", name)
            finally:
                admin.query_alone(f"DROP DATABASE {name} WITH (FORCE)")
                self.redis_cli("FLUSHALL")

    def redis_cli(self, *command: str) -> str:
        return subprocess.check_output(["redis-cli", "-s", self.redis, *command], text=True)


@contextmanager
def servers() -> Iterator[Servers]:
    with temporary_postgres() as postgres, tempfile.TemporaryDirectory() as folder:
        socket = Path(folder, "redis.sock")
        command = ["redis-server", "--port", "0", "--unixsocket", socket, "--dir", folder]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as redis:
            try:
                while not socket.exists() and redis.poll() is None:
                    time.sleep(0.05)
                yield Servers(postgres, str(socket))
            finally:
                redis.kill()


@dataclass(frozen=True)
class Peer:
    name: str
    adapter: str
    packages: tuple[str, ...] = ()  # None of its own: it runs in this environment.
    bulk: bool = False  # Whether it has a real bulk call.
    awaits: bool = False  # Whether its adapter has `asend`.

    @property
    def python(self) -> Path:
        return ROOT / ".venv-peers" / self.adapter / "bin/python" if self.packages else Path(sys.executable)

    def install(self) -> None:
        if not self.python.exists():
            subprocess.run([sys.executable, "-m", "venv", self.python.parent.parent], check=True)
        if self.packages:
            subprocess.run([self.python, "-m", "pip", "install", "--quiet", *self.packages], check=True)

    @contextmanager
    def spawn(self, step: str, target: Target, **arguments: object) -> Iterator[subprocess.Popen[str]]:
        request = {"step": step, "adapter": self.adapter, "target": asdict(target), "arguments": arguments}
        command = [self.python, "-m", "benchmarks.child", json.dumps(request)]
        pipe = subprocess.PIPE
        with (
            tempfile.TemporaryFile("w+") as log,
            subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe, stderr=log, text=True) as child,
        ):
            try:
                yield child
            except Exception:
                log.seek(0)
                print(log.read()[-3000:], file=sys.stderr)
                raise
            finally:
                child.kill()

    def call(self, step: str, target: Target, **arguments: object) -> Any:
        with self.spawn(step, target, **arguments) as child:
            return answer(child)


def answer(child: subprocess.Popen[str]) -> Any:
    """The step's reply. A supervised worker outlives the process that gives it."""
    backstop = threading.Timer(300, child.kill)
    backstop.start()
    try:
        for line in child.stdout:
            if line.startswith(REPLY):
                return json.loads(line.removeprefix(REPLY))
    finally:
        backstop.cancel()
    raise subprocess.CalledProcessError(child.wait(), "a benchmark's step")


def family(pid: int) -> list[int]:
    """A process and its descendants, such as a supervisor and its workers."""
    return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]


def rss_mib(pid: int, field: str = "VmRSS") -> float:
    """Of the largest process in the family."""
    return max(_mib(f"/proc/{one}/status", field) for one in family(pid))


def pss_mib(pid: int) -> float:
    """Of the whole family. A page that several processes share is divided among them."""
    return sum(_mib(f"/proc/{one}/smaps_rollup", "Pss") for one in family(pid))


def _mib(path: str, field: str) -> float:
    return int(Path(path).read_text().split(f"\n{field}:")[1].split()[0]) / 1024


def cpu_seconds(pid: int) -> float:
    """Of the whole family."""
    tasks = (task for one in family(pid) for task in Path(f"/proc/{one}/task").glob("*/schedstat"))
    return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9


def percentile(values: list[float], share: float) -> float:
    return sorted(values)[max(round(len(values) * share) - 1, 0)]


MAINLINE = Peer("Mainline Jobs", "mainline", bulk=True, awaits=True)
PEERS = (
    MAINLINE,
    Peer("PgQueuer", "pgqueuer", ("pgqueuer[asyncpg]==1.6.*", "uvloop"), bulk=True),
    Peer("Dramatiq on Redis", "dramatiq_redis", ("dramatiq[redis]==2.2.*", "hiredis")),
    Peer("Awa", "awa", ("awa-pg==0.6.*", "uvloop"), bulk=True),
    Peer("dramatiq-postgres", "dramatiq_postgres", ("dramatiq-postgres==1.4.*", "psycopg[binary]")),
    Peer("dramatiq-pg", "dramatiq_pg", ("dramatiq-pg==0.12.*", "psycopg2-binary")),
    Peer("Procrastinate", "procrastinate", ("procrastinate==3.10.*", "psycopg[binary]"), bulk=True),
    Peer("raw SQL loop", "raw_sql", bulk=True),
)
