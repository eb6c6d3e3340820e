"""One private server: its folders, its start and stop, and who is still using it."""

import fcntl
import hashlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from mainline_jobs.local.programs import Account, LocalPostgresError, find_programs

# For root's projects that the server's account cannot reach. Only root can create anything in
# /var/lib, so no other user can have prepared this place.
REACHABLE_PLACE = Path("/var/lib/mainline-jobs")

StopMode = Literal["smart", "fast", "immediate"]


class LocalPostgres:
    """A PostgreSQL server on a Unix socket that only this user can reach. Use it in a `with` block.

    Any number of processes may start the same folder. They share the server, and the last one to leave its
    block, or to die, stops it.

    Args:
        folder: Where the data and the log are kept. It is created if need be.
        temporary: Remove the folder when the last process leaves.

    Attributes:
        socket_dir: The folder of the socket, for `PGHOST`.
        port: The port, for `PGPORT`. It only names the socket, since nothing listens on TCP.
        log: The path of the server's log.
    """

    port = 5432
    user = "postgres"
    database = "postgres"

    max_connections = 300

    def __init__(self, folder: Path, *, temporary: bool = False) -> None:
        self.folder = Path(folder).resolve()
        self.log = self.folder / "server.log"
        # A socket's path holds about 100 bytes, which rules out both the folder and $TMPDIR.
        digest = hashlib.sha256(os.fsencode(self.folder)).hexdigest()[:16]
        self.socket_dir = Path(f"/tmp/mainline-{os.geteuid()}-{digest}")
        self._temporary = temporary
        self._account = Account.for_server()
        self._in_use: ExitStack | None = None

    @property
    def url(self) -> str:
        """The URL of the server's `postgres` database. It stays the same across restarts."""
        url = f"postgresql://{self.user}@/{self.database}?host={self.socket_dir}&port={self.port}"
        # Either variable can supply an address, which libpq would prefer to our socket.
        return f"{url}&hostaddr=" if {"PGHOSTADDR", "PGSERVICE"} & os.environ.keys() else url

    @property
    def data_dir(self) -> Path:
        """PostgreSQL's data directory."""
        return (self.folder / "postgres").resolve() / "data"

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.leave()

    def start(self) -> None:
        """Return once the server accepts connections, creating and starting it if need be.

        Raises:
            LocalPostgresError: PostgreSQL is not installed, the folder cannot be used, or it did not start.
        """
        try:
            with self._locked():
                self._register_user()
                self._account.make_private_folder(self.socket_dir)
                if not self._listening():
                    if not self.data_dir.exists():
                        self._create()
                    self._launch()
        except BaseException as error:
            with suppress(OSError, LocalPostgresError):
                self.leave()
            if isinstance(error, OSError):
                raise LocalPostgresError(f"Cannot keep a PostgreSQL in {self.folder}: {error}") from error
            raise

    def stop(self, mode: StopMode = "fast") -> None:
        """Stop the server now, whoever else is using it.

        Args:
            mode: The mode of `pg_ctl stop`. `"immediate"` is a crash, from which `start` recovers.

        Raises:
            LocalPostgresError: The server did not stop.
        """
        with self._locked():
            self._halt(mode)

    def leave(self) -> None:
        """Stop using the server, and stop it if nobody else is."""
        with self._locked(), open(self.folder / "users.lock", "ab") as users:
            if self._in_use:
                self._in_use.close()
                self._in_use = None
            try:
                fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            self._halt("immediate" if self._temporary else "fast")
            shutil.rmtree(self.socket_dir, ignore_errors=True)
            if self._temporary:
                shutil.rmtree(self.data_dir.parent, ignore_errors=True)
                shutil.rmtree(self.folder)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Processes that share a folder start and stop its server one at a time."""
        if not self.folder.exists():
            # Under root, the server's account has to pass through. Others can read nothing inside.
            self.folder.mkdir(mode=0o711, parents=True, exist_ok=True)
            (self.folder / ".gitignore").write_text("*\n")
        with open(self.folder / "turn.lock", "ab", opener=_private) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)

    def _register_user(self) -> None:
        if self._in_use:
            return
        self._in_use = stack = ExitStack()
        users = stack.enter_context(open(self.folder / "users.lock", "ab", opener=_private))  # noqa: SIM115
        fcntl.flock(users, fcntl.LOCK_SH)
        stack.callback(fcntl.flock, users, fcntl.LOCK_UN)  # Closing is not enough after a fork.
        # If this process is killed, the pipe closes with no line sent, and the shell runs `leave` on its
        # behalf.
        leave = [sys.executable, "-P", "-m", "mainline_jobs.local", self.folder, str(self._temporary)]
        watcher = subprocess.Popen(
            ["/bin/sh", "-c", 'read -r line || exec "$@"', "mainline-postgres-watcher", *map(str, leave)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        stack.callback(watcher.communicate, b"\n")

    @cached_property
    def _programs(self) -> Path:
        made_by = self.data_dir / "PG_VERSION"
        return find_programs(self._account, int(made_by.read_text()) if made_by.exists() else None)

    def _listening(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(f"{self.socket_dir}/.s.PGSQL.{self.port}") == 0

    def _create(self) -> None:
        initdb = self._programs / "initdb"
        home = self.folder / "postgres"
        if not home.exists() and not self._account.can_enter(self.folder):
            if not REACHABLE_PLACE.exists():
                REACHABLE_PLACE.mkdir(exist_ok=True)
                REACHABLE_PLACE.chmod(0o711)
            elsewhere = tempfile.mkdtemp(dir=REACHABLE_PLACE)
            os.chown(elsewhere, self._account.uid, self._account.gid)
            home.unlink(missing_ok=True)
            home.symlink_to(elsewhere)
        self._account.make_private_folder(home.resolve())
        # Built aside and renamed, so that an interrupted initdb leaves nothing that looks like data.
        draft = self.data_dir.with_name("draft")
        shutil.rmtree(draft, ignore_errors=True)
        options = [f"--username={self.user}", "--auth-local=trust", "--auth-host=reject"]
        options += ["--encoding=UTF8", "--locale=C", *(["--no-sync"] if self._temporary else [])]
        result = self._account.run(initdb, *options, PGDATA=str(draft))
        if result.returncode:
            raise LocalPostgresError(f"initdb failed in {draft}:\n{result.stdout}")
        draft.rename(self.data_dir)

    def _launch(self) -> None:
        limit = f"-c max_connections={self.max_connections}"
        settings = f"-c listen_addresses= {limit} -k {self.socket_dir} -p {self.port}"
        command = [self._programs / "pg_ctl", "start", "--silent", "--timeout=300", f"--options={settings}"]
        with open(self.log, "ab", opener=_private) as log:
            written = log.tell()
            # The folder goes in the environment: pg_ctl would pass an argument through a shell.
            result = self._account.run(*map(str, command), output=log, PGDATA=str(self.data_dir))
        if result.returncode:
            said = self.log.read_bytes()[written:].decode(errors="replace")
            raise LocalPostgresError(f"PostgreSQL did not start in {self.data_dir}:\n{said}")

    def _halt(self, mode: StopMode) -> None:
        if not (self.data_dir / "postmaster.pid").exists():
            return
        pg_ctl, data = self._programs / "pg_ctl", str(self.data_dir)
        result = self._account.run(pg_ctl, "stop", f"--mode={mode}", "--timeout=300", PGDATA=data)
        if result.returncode and self._listening():
            raise LocalPostgresError(f"PostgreSQL did not stop in {data}:\n{result.stdout}")


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
