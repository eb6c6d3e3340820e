import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.middleware.support import PATIENCE, App


@pytest.fixture(autouse=True)
def no_otel_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def app():
    app = App()
    yield app
    app.stop()


@pytest.fixture
def script():
    """Runs code in a new process, for what a process sets up only once. It must exit cleanly."""

    def run(code, *, gevent=False, **environ):
        prelude = "from gevent import monkey; monkey.patch_all()\n" if gevent else ""
        prelude += "from mainline_middleware import *\nfrom tests.middleware.support import *\n"
        done = subprocess.run(
            [sys.executable, "-c", prelude + textwrap.dedent(code)],
            env=os.environ | {"no_proxy": "*"} | environ,
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
            timeout=2 * PATIENCE,
        )
        assert done.returncode == 0, done.stderr
        return done

    return run
