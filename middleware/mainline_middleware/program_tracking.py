"""Records which job starts which program.

The operating system knows only that the worker started it, and Python's audit events carry no pid. So we wrap
`os.system` and `subprocess.Popen`, which `subprocess.run` and asyncio use too. Outside a job they act as
before.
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
    """Read the process's real environment. `os.environ` misses the changes of `os.putenv` and of C code."""
    # No bytecode runs while this line reads the array, so no other Python thread can reallocate it meanwhile.
    entries = list(takewhile(bool, _environ)) if _environ else []
    pairs = (os.fsdecode(entry).partition("=") for entry in entries)
    return {name: value for name, equals, value in pairs if name and equals}


def track_programs() -> None:
    """Wrap `subprocess.Popen` and `os.system`, unless a test has mocked them. Call this only once."""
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
        # The variable is added even when the caller passes `env`. It is the only way to find a program that a
        # shell started just before an interrupt killed the shell.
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
        # C's `system` does not reveal the shell's pid, so we use subprocess and return the same wait status.
        code = subprocess.call(os.fspath(command), shell=True, close_fds=False)
        return code << 8 if code >= 0 else -code

    system_for_job.__module__ = "os"  # Pickle looks for it there, as in `pool.map(os.system, commands)`.
    os.system = system_for_job
