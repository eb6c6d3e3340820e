"""The ledger's entries, put together: each run of each job, and what the storm did to it.

A fault explains a repeat only if it came during the run, or before the worker had had `LEEWAY`, thawed and
with a database, to store the outcome. A database crash, a restore or a dropped connection explains nothing by
itself. A freeze is long when it outlasts the rescue time, less a heartbeat at either end.
"""

from collections import defaultdict
from dataclasses import dataclass
from math import inf

from tests.chaos.ledger import command_of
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
    labels: dict  # The whole entry for its start.

    def __str__(self):
        return f"{self.kind} {self.id} (attempt {self.attempt} on {self.worker} at {self.start:.3f})"


class History:
    def __init__(self, entries):
        self.events = events = defaultdict(list)
        for entry in sorted(entries, key=lambda entry: entry["at"]):
            events[entry["event"]].append(entry)
        # A send that a worker has merged into another job has no runs of its own.
        self.merged = {id: job for entry in events["merged"] for id, job in entry["jobs"].items()}
        self.sent = {entry["id"]: entry for entry in events["sent"] if entry["id"] not in self.merged}
        self.states = {id: state for entry in events["states"] for id, state in entry["states"].items()}
        self.errors = {id: error for entry in events["states"] for id, error in entry["errors"].items()}
        self.crashed_out = {entry["id"] for entry in events["crashed_out"]}
        # When each order was first cancelled. Its parcels are cancelled along with it.
        self.called_off = {entry["id"]: entry["at"] for entry in reversed(events["called_off"])}
        for entry in events["bookings"]:
            self.called_off |= {
                parcel: self.called_off[order]
                for parcel, order in entry["parcels"].items()
                if order in self.called_off
            }
        self.faults = sorted(events["fault"], key=lambda fault: fault["began"])
        self.deploys = {entry["command"]: entry["deploy"] for entry in events["launched"]}
        self.booted = {entry["worker"]: entry["at"] for entry in events["booted"]}
        self.exited = {entry["worker"]: entry["at"] for entry in events["exited"]}
        self.long_freezes = [fault for fault in self.faults if self._outlasts_rescue_time(fault)]

        ends = {(entry["worker"], entry["run"]): entry for entry in events["end"]}
        seen_alive = {entry["worker"]: entry["seen_alive"] for entry in events["exited"]}
        self.runs = []
        self.runs_of = defaultdict(list)
        for start in events["start"]:
            worker, at = start["worker"], start["at"]
            end = ends.get((worker, start["run"])) or {
                "at": max(seen_alive.get(worker, inf), at),
                "how": None,
            }
            run = Run(start["id"], start["kind"], start["attempt"], worker, at, end["at"], end["how"], start)
            self.runs.append(run)
            self.runs_of[run.id].append(run)

    def of_kind(self, kind):
        return [run for run in self.runs if run.kind == kind]

    def befell(self, worker, *sorts):
        """The faults of this process, of its command, and of everyone."""
        targets = (worker, command_of(worker), None)
        return [fault for fault in self.faults if fault["sort"] in sorts and fault["worker"] in targets]

    def signalled(self, worker):
        """When it was first killed or told to stop."""
        return min((fault["began"] for fault in self.befell(worker, "kill", "term")), default=inf)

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

    def in_touch_by(self, worker, moment, sorts=("crash", "drop", "drop_all", "freeze")):
        """When a worker has had its leeway, undisturbed, after `moment`."""
        deadline = moment + LEEWAY
        for fault in self.befell(worker, *sorts):
            if fault["began"] < deadline:
                deadline = max(deadline, fault["at"] + LEEWAY)
        return deadline

    def frozen_out(self, run):
        """Whether a long freeze came between this run's claim and the storing of its outcome."""
        return any(
            freeze["worker"] == command_of(run.worker)
            and run.start < freeze["at"] + LEEWAY
            and freeze["began"] < self.in_touch_by(run.worker, run.end)
            for freeze in self.long_freezes
        )

    def cut_short(self, worker):
        """When and why a worker lost its jobs. One that stopped within the grace has lost nothing."""
        cuts = [(fault["began"], "kill") for fault in self.befell(worker, "kill")]
        for term in self.befell(worker, "term"):
            if self.exited.get(worker, inf) > term["began"] + GRACE:
                cuts.append((term["began"] + GRACE, "shutdown"))
        return min(cuts, default=(inf, None))

    def excuse(self, run):
        """What may have kept this run's outcome from counting: a kill, a shutdown, a cancel or a freeze."""
        moment, cause = self.cut_short(run.worker)
        if moment < self.in_touch_by(run.worker, run.end):
            return cause
        # A cancelled job with steps that ends before it has been told at one runs once more.
        if run.how in ("interrupted", "failed") and self.called_off.get(run.id, inf) < run.end:
            return "cancel"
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
