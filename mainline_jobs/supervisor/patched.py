"""Run `-m MODULE`, `-c CODE` or a script as Python would, once gevent has patched the standard library.

gevent's own launcher leaves a script's folder off the path, which a `manage.py` relies on.
"""

import os
import sys
from typing import Any


def replace_gevent_hub() -> None:
    """Give a forked child a hub of its own. On its parent's, it would run the other jobs a second time."""
    hubs: Any = sys.modules["gevent.hub"]
    hubs.get_hub().loop.destroy()
    hubs.set_loop(None)
    hubs.set_hub(None)


if __name__ == "__main__":
    if not sys.flags.safe_path:
        del sys.path[0]
    from gevent import monkey

    monkey.patch_all()
    # This must come before the hooks of the app's libraries. OpenTelemetry's yields to the hub.
    os.register_at_fork(after_in_child=replace_gevent_hub)
    import runpy

    how, *sys.argv = sys.argv[1:]
    if not sys.flags.safe_path:
        sys.path.insert(0, os.getcwd() if how in ("-m", "-c") else os.path.dirname(os.path.realpath(how)))
    if how == "-m":
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    elif how == "-c":
        code, sys.argv[0] = sys.argv[0], how
        exec(code, {"__name__": "__main__"})
    else:
        sys.argv.insert(0, how)
        runpy.run_path(how, run_name="__main__")
