"""What a job's own code must see, whichever run it is in. Each method takes one of the job's notes."""

from tests.lifecycle.rules.records import SLACK, Wait, require


class StepRules:
    def __init__(self, records):
        self._records = records

    def items(self, job, run, items):
        require(items == job.items, job, f"was called with {items}, and not {job.items}")

    def began(self, job, run, label):
        job.has_run, job.owed, job.wait = True, False, None

    def finished(self, job, run):
        run.returned = True

    def compensating(self, job, run):
        job.compensates = True
        require(job.cancelling or job.flagged or job.may_cancel, job, "got Cancelled, and was not cancelled")

    def stepping(self, job, run):
        job.stepped = True

    def effect(self, job, run, name):
        require(name not in job.seen, job, f"ran its stored step {name} again")
        cancelled = job.claimed_after_cancel and job.cancelling
        require(name == "undo" or not cancelled, job, f"ran its step {name} after it was cancelled")

    def wrote(self, job, run, name):
        job.seen[name] = "written"

    def saw(self, job, run, name, value):
        first = job.seen.setdefault(name, value)
        require(first == value, job, f"got {value} from {name}, and in an earlier run {first}")

    def waiting(self, job, run, *details):
        job.wait = wait = Wait(*details)
        bounds = job.deadlines.setdefault(wait.name, [float("inf"), None])
        if wait.seconds:
            bounds[0] = min(bounds[0], self._records.clock.now + wait.seconds)

    def waited(self, job, run):
        job.wait, run.waited = None, job.wait

    def timed_out(self, job, run, name):
        least = job.deadlines[name][0]
        if name not in job.timed_out:
            job.timed_out[name] = True
            require(self._records.clock.now >= least - SLACK, job, f"left {name} before its time")
            in_time = [one for one in self._pending(job, run.waited.signals) if one.sent_at < least - SLACK]
            require(not in_time, job, f"timed out in {name}, though a signal had come")

    def took(self, job, run, name, signal, payload):
        found = [one for one in job.signals if (one.name, one.payload) == (signal, payload)]
        require(found, job, f"took the signal {payload}, which was never committed for it")
        require(found[0].taken_by in (None, name), job, f"took the signal {payload} twice")
        if found[0].taken_by is None:
            earlier = [
                one
                for one in self._pending(job, [signal])
                if one.payload < payload and one.sent_at <= found[0].sent_at
            ]
            require(not earlier, job, f"took the signal {payload} out of turn")
        found[0].taken_by = name

    def heard(self, job, run, event, payload):
        payloads = [one for one, _ in self._records.events.get(event, ())]
        require(payload in payloads, job, f"got {payload} from {event}, which was never set so")

    def called(self, job, run, labels, results):
        for label, result in zip(labels, results, strict=True):
            endings = job.children[label].endings
            right = "done" in endings and result == label if result else endings - {"done"}
            require(right, job, f"got {result} from {label}, whose endings are {endings}")

    def _pending(self, job, names):
        return [signal for signal in job.signals if signal.name in names and not signal.taken_by]
