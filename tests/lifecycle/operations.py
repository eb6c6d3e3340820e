"""What an app and its operators do, chosen at random, through the public API alone.

The simulation and the chaos run both use these. Each tells a `witness` what it has done.
"""

import itertools
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import dramatiq

from mainline_jobs.errors import ErasureIncomplete, JobFinished, NoSuchJob, OptionError, StepError
from tests.lifecycle import app
from tests.lifecycle.programs import ACTIONS, EVENTS, SIGNALS, STEPS

OPTIONS = ("priority", "delay", "run_at", "unique_key", "concurrency_key", "tenant", "queue", "max_age")
SHAPES = ("after", "unsent_parent", "pipeline", "group", "callbacks")
MERGES = ("idempotency_key", "debounce", "batch")
FEATURES = ("cost", *OPTIONS, *SHAPES, *MERGES, *ACTIONS, *STEPS)
TENANTS = ("s", "s", "t")
SCHEDULES = ("hourly", "nightly")


def some(random, items, chance=0.5):
    """Leaving things out of a whole run makes the rest meet more often than an even mix would."""
    return [item for item in items if random.random() < chance]


class Client:
    """`jobs()` gives rows of the view `dramatiq.job`, and `now()` the database's time.

    Clients of one database share `numbers`, from which their labels and payloads come.
    """

    def __init__(self, broker, random, witness, *, queues, kinds, features, jobs, now, numbers=None):
        self._broker = broker
        self._random = random
        self._witness = witness
        self._queues, self._kinds = queues, kinds
        self._jobs, self._now = jobs, now
        self._chances = {name: random.choice([0.15, 0.4, 0.8]) for name in features}
        self._labels = map("j{}".format, numbers or itertools.count(1))
        self._payloads = numbers or itertools.count(1)
        self._sent = []
        self.unsent = []  # Messages that others come after.
        self.paused = set()

    def _uses(self, feature):
        return self._random.random() < self._chances.get(feature, 0)

    def _order(self, depth=0, without=()):
        choice = self._random.choice
        values = {
            "priority": choice([0, 1, 2]),
            "delay": choice([300, 2000, 9000]),
            "run_at": datetime.fromtimestamp(self._now() + choice([-60, 1, 5]), UTC).isoformat(),
            "unique_key": choice("xxy"),
            "concurrency_key": choice("kkl"),
            "tenant": choice(TENANTS),
            "queue": choice(self._queues),
            "max_age": choice([1000, 5000]),
        }
        options = {name: values[name] for name in OPTIONS if name not in without and self._uses(name)}
        if "delay" in options:
            options.pop("run_at", None)
        order = {"label": next(self._labels), "kind": choice(self._kinds), "options": options}
        if depth == 0 and "free" in self._queues and self._uses("race") and self._random.random() < 0.3:
            race = ["race", self._children(1), choice(SIGNALS), choice([1.0, 20.0])]
            return order | {"kind": "racer", "script": [race]}
        if order["kind"] in app.SHARING and self._uses("cost"):
            options["cost"] = choice([2, 3, 5, app.SHARED_RATE])
        actions = [name for name in (*ACTIONS, *STEPS) if self._uses(name) and name != "race"]
        self._random.shuffle(actions)
        actions = [name for name in actions if name != "call" or depth < 2][: choice([0, 1, 2, 3])]
        actions += choice([[], ["undo"]]) if set(actions) & set(STEPS) else []
        return order | {"script": [[name, *self._arguments(name, depth)] for name in actions]}

    def _arguments(self, action, depth):
        choice = self._random.choice
        timeout = choice([None, 1.0, 6.0])
        match action:
            case "snooze" | "sleep":
                return [choice([0.01, 1.0, 4.0])]
            case "wait":
                return [choice(SIGNALS), timeout]
            case "wait_any":
                return [timeout]
            case "event":
                return [choice(EVENTS), timeout]
            case "call":
                return [self._children(depth + 1), choice([False, True])]
        return []

    def _children(self, depth):
        return [self._order(depth, without=["unique_key"]) for _ in range(self._random.choice([1, 1, 2]))]

    def _message(self, without=(), **options):
        if self._sent and "after" not in without and self._uses("after"):
            options["after"] = [
                self._random.choice(self._sent[-8:]) for _ in range(self._random.randint(1, 2))
            ]
            if self._uses("unsent_parent"):
                self.unsent.append(app.message(self._broker, self._order()))
                options["after"].append(self.unsent[-1])
        if "free" in self._queues and self._uses("callbacks"):
            options[self._random.choice(["on_success", "on_failure"])] = "callback"
        return app.message(self._broker, self._order(without=without), **options)

    def _merging_message(self):
        """A send that may be merged in one of the other ways than by a unique key alone, or else any."""
        choice = self._random.choice
        if self._uses("batch"):
            options = self._order(without=["delay", "run_at", "unique_key", "max_age"])["options"]
            options = {
                name: options[name] for name in ("priority", "concurrency_key", "tenant") if name in options
            }
            items = [next(self._labels) for _ in range(self._random.randint(1, app.MOST_SENT_ITEMS))]
            # Most have no options, or few would share a batch.
            options = choice([options, {}]) | {"queue": self._queues[0]}
            return self._broker.actors["bulk"].message_with_options(args=[items], **options)
        if self._uses("debounce"):
            order = self._order(without=["delay", "run_at", "unique_key", "max_age"])
            spans = choice([[300, 3000], [2000, 2000], [2000, 5000]])
            return app.message(self._broker, order, unique_key=choice("ppq"), debounce=spans)
        if self._uses("idempotency_key"):
            message = self._message(without=["unique_key"])
            message.options["idempotency_key"] = f"{message.options.get('tenant')} {choice('mmn')}"
            if self._may_send(message):
                return message
        return self._message()

    def _may_send(self, message):
        """Invariant 15's exception: two transactions take turns at an idempotency key."""
        key = message.options.get("idempotency_key")
        return key is None or self._witness.may_write((message.actor_name, key))

    def _enqueue(self, messages):
        self._witness.intends("send", messages)
        if len(messages) == 1:
            self._broker.enqueue(messages[0])
        else:
            self._broker.enqueue_many(messages)
        self._witness.sent(messages)

    def send(self):
        if self._uses("group") and self._random.random() < 0.3:
            return self._send_group()
        messages = [self._merging_message() for _ in range(self._random.choice([1, 1, 1, 1, 2, 4]))]
        if self._uses("pipeline") and messages[0].actor_name != "bulk":
            messages[0] = dramatiq.pipeline([messages[0], self._message()], broker=self._broker).messages[0]
        self._enqueue(messages)
        self._sent += messages

    def _send_group(self):
        members = [self._message() for _ in range(2)]
        callback = self._message(without=["unique_key", "after"])
        group = dramatiq.group(members, broker=self._broker)
        group.add_completion_callback(callback)
        self._witness.intends("send group", [*members, callback])
        group.run()
        self._witness.sent(members, callback=callback)
        self._sent += members

    def send_awaited_parent(self):
        if self.unsent and self._may_send(self.unsent[0]):
            self._enqueue([self.unsent.pop(0)])

    def send_again(self):
        """It is one job while the first is unfinished, and runs again afterwards."""
        stored = {row.id for row in self._jobs()}
        plain = [
            message
            for message in self._sent
            if message.message_id in stored
            and not {"unique_key", "idempotency_key", "pipe_target"} & message.options.keys()
            and message.actor_name != "bulk"
        ]
        if plain:
            self._enqueue([self._random.choice(plain)])

    def forget(self, messages):
        """Their transaction was rolled back, so their children wait for parents that are yet to come."""
        self.unsent += [message for message in messages if message in self._sent]
        self._sent = [message for message in self._sent if message not in messages]

    def _job(self, *likely):
        """A job's id, most often of one in a `likely` state, and sometimes that of any send."""
        rows = self._jobs()
        if self._random.random() < 0.8:
            rows = [row for row in rows if row.state in likely] or rows
        elif self._sent:
            return self._random.choice(self._sent).message_id
        return self._random.choice(rows).id if rows else None

    def signal(self, id=None, name=None):
        if id := id or self._job("scheduled", "retrying", "running"):
            name, payload = name or self._random.choice(SIGNALS), next(self._payloads)
            self._witness.intends("signal", id, name, payload)
            try:
                self._broker.signal(id, name, payload)
            except (NoSuchJob, JobFinished):
                self._witness.signal_refused(id)
            else:
                self._witness.signalled(id, name, payload)

    def set_event(self, name=None):
        name, payload = name or self._random.choice(EVENTS), next(self._payloads)
        if self._witness.may_write(name):
            self._witness.intends("set event", name, payload)
            self._witness.event_set(name, payload, self._broker.set_event(name, payload))

    def set_schedule(self):
        choice = self._random.choice
        name, order = choice(SCHEDULES), self._order(without=["delay", "run_at"])
        options = {"catch_up": choice(["latest", "latest", "all", "none"]), "overlap": choice([True, False])}
        if self._witness.may_write(name):
            message = app.message(self._broker, order)
            self._witness.intends("set schedule", name, [message], options)
            self._broker.schedules.set(name, message, every=timedelta(seconds=app.TICK_PERIOD), **options)
            self._witness.schedule_set(name, message, options)

    def remove_schedule(self, name=None):
        if self._witness.may_write(name := name or self._random.choice(SCHEDULES)):
            self._witness.intends("remove schedule", name)
            self._broker.schedules.remove(name)
            self._witness.schedule_set(name, None, None)

    def pause_or_resume_schedule(self):
        name, action = self._random.choice(SCHEDULES), self._random.choice(["pause", "resume"])
        if self._witness.may_write(name):
            self._witness.intends(f"{action} schedule", name)
            with suppress(OptionError):  # There is none of that name.
                getattr(self._broker.schedules, action)(name)
                self._witness.schedule_paused(name, action == "pause")

    def _pause_target(self):
        choice = self._random.choice
        targets = [
            ("queue", choice(self._queues)),
            ("kind", choice(self._kinds)),
            ("tenant", choice(TENANTS)),
            ("limit", app.LIMIT),
        ]
        return choice(targets)

    def pause_for_a_while(self):
        # Between two of the simulation's milliseconds, so that each move is either in the pause or after it.
        (scope, name), until = self._pause_target(), self._now() + self._random.choice([0.3, 1, 4]) + 0.0009
        self._witness.intends("pause until", scope, name, until)
        self._broker.control.pause(**{scope: name}, until=datetime.fromtimestamp(until, UTC))

    def set_tenant_limit(self):
        choice = self._random.choice
        limit = choice(self._queues), choice(TENANTS), choice([None, 1, 1, 3])
        self._witness.intends("tenant limit", *limit)
        self._broker.control.set_tenant_limit(*limit)

    def pause_or_resume(self, target=None):
        scope, name = target = target or self._random.choice([self._pause_target(), *sorted(self.paused)])
        self.paused ^= {target}
        action = "pause" if target in self.paused else "resume"
        self._witness.intends(action, scope, name)
        getattr(self._broker.control, action)(**{scope: name})

    def erase(self, tenants=TENANTS, seconds=0):
        """One that is incomplete leaves its tenant paused."""
        tenant, count = self._random.choice(tenants), None
        self._witness.intends("erase", tenant)
        self.paused.add(("tenant", tenant))
        with suppress(ErasureIncomplete):
            count = self._broker.control.erase(tenant=tenant, timeout=timedelta(seconds=seconds))
            self.paused.remove(("tenant", tenant))
        self._witness.erased(tenant, count)

    def set_budget(self):
        queue, budget = self._random.choice(self._queues), self._random.choice([None, 1, 4])
        self._witness.intends("budget", queue, budget)
        if budget is None:
            self._broker.control.reset_budget(queue)
        else:
            self._broker.control.set_budget(queue, budget)

    def retry_from(self):
        """From any step in a script, which the job may not have reached."""
        states = {row.id: row.state for row in self._jobs()}
        choices = [
            (message.message_id, number, f"{action}-{number}")
            for message in self._sent[-30:]
            if message.actor_name != "bulk"
            for number, (action, *_) in enumerate(message.args[1])
            if states.get(message.message_id, "done") != "done"
            and action in ("run", "write", "sleep", "call")
        ]
        if choices:
            id, number, name = self._random.choice(choices)
            self._witness.intends("retry", id, "from", name)
            with suppress(StepError, NoSuchJob):
                self._broker.control.retry(id, from_step=name)
                self._witness.rewound(id, number)

    def change(self, action, id=None, by_filter=False):
        """Cancel, retry, discard or move one job, or all that a filter chooses."""
        likely = ("dead", "cancelled") if action == "retry" else ("blocked", "scheduled", "running", "dead")
        if not (id := id or self._job(*likely)):
            return
        ids, chosen = [id], {}
        if by_filter and (row := next((row for row in self._jobs() if row.id == id), None)):
            field = self._random.choice(["queue", "kind", "tenant" if row.tenant else "kind"])
            ids, chosen = [], {field: getattr(row, field), "state": row.state}
        to = {"to": self._random.choice(self._queues)} if action == "move" else {}
        self._witness.intends(action, *ids, chosen | to)
        count = getattr(self._broker.control, action)(*ids, **chosen, **to)
        self._witness.changed(action, ids, chosen, count, **to)
