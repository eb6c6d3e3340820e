"""The promises that hold whatever the operators do. Each check yields a line for each breach."""

from collections import Counter, defaultdict
from math import inf

from tests.lifecycle import app

_MOVES = {
    None: {"queued"},
    "queued": {"consumed", "rejected", None},
    "consumed": {"queued", "done", "rejected"},
    "rejected": {"queued", None},
    "done": {None},
}


class Record:
    def __init__(self, entries):
        self.events = events = defaultdict(list)
        for entry in sorted(entries, key=lambda entry: entry["at"]):
            events[entry["event"]].append(entry)
        self.moves, self.began = defaultdict(list), defaultdict(list)
        for move in events["move"]:
            self.moves[move["id"]].append(move)
        for entry in events["began"]:
            self.began[entry["id"]].append(entry["at"])
        self.folds = {id: job for entry in events["folds"] for id, job in entry["folds"]}
        self.sendings = Counter(id for entry in events["sending"] for id in entry["ids"])
        self.parents = {entry["id"]: entry["parents"] for entry in events["after"]}
        self.keys = {entry["id"]: entry["key"] for entry in events["once"]}
        self.committed = {id for entry in events["sent"] for id in entry["ids"]}
        stored = Counter(move["id"] for move in events["move"] if move["was"] is None)
        # These may run their steps again, by request. Sending a message again stores a new job only if the
        # first has finished. Otherwise it is the same job, and must keep its steps.
        self.restarted = {entry["id"] for entry in events["rewinding"]}
        self.restarted |= {id for id, times in self.sendings.items() if times > 1 and stored[id] > 1}

    def job_of(self, id):
        return self.job_of(self.folds[id]) if id in self.folds else id

    def first(self, id, becomes):
        return min((move["at"] for move in self.moves[id] if move["becomes"] == becomes), default=inf)

    def was_discarded(self, id):
        return any(move["becomes"] is None and not move["by_worker"] for move in self.moves[id])

    def ancestors(self, id):
        found, pending = set(), [id]
        while pending:
            if (job := self.job_of(pending.pop())) not in found:
                found.add(job)
                pending += self.parents.get(job, ())
        return found


def unanswered(record):
    """Each committed send leads to a run that starts after it, or to a dead, cancelled or discarded job."""
    for entry in record.events["sent"]:
        for id in entry["ids"]:
            job = record.job_of(id)
            ran = any(at > entry["began"] for at in record.began[job]) or record.sendings[id] > 1
            ran |= id in record.keys and bool(record.began[job])
            if not (ran or record.first(job, "rejected") < inf or record.was_discarded(job)):
                yield f"the send {id} led to no run after it, and to no dead or cancelled job"


def rolled_back(record):
    """A send that was rolled back leaves nothing."""
    for entry in record.events["rolled_back"]:
        for id in entry["ids"]:
            if record.moves[id] or id in record.folds:
                yield f"{id} was stored, though its send was rolled back"


def illegal_move(record):
    """A job keeps to its life cycle, and is done only if it ran to its end.

    No worker removes a job that is half finished.
    """
    finished = {entry["id"] for entry in record.events["finished"]}
    for id, moves in record.moves.items():
        for move in moves:
            if move["becomes"] not in _MOVES[move["was"]]:
                yield f"{id} went from {move['was']} to {move['becomes']}"
            elif move["becomes"] == "done" and id not in finished:
                yield f"{id} is done, and never ran to its end"
            elif (
                (move["was"], move["becomes"]) == ("queued", None) and move["by_worker"] and record.began[id]
            ):
                yield f"a worker removed {id}, which had started and was not finished"


def never_ends(record):
    """Every job ends, once pauses are lifted and it has the signals, events and parents that it awaits."""
    for entry in record.events["left"]:
        for id, state in entry["jobs"]:
            yield f"{id} is still {state}"


def doctor(record):
    """`doctor`, which is asked four times a second, never finds a stuck job."""
    for entry in record.events["examined"]:
        for sort, _, ids in entry["stuck"]:
            yield f"doctor said at {entry['at']:.1f} that nothing would wake {', '.join(ids)} ({sort})"


def limits(record):
    """No claim passes a fleet limit, a tenant's limit or a concurrency key, even across a freeze.

    The order of the moves can be trusted: a place is noted as free before that transaction commits, and is
    taken only afterwards.
    """
    running = Counter()
    for move in record.events["move"]:
        queue, places = app.QUEUES[move["queue"]], {}
        if queue.fleet:
            places["the fleet limit", move["queue"]] = queue.fleet
        if queue.tenant and move["tenant"]:
            places["a tenant's limit", move["queue"], move["tenant"]] = queue.tenant
        if move["key"]:
            places["its concurrency key", move["kind"], move["key"]] = 1
        for place, most in places.items():
            running[place] += (move["becomes"] == "consumed") - (move["was"] == "consumed")
            if move["becomes"] == "consumed" and running[place] > most:
                yield f"{move['id']} was claimed past {place[0]}"


def before_parent(record):
    """No job is claimed before its parents are done, unless one was discarded or erased."""
    given_up = {record.job_of(entry["id"]) for entry in record.events["discarding"]}
    erased = {entry["tenant"] for entry in record.events["erasing"]}
    given_up |= {
        move["id"]
        for move in record.events["move"]
        if move["tenant"] in erased and move["becomes"] is None and not move["by_worker"]
    }
    for id, parents in record.parents.items():
        for parent in map(record.job_of, parents):
            excused = parent in given_up or id in record.ancestors(parent) or id in record.folds
            if record.first(id, "consumed") < record.first(parent, "done") and not excused:
                yield f"{id} was claimed before {parent} was done"


def step_twice(record):
    """Every run gets the same value from a step, and its writes commit once, unless it was restarted."""
    values = {}
    for entry in record.events["saw"]:
        id, (name, value) = entry["id"], entry["details"]
        if id not in record.restarted and values.setdefault((id, name), value) != value:
            yield f"{id} got {value} from {name}, and in an earlier run {values[id, name]}"
    rows = {(id, name): count for entry in record.events["rows"] for id, name, count in entry["rows"]}
    for id, name in rows.keys() | {(entry["id"], entry["details"][0]) for entry in record.events["wrote"]}:
        if id not in record.restarted and rows.get((id, name), 0) != 1:
            yield f"{id} committed the writes of {name} {rows.get((id, name), 0)} times"


def wrong_signal(record):
    """A job takes only the signals that were sent to it, or to a send that it stands for."""
    targets = {entry["payload"]: record.job_of(entry["id"]) for entry in record.events["signalling"]}
    for entry in record.events["took"]:
        if targets.get(payload := entry["details"][2]) != entry["id"]:
            yield f"{entry['id']} took the signal {payload}, which was not for it"


def not_erased(record):
    """Once `erase` returns, no job is left that its tenant had when it began.

    A job has surely been committed once it has moved again, or its send has been acknowledged.
    """
    acknowledged = {id: entry["at"] for entry in record.events["sent"] for id in entry["ids"]}
    merged = set(record.folds.values())  # These may have taken another send's tenant.
    for erasure in record.events["erased"]:
        for id, moves in list(record.moves.items()):
            moves = [move for move in moves if move["at"] < erasure["at"]]
            if not moves or id in merged or record.sendings[id] > 1:
                continue
            committed = min([acknowledged.get(id, inf), *(move["at"] for move in moves[1:])])
            if (
                committed < erasure["began"]
                and moves[-1]["tenant"] == erasure["tenant"]
                and moves[-1]["becomes"]
            ):
                yield f"{id} outlasted the erasure of its tenant at {erasure['at']:.1f}"


def key_twice(record):
    """No two jobs have one idempotency key at once."""
    holders = {}
    for move in record.events["move"]:
        if (key := record.keys.get(move["id"])) and move["was"] is None:
            if holders.setdefault(key, move["id"]) != move["id"]:
                yield f"{move['id']} was stored while {holders[key]} had its idempotency key"
        elif key and move["becomes"] is None:
            holders.pop(key, None)


def stale_arguments(record):
    """A debounced job must not run with the arguments of a send that had returned before another was made."""
    sends = [entry for entry in record.events["debounced"] if record.sendings[entry["id"]] == 1]
    returned = {entry["label"]: entry["at"] for entry in sends}
    labels = {entry["id"]: entry["details"][0] for entry in record.events["began"] if "details" in entry}
    for entry in sends:
        label = labels.get(job := record.job_of(entry["id"]))
        if entry["id"] in record.committed and returned.get(label, inf) < entry["began"]:
            yield f"{job} ran as {label}, though it stands for the later send {entry['label']}"


def batches(record):
    """A batch has the items of each of its sends once, is within its size, and is the same in every run."""
    runs = {}
    for entry in record.events["items"]:
        id, [items] = entry["id"], entry["details"]
        if runs.setdefault(id, items) != items:
            yield f"{id} got {items}, and in an earlier run {runs[id]}"
        elif len(items) > app.BATCH_SIZE or len(items) > len(set(items)):
            yield f"{id} got too many items, or one twice: {items}"
    for entry in record.events["batched"]:
        items = runs.get(job := record.job_of(entry["id"]))
        if items and entry["id"] in record.committed and not set(entry["items"]) <= set(items):
            yield f"{job} stands for the send of {entry['items']}, and got {items}"


CHECKS = (
    unanswered,
    rolled_back,
    illegal_move,
    never_ends,
    doctor,
    limits,
    before_parent,
    step_twice,
    wrong_signal,
    key_twice,
    stale_arguments,
    batches,
    not_erased,
)


def audit(record):
    """The violations, by the name of the check that found them."""
    found = {check.__name__: list(check(record)) for check in CHECKS}
    return {name: lines for name, lines in found.items() if lines}


def figures(record):
    events = record.events
    moves = Counter((move["was"], move["becomes"]) for move in events["move"])
    return {
        "faults": len(events["fault"]),
        "sends": f"{sum(len(entry['ids']) for entry in events['sent']):,}; {len(record.folds):,} folded",
        "jobs": f"{moves[None, 'queued']:,}; {moves['queued', 'consumed']:,} claims, "
        f"{moves['rejected', 'queued']:,} retried, {moves['done', None]:,} removed once done",
        "erasures": f"{len(events['erasing']):,}; {len(events['erased']):,} whole",
        "doctor": f"looked {len(events['examined']):,} times",
    }
