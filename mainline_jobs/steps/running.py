"""`step.run`: call a function and store its result, by itself or in the caller's transaction."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from datetime import timedelta
from time import perf_counter
from types import CoroutineType
from typing import Any, NoReturn

from dramatiq.middleware import Interrupt, SkipMessage

from mainline_jobs import encoding, failures
from mainline_jobs.errors import MessageError, StoredValueError
from mainline_jobs.steps import cleanup, inputs, joining, stored_errors, waiting
from mainline_jobs.steps.inputs import Digests
from mainline_jobs.steps.journal import Journal
from mainline_jobs.steps.live_step import LiveStep
from mainline_jobs.steps.policy import Policy
from mainline_jobs.steps.transactions import Transaction
from mainline_jobs.steps.waiting import WaitSpec
from mainline_jobs.store import steps
from mainline_jobs.store.callers import CallerConnection, condition, sqlstate
from mainline_jobs.store.steps import StepRecord, StoredStep
from mainline_jobs.typed.function import dump_returned, restore_returned
from mainline_middleware import Cancelled, Suspend, safe_logger, tame

logger = safe_logger("mainline_jobs.worker")

# The name of the step whose function is running in this context.
inside: ContextVar[str | None] = ContextVar("mainline_step", default=None)

_NO_TRANSACTION = "25P01"


class StepRun:
    """One call of `step.run`. The subclass in `async_running.py` is for `step.arun`."""

    def __init__(
        self,
        journal: Journal,
        policy: Policy,
        fn: Callable[..., Any],
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> None:
        self.journal = journal
        self.policy = policy
        self.fn, self.args, self.kwargs = fn, args, kwargs
        self.step: LiveStep
        self.tries = 0  # How many of the step's own retries it has used.

    def run(self, name: str) -> Any:
        journal = self.journal
        digests = inputs.of_run(
            self.fn, self.args, self.kwargs, "" if journal.job.in_own_thread else "thread"
        )
        self.step = step = journal.reach(journal.number("run", name), digests, handled := sys.exception())
        if (ended := step.stored) is not None:
            if ended.ending == "rolled_back":
                with suppress(Exception):  # If this statement fails, the transaction cannot commit anyway.
                    if caller := joining.caller(journal):
                        caller.query(*steps.forbid_commit(name))
            return self.replay(ended)
        backoff = None
        if journal.history.stored:
            journal.check_same_path()
            backoff = self.stored_backoff()
        cancellation = journal.cancellation
        while True:
            # The cancellation waits until the replay is over. Before that, the job may not yet be inside the
            # `try` block that compensates.
            if cancellation.due and not journal.history.is_replaying and not cleanup.is_cleaning_up():
                raise journal.cancelled(step)
            if backoff is not None:
                waiting.wait_out(journal, *backoff)
            cancellation.handling = handled is not None
            try:
                caller = joining.caller(journal)
                return self._run_in(caller) if caller else self._run_alone()
            except Cancelled:
                if journal.job.interruption is not Cancelled:
                    raise
                raise journal.cancelled(step) from None
            except BaseException as error:
                if (backoff := self.backoff_after(error)) is None:
                    self.fail(error)
                    raise

    def _run_alone(self) -> Any:
        journal = self.journal
        if journal.has_pending_endings:
            journal.finalize_endings(self.step)
        journal.start_again_if_replaying()
        record, value = self.record(self._call())
        journal.write(record)
        return value

    def _run_in(self, caller: CallerConnection) -> Any:
        """Run the step in a savepoint, so that a failed step leaves no writes, just as its replay does."""
        journal = self.journal
        try:
            transaction, lost = joining.join(journal, caller)
        except Exception:
            journal.finalize_endings(self.step)
            raise
        journal.finalize_endings(self.step, transaction, lost)
        journal.start_again_if_replaying()
        try:
            savepoint = caller.savepoint()
        except Exception as error:
            self.refuse_autocommit(error)
            raise
        try:
            record, value = self.record(self._call())
            if not caller.query(*steps.record_one(record, transaction.id)):
                self.refuse_ended_transaction()
            savepoint.release()
        except BaseException:
            if savepoint.guarded or self.is_open(transaction):
                with suppress(Exception):
                    savepoint.roll_back()
            raise
        self.written(transaction, record)
        return value

    def _call(self) -> Any:
        journal, name = self.journal, self.step.key.name
        fn: Callable[..., Any] = journal.shared.stubs.get(name, self.fn)
        token = inside.set(name)
        journal.cancellation.in_step = True
        self.step.clock = perf_counter()
        try:
            if journal.spans is None and self.policy.time_limit is None:
                value = fn(*self.args, **self.kwargs)
            else:
                with self._around():
                    value = fn(*self.args, **self.kwargs)
        finally:
            journal.cancellation.in_step = False
            inside.reset(token)
        if isinstance(value, CoroutineType):
            value.close()
            journal.refuse(f"step {name!r} was given an async function. Use `await step.arun(...)`.")
        return value

    def _around(self) -> ExitStack:
        """The step's span and time limit, as one context manager."""
        journal, limit = self.journal, self.policy.time_limit
        if limit is not None and not journal.job.in_own_thread:
            journal.refuse(
                f"step {self.step.key.name!r} has a time limit, which cannot interrupt a thread that the job "
                "has started. Run it in the job's own thread, or with `await step.arun(...)` in an async job."
            )
        stack = ExitStack()
        if journal.spans is not None:
            stack.enter_context(journal.spans.around(self.step.key))
        if limit is not None:
            stack.enter_context(journal.job.limited(limit / 1000, self.time_limit_error()))
        return stack

    # AsyncStepRun uses the methods below too.

    def time_limit_error(self) -> TimeoutError:
        return TimeoutError(
            f"step {self.step.key.name!r} ran past its time limit of {self.policy.time_limit:,.0f} ms"
        )

    def record(self, value: object) -> tuple[StepRecord, Any]:
        """Return the step's record, and its value as a replay will see it, after a trip through JSON."""
        journal, step = self.journal, self.step
        _, name, occurrence = step.key
        if (interrupt := journal.job.interruption) is not None and interrupt is not Cancelled:
            raise interrupt  # The function caught the interrupt, so its work may be half done.
        try:
            if (text := encoding.encode_scalar(value)) is None:
                text = dump_returned(name, self.fn, value)
                value = restore_returned(name, self.fn, text)
        except MessageError as error:
            journal.stop(StoredValueError(f"step {error} A retry of the job runs the step again."))
        journal.secrets.note_step("run", name, text)
        job, claim = journal.fence
        seconds, position, digests = perf_counter() - step.clock, next(journal.order), str(self._digests())
        return StepRecord(job, claim, name, occurrence, seconds, text, step.began, position, digests), value

    def written(self, transaction: Transaction, record: StepRecord) -> None:
        transaction.records.append(record)
        self.journal.has_new_steps = True

    def replay(self, ended: StoredStep) -> Any:
        """Return the stored value, or raise the stored error."""
        journal, name = self.journal, self.step.key.name
        if ended.value is not None:
            assert self.step.digests is not None
            changed = ended.inputs is not None and not self.step.digests.has_annotation_of(ended.inputs)
            try:
                return restore_returned(name, self.fn, ended.value, reannotated=changed)
            except MessageError as error:
                journal.stop(StoredValueError(f"step {error}"))
        if ended.ending == "abandoned":
            self._refuse_to_read("the cancellation of its task")
        raised = (
            Cancelled() if ended.error is None else stored_errors.rebuild(ended.error, self._refuse_to_read)
        )
        journal.final_errors.append(raised)
        raise raised

    def _refuse_to_read(self, what: str) -> NoReturn:
        self.journal.refuse(
            f"step {self.step.key.name!r} failed in an earlier run, and {what} could not be stored. Catch "
            "the error inside the step's function, and return what the job needs of it. Then retry the job "
            "from that step."
        )

    def stored_backoff(self) -> tuple[LiveStep, WaitSpec] | None:
        """The backoff that the step was in when an earlier run was suspended, if any."""
        stored = self.journal.history.stored.get(self.step.key._replace(sort="backoff"))
        if stored is None:
            return None
        self.tries = stored.tries or 0
        return self._backoff(0)

    def backoff_after(self, error: BaseException) -> tuple[LiveStep, WaitSpec] | None:
        """Note a failure. Returns the wait before the next try, or None if the job is to get the error."""
        journal = self.journal
        # If this were treated as a lost claim, the job would start again for ever.
        if steps.lacks_job(error, journal.fence):
            journal.refuse(
                f"step {self.step.key.name!r} is in a transaction on a database that does not have its job. "
                "Give broker.using a connection to the job's own, or connect inside the step's function."
            )
        journal.stop_if_fenced_out(error)
        if isinstance(error, Suspend | Interrupt):
            journal.stop(error)
        if journal.stopped is not None or journal.job.interruption is not None:
            journal.check_running()  # The function has turned an interrupt into another error.
        if isinstance(error, SkipMessage):  # For example Snooze, which applies to the whole job.
            return None
        failure = failures.describe(tame(error))
        journal.note_failure(self.step, failure.type, failure.message, failure.traceback)
        if (seconds := self.policy.backoff(self.tries, error)) is None:
            return None
        logger.warning(
            "Step %r of job %s failed with %s, and is tried again in %g s.",
            *(journal.secrets.text(self.step.key.name, is_name=True), journal.job.id, failure.type, seconds),
        )
        self.tries += 1
        return self._backoff(seconds)

    def fail(self, error: BaseException, position: int | None = None) -> None:
        """Make this error the step's pending ending, just before it is raised to the job."""
        self.step.digests = self._digests()
        self.journal.add_pending(self.step, "failed", error, stored_errors.dump(tame(error)), position)
        # The step's own options allow no further try, so the job's retries must not give it one.
        if self.policy.retries and not isinstance(error, SkipMessage):
            self.journal.exhausted_errors.append(error)

    def is_open(self, transaction: Transaction) -> bool:
        """Whether the transaction is still open after a failure. The step's function may have ended it."""
        # After a crash, the server may give this transaction's id to another, so its status proves nothing.
        if condition(transaction.driver) == "broken":
            return False
        journal = self.journal
        status = journal.retry_in_outage(lambda: steps.transaction_status(journal.database, transaction.id))
        if status == "committed":
            self.refuse_ended_transaction()
        return status != "aborted"

    def refuse_ended_transaction(self) -> NoReturn:
        self.journal.refuse(
            f"step {self.step.key.name!r} ended its transaction, so its writes are not stored with its "
            "record. Commit after step.run, not in its function. A retry of the job runs the step again."
        )

    def refuse_autocommit(self, error: Exception) -> None:
        if sqlstate(error) == _NO_TRANSACTION:
            self.journal.refuse(
                f"step {self.step.key.name!r} is in broker.using, whose connection has no transaction open. "
                "Begin one around the step, or turn autocommit off. Then retry the job."
            )

    def _backoff(self, seconds: float) -> tuple[LiveStep, WaitSpec]:
        backoff = LiveStep(self.step.key._replace(sort="backoff"), None, self.step.began, None)
        return backoff, WaitSpec(timedelta(seconds=seconds), tries=self.tries)

    def _digests(self) -> Digests:
        """The call's digests, without any argument that the function has changed in place."""
        before = self.step.digests
        assert before is not None
        if not (before.arguments and inputs.may_change(self.fn, self.args, self.kwargs)):
            return before
        return inputs.unchanged(before, inputs.of_run(self.fn, self.args, self.kwargs, before.branch))
