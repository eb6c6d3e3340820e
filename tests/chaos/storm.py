"""A seeded plan of faults, and its execution.

Faults come 0.3 to 3.2 s apart, and may overlap. Their sorts are:

    kill        SIGKILL for a command
    kill_child  SIGKILL for its worker, which the supervisor replaces
    term        SIGTERM
    freeze      SIGSTOP: brief, or until the heartbeat is stale, or for longer than the rescue time
    drop        one command's connections are terminated
    drop_all    every connection is terminated, the senders' too
    crash       PostgreSQL stops in immediate mode, which loses its memory but not the system's unwritten data
    restore     `pg_dump`, and a restore into a new cluster at the same address

Each command that starts is of one of two deploys, at random. After the storm, the rest of the old deploy is
replaced a command at a time.
"""

import itertools
import signal
import threading
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

from tests.chaos.fleet import SLOTS
from tests.chaos.history import LEEWAY
from tests.chaos.restore import move_to_new_cluster
from tests.chaos.settings import LAST_DEPLOY, SILENT, STALE

# The mix repeats, so that any 20 faults hold every sort. Each has the range of seconds that it lasts.
MIX = [
    ("kill", 0, 0),
    ("crash", 0, 5),
    ("term", 0, 0),
    ("drop", 0, 0),
    ("freeze", SILENT + 2, SILENT + 4),
    ("freeze", 0.3, 2),
    ("drop_all", 0, 0),
    ("kill", 0, 0),
    ("freeze", STALE + 1, STALE + 3),  # A stale heartbeat with live sessions: it must not be rescued.
    ("crash", 0, 1),
    ("term", 0, 0),
    ("drop", 0, 0),
    ("kill_child", 0, 0),
    ("freeze", 0.3, 2),
    ("drop_all", 0, 0),
    ("crash", 0, 1),
    ("term", 0, 0),
    ("drop", 0, 0),
    ("kill", 0, 0),
    ("freeze", 0.3, 2),
]


class Fault(NamedTuple):
    sort: str
    slot: str
    seconds: float
    gap: float  # Until the next fault.


def plan(random, count):
    """Faults overlap, but a lengthy freeze keeps its sessions: losing them would cut its rescue time."""
    deck = list(itertools.islice(itertools.cycle(MIX), count))
    random.shuffle(deck)
    deck.insert(count // 2, ("restore", 0, 0))  # Once, with jobs in every state on both sides of it.
    faults = []
    frozen, frozen_for = None, 0.0
    while deck:
        fitting = (
            card for card in deck if card[0] not in ("crash", "drop_all", "restore") and card[1] < STALE
        )
        card = next(fitting, None) if frozen_for > 0 else deck[0]
        if card is None:
            faults[-1] = faults[-1]._replace(gap=faults[-1].gap + frozen_for)
            frozen_for = 0.0
            continue
        deck.remove(card)
        sort, seconds = card[0], random.uniform(*card[1:])
        slot = random.choice([slot for slot in SLOTS if slot != frozen or frozen_for <= 0])
        faults.append(Fault(sort, slot, seconds, gap := random.uniform(0.3, 3.2)))
        if sort == "freeze" and seconds > STALE:
            frozen, frozen_for = slot, seconds + 0.5  # So that no crash races the thaw.
        frozen_for -= gap
    return faults


class Storm:
    def __init__(self, faults, server, database, fleet, ledger):
        self._faults = faults
        self._server, self._database, self._fleet, self._ledger = server, database, fleet, ledger
        self._thaws = {}
        self._sessions_lost = 0.0
        self._step = (0.0, 0.0, 0.0)  # Planned seconds behind us, those of this fault, and when it began.

    def progress(self):
        """From 0 to 1. The senders keep pace with it, so that the work lasts as long as the storm."""
        behind, length, began = self._step
        total = sum(fault.gap for fault in self._faults)
        return (behind + min(time.monotonic() - began, length)) / total

    def blow(self):
        behind = 0.0
        for fault in self._faults:
            self._step = (behind, fault.gap, time.monotonic())
            getattr(self, f"_{fault.sort}")(fault)
            time.sleep(fault.gap)
            behind += fault.gap
        for thaw in self._thaws.values():
            thaw.join()
        self._ledger.write("calm")

    def finish_deploy(self):
        """Replace what is left of the other deploy, one command at a time."""
        self._fleet.deploy = LAST_DEPLOY
        for slot in SLOTS:
            while self._fleet.working(slot).deploy != LAST_DEPLOY:
                self._term(Fault("term", slot, 0, 0))

    def _target(self, fault):
        if thaw := self._thaws.get(fault.slot):
            thaw.join()
        return self._fleet.working(fault.slot)

    def _note(self, fault, began, worker=None):
        """`worker` names a command or one of its processes."""
        sort = {"kill_child": "kill", "restore": "crash"}.get(fault.sort, fault.sort)
        self._ledger.write("fault", sort=sort, name=fault.sort, worker=worker, began=began)
        if sort in ("crash", "drop", "drop_all"):
            self._sessions_lost = time.time()

    def _end(self, fault, number):
        worker = self._target(fault)
        worker.ending = True
        began = time.time()
        worker.signal(number)
        self._note(fault, began, worker.name)

    def _kill(self, fault):
        self._end(fault, signal.SIGKILL)

    def _kill_child(self, fault):
        """The supervisor survives, as when the kernel runs out of memory."""
        for name, process in self._fleet.processes(self._target(fault)).items():
            with suppress(psutil.NoSuchProcess):
                began = time.time()
                process.kill()
                self._note(fault, began, name)

    def _term(self, fault):
        self._end(fault, signal.SIGTERM)

    def _freeze(self, fault):
        worker = self._target(fault)
        if fault.seconds > STALE:
            # Let it reconnect first, or the audit would have to excuse a rescue that came too soon.
            time.sleep(max(self._sessions_lost + LEEWAY + 0.1 - time.time(), 0))
        began = time.time()
        worker.signal(signal.SIGSTOP)

        def thaw():
            worker.signal(signal.SIGCONT)
            self._note(fault, began, worker.name)

        self._thaws[fault.slot] = timer = threading.Timer(fault.seconds, thaw)
        timer.daemon = True
        timer.start()

    def _drop(self, fault):
        self._terminate_sessions(fault, self._target(fault))

    def _drop_all(self, fault):
        self._terminate_sessions(fault, None)

    def _terminate_sessions(self, fault, worker):
        began = time.time()
        self._database.query(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE backend_type = 'client backend' "
            "AND pid <> pg_backend_pid() AND application_name = coalesce(%s, application_name)",
            [worker and worker.name],
        )
        self._note(fault, began, worker and worker.name)

    def _crash(self, fault):
        began = time.time()
        self._server.stop("immediate")
        time.sleep(fault.seconds)
        self._server.start()
        self._note(fault, began)

    def _restore(self, fault):
        began = time.time()
        move_to_new_cluster(self._server)
        self._note(fault, began)
