"""Finds PostgreSQL's server programs, and the account that may run them."""

import glob
import os
import pwd
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from mainline_jobs.errors import MainlineError

OLDEST_VERSION = 14

# Package managers keep the server's programs off PATH, so that versions can live side by side.
PACKAGED = (
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/opt/homebrew/opt/postgresql*/bin",
    "/usr/local/opt/postgresql*/bin",
    "/home/linuxbrew/.linuxbrew/opt/postgresql*/bin",
    "/opt/mainline-postgres/bin",
)


class LocalPostgresError(MainlineError):
    """The private PostgreSQL cannot be set up, started or stopped."""


def without_pg_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Drop PGPORT, PGDATA and their like, which describe some other server."""
    return {name: value for name, value in environment.items() if not re.match(r"PG(_|[A-Z]+$)", name)}


@dataclass(frozen=True)
class Account:
    """Who runs the server: this user, unless that is root, which PostgreSQL refuses."""

    uid: int
    gid: int

    @classmethod
    def for_server(cls) -> "Account":
        if os.geteuid() != 0:
            return cls(os.geteuid(), os.getegid())
        try:
            entry = pwd.getpwnam("postgres")
        except KeyError:
            entry = pwd.getpwnam("nobody")
        return cls(entry.pw_uid, entry.pw_gid)

    def run(
        self, *command: str | Path, output: IO[bytes] | None = None, **variables: str
    ) -> subprocess.CompletedProcess[str]:
        switch = self.uid != os.geteuid()
        return subprocess.run(
            command,
            env={**without_pg_variables(os.environ), "LC_ALL": "C", **variables},
            cwd="/",
            user=self.uid if switch else None,
            group=self.gid if switch else None,
            extra_groups=[] if switch else None,
            stdin=subprocess.DEVNULL,
            stdout=output or subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )

    def can_enter(self, folder: Path) -> bool:
        return self.uid == os.geteuid() or self.run("/bin/sh", "-c", 'cd "$0"', folder).returncode == 0

    def make_private_folder(self, folder: Path) -> None:
        """Create a folder for this account alone. One that exists is checked, never taken over."""
        try:
            folder.mkdir(mode=0o700)
        except FileExistsError:
            found = folder.lstat()
            if found.st_uid != self.uid or found.st_mode & 0o077:
                raise LocalPostgresError(
                    f"{folder} must be private to the server's user (uid {self.uid}), but it has owner "
                    f"{found.st_uid} and mode {found.st_mode & 0o777:o}. "
                    "Run as the user who made it, or move it away."
                ) from None
        else:
            os.chown(folder, self.uid, self.gid, follow_symlinks=False)


def find_programs(account: Account, version: int | None = None) -> Path:
    """The folder with initdb and pg_ctl, of the given major version if existing data needs one."""
    for folder in _candidates():
        found = _version(account, folder)
        if found is not None and (found == version if version else found >= OLDEST_VERSION):
            return folder
    wanted = f"{version}, which made the existing data," if version else f"{OLDEST_VERSION} or later"
    raise LocalPostgresError(
        f"Found no server programs of PostgreSQL {wanted} that uid {account.uid} can run. Install them "
        "(apt install postgresql, brew install postgresql@17, or conda install -c conda-forge postgresql), "
        "or put the folder that holds initdb on PATH."
    )


def _candidates() -> Iterator[Path]:
    if initdb := shutil.which("initdb"):
        yield Path(initdb).resolve().parent
    for pattern in PACKAGED:
        yield from map(Path, sorted(glob.glob(pattern), reverse=True))
    yield Path(os.environ.get("CONDA_PREFIX", sys.prefix), "bin")
    yield Path(sys.prefix, "postgres", "bin")
    if pg_config := shutil.which("pg_config"):
        yield Path(subprocess.run([pg_config, "--bindir"], capture_output=True, text=True).stdout.strip())


def _version(account: Account, folder: Path) -> int | None:
    try:
        # Asks `postgres` itself: client-only packages ship initdb without it.
        answer = account.run(folder / "postgres", "--version").stdout
    except OSError:
        return None
    match = re.search(r"\(PostgreSQL\) (\d+)", answer)
    return int(match[1]) if match else None
