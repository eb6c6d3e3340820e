"""Moves the database to a new cluster, whose transaction ids and sessions start afresh."""

import shutil
import subprocess
import tempfile

from mainline_jobs.local.programs import Account, find_programs


def move_to_new_cluster(server):
    """The work is done on another socket, so to the workers and senders it is one long outage."""
    programs, port = find_programs(Account.for_server(), None), server.port
    server.stop()
    server.port += 1
    server.start()
    with tempfile.NamedTemporaryFile() as dump:
        subprocess.run([programs / "pg_dump", "--file", dump.name, server.url], check=True)
        server.stop("immediate")
        shutil.rmtree(server.data_dir)
        server.start()
        options = ["--no-psqlrc", "--single-transaction", "--set=ON_ERROR_STOP=1", "--file", dump.name]
        subprocess.run([programs / "psql", *options, server.url], check=True, stdout=subprocess.DEVNULL)
    server.stop()
    server.port = port
    server.start()
