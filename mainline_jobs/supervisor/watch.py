"""For --reload: a process that prints an empty line once it is watching, and then each file that changes."""

import importlib.util
import os
import sys
from pathlib import Path

import watchfiles


def places(app: str) -> list[Path]:
    """The current folder, and the app's package if that lies elsewhere. Finding it does not import it."""
    here = Path.cwd()
    top = app.partition(":")[0].partition(".")[0]
    spec = importlib.util.find_spec(top) if top.isidentifier() else None
    if spec is None:
        return [here]
    folders = spec.submodule_search_locations or ([os.path.dirname(spec.origin)] if spec.origin else [])
    return [here, *(Path(folder) for folder in folders if not Path(folder).is_relative_to(here))]


def main(app: str) -> None:
    watching = False
    for changes in watchfiles.watch(
        *places(app),
        watch_filter=watchfiles.PythonFilter(),
        ignore_permission_denied=True,
        rust_timeout=200,
        yield_on_timeout=True,
    ):
        if changes or not watching:
            watching = True
            name = min((os.path.relpath(path) for _, path in changes), default="")
            os.write(sys.stdout.fileno(), os.fsencode(name) + b"\n")


if __name__ == "__main__":
    main(sys.argv[1])
