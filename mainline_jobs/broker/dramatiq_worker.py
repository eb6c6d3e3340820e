"""Running our groups under Dramatiq's own `dramatiq` command, whose queues share one pool of threads."""

from collections.abc import Callable, Iterable
from queue import Empty
from weakref import WeakSet

import dramatiq

from mainline_jobs.errors import ConfigurationError
from mainline_jobs.execution.claim import Claim
from mainline_jobs.execution.executor import Executor, outcome_of
from mainline_jobs.worker.app import App
from mainline_jobs.worker.group import Group
from mainline_jobs.worker.process.connection_check import check_connections
from mainline_jobs.worker.readiness import require_first_answers
from mainline_jobs.worker.services import Services


class DramatiqWorker:
    """Starts and stops the groups that run on the threads of a `dramatiq.Worker`."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._groups: WeakSet[Group] = WeakSet()
        self._services: Services | None = None  # The connections and upkeep that the groups share.
        self._remove_health_check: Callable[[], None] = lambda: None

    def boot(self, worker: dramatiq.Worker, declared_queues: set[str]) -> None:
        self._check_threads(worker)
        self._app.boot()
        check_connections(self._app.database)
        self._services = Services(self._app)
        self._remove_health_check()
        queues = declared_queues & set(worker.consumer_whitelist or declared_queues)
        self._remove_health_check = require_first_answers(queues, lambda: list(self._groups))

    def consume(self, queue: str, timeout: float) -> "Consumer":
        group = Group(self._app, self._services or Services(self._app), queue, own_threads=False)
        self._groups.add(group)
        group.start()
        return Consumer(group, self._app.executor, timeout)

    def shut_down(self, worker: dramatiq.Worker) -> None:
        self._remove_health_check()
        for group in list(self._groups):
            if group.queue in worker.consumers:
                group.drain()

    def _check_threads(self, worker: dramatiq.Worker) -> None:
        names = worker.consumer_whitelist or self._app.registry.queues
        needed = sum(self._app.registry.declared(name).budget for name in names)
        if worker.worker_threads < needed:
            raise ConfigurationError(
                f"this worker shares {worker.worker_threads} threads among queues whose budgets come to "
                f"{needed}, so one could starve another. Pass --threads {needed}, "
                "or run `mainline-jobs worker`."
            )


class Consumer(dramatiq.Consumer):
    """Hands one group's claimed jobs to Dramatiq's worker, and takes their outcomes back."""

    def __init__(self, group: Group, executor: Executor, timeout: float) -> None:
        self._group = group
        self._executor = executor
        self._timeout = timeout

    def __next__(self) -> Claim | None:
        try:
            claim = self._group.ready.get(timeout=self._timeout)
        except Empty:
            return None
        if claim is not None and (undecodable := self._executor.open(claim)):
            claim.settle(undecodable)
            return None
        return claim

    def ack(self, message: dramatiq.MessageProxy) -> None:
        # The outcome goes to the claim's own group, and not to this consumer's, because Dramatiq's worker
        # replaces a paused consumer and then acks with the new one.
        assert isinstance(message, Claim)
        message.settle(outcome_of(message))

    def nack(self, message: dramatiq.MessageProxy) -> None:
        message.fail()
        self.ack(message)

    def requeue(self, messages: Iterable[dramatiq.MessageProxy]) -> None:
        for claim in messages:
            assert isinstance(claim, Claim)
            claim.hand_back()

    def close(self) -> None:
        self._group.drain()
        self._group.flush(timeout=5)
