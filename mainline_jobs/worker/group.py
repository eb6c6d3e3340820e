"""One queue's threads, which serve nothing else."""

import logging
import threading
from time import perf_counter

import dramatiq
from dramatiq.middleware import SkipMessage, TimeLimitExceeded

from mainline_jobs.broker import Broker
from mainline_jobs.broker.claim import Claim
from mainline_jobs.broker.consumer import Consumer
from mainline_jobs.model import Outcome

logger = logging.getLogger("mainline_jobs.worker")


class Group:
    def __init__(self, broker: Broker, queue: str) -> None:
        self.broker = broker
        self.consumer = Consumer(broker, queue, add_threads=self._add_threads)
        self.threads: list[threading.Thread] = []

    def _add_threads(self, count: int) -> int:
        for added in range(count):
            name = f"{self.consumer.queue}-{len(self.threads) + 1}"
            thread = threading.Thread(target=self._work, name=name, daemon=True)
            try:
                thread.start()
            except RuntimeError as error:
                logger.error("%s has only %d threads: %s", self.consumer.queue, len(self.threads), error)
                return added
            self.threads.append(thread)
        return count

    def end_threads(self) -> None:
        for _ in self.threads:
            self.consumer.ready.put(None)

    def _work(self) -> None:
        broker, consumer = self.broker, self.consumer
        broker.emit_after("worker_thread_boot", threading.current_thread())
        while (claim := consumer.ready.get()) is not None:
            claim.started = perf_counter()
            if consumer.open(claim):
                process(broker, claim)
            del claim  # It may be large, and the next may be long in coming.
        broker.emit_before("worker_thread_shutdown", threading.current_thread())


def process(broker: Broker, claim: Claim) -> None:
    """Run one job between Dramatiq's hooks, in the order that its own worker calls them."""
    hooks = broker.hooks
    try:
        hooks.call("before_process_message", claim)
        result = None
        if not claim.failed:
            actor = broker.actors[claim.actor_name]
            # Actor.__call__ only adds debug lines that hold the arguments.
            call = actor.fn if type(actor) is dramatiq.Actor else actor
            result = call(*claim.args, **claim.kwargs)
    except SkipMessage as skip:
        if claim.failed:
            claim.stuff_exception(skip)
        hooks.after_skip(claim)
    except BaseException as error:
        claim.stuff_exception(error)
        hooks.after_process(claim, exception=error)
    else:
        hooks.after_process(claim, result)

    before, after = ("before_nack", "after_nack") if claim.failed else ("before_ack", "after_ack")
    try:
        hooks.call(before, claim)
    except BaseException:
        logger.critical("Unexpected failure in %s.", before, exc_info=True)
    claim.consumer.ack(claim)
    try:
        hooks.call(after, claim)
    except BaseException:
        logger.critical("Unexpected failure in %s.", after, exc_info=True)
    if claim._exception is not None:
        claim.clear_exception()


def timed_out(broker: Broker, stuck: Claim) -> Outcome:
    """The outcome of a stuck job, had its time limit been able to interrupt it."""
    claim = Claim(stuck.consumer, stuck.row, stuck.number, stuck.clock)
    claim.open()
    claim.started = stuck.started
    try:
        raise TimeLimitExceeded("It ran past its time limit and could not be interrupted.")
    except TimeLimitExceeded as error:
        claim.stuff_exception(error)
        broker.hooks.after_process(claim, exception=error)
    outcome = claim.outcome()
    assert isinstance(outcome, Outcome)
    return outcome
