"""Earlier releases, taken from the repository's history."""

import os
import subprocess
from pathlib import Path

LAST = "8ef22e0"
FIRST = "077803b"  # Its schema is version 1.
ROOT = Path(__file__).parent.parent


def unpack(folder, commit=LAST):
    """Put a release's packages in `folder`, and return the environment in which a process imports them."""
    archive = subprocess.run(
        ["git", "archive", commit, "mainline_jobs", "middleware"], cwd=ROOT, capture_output=True
    )
    assert archive.returncode == 0, f"{archive.stderr.decode()}A shallow clone needs `git fetch --unshallow`."
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": f"{folder}{os.pathsep}{folder / 'middleware'}"}
