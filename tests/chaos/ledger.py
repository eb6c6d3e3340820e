"""What happened, in append-only files that owe nothing to the database."""

import copy
import json
import os
import time


def process_name(command, pid):
    return f"{command}.{pid}"


def command_of(worker):
    """A worker is one process. Its command is the supervisor that started it, and may start others."""
    return worker.partition(".")[0]


class Ledger:
    """One process's file. An entry is one unbuffered write, so a kill loses none that was made."""

    def __init__(self, folder, writer):
        self.folder = folder
        self.writer = writer
        self.fields = {}
        self._file = os.open(folder / f"{writer}.ledger", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def with_fields(self, **fields):
        """The same file, with these in every entry."""
        twin = copy.copy(self)
        twin.fields = fields
        return twin

    def write(self, event, **fields):
        entry = {"event": event, "at": time.time()} | self.fields | fields
        os.write(self._file, json.dumps(entry).encode() + b"\n")

    def close(self):
        os.close(self._file)


def read(folder):
    # What follows the last newline is empty, or an entry that a kill cut short at a page's end.
    return [
        json.loads(line) for path in folder.glob("*.ledger") for line in path.read_text().split("\n")[:-1]
    ]
