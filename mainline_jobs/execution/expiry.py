"""Dramatiq's `max_age` option, measured by the database's clock so that workers' clocks do not matter."""

from time import perf_counter
from typing import Any

from dramatiq.middleware import AgeLimit, SkipMessage

from mainline_jobs.execution.claim import Claim
from mainline_jobs.store.claims import was_sent_within
from mainline_middleware.fibers import off_loop


class Expired(SkipMessage):
    """The job was older than its `max_age` when its turn came."""


class Expiry(AgeLimit):
    def before_process_message(self, broker: Any, message: Any) -> None:
        options = broker.actors[message.actor_name].options
        max_age = message.options.get("max_age") or options.get("max_age", self.max_age)
        if not max_age or not isinstance(message, Claim) or message.row.forced:
            return
        age = perf_counter() - message.clock - message.message_timestamp / 1000
        if age * 1000 >= max_age and not _renewed(broker, message, max_age):
            message.fail()
            raise Expired(
                f"It expired without running: it was made {age:.1f} s before its turn came, and its "
                f"max_age is {max_age / 1000:g} s. Retrying it runs it all the same."
            )


def _renewed(broker: Any, claim: Claim, max_age: float) -> bool:
    """Whether a send that was merged into this job is within `max_age`, which keeps the job from expiring."""
    merges = claim.options.get("unique_key") is not None
    return merges and off_loop(was_sent_within, broker.database, claim.row.id, max_age / 1000)
