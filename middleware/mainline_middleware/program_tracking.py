"""Noting which job starts which program.

The operating system knows only that the worker started it, and Python's audit events carry no pid. So
`subprocess.Popen`, which `subprocess.run` and asyncio use too, is wrapped. Outside a job it acts as before.
"""

import ctypes
import functools
import inspect
import os
import subprocess
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from .job import current

_environ: Any = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")


def _marked(env: Mapping[Any, Any] | None, mark: Mapping[str, str]) -> dict[Any, Any]:
    return {**(_inherited_environment() if env is None else env), **mark}


def _inherited_environment() -> dict[str, str]:
    """What a program gets by default. `os.environ` misses the changes of `os.putenv` and of C code."""
    # No Python code runs while this reads the array, so no other thread can have Python move it.
    entries = list(takewhile(bool, _environ)) if _environ else []
    pairs = (os.fsdecode(entry).partition("=") for entry in entries)
    return {name: value for name, equals, value in pairs if name and equals}


def follow_programs() -> None:
    """Call this once. What a test has replaced with a mock is left as it is."""
    if isinstance(subprocess.Popen, type):
        _wrap_popen()
    if inspect.isbuiltin(os.system):
        _wrap_system()


def _wrap_popen() -> None:
    popen = subprocess.Popen.__init__
    if "env" not in inspect.signature(popen).parameters:
        return
    env_position = list(inspect.signature(popen).parameters).index("env")

    @functools.wraps(popen)
    def popen_for_job(*args: Any, **kwargs: Any) -> None:
        if (job := current.get()) is None:
            return popen(*args, **kwargs)
        programs = job._open_programs()
        # Even an environment that is spelled out gets the mark. Nothing else finds what a shell starts just
        # before an interrupt kills it.
        if len(args) > env_position:
            args = (
                *args[:env_position],
                _marked(args[env_position], programs.mark),
                *args[env_position + 1 :],
            )
        else:
            kwargs["env"] = _marked(kwargs.get("env"), programs.mark)
        try:
            popen(*args, **kwargs)
        finally:
            if pid := getattr(args[0], "pid", None):
                programs.add(pid)

    subprocess.Popen.__init__ = popen_for_job  # type: ignore[method-assign]


def _wrap_system() -> None:
    system = os.system

    @functools.wraps(system)
    def system_for_job(command: Any) -> int:
        if current.get() is None:
            return system(command)
        # C's `system` never tells the shell's pid. This returns the same wait status.
        code = subprocess.call(os.fspath(command), shell=True, close_fds=False)
        return code << 8 if code >= 0 else -code

    system_for_job.__module__ = "os"  # Pickle looks for it there, as in `pool.map(os.system, commands)`.
    os.system = system_for_job
