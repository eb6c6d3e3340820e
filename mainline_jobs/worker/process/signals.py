"""A worker's signal handlers. No signal that the supervisor obeys or passes on may kill a worker outright."""

import ctypes
import os
import signal

from mainline_jobs.supervisor.launch import APP_SIGNALS

# `signal.getsignal` does not know of a handler that C code has set, as `faulthandler.register` does.
_get_handler = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))


def drop_unhandled_signals() -> None:
    """Give each of SIGUSR1 and SIGUSR2 a handler that does nothing, unless the app has set one.

    A worker starts with these ignored, so that they cannot kill it while it imports the app. Programs that
    its jobs start would inherit the ignoring, but do not inherit a handler.
    """
    for number in APP_SIGNALS:
        if _get_handler(number) in (signal.SIG_IGN, signal.SIG_DFL):
            signal.signal(number, lambda number, frame: None)
            signal.siginterrupt(number, False)


def note_stop_signals(received: list[int]) -> None:
    """Add each stop signal to `received` from now on. The app may keep SIGHUP and SIGQUIT for itself."""
    unhandled = [n for n in (signal.SIGHUP, signal.SIGQUIT) if _get_handler(n) == signal.SIG_DFL]
    for number in (signal.SIGTERM, signal.SIGINT, *unhandled):
        signal.signal(number, lambda number, frame: received.append(number))

    def restore_defaults() -> None:
        """Undo the handlers in a fork, so that a job can terminate its multiprocessing children."""
        for number in (signal.SIGTERM, *unhandled):
            signal.signal(number, signal.SIG_DFL)

    os.register_at_fork(after_in_child=restore_defaults)
