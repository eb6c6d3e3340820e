"""Run by the watcher in `server.py` when a process is killed, to stop its server if nobody else uses it."""

import sys
from pathlib import Path

from mainline_jobs.local.server import LocalPostgres

if __name__ == "__main__":
    folder, temporary = sys.argv[1:]
    if Path(folder).exists():
        LocalPostgres(Path(folder), temporary=temporary == "True").leave()
