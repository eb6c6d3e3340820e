"""How a command becomes a supervisor, and how that command, run again, finds that it is a worker."""

import functools
import json
import os
import signal
import sys
from typing import NamedTuple, NoReturn

ASSIGNMENT = "MAINLINE_ASSIGNMENT"
_SETTINGS = "MAINLINE_SUPERVISOR"
_FOLDER = os.path.dirname(os.path.abspath(__file__))
# The supervisor passes these on to the workers, for the app's own handlers.
APP_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


class SupervisorSettings(NamedTuple):
    command: list[str]  # What starts a worker.
    watcher: list[str] | None  # What reports changed files, under --reload.
    grace: float  # Seconds that running jobs get to finish when a worker stops.


class Assignment(NamedTuple):
    """What the supervisor tells a worker that it starts, through the environment."""

    supervisor: int  # Its pid.
    link: int  # The file descriptor of the worker's end of its connection to the supervisor.
    slot: int  # Which of the supervisor's workers this is. A replacement takes over the slot.
    queue: str | None  # The slot's queue under --processes, once its first process has chosen it.


def become_supervisor(*, grace: float, gevent: bool, watch: str | None) -> NoReturn:
    """Replace this process, and so drop whatever it has imported. `watch` is the app's name, for --reload.

    Each worker is this process's own command line, so any program that leads here can be supervised.
    """
    flags, program = _split(sys.orig_argv[1:])
    if gevent:
        program = [os.path.join(_FOLDER, "patched.py"), *program]
    watcher = None if watch is None else [sys.executable, "-m", "mainline_jobs.supervisor.watch", watch]
    settings = SupervisorSettings([sys.executable, *flags, *program], watcher, grace)
    sys.stdout.flush()
    sys.stderr.flush()
    # The supervisor ignores these arguments. They are there to show in `ps`.
    command = [sys.executable, "-SP", os.path.join(_FOLDER, "__main__.py"), *sys.argv[1:]]
    ignore_app_signals()
    os.execve(sys.executable, command, os.environ | {_SETTINGS: json.dumps(settings)})


def ignore_app_signals() -> None:
    """Call this before an exec, so that these signals cannot kill the new program as it starts."""
    for number in APP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def inherited_settings() -> SupervisorSettings:
    return SupervisorSettings(*json.loads(os.environ.pop(_SETTINGS)))


@functools.cache
def inherited_assignment() -> Assignment | None:
    """Return this worker's assignment, or None if its parent is not the supervisor.

    The parent is checked because an app may start programs on import, which inherit the environment.
    """
    if text := os.environ.pop(ASSIGNMENT, None):
        assignment = Assignment(*json.loads(text))
        if assignment.supervisor == os.getppid():
            return assignment
    return None


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Split arguments into Python's own flags and the rest, from `-m MODULE`, `-c CODE` or a script on."""
    flags: list[str] = []
    rest = list(arguments)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        # Letters may be run together, as in -um, up to the first that takes a value.
        at = next((at for at, letter in enumerate(word) if letter in "cmWX" and word[1] != "-"), None)
        if at is None:
            flags += [word, rest.pop(0)] if word == "--check-hash-based-pycs" else [word]
            continue
        flags += [word[:at]] if at > 1 else []
        option = [f"-{word[at]}", word[at + 1 :] or rest.pop(0)]
        if word[at] in "cm":
            return flags, option + rest
        flags += option
    return flags, rest
