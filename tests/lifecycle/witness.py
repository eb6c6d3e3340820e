"""Passes on to the rules what the app and its operators have done, once it has committed."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime

import dramatiq

from tests.lifecycle.rules.records import FINISHED, NUMBERS, Signal, Violation, label_of, require
from tests.lifecycle.rules.ticks import Schedule


@dataclass
class Transaction:
    name: str
    connection: object
    causes: list = field(default_factory=list)
    messages: list = field(default_factory=list)
    names: set = field(default_factory=set)  # Of the events and schedules that it has written.


class Witness:
    def __init__(self, world):
        self._world = world
        self._judge, self._records = world.judge, world.records
        self.transactions = []
        self._begun = 0
        self._current = None

    def begin(self):
        world = self._world
        self._begun += 1
        transaction = Transaction(f"T{self._begun}", world.site.connections.begin(world.clock.now))
        self.transactions.append(transaction)

        def give_way():
            # Invariant 15, and the same for workers and operators.
            world.breaches.append(
                Violation(f"a statement waited for the sender's transaction {transaction.name}")
            )
            transaction.connection.rollback()

        world.site.watch.holders[transaction.connection.info.backend_pid] = give_way
        return transaction

    @contextmanager
    def within(self, transaction):
        self._current = transaction
        try:
            with self._world.broker.using(transaction.connection):
                yield
        finally:
            self._current = None

    def end(self, transaction, commit):
        self._world.say(transaction.name, "commits" if commit else "rolls back")
        self.transactions.remove(transaction)
        self._world.site.watch.holders.pop(transaction.connection.info.backend_pid, None)
        if commit:
            transaction.connection.commit()
            for cause in transaction.causes:
                self._judge.expect(*cause)
        self._world.site.connections.give_back(transaction.connection)

    def close(self):
        for transaction in self.transactions:
            self._world.site.connections.give_back(transaction.connection)

    @property
    def locked(self):
        return {name for transaction in self.transactions for name in transaction.names}

    def _on_commit(self, *cause):
        if self._current:
            self._current.causes.append(cause)
        else:
            self._judge.expect(*cause)

    # What `operations.Client` calls.

    def intends(self, action, *details):
        where = [f"in {self._current.name}:"] if self._current else []
        for one in details[0] if action.startswith("send") else [details]:
            self._world.say(*where, action, self._describe(one))
        ends = self._records.pause_ends
        if action == "resume":
            ends.pop(details, None)
        elif action in ("pause", "pause until"):
            ends[details[:2]] = max(ends.get(details[:2], 0), details[2] if details[2:] else float("inf"))
        elif action == "tenant limit":
            self._records.own_limits[details[:2]] = details[2]

    def _describe(self, detail):
        if isinstance(detail, list | tuple):
            return " ".join(map(self._describe, detail))
        if isinstance(detail, dramatiq.Message):
            options, now = dict(detail.options), self._world.clock.now
            if "run_at" in options:
                options["run_at"] = f"in {datetime.fromisoformat(options['run_at']).timestamp() - now:.0f} s"
            if "after" in options:
                options["after"] = [parent.args[0] for parent in options["after"]]
            if "pipe_target" in options:
                options["pipe_target"] = self._describe(dramatiq.Message(**options["pipe_target"]))
            label, script = (*detail.args, None)[:2]
            return f"{label} {detail.actor_name} {options or ''} {script or ''}".strip().replace("'", "")
        return str(self._world.label(detail) if isinstance(detail, str) else detail)

    def may_write(self, name):
        """Two transactions that write one event or schedule take turns, as with any row."""
        if any(name in other.names for other in self.transactions if other is not self._current):
            return False
        if self._current:
            self._current.names.add(name)
        return True

    def sent(self, messages, callback=None):
        now = self._world.clock.now
        for message in messages:
            self._on_commit(self._judge.sent, message.asdict() | {"number": next(NUMBERS)}, now)
        if callback:
            members = [message.message_id for message in messages]
            self._on_commit(self._judge.sent, callback.asdict(), now, "send", members)
        if self._current:
            self._current.messages += messages

    def signalled(self, id, name, payload):
        signal, target = Signal(name, payload, self._world.clock.now), self._records.resolve(id)

        def arrive():
            if job := self._records.resolve(target.id if target else id):
                job.signals.append(signal)

        self._on_commit(arrive)

    def signal_refused(self, id):
        def check():
            job = self._records.resolve(id)
            gone = job is None or not job.stored or job.phase in FINISHED
            require(gone and not (job and job.stored and job.phase == "dead"), job, "was refused a signal")

        self._judge.expect(check)

    def event_set(self, name, payload, is_new):
        now, earlier = self._world.clock.now, self._records.events.setdefault(name, [])
        # An event that was old enough to prune before the clock stepped back stays gone.
        kept = [at for _, at in earlier if at > self._records.latest - self._judge.keep + 1]
        require(not (is_new and kept), name, "was set twice")
        require(is_new or earlier or self._current, name, "was new, and was not set")
        if is_new:
            self._on_commit(earlier.append, (payload, now))

    def schedule_set(self, name, message, options):
        schedule = label = None
        if message:
            queue, label = message.options.get("queue", message.queue_name), label_of(message.asdict())
            schedule = Schedule(name, message.actor_name, queue, message.options, **options)
        self._on_commit(self._judge.ticks.set, name, label, schedule)

    def erased(self, tenant, count):
        records = self._records
        records.pause_ends["tenant", tenant] = float("inf") if count is None else 0
        records.own_limits = {key: most for key, most in records.own_limits.items() if key[1] != tenant}
        self._judge.expect(self._judge.erased, tenant, count)

    def schedule_paused(self, name, paused):
        self._on_commit(self._judge.ticks.set_paused, name, paused)

    def rewound(self, id, number):
        self._judge.expect(self._judge.rewound, id, number)

    def changed(self, action, ids, chosen, count, to=None):
        self._judge.expect(self._judge.changed, action, ids, chosen, count, to)
