"""The ledger's entries, put together: each run of each job, and what the storm did to it."""

from collections import defaultdict
from dataclasses import dataclass
from math import inf

from tests.chaos.settings import GRACE, HEARTBEAT, SILENT, STALE

# Seconds that an undisturbed worker gets to store an outcome or to obey an order.
LEEWAY = 2.0


@dataclass(slots=True)
class Run:
    id: str
    kind: str
    attempt: int
    worker: str
    start: float
    end: float  # For a run that never ended, when its process did.
    how: str | None
    tick: float | None

    def __str__(self):
        return f"{self.kind} {self.id} (attempt {self.attempt} on {self.worker} at {self.start:.3f})"


class History:
    def __init__(self, entries):
        self.events = events = defaultdict(list)
        for entry in sorted(entries, key=lambda entry: entry["at"]):
            events[entry["event"]].append(entry)
        self.sent = {entry["id"]: entry for entry in events["sent"]}
        self.states = {id: state for entry in events["states"] for id, state in entry["states"].items()}
        self.crashed_out = {entry["id"] for entry in events["crashed_out"]}
        self.faults = sorted(events["fault"], key=lambda fault: fault["began"])
        self.booted = {entry["worker"]: entry["at"] for entry in events["booted"]}
        self.exited = {entry["worker"]: entry["at"] for entry in events["exited"]}
        self.signalled = {
            fault["worker"]: fault for fault in self.faults if fault["sort"] in ("kill", "term")
        }
        self.long_freezes = [fault for fault in self.faults if self._outlasts_rescue_time(fault)]

        ends = {(entry["worker"], entry["run"]): entry for entry in events["end"]}
        self.runs = []
        self.runs_of = defaultdict(list)
        for start in events["start"]:
            worker = start["worker"]
            end = ends.get((worker, start["run"])) or {"at": self.exited.get(worker, inf), "how": None}
            fields = (
                start["id"],
                start["kind"],
                start["attempt"],
                worker,
                start["at"],
                end["at"],
                end["how"],
            )
            self.runs.append(run := Run(*fields, start.get("tick")))
            self.runs_of[run.id].append(run)

    def of_kind(self, kind):
        return [run for run in self.runs if run.kind == kind]

    def befell(self, worker, *sorts):
        return [
            fault for fault in self.faults if fault["sort"] in sorts and fault["worker"] in (worker, None)
        ]

    def _outlasts_rescue_time(self, freeze):
        """The rescue time is `silent`, or `stale` for a worker that has lost its sessions as well."""
        if freeze["sort"] != "freeze":
            return False
        cut_off = any(
            fault["began"] < freeze["at"] and fault["at"] + LEEWAY > freeze["began"]
            for fault in self.befell(freeze["worker"], "crash", "drop", "drop_all")
        )
        # The last heartbeat comes before the freeze, and the next one after it.
        return freeze["at"] - freeze["began"] + 2 * HEARTBEAT > (STALE if cut_off else SILENT)

    def in_touch_by(self, worker, moment):
        """When a worker has had its leeway, undisturbed, after `moment`."""
        deadline = moment + LEEWAY
        for fault in self.befell(worker, "crash", "drop", "drop_all", "freeze"):
            if fault["began"] < deadline:
                deadline = max(deadline, fault["at"] + LEEWAY)
        return deadline

    def frozen_out(self, run):
        """Whether a long freeze came between this run's claim and the storing of its outcome."""
        return any(
            freeze["worker"] == run.worker
            and run.start < freeze["at"] + LEEWAY
            and freeze["began"] < self.in_touch_by(run.worker, run.end)
            for freeze in self.long_freezes
        )

    def cut_short(self, worker):
        """When a worker was killed, or ran out of grace. One that stopped in good time has lost nothing."""
        fault = self.signalled.get(worker)
        if fault is None:
            return inf
        if fault["sort"] == "kill":
            return fault["began"]
        return fault["began"] + GRACE if self.exited.get(worker, inf) > fault["began"] + GRACE - 0.1 else inf

    def excuse(self, run):
        """What may have kept this run's outcome from counting: a kill, a shutdown, a freeze, or nothing."""
        if self.cut_short(run.worker) < self.in_touch_by(run.worker, run.end):
            return "kill" if self.signalled[run.worker]["sort"] == "kill" else "shutdown"
        return "freeze" if self.frozen_out(run) else None

    def repeats(self):
        """Each run of an attempt that had been run before, with the excuse for it or None."""
        for runs in self.runs_of.values():
            previous = {}
            for run in runs:
                earlier = previous.get(run.attempt)
                # A thawed worker may start what it had claimed before the freeze, long after its rescue.
                late = earlier and self.frozen_out(run) and not self.excuse(earlier)
                if earlier and earlier.how != "snoozed":
                    yield run, "freeze" if late else self.excuse(earlier)
                if not late:
                    previous[run.attempt] = run
