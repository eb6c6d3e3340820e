"""One seed's run: random moves, and then an end to every fault, after which each job must end too.

- The app sends with every option, and sets signals, events and schedules. Up to three of its transactions
  stay open across moves, and then commit or roll back.
- Jobs return, fail, snooze or stay running. They run steps, sleep, wait, call, race and compensate.
- Workers claim, prefetch, hand back, report, tick, rescue and prune. A round trip may be slow to commit.
- Operators cancel, retry, discard, move, pause, resume and erase, and change budgets and tenants' limits.
- A deploy renames every kind and renames it back.
- The faults are crashes, freezes, shutdowns, a lost reply, a late request, no notifications, and a database
  clock that steps back.

At the end a job gets only what the app or an operator owes it, such as a signal or a dead parent's retry.
"""

from collections import Counter
from contextlib import nullcontext
from functools import partial

from mainline_middleware import Job
from tests.lifecycle import app, operations
from tests.lifecycle.operations import Client, some
from tests.lifecycle.programs import EVENTS
from tests.lifecycle.renames import OldWorker
from tests.lifecycle.rules.records import require
from tests.lifecycle.rules.ticks import Schedule
from tests.lifecycle.world import World

MOVES = 80
_SCHEDULES = [{"catch_up": "latest", "overlap": True}, {"catch_up": "all", "overlap": False}]


class Scenario:
    def __init__(self, site, random, monkeypatch):
        self.random = random
        self._long_moves = set()
        self.queues = random.sample(list(app.QUEUES), random.choice([1, 1, 2, 2, 3]))
        self.workers = Counter(
            {queue: random.choice([1, 2, 2, 3][: 5 - len(self.queues)]) for queue in self.queues}
        )
        kinds = [kind for kind, queue in app.KINDS.items() if queue in self.queues]
        declared = random.choice(_SCHEDULES) if "free" in self.queues and random.random() < 0.25 else None
        renamed = random.random() < 0.25
        broker = site.broker(fair=random.random() < 0.7, schedule=declared, renamed=renamed)
        self.world = site.stage.world = world = World(site, broker, random, monkeypatch)
        self.records, self.witness = world.records, world.witness
        if declared:
            world.judge.ticks.set("tick", "tick", Schedule("tick", "tick", "free", {}, **declared))
        self.client = client = Client(
            broker,
            random,
            world.witness,
            queues=self.queues,
            kinds=random.sample(kinds, random.choice([1, 2])),
            features=some(random, operations.FEATURES, random.choice([0.2, 0.35, 0.6])),
            jobs=lambda: list(self.records.rows.values()),
            now=lambda: world.clock.now,
        )
        by_app = [client.signal, client.set_event, client.set_schedule, client.send_awaited_parent]
        by_app += [client.pause_or_resume_schedule]
        optional = [
            *(partial(self.by_app, operation) for operation in by_app),
            *(
                partial(self.change, action)
                for action in ("cancel", "cancel", "retry", "retry", "discard", "move")
            ),
            *(
                client.pause_or_resume,
                client.pause_for_a_while,
                client.set_tenant_limit,
                client.set_budget,
                client.send_again,
                client.remove_schedule,
                self.retry_from,
                self.erase,
            ),
            *(self.begin, self.begin, self.slow_trip, self.slow_trip, self.look_back, self.lag),
            *(
                self.crash,
                self.crash_again_and_again,
                self.freeze,
                self.outlast_rescue,
                self.stop,
                self.lose_trip,
                self.step_clock_back,
            ),
        ]
        chosen = some(random, optional, random.choice([0.15, 0.3, 0.6]))
        self.weights = {move: random.choice([0.3, 1, 3]) for move in chosen}
        self.weights |= {
            partial(self.by_app, client.send): random.choice([2, 4]),
            self.end_transaction: random.choice([0.3, 2]),
            self.trip: 4,
            self.advance: 4,
            self.work: random.choice([1, 4]),
            self.wait: random.choice([1, 3]),
            self.mend: 2,
        }
        if renamed:
            self.weights[OldWorker(world).come_or_go] = random.choice([1, 3])

    def run(self):
        self.world.broker.publish(self.world.site.own, booting=True)
        for queue in self._lacking_workers():
            self.world.start_group(queue)
        for move in self.random.choices(list(self.weights), list(self.weights.values()), k=MOVES):
            move()
            self.world.review()
        self.finish()

    def _group(self, condition=lambda group: group.is_up):
        groups = list(filter(condition, self.world.groups))
        return self.random.choice(groups) if groups else None

    # The app and its operators.

    def begin(self):
        if len(self.witness.transactions) < 3:
            with self.witness.within(self.witness.begin()):
                self.client.send()

    def by_app(self, operation):
        transaction = self.random.choice([None, *self.witness.transactions])
        with self.witness.within(transaction) if transaction else nullcontext():
            operation()

    def end_transaction(self):
        if self.witness.transactions:
            transaction, commit = self.random.choice(self.witness.transactions), self.random.random() < 0.8
            self.witness.end(transaction, commit)
            if not commit:
                self.client.forget(transaction.messages)

    def change(self, action, id=None):
        # A filter passes over jobs that are newer than itself, as some seem after the clock steps back.
        steady = not self.records.contended and self.records.latest == self.world.clock.now
        with self.world.site.watch.impatiently():
            self.client.change(action, id, by_filter=not id and steady and self.random.random() < 0.2)

    def retry_from(self):
        with self.world.site.watch.impatiently():
            self.client.retry_from()

    def erase(self):
        """Not while rows are locked, since it would pass over some, and the rules could not tell which."""
        if not (self.records.contended or self.witness.locked):
            self.client.erase()

    # The workers.

    def trip(self):
        if group := self._group(lambda group: group.trip_is_due) or self._group():
            self.world.trip(group)

    def look_back(self):
        if group := self._group():
            group.dispatcher.start_over()
            group.dispatcher.wake()
            group.looked_back = True
            self.world.trip(group)

    def advance(self):
        """One job starts, or goes on until it next pauses."""
        group = self._group(lambda group: group.is_up and group.dispatcher.owned)
        if group and (run := group.take_claim() or (group.runs and self.random.choice(group.runs))):
            self.world.advance(run)

    def work(self):
        """A few rounds in quick succession, which is when a group claims ahead."""
        if group := self._group():
            for _ in range(self.random.randint(1, 4)):
                self._run_all(group)
                if group.is_up:
                    self.world.trip(group)

    def _run_all(self, group):
        ran = False
        while group.is_up and (run := group.runs[0] if group.runs else group.take_claim()):
            self.world.advance(run)
            ran = True
        return ran

    def slow_trip(self):
        def meanwhile():
            moves = [
                self.trip,
                self.trip,
                self.advance,
                self.end_transaction,
                self.client.send,
                self.client.signal,
            ]
            moves += [partial(self.change, action) for action in ("cancel", "retry", "discard", "move")]
            for move in self.random.choices(moves, k=self.random.randint(1, 4)):
                move()
                self.world.review()

        if group := self._group(lambda group: group.trip_is_due) or self._group():
            self.world.meanwhile = meanwhile
            self.world.trip(group)
            self.world.meanwhile = None

    def wait(self):
        self._pass(self.random.choice([0.04, 0.3, 1, 1, 3, 6]))

    def lag(self):
        """Time passes, and no dispatcher gets its turn."""
        self._pass(self.random.choice([0.04, 1, 3]), dispatching=False)

    def _pass(self, seconds, dispatching=True):
        world = self.world
        world.say(f"{seconds} s pass")
        while seconds > 0:
            world.review(min(seconds, 1))
            seconds -= 1
            world.keep(*world.groups)
            if dispatching:
                self._make_due_trips()
                world.judge.check_progress(self.witness.locked)
            else:
                world.judge.forgive_delays()

    def _make_due_trips(self):
        # A group may go on looking while another transaction has its jobs locked.
        for _ in range(3):
            for group in self.world.groups:
                if group.trip_is_due:
                    self.world.trip(group)

    # Faults.

    def crash(self):
        if group := self._group(lambda group: not (group.crashed or group.left)):
            self.world.crash(group)

    def crash_again_and_again(self):
        """Chance alone seldom gets a job to three crashes."""
        running = self.records.live("running")
        if self._may("crash_again_and_again"):
            for _ in range(self.random.choice([2, 3, 4])):
                if (owner := running[0].owner) and not owner[0].crashed:
                    self.world.crash(owner[0])
                    self.world.start_group(owner[0].queue)
                    self._pass(7)

    def freeze(self):
        if group := self._busy_group():
            self.world.say(group, "freezes")
            group.down_since = self.world.clock.elapsed
        return group

    def outlast_rescue(self):
        """Chance alone seldom brings a late outcome for a job that is running again."""
        if self._may("outlast_rescue") and (group := self.freeze()):
            self.world.start_group(group.queue)
            self._pass(13)
            self._thaw(group)
            self._run_all(group)
            self.world.trip(group)

    def stop(self):
        if group := self._busy_group():
            self.world.say(group, "is told to stop")
            if run := group.take_claim():
                if self.random.random() < 0.7:  # The grace is over.
                    run.claim.interrupt(Job.shut_down)
                self.world.advance(run)
            group.dispatcher.stopping = True
            self.world.trip(group)

    def _busy_group(self):
        """A fault that befalls an idle group shows little."""
        self.trip()
        return self._group(lambda group: group.is_up and group.dispatcher.owned) or self._group()

    def _may(self, long_move):
        """Each only once in a run, and only while a job is running."""
        if may := long_move not in self._long_moves and bool(self.records.live("running")):
            self._long_moves.add(long_move)
        return may

    def _thaw(self, group):
        self.world.say(group, "thaws")
        group.thaw()
        self.world.keep(group)

    def lose_trip(self):
        if self.world.late_trips:
            self.world.deliver_late_trip()
        elif group := self._group(lambda group: group.is_working):
            self.world.loss = self.random.choice(["request", "reply"])
            self.world.trip(group)

    def step_clock_back(self):
        self.world.say("the database's clock steps back")
        # Or whether a pause that had just ended came back would depend on when workers last tidied up.
        self.world.site.own.query("SELECT dramatiq.forget_ended_pauses()")
        self.records.step_clock_back(2)

    def mend(self):
        world = self.world
        if group := self._group(lambda group: group.down_since and not group.crashed):
            self._thaw(group)
        elif short := self._lacking_workers():
            world.start_group(short[0])

    def _lacking_workers(self):
        working = Counter(group.queue for group in self.world.groups if group.is_working)
        return list((self.workers - working).elements())

    # The end.

    def finish(self):
        world, client = self.world, self.client
        world.say("the faults stop")
        while self.witness.transactions:
            self.end_transaction()
            world.review()
        while self._lacking_workers() or any(
            group.down_since and not group.crashed for group in world.groups
        ):
            self.mend()
        for target in sorted(client.paused):
            client.pause_or_resume(target)
        for name in operations.SCHEDULES:
            client.remove_schedule(name)
        world.review()
        while client.unsent:
            client.send_awaited_parent()
            world.review()

        deadline, freed = world.clock.elapsed + 300, set()
        while jobs := [
            job for job in self.records.live("unseen", "waiting", "running") if job.kind != "tick"
        ]:
            require(world.clock.elapsed < deadline, jobs[0], f"never ends, and is {jobs[0].phase}")
            self._make_due_trips()
            if not sum(self._run_all(group) for group in world.groups):
                self._pass(1)
                for job in jobs:
                    self._give_what_it_awaits(job, freed)
        world.judge.check_the_end()

    def _give_what_it_awaits(self, job, retried):
        """What only the app or an operator can do. A job that waits for neither gets no help."""
        if job.phase != "waiting" or not job.stored:
            return
        wait = job.wait
        if wait and wait.signals and not any(s.name in wait.signals and not s.taken_by for s in job.signals):
            self.client.signal(job.id, wait.signals[0])
            self.world.review()
        elif wait and wait.event in EVENTS:
            self.client.set_event(wait.event)
            self.world.review()
        for id in [id for id in job.parents if id not in job.excused and not self.records.is_done(id)]:
            parent = self.records.resolve(id)
            if parent and parent.stored and parent.phase in ("dead", "cancelled") and parent not in retried:
                retried.add(parent)
                self.change("retry", parent.id)
            elif not (parent and parent.stored) or parent.phase in ("dead", "cancelled"):
                self.change("discard", id)
            else:
                continue
            self.world.review()
