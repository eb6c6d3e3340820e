"""Calling Dramatiq middleware's hooks.

Dramatiq logs and drops a hook's error. For the hooks that decide a job's outcome, that would lose its
retry or its next step and mark it done, so here their error makes the job dead instead.
"""

import logging
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import dramatiq
from dramatiq.middleware import Callbacks, GroupCallbacks, MiddlewareError, Pipelines, Retries
from dramatiq.results import Results

from mainline_jobs.broker.claim import Claim, settling
from mainline_jobs.broker.options import milliseconds
from mainline_jobs.broker.results import GroupCompletion

logger = logging.getLogger("mainline_jobs.broker")

_DECIDING = (Callbacks, GroupCallbacks, Pipelines, Results, Retries)

Hook = Callable[..., object]


class Hooks:
    def __init__(self, broker: dramatiq.Broker) -> None:
        self._broker = broker
        self._middleware: list[dramatiq.Middleware] = []
        self._by_name: dict[str, list[Hook]] = {}
        self._plain_by_kind: dict[str, list[Hook]] = {}

    def named(self, name: str) -> list[Hook]:
        """The hooks of this name that do anything, in the order in which they run."""
        if self._broker.middleware != self._middleware:  # Apps edit that list in place.
            self._by_name, self._plain_by_kind, self._middleware = {}, {}, list(self._broker.middleware)
        hooks = self._by_name.get(name)
        if hooks is None:
            nothing = getattr(dramatiq.Middleware, name, None)
            found = (getattr(middleware, name, None) for middleware in self._middleware)
            hooks = [hook for hook in found if hook and getattr(hook, "__func__", hook) is not nothing]
            self._by_name[name] = hooks = hooks[::-1] if name.startswith("after_") else hooks
        return hooks

    def call(self, name: str, *args: object, **kwargs: object) -> None:
        for hook in self.named(name):
            try:
                hook(self._broker, *args, **kwargs)
            except Exception as error:
                if isinstance(error, MiddlewareError) and name.startswith("before_"):
                    raise
                logger.critical("Unexpected failure in %r.", hook, exc_info=True)

    def after_process(
        self, claim: Claim, result: object = None, exception: BaseException | None = None
    ) -> None:
        claim.error = exception
        if isinstance(exception, dramatiq.Retry) and isinstance(exception.delay, timedelta):
            exception.delay = int(milliseconds("Retry's delay", max(exception.delay, timedelta(0))))
        hooks = self.named("after_process_message")
        if exception is None and result is None and not claim.options:
            hooks = self._after_plain_success(claim.actor_name, hooks)
        self._settle(claim, hooks, {"result": result, "exception": exception})

    def _after_plain_success(self, kind: str, hooks: list[Hook]) -> list[Hook]:
        """Only the chain's hook, if the rest are Dramatiq's own and the actor gives them nothing to do."""
        if (kept := self._plain_by_kind.get(kind)) is None:
            options = self._broker.actors[kind].options
            others = [hook for hook in hooks if not _idle_without_options(hook)]
            idle = len(others) == 1 and not (options.get("on_success") or options.get("store_results"))
            kept = self._plain_by_kind[kind] = others if idle else hooks
        return kept

    def after_skip(self, claim: Claim) -> None:
        self._settle(claim, self.named("after_skip_message"), {})

    def _settle(self, claim: Claim, hooks: list[Hook], kwargs: dict[str, Any]) -> None:
        token = settling.set(claim)
        for hook in hooks:
            try:
                hook(self._broker, claim, **kwargs)
            except BaseException as error:
                logger.error(
                    "While settling %s, %s failed.", claim, getattr(hook, "__qualname__", hook), exc_info=True
                )
                if isinstance(getattr(hook, "__self__", None), _DECIDING):
                    claim.fault = claim.fault or error
        settling.reset(token)

        if claim.rerun is None:
            if claim.error is not None or (claim.job is not None and claim.job.ending is not None):
                claim.fail()
            elif claim.fault is not None:
                claim.followers = ()
                claim.fail()


def _idle_without_options(hook: Hook) -> bool:
    middleware = getattr(hook, "__self__", None)
    # Exact types: a subclass may do more.
    return type(middleware) in (*_DECIDING, GroupCompletion) and not getattr(
        middleware, "store_results", False
    )
