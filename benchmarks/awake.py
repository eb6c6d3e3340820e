"""Keeping a virtual machine's cores from halting. A busy host may take milliseconds to wake a halted one."""

import multiprocessing
import os
from pathlib import Path


def keep_awake() -> None:
    """Spin on every core until this process exits, giving way to any other work."""
    for core in os.sched_getaffinity(0):
        multiprocessing.Process(target=_spin, args=(core, os.getpid()), daemon=True).start()


def _spin(core: int, parent: int) -> None:
    # Linux may share a core among sessions first, and each PostgreSQL backend has its own. So this needs a
    # session of the lowest priority too. See "The autogroup feature" in sched(7).
    os.setsid()
    if (session := Path("/proc/self/autogroup")).exists():
        session.write_text("19")
    os.sched_setaffinity(0, {core})
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    while os.getppid() == parent:
        os.sched_yield()
