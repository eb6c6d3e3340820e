"""How a job ends, from top to bottom: a claim goes in, and an outcome comes out.

1. The message is decoded. One that cannot be is dead.
2. Middleware's before hooks run, and then the actor, inside the chain.
3. The after hooks run. Dramatiq's ask for a retry, a callback or a pipeline's next step by enqueuing, and
   none of that is written: it is gathered on the claim, to commit with the outcome.
4. `ending_of` names the ending, and `outcome_of` puts everything into plain data.

Dramatiq's own worker does step 2 itself, and reaches the others through the broker and its consumer.

An async job may go through all of this in a fiber, on the event loop's thread. So any call here that may
block, or that runs the app's code, is made through `off_loop`.
"""

from contextvars import ContextVar
from datetime import timedelta
from math import ceil
from time import perf_counter
from typing import Any

import dramatiq
from dramatiq.middleware import Callbacks, GroupCallbacks, Pipelines, Retries, SkipMessage, TimeLimitExceeded
from dramatiq.results import Results

from mainline_jobs import encoding, failures
from mainline_jobs.errors import MessageError, UnfitItems
from mainline_jobs.execution.claim import Claim, MustNotRun
from mainline_jobs.execution.invalid_items import set_aside
from mainline_jobs.hooks import Hook, Hooks
from mainline_jobs.kinds import result_text
from mainline_jobs.model import CALLER, MAX_ERROR_BYTES, TYPED, Ending, Failure, Outcome, Timings
from mainline_jobs.names import Kinds
from mainline_jobs.options import SEND_ONLY, milliseconds
from mainline_jobs.sending.messages import Message
from mainline_jobs.sending.sender import Sender
from mainline_jobs.steps.journals import Journals
from mainline_middleware import current_job, safe_logger
from mainline_middleware.errors import job_traceback
from mainline_middleware.fibers import off_loop

logger = safe_logger("mainline_jobs.worker")

# Dramatiq logs and drops a hook's error. For these, that would lose a retry, a result or a next step and
# mark the job done, so here their error makes it dead.
_OUTCOME_MIDDLEWARE = (Callbacks, GroupCallbacks, Pipelines, Results, Retries)
# The options of a message that none of that middleware reads.
_OWN_OPTIONS = SEND_ONLY | {TYPED}


class Executor:
    def __init__(self, hooks: Hooks, sender: Sender, kinds: Kinds, timings: Timings) -> None:
        self.journals = Journals(sender, kinds, timings)
        self._kinds = kinds
        self._hooks = hooks
        self._sender = sender
        # The job whose after hooks are running in this context.
        self.settling: ContextVar[Claim | None] = ContextVar("mainline_settling", default=None)
        self._after_plain_success: dict[str, tuple[list[Hook], list[Hook]]] = {}

    def run(self, claim: Claim) -> Outcome:
        """Run the job, calling the middleware's hooks in the same order as Dramatiq's own worker."""
        claim.started = perf_counter()
        if undecodable := self.open(claim):
            return undecodable
        try:
            self._hooks.call("before_process_message", claim)
            result = None
            if not claim.failed:
                actor = self._hooks.broker.actors[claim.actor_name]
                if TYPED in claim.options or "batch" in actor.options:
                    self.restore(claim)
                # Actor.__call__ only adds debug lines that hold the arguments.
                call = actor.fn if type(actor).__call__ is dramatiq.Actor.__call__ else actor
                result = call(*claim.args, **claim.kwargs)
        except SkipMessage as skip:
            if claim.failed:
                claim.stuff_exception(skip)
            self.after_skip(claim)
        except BaseException as error:
            BaseException.with_traceback(error, job_traceback(error.__traceback__))
            claim.stuff_exception(error)
            off_loop(self.after_process, claim, exception=error)  # It calls the app's retry_when.
        else:
            self.after_process(claim, result)

        before, after = ("before_nack", "after_nack") if claim.failed else ("before_ack", "after_ack")
        self._notify(before, claim)
        outcome = outcome_of(claim)
        self._notify(after, claim)
        return outcome

    def open(self, claim: Claim) -> Outcome | None:
        """Decode the message, or return the outcome of one that cannot be decoded."""
        claim.journals = self.journals
        try:
            claim.open(self._kinds[claim.row.kind].name)
        except Exception as error:
            # Only the type: a decoder's error quotes the message.
            reason = f"missing {error}" if isinstance(error, KeyError) else type(error).__name__
            logger.error("%s is dead: its message cannot be decoded (%s).", claim, reason)
            failure = Failure("DecodeError", failures.cut(f"The message cannot be decoded ({reason}).", 200))
            return Outcome(claim.row.id, claim.number, "dead", failure=failure)
        return None

    def restore(self, claim: Claim) -> None:
        """Give typed arguments their types. It follows the before hooks, which may replace the message."""
        try:
            kind = self._kinds[claim.actor_name]
            claim.args, claim.kwargs = kind.restore(claim.args, claim.kwargs, claim.options)
        except MessageError as error:
            assert claim.job is not None
            claim.job.refusal = set_aside(claim, error.positions) if isinstance(error, UnfitItems) else error

    def after_process(
        self, claim: Claim, result: object = None, exception: BaseException | None = None
    ) -> None:
        """Run the after hooks of a job that has returned or raised, and gather what they ask for."""
        if claim.journal or claim.progress:
            claim.close(returned=exception is None, error=exception)
        if isinstance(exception, dramatiq.Retry) and isinstance(exception.delay, timedelta):
            exception.delay = int(milliseconds("Retry's delay", max(exception.delay, timedelta(0))))
        hooks = self._hooks.named("after_process_message")
        if exception is None and result is None and _OWN_OPTIONS.issuperset(claim.options):
            hooks = self._with_work_to_do(claim.actor_name, hooks)
        elif result is not None and CALLER in claim.options:
            hooks = self._keep_for_caller(claim, result, hooks)
        elif claim.hopeless or isinstance(exception, MustNotRun):
            hooks = [
                _give_up(hook) if isinstance(getattr(hook, "__self__", None), Retries) else hook
                for hook in hooks
            ]
        self._gather(claim, hooks, {"result": result, "exception": exception})
        if claim.rerun is None and (claim.error is not None or claim.fault is not None):
            claim.fail()

    def after_skip(self, claim: Claim) -> None:
        """Run the after hooks of a job that was snoozed, cancelled, interrupted or skipped by middleware."""
        claim.close()
        self._gather(claim, self._hooks.named("after_skip_message"), {})
        if (job := claim.job) and job.ending in ("snoozed", "interrupted") and claim.rerun is None:
            try:
                self._run_again(claim, claim, job.snooze and ceil(job.snooze / timedelta(milliseconds=1)))
                claim.failed = False  # The chain set this, so that middleware would store no result.
            except Exception as error:
                claim.fault = error
        elif claim.rerun is None and claim.fault is not None:
            claim.fail()

    def timed_out(self, stuck: Claim) -> Outcome:
        """The outcome that a stuck job would have, had its time limit been able to interrupt it."""
        claim = Claim(stuck.row, stuck.queue, stuck.number, stuck.clock, stuck.owner)
        claim.journals = self.journals
        claim.open(self._kinds.name_here(stuck.row.kind))
        claim.started = stuck.started
        try:
            raise TimeLimitExceeded("It ran past its time limit and could not be interrupted.")
        except TimeLimitExceeded as error:
            claim.stuff_exception(error)
            self.after_process(claim, exception=error)
        return outcome_of(claim)

    def gather_send(self, message: Message, delay: float | None) -> Message | None:
        """Keep a send for the running job's outcome, if it belongs there. Returns None if it does not."""
        settling = self.settling.get()
        claim = settling or (job.message if (job := current_job()) else None)
        # Enqueuing a job's own message is how Dramatiq's middleware asks for a retry.
        if isinstance(claim, Claim) and claim.message_id == message.message_id and not claim.settled:
            self._run_again(claim, message, delay)
        elif settling is not None:
            piped = message.message_id == (settling.options.get("pipe_target") or {}).get("message_id")
            message, follower = self._sender.prepare(message, delay, settling.row.tenant, piped)
            settling.followers += (follower,)
            self._hooks.call("after_enqueue", message, delay)
        else:
            return None
        return message

    def _keep_for_caller(self, claim: Claim, result: object, hooks: list[Hook]) -> list[Hook]:
        """Keep the result for the job that waits in `step.call`. Returns the hooks that are still to run.

        The result has no time to live, so `get_result` cannot read it.
        """
        try:
            claim.result = (result_text(self._kinds, claim.actor_name, result), 0.0)
        except MessageError as error:
            claim.fault = error
        options = self._hooks.broker.actors[claim.actor_name].options | claim.options
        # Results would warn that a value which it does not store is discarded.
        return [
            hook
            for hook in hooks
            if not isinstance(owner := getattr(hook, "__self__", None), Results)
            or options.get("store_results", owner.store_results)
        ]

    def _run_again(self, claim: Claim, message: Message | Claim, delay: Any) -> None:
        """Record on the claim that the job is to run again with this message, after `delay` milliseconds."""
        self._hooks.call("before_enqueue", message, delay)
        if message is claim or (message.args is claim.args and message.kwargs is claim.kwargs):
            fields = claim.asdict()
        else:
            fields = self._sender.plain(dramatiq.Message(**message.asdict())).asdict()
            encoding.encode_message(dramatiq.Message(**fields))  # Refuses arguments that are past a limit.
        fields["options"] = dict(message.options)
        if isinstance(trace := fields["options"].get("traceback"), str):
            fields["options"]["traceback"] = failures.cut(trace, MAX_ERROR_BYTES)
        claim.rerun = (encoding.encode(fields), (delay or 0) / 1000)
        self._hooks.call("after_enqueue", message, delay)

    def _gather(self, claim: Claim, hooks: list[Hook], kwargs: dict[str, Any]) -> None:
        """Call each hook. What they send is added to the claim, by `gather_send`."""
        token = self.settling.set(claim)
        for hook in hooks:
            try:
                hook(self._hooks.broker, claim, **kwargs)
            except BaseException as error:
                name = getattr(hook, "__qualname__", hook)
                logger.error("While settling %s, %s failed.", claim, name, exc_info=True)
                if claim.fault is None and isinstance(getattr(hook, "__self__", None), _OUTCOME_MIDDLEWARE):
                    claim.fault = error
        self.settling.reset(token)

    def _notify(self, name: str, claim: Claim) -> None:
        try:
            self._hooks.call(name, claim)
        except BaseException:
            logger.critical("Unexpected failure in %s.", name, exc_info=True)

    def _with_work_to_do(self, kind: str, hooks: list[Hook]) -> list[Hook]:
        """Return the hooks that a job needs if it has no result and none of Dramatiq's options.

        Dramatiq's built-in hooks do nothing for such a job, so skipping them makes short jobs faster.
        """
        known = self._after_plain_success.get(kind)
        if known is None or known[0] is not hooks:
            options = self._hooks.broker.actors[kind].options
            others = [hook for hook in hooks if not _idle_without_options(hook)]
            idle = len(others) == 1 and not (options.get("on_success") or options.get("store_results"))
            known = self._after_plain_success[kind] = (hooks, others if idle else hooks)
        return known[1]


def ending_of(stopped: Ending | None, *, rejected: bool, raised: bool, runs_again: bool) -> Ending:
    """Name a job's ending. `stopped` is set if it was snoozed, cancelled or interrupted."""
    if stopped == "cancelled":
        return "cancelled"
    if rejected:
        return "dead"
    if runs_again:
        return stopped or ("retry" if raised else "snoozed")
    return "done"


def outcome_of(claim: Claim) -> Outcome:
    """Turn what has been gathered on the claim into plain data for the database."""
    ended = perf_counter()
    started = claim.started or ended
    if not (claim.failed or claim.rerun or claim.result or claim.followers):
        return Outcome(claim.row.id, claim.number, "done", started, ended)

    stopped = claim.job.ending if claim.job else None
    raised = claim.error is not None and stopped is None
    ending = ending_of(stopped, rejected=claim.failed, raised=raised, runs_again=claim.rerun is not None)
    message, delay = claim.rerun or (None, 0.0)
    result, result_ttl = claim.result if claim.result and ending == "done" else (None, None)
    return Outcome(
        claim.row.id,
        claim.number,
        ending,
        started,
        ended,
        delay=delay,
        message=message,
        failure=_failure_of(claim, raised) if ending in ("dead", "retry") else None,
        result=result,
        result_ttl=result_ttl,
        # If the job returned but a hook's error made it dead, its success callbacks must not be sent.
        followers=() if ending == "dead" and claim.fault is not None and not raised else claim.followers,
    )


def _failure_of(claim: Claim, raised: bool) -> Failure:
    failure, mask = failures.of(claim.error if raised else None, claim.fault), claim.secrets.for_storing
    return Failure(failure.type, mask(failure.message), mask(failure.traceback))


def _give_up(retries_hook: Any) -> Hook:
    """Return a replacement for the hook of Retries, which acts as if the job had no attempts left."""

    def give_up(broker: dramatiq.Broker, claim: Claim, **_: object) -> None:
        options = broker.actors[claim.actor_name].options | claim.options
        if name := options.get("on_retry_exhausted"):
            most = options.get("max_retries", retries_hook.__self__.max_retries)
            broker.actors[name].send(claim.asdict(), {"retries": claim.row.attempt - 1, "max_retries": most})

    return give_up


def _idle_without_options(hook: Hook) -> bool:
    middleware = getattr(hook, "__self__", None)
    # Exact types: a subclass may do more.
    return type(middleware) in _OUTCOME_MIDDLEWARE and not getattr(middleware, "store_results", False)
