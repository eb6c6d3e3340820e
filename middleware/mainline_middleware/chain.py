"""The Dramatiq middleware that runs each job inside nested layers.

Dramatiq may skip either hook of a before and after pair, so the chain's hooks only note which job is next.
Work that must always be undone, such as raising the gauge of active jobs, is done in a wrapper around the
actor's function.
"""

import functools
import inspect
import logging
import time
from collections.abc import Callable, Container
from contextvars import Context, copy_context
from types import MethodType
from typing import Any

import dramatiq
from dramatiq import Actor, Broker, MessageProxy
from dramatiq.middleware import ShutdownNotifications, TimeLimit

from .awaited import app_packages
from .contexts import DECIMAL, inherit, separate_decimal
from .coroutines import AsyncFunction, Task, coroutine_function, in_event_loop
from .interrupts import watchdog
from .job import AsyncLayer, Job, Layer, Proceed, current
from .layers.controlled import controlled
from .layers.endings import apply_ending, endings
from .layers.log import log
from .layers.metrics import metrics
from .layers.recovery import recovery
from .layers.trace import trace, trace_send
from .logs import SafeLogger
from .patches import patch_for_jobs
from .telemetry.export import exporter
from .telemetry.server import serve_metrics
from .telemetry.tracing import configured_tracing, flush_traces

_TIME_LIMIT = 600_000
# Dramatiq deletes `eta` when a delayed message comes due. We copy it to this option, so that the delay is not
# measured as waiting time.
_DUE = "due_timestamp"

# True for all kinds, False for none, or a collection of names.
Kinds = bool | Container[str]


class Chain(dramatiq.Middleware):
    """The Dramatiq middleware that gives every job its metrics, log line, span and time limit.

    `mainline_jobs.Broker` installs one as `broker.chain`. It also works on any other Dramatiq broker. Calling
    an actor directly, as `my_actor(1)`, passes through no layer. A job passes through these, outermost first:

    | Layer | What it does |
    |---|---|
    | Trace | Opens a span under the sender's, if tracing is on |
    | Recovery | Turns `SystemExit` or another `BaseException` into a `Panic` |
    | Metrics | Records the attempt, however it ends |
    | Log | Writes one line to the logger `mainline_middleware.jobs` |
    | Your layers | See `add_layer` |
    | Controlled | Applies cancellation, the time limit and shutdown |

    The log line is at `ERROR` for a failure, with the traceback and up to 300 characters of the error's text.
    It is at `INFO` for an error listed in `throws`, and for a job that was cancelled, skipped or handed back.
    It is at `DEBUG` for a job that is done, snoozed, or raised `Retry` or `RateLimitExceeded`, and for those
    handed back after a stopping worker's first hundred.

    The chain reads two options, from the message or else the actor. `time_limit` is in milliseconds. With
    `notify_shutdown=True`, a job is interrupted as soon as its worker starts to stop.

    An interrupt waits up to half a second for the job to leave library code, unless the job has a program
    running. A library is the standard library, or an installed package that declares no actor. An interrupted
    async job keeps its place in the budget until its coroutine has ended.

    Tracing is on if `OTEL_EXPORTER_OTLP_ENDPOINT` or `OTEL_EXPORTER_OTLP_TRACES_ENDPOINT` is set, or with
    `OTEL_TRACES_EXPORTER=console`. Each message then carries its sender's span in the option `trace_context`.

    Args:
        prefix: The start of every metric's name: lower-case words joined by `_` or `.`.
        time_limit: The default time limit in milliseconds, ten minutes unless given. It may be
            `float("inf")`.

    Raises:
        ValueError: `time_limit` is not a positive number.
        TelemetryError: `prefix` or the `OTEL_*` variables cannot be used.
    """

    def __init__(self, *, prefix: str = "river", time_limit: float = _TIME_LIMIT) -> None:
        if not isinstance(time_limit, int | float) or not time_limit > 0:
            raise ValueError(f"time_limit must be a positive number of milliseconds, not {time_limit!r}.")
        self.time_limit = time_limit
        self._notify_shutdown = False
        self._patched = False
        self._actors: dict[str, Actor[Any, Any]] = {}
        self._wrappers: dict[str, Callable[..., object]] = {}
        self.async_kinds: set[str] = set()
        self.layers: list[tuple[Layer, Kinds]] = []  # Each with the kinds for which it needs a thread.
        self._async_layers: list[AsyncLayer] = []
        self._boot_context = Context()
        # Telemetry is set up here and not in a boot hook, whose errors Dramatiq would log and drop.
        self._series = exporter().job_series(prefix)
        self._tracing = configured_tracing()
        if self._tracing is not None:
            # The hook is set on the instance, so that without tracing there is no hook for a send to call.
            vars(self)["before_enqueue"] = MethodType(trace_send, self._tracing)
        self._run = self._nest()

    @property
    def actor_options(self) -> set[str]:
        """The actor options that the chain reads."""
        return {"time_limit", "notify_shutdown"}

    def add_layer(self, layer: Layer, *, needs_thread: Kinds = True) -> None:
        """Run every job through `layer(job, proceed)`, inside the layers that were added before it.

        What the layer returns or raises is how the job ends. It runs in the job's thread and outside the time
        limit, and it is never interrupted.

        Args:
            layer: A function that calls `proceed(job)` and returns the result.
            needs_thread: Whether an async job must hold a thread for this layer. Pass False if the layer
                neither blocks nor uses thread-locals, or a collection of the kinds for which it does.

        Raises:
            TypeError: `layer` is not callable, or is an `async def`.
        """
        if not callable(layer):
            raise TypeError(f"A layer is called as layer(job, proceed), and {layer!r} is not callable.")
        if inspect.iscoroutinefunction(layer):
            raise TypeError(f"{layer!r} is an `async def`. Add it with add_async_layer.")
        self.layers.append((layer, needs_thread))
        self._run = self._nest()

    def add_async_layer(self, layer: AsyncLayer) -> None:
        """Run every async job through `await layer(job, proceed)`, in the job's task and time limit.

        Args:
            layer: An `async def` that returns `await proceed(job)`. Blocking actors do not pass through it.

        Raises:
            TypeError: `layer` is not callable.
        """
        if not callable(layer):
            raise TypeError(f"A layer is called as layer(job, proceed), and {layer!r} is not callable.")
        self._async_layers.append(layer)

    def _in_async_layers(self, fn: AsyncFunction, job: Job, args: Any, kwargs: Any) -> object:
        run: Proceed = lambda job: fn(*args, **kwargs)  # noqa: E731
        for layer in reversed(self._async_layers):
            run = _bind(layer, run)
        return run(job)

    def _nest(self) -> Proceed:
        run: Proceed = controlled
        for layer, _ in reversed(self.layers):
            run = _bind(layer, run)
        run = recovery(metrics(log(endings(run), self._actors), self._series))
        return run if self._tracing is None else trace(run, self._tracing)

    def after_declare_actor(self, broker: Broker, actor: Actor[Any, Any] | str) -> None:
        if isinstance(actor, str):  # Dramatiq 1 passes the names of actors declared before this was added.
            actor = broker.get_actor(actor)
        assert not isinstance(actor, str)
        self._actors[actor.actor_name] = actor
        if not self.wraps(actor):
            actor.fn = self._wrappers[actor.actor_name] = self._wrap(actor)

    def wraps(self, actor: Actor[Any, Any]) -> bool:
        """Whether the chain is the outermost thing around the actor's function."""
        return actor.fn is self._wrappers.get(actor.actor_name)

    def _wrap(self, actor: Actor[Any, Any]) -> Callable[..., object]:
        kind = actor.actor_name
        async_fn = coroutine_function(actor.fn)
        fn = async_fn or actor.fn
        is_async = async_fn is not None
        app_packages.add(str(getattr(fn, "__module__", None)).partition(".")[0])
        (self.async_kinds.add if is_async else self.async_kinds.discard)(kind)
        innermost = functools.partial(self._in_async_layers, async_fn) if async_fn else fn
        plain = functools.partial(_call_directly, actor, async_fn) if async_fn else actor.fn

        @functools.wraps(fn)
        def chained(*args: Any, **kwargs: Any) -> object:
            job = current.get()
            if job is None or job._started or job.kind != kind or job.message.failed:
                return plain(*args, **kwargs)
            job._started = True
            limit = job._options.get("time_limit") or actor.options.get("time_limit") or self.time_limit
            job.is_async = is_async
            job._call = (innermost, args, kwargs, limit)
            context = copy_context()  # A copy, so that no later job sees the variables that this one sets.
            if DECIMAL in context:
                separate_decimal(context)
            return context.run(self._run, job)

        return chained

    def before_process_message(self, broker: Broker, message: MessageProxy) -> None:
        if not self._patched:  # A test may run jobs with no worker.
            patch_for_jobs()
            self._patched = True
        job = getattr(message, "job", None) or _job_from(message)
        if current.get() is not job:  # A second chain on the same broker finds it set already.
            job._token = current.set(job)

    def after_process_message(
        self, broker: Broker, message: MessageProxy, *, result: object = None, exception: object = None
    ) -> None:
        job = current.get()
        if job is not None and job.message is message:
            current.reset(job._token)

    def after_skip_message(self, broker: Broker, message: MessageProxy) -> None:
        job = current.get()
        if job is not None and job.message is message:
            try:
                apply_ending(broker, job)
            finally:
                current.reset(job._token)

    def before_delay_message(self, broker: Broker, message: MessageProxy) -> None:
        message.options[_DUE] = message.options.get("eta", 0)

    def after_process_boot(self, broker: Broker) -> None:
        serve_metrics()

    def before_worker_boot(self, broker: Broker, worker: object) -> None:
        """Move to the front of the middleware, and replace Dramatiq's TimeLimit and ShutdownNotifications.

        At the front, our after hooks run last. Those two are replaced because their interrupts can be raised
        anywhere in the thread, even in the layers' own bookkeeping.
        """
        patch_for_jobs()
        self._boot_context = copy_context()
        middleware: list[dramatiq.Middleware] = [self]
        for other in broker.middleware:
            _log_safely(other)
            if type(other) is TimeLimit:
                if self.time_limit == _TIME_LIMIT:
                    self.time_limit = other.time_limit
            elif type(other) is ShutdownNotifications:
                self._notify_shutdown = other.notify_shutdown
            elif other is not self:
                middleware.append(other)
        if middleware != broker.middleware:
            broker.middleware = middleware  # Not in place: the broker is looping over the old list.

    def after_worker_thread_boot(self, broker: Broker, thread: object) -> None:
        inherit(self._boot_context)

    def before_worker_shutdown(self, broker: Broker, worker: object) -> None:
        for job in watchdog.running.copy():
            if isinstance(job, Job) and self._wants_notice(job):
                job.shut_down()

    def after_worker_shutdown(self, broker: Broker, worker: object) -> None:
        flush_traces()  # The `dramatiq` command's processes end without running atexit handlers.

    def _wants_notice(self, job: Job) -> bool:
        actor = self._actors.get(job.kind)
        if actor is None or job._interrupt is not None:  # Another broker's job, or one that is cleaning up.
            return False
        for options in (job._options, actor.options):
            if options.get("notify_shutdown") is not None:
                return bool(options["notify_shutdown"])
        return self._notify_shutdown


def applies_to(kinds: Kinds, kind: str) -> bool:
    return kind in kinds if isinstance(kinds, Container) else bool(kinds)


def _bind(layer: Callable[..., object], proceed: Proceed) -> Proceed:
    return lambda job: layer(job, proceed)


def _call_directly(actor: Actor[Any, Any], fn: AsyncFunction, /, *args: Any, **kwargs: Any) -> object:
    """Call an async actor as a plain function. A coroutine gets an awaitable, and other code the result."""
    if in_event_loop():
        return fn(*args, **kwargs)
    job = current.get()
    queue = actor.queue_name if job is None else job.queue
    return Task(queue, job or actor, functools.partial(fn, *args, **kwargs)).run()


def _log_safely(middleware: Any) -> None:
    """Give one of Dramatiq's own middleware a logger that cannot raise.

    Retries logs before it sends the retry, so a log handler that raised would lose the job.
    """
    logger = getattr(middleware, "logger", None)
    if isinstance(logger, logging.Logger) and logger.name.startswith("dramatiq."):
        middleware.logger = SafeLogger(logger)


def _job_from(message: MessageProxy) -> Job:
    """Build the Job from the message's options, for a broker that does not supply one."""
    options = message.options
    due = max(options.get(name) or 0 for name in ("eta", _DUE, "requeue_timestamp"))
    scheduled = max(due, message.message_timestamp) / 1000
    ready = time.perf_counter() - (time.time() - scheduled)
    return Job(message, options.get("retries", 0) + 1, scheduled, ready)
