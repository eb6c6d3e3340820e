"""Deciding whether an async job needs a thread.

It needs one if any of the app's layers, middleware or encoder might block, since those would otherwise run on
the event loop. Code that sets `needs_thread=False` promises not to block or to use thread-locals.
"""

from collections.abc import Iterator

import dramatiq
from dramatiq.middleware import Callbacks, CurrentMessage, Pipelines, Retries
from dramatiq.results import Results

from mainline_jobs.execution.expiry import Expiry
from mainline_jobs.hooks import Hooks, owner_of
from mainline_middleware import Chain, safe_logger
from mainline_middleware.chain import applies_to

logger = safe_logger("mainline_jobs.worker")

# The hooks that run between a job's start and its outcome. A retry or a callback is enqueued there.
_AROUND_A_JOB = (
    *("before_process_message", "after_process_message", "after_skip_message"),
    *("before_ack", "after_ack", "before_nack", "after_nack", "before_enqueue", "after_enqueue"),
)
# These never block, or move what might off the loop. Exact types: a subclass may do more.
_BUILT_IN = (Callbacks, Chain, CurrentMessage, Expiry, Pipelines, Retries, dramatiq.JSONEncoder)


class ThreadNeeds:
    def __init__(self, hooks: Hooks, chain: Chain, own_results: object) -> None:
        self._hooks = hooks
        self._chain = chain
        self._own_results = own_results
        self.async_kinds = chain.async_kinds
        # The middleware whose boot hook has been seen to give a thread a context variable.
        self.context_setters: list[object] = []
        self._setup: object = None
        self._by_kind: dict[str, bool] = {}
        self._reported: set[str] = set()

    def needs_thread(self, kind: str) -> bool:
        """Whether jobs of this kind, which is one of `async_kinds`, must each hold a thread."""
        broker, encoder = self._hooks.broker, dramatiq.get_encoder()
        # An app may change any of these while a worker runs.
        if (broker.middleware, self._chain.layers, encoder) != self._setup:
            self._setup = (list(broker.middleware), list(self._chain.layers), encoder)
            self._by_kind = {}
        if (needed := self._by_kind.get(kind)) is None:
            blockers = ", ".join(dict.fromkeys(map(_name, self._blockers(kind))))
            needed = self._by_kind[kind] = bool(blockers)
            if needed and blockers not in self._reported:
                self._reported.add(blockers)
                logger.info(
                    "Async jobs such as %s each hold a thread, since this may block: %s. A layer, middleware "
                    "or encoder that never blocks, and keeps nothing in thread-locals, can say so with "
                    "needs_thread=False.",
                    kind,
                    blockers,
                )
        return needed

    def _blockers(self, kind: str) -> Iterator[object]:
        """Yield each part of the app that runs around this kind's jobs and might block."""
        actor = self._hooks.broker.actors[kind]
        kind = actor.actor_name  # The job may have a former name.
        if type(actor).__call__ is not dramatiq.Actor.__call__:
            yield actor
        elif not self._chain.wraps(actor):
            yield actor.fn
        yield from (layer for layer, needs_thread in self._chain.layers if applies_to(needs_thread, kind))
        middleware = [owner_of(hook) for name in _AROUND_A_JOB for hook in self._hooks.named(name)]
        # A context variable that a boot hook sets belongs to one thread. Jobs on the loop would share its
        # value, and might outlive that thread.
        middleware += self.context_setters
        for one in (*middleware, dramatiq.get_encoder()):
            ours = type(one) in _BUILT_IN or (type(one) is Results and one.backend is self._own_results)
            if not ours and applies_to(getattr(one, "needs_thread", True), kind):
                yield one


def _name(blocker: object) -> str:
    return str(getattr(blocker, "__qualname__", type(blocker).__qualname__))
