"""What the groups of one process share: the pool of connections, the listener, the poll and the upkeep.

These run while the process has any group. An idle group has no thread or connection of its own, and only adds
a row to the shared statements. The duties are in four sets:

- Polling asks which queues have work, and sends the heartbeat when the listener is late.
- Ticking sends schedules' jobs, when a heartbeat has found that some are about to be due.
- Repairing rescues dead workers' jobs, and repairs the catalog when a heartbeat has found a change.
- Housekeeping prunes, summarises, tidies and counts jobs for the gauges, every few seconds.
"""

import threading

from mainline_jobs.store.workers import Depth, HeartbeatReply, Trouble
from mainline_jobs.worker.app import App
from mainline_jobs.worker.connection_pool import ConnectionPool
from mainline_jobs.worker.membership import Member
from mainline_jobs.worker.upkeep.duties import DepthReader, Pruner, Reconciler, Renamer, Rescuer, Tidier
from mainline_jobs.worker.upkeep.duty_runner import Duty, DutyRunner
from mainline_jobs.worker.upkeep.heartbeat import Heartbeat
from mainline_jobs.worker.upkeep.listener import Listener
from mainline_jobs.worker.upkeep.poller import Poller
from mainline_jobs.worker.upkeep.scheduler import Scheduler
from mainline_jobs.worker.upkeep.summariser import Summariser


class Services:
    def __init__(self, app: App, pool: ConnectionPool | None = None) -> None:
        self._app = app
        self._changing = threading.Lock()
        self._members: dict[str, Member] = {}
        self._schedulers: dict[str, Duty] = {}
        self._upkeep_has_begun = False
        self.pool = pool = pool or ConnectionPool(app.database)
        self.heartbeat = Heartbeat(
            app.timings,
            self.members,
            sessions=self._sessions,
            troubles=self._troubles,
            on_reply=self._on_heartbeat_reply,
        )
        self._poll = Poller(app.timings, self.members).run
        self.listener = Listener(
            app,
            self.members,
            self.heartbeat,
            pool.connected,
            poll_now=lambda: self._polling.schedule(self._poll),
        )
        self._reconcile = Reconciler(then=lambda: self._repairing.schedule(self._rename)).run
        self._rename = Renamer().run
        self._depths = DepthReader(self._queues)

        # Each runner can have a connection to itself, so a duty delays only those of the same runner.
        self._polling = DutyRunner(pool, "This worker cannot claim, since its poll failed")
        self._ticking = DutyRunner(pool, "Sending ticks failed, and is tried again")
        self._repairing = DutyRunner(pool, "A rescue or a repair of the catalog failed, and is tried again")
        self._housekeeping = DutyRunner(pool, "Pruning, tidying or counting failed, and is tried again")
        self._regular: dict[Duty, DutyRunner] = {
            self._poll: self._polling,
            self.heartbeat.run_if_late: self._polling,
            self._reconcile: self._repairing,
            self._rename: self._repairing,
            Rescuer(self.heartbeat.contact, app.timings).run: self._repairing,
            self._depths.run: self._housekeeping,
            Pruner(self._queues, app.timings).run: self._housekeeping,
            Summariser(self.heartbeat.contact, app.timings).run: self._housekeeping,
            Tidier().run: self._housekeeping,
        }

    def members(self) -> list[Member]:
        return list(self._members.values())

    def add(self, member: Member) -> None:
        me, contact = member.membership, self.heartbeat.contact
        scheduler = Scheduler(
            me.id,
            self._app.tick_job,
            lambda connection: max(contact.connected_since(connection), me.created_at),
        )
        with self._changing:
            self._members[me.id], self._schedulers[me.id] = member, scheduler.run
            self._ticking.add(scheduler.run)
            if len(self._members) == 1:
                self.pool.open()
                self._begin(self._polling)
                self.listener.start()

    def note_entry(self) -> None:
        """Start the upkeep once the first group has entered, since only a registered worker may do it."""
        with self._changing:
            if not self._upkeep_has_begun:
                self._upkeep_has_begun = True
                self._begin(self._repairing)
                self._begin(self._housekeeping)

    def remove(self, member: Member) -> None:
        with self._changing:
            del self._members[member.membership.id]
            self._ticking.remove(self._schedulers.pop(member.membership.id))
            if not self._members:
                self._upkeep_has_begun = False
                self.pool.close()

    def depth(self, queue: str) -> Depth:
        latest = {} if self._housekeeping.cut_off else self._depths.latest
        return latest.get(queue) or Depth({}, None)

    @property
    def deadline(self) -> float:
        """The time by which each shared thread will have finished its step, unless it is frozen."""
        return min(
            self.listener.deadline,
            self._polling.deadline,
            self._ticking.deadline,
            self._repairing.deadline,
            self._housekeeping.deadline,
        )

    def _begin(self, runner: DutyRunner) -> None:
        for duty in (duty for duty, its_runner in self._regular.items() if its_runner is runner):
            runner.add(duty)
            runner.schedule(duty)

    def _on_heartbeat_reply(self, reply: HeartbeatReply) -> None:
        """Schedule the duties that a heartbeat's reply calls for."""
        if reply["catalog_changed"]:
            self._repairing.schedule(self._reconcile)
        for group, tick in reply["next_ticks"].items():
            if scheduler := self._schedulers.get(group):
                self._ticking.schedule(scheduler, within=tick - reply["now"])

    def _queues(self) -> list[str]:
        return list({member.queue: None for member in self.members()})

    def _sessions(self) -> list[int]:
        return [*filter(None, [self.listener.session]), *self.pool.sessions()]

    def _troubles(self) -> list[Trouble]:
        troubles, of_pool, of_listener = [], self.pool.error, self.listener.error
        for member in self.members():
            if error := member.membership.stall or member.error or of_pool:
                troubles.append(Trouble(member.queue, member.membership.id, False, error))
            elif of_listener:
                troubles.append(Trouble(member.queue, member.membership.id, True, of_listener))
        return troubles
