"""What happened, in append-only files that owe nothing to the database."""

import json
import os
import time


class Ledger:
    """One process's file. An entry is one unbuffered write, so a kill loses none that was made."""

    def __init__(self, folder, writer):
        self.writer = writer
        self._file = os.open(folder / f"{writer}.ledger", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def write(self, event, **fields):
        os.write(self._file, json.dumps({"event": event, "at": time.time()} | fields).encode() + b"\n")

    def close(self):
        os.close(self._file)


def read(folder):
    # What follows the last newline is empty, or an entry that a kill cut short at a page's end.
    return [
        json.loads(line) for path in folder.glob("*.ledger") for line in path.read_text().split("\n")[:-1]
    ]
