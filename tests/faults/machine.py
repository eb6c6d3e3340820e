"""The clock and the disk, as one PostgreSQL server sees them."""

import os
import shutil
import struct
import subprocess
from pathlib import Path
from unittest.mock import patch

_CLOCK_OFFSET, _DISK_ERROR = 0, 8  # Their places in machine.c's settings.


class Machine:
    """It restarts the server with machine.c preloaded."""

    def __init__(self, server):
        assert shutil.which("gcc"), "These tests need gcc. Run `scripts/install-programs gcc`."
        self.server = server
        self._settings, library = server.folder / "machine", server.folder / "machine.so"
        self._settings.write_bytes(bytes(16))
        source = Path(__file__).with_name("machine.c")
        subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
        for path in (self._settings, library):
            path.chmod(0o644)  # Root's server runs as another account.
        server.stop()
        with patch.dict(os.environ, LD_PRELOAD=str(library), MACHINE_SETTINGS=str(self._settings)):
            server.start()

    def offset_clock(self, seconds):
        self._set(_CLOCK_OFFSET, seconds)

    def fill_disk(self, error):
        self._set(_DISK_ERROR, error)

    def free_disk(self):
        self._set(_DISK_ERROR, 0)

    def _set(self, place, value):
        with self._settings.open("r+b") as file:
            os.pwrite(file.fileno(), struct.pack("q", value), place)
