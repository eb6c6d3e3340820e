"""From a message to a job's row: routing, checks and encoding. Nothing here waits or writes."""

import dataclasses
import re
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import dramatiq

from mainline_jobs import encoding
from mainline_jobs.errors import MessageError, OptionError, RoutingError
from mainline_jobs.model import MAX_DEPTH, MEMBERS, JobOptions, NewJob
from mainline_jobs.names import Kinds
from mainline_jobs.options import job_id
from mainline_jobs.routes import CALLBACKS, is_kind_name
from mainline_jobs.routing import Registry
from mainline_jobs.secret import RULES
from mainline_jobs.sending import merging, options, typed
from mainline_jobs.sending.messages import Message, assemble
from mainline_jobs.sending.oldest_names import under_oldest_names

_CANONICAL_ID = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}").fullmatch


class Preparer:
    """Prepares a job in two calls, `check` and `encode`, so that middleware can add options between them."""

    def __init__(
        self,
        registry: Registry,
        kinds: Kinds,
        known_options: Collection[str],
    ) -> None:
        self._registry = registry
        self._kinds = kinds
        self._known_options = known_options
        self._routes: dict[str, str] = {}  # A route never changes once it is made.

    def check(
        self,
        message: Message,
        delay: float | None,
        tenant: str | None = None,
        piped: bool = False,
        stored: bool = False,
    ) -> tuple[Message, int, JobOptions | None]:
        """Return the message as it will be stored, with its job's priority and options.

        The message gets `tenant` unless it names its own. `piped` says that it is a pipeline's next step,
        whose later steps were checked when the pipeline was sent. `stored` says that it comes from a
        schedule. In both cases the names of its options have been checked already.
        """
        if type(message) is not dramatiq.Message:
            message = _plain_message(message)
        if tenant and "tenant" not in message.options:
            message = dataclasses.replace(message, options=message.options | {"tenant": tenant})
        kind = self._kinds.get(message.actor_name)
        if kind is None or kind.name != message.actor_name:
            message = dataclasses.replace(message, actor_name=self._kinds.name_here(message.actor_name))
            kind = self._kinds.get(message.actor_name)
        if kind is not None:
            kind.check_arguments(message.args, message.kwargs)
            if kind.batch:
                message = merging.as_batch_send(message, kind.batch)
        priority = kind.priority if kind else 0
        id = message.message_id
        if not (type(id) is str and _CANONICAL_ID(id)):
            message = dataclasses.replace(message, message_id=(id := job_id(id)))

        if not (message.options or delay or (kind and kind.batch)):
            queue = self._routes.get(message.actor_name) or self._route(message.actor_name)
            if queue != message.queue_name:
                message = dataclasses.replace(message, queue_name=queue)
            return message, priority, None
        queue = self._route(message.actor_name, message.options.get("queue"))
        plain = self._plain_options(message.actor_name, message.options, piped=piped, stored=stored or piped)
        merging.refuse_combinations(kind, plain, delay)
        job_options = merging.with_merging(self._job_options(id, plain, delay), kind, message, plain)
        return (
            assemble(
                queue, message.actor_name, message.args, message.kwargs, plain, id, message.message_timestamp
            ),
            priority if plain.get("priority") is None else plain["priority"],
            job_options if any(job_options) else None,
        )

    def encode(self, message: Message, priority: int, job_options: JobOptions | None) -> NewJob:
        kind = self._kinds.get(message.actor_name)
        if kind and kind.secret:
            message = dataclasses.replace(message, options=message.options | {RULES: kind.secret})
        # The tenant is read only now, because a middleware may have set it. A value that is no valid tenant
        # is taken to be that middleware's own option.
        if message.options and (tenant := message.options.get("tenant")) is not None:
            with suppress(OptionError):
                job_options = (job_options or JobOptions())._replace(
                    tenant=options.check_key("tenant", tenant)
                )
        text = encoding.encode_message(message, kind.positional if kind else ())
        if self._registry.renamed and (stored := under_oldest_names(message, self._registry)) is not message:
            # It was first encoded under its present name, so that an error has the name that the caller
            # knows.
            message, text = stored, encoding.encode_message(stored)
        return NewJob(message.message_id, message.queue_name, message.actor_name, priority, text, job_options)

    def plain(self, message: Message) -> Message:
        return dramatiq.Message(**typed.plain_fields(message.asdict(), self._kinds))

    def message_from(self, stored: str) -> Message:
        """A job's message, with the name by which this process knows its kind."""
        fields = encoding.decode(stored)
        return dramatiq.Message(**fields | {"actor_name": self._kinds.name_here(fields["actor_name"])})

    def stored_name(self, kind: str) -> str:
        """The name that a kind's sends give to the database, which may not have seen a rename yet."""
        return self._registry.oldest_name(options.check_key("kind", kind))

    def _route(self, kind: str, pinned: str | None = None) -> str:
        # Routing is checked here and not in a hook, because Dramatiq logs and drops a hook's errors.
        registry = self._registry
        if pinned is None:
            return self._routes.setdefault(
                kind, registry.declared(registry.queue_for(self._kinds.name_here(kind))).name
            )
        if not is_kind_name(kind):
            raise RoutingError(f"{kind!r} cannot be a kind. Give an actor's name.")
        return registry.declared(pinned).name

    def _plain_options(
        self, kind: str, given: dict[str, Any], step: int = 1, piped: bool = False, stored: bool = False
    ) -> dict[str, Any]:
        """Check a message's options, and those of the pipeline steps and callbacks that will follow it."""
        if step >= MAX_DEPTH // 2:  # Each step of a pipeline is two levels inside the last.
            raise MessageError(
                f"a pipeline holds at most {MAX_DEPTH // 2 - 1} steps. Split it, or use after=."
            )
        options.refuse_misspelt(given, self._known_options, stored)
        plain = options.send_options(given)
        if (tenant := plain.get("tenant")) is not None and "tenant" not in self._known_options:
            text = options.check_key("tenant", tenant)
            plain["tenant"] = tenant if type(tenant) is int else text
        if (cost := plain.get("cost")) and (this := self._kinds.get(kind)):
            this.check_cost(cost, tenant=tenant is not None)

        def check(name: str, pinned: str | None, args: list[object], kwargs: dict[str, Any]) -> None:
            self._route(name, pinned)
            if known := self._kinds.get(name):
                known.check_arguments(args, kwargs)

        def follower(fields: dict[str, Any], *results: object) -> dict[str, Any]:
            name = fields["actor_name"]
            check(name, fields["options"].get("queue"), [*fields["args"], *results], fields["kwargs"])
            secret = {RULES: known.secret} if (known := self._kinds.get(name)) and known.secret else {}
            checked = self._plain_options(name, fields["options"], step + 1, stored=stored)
            merging.refuse_combinations(known, checked)
            return fields | {"options": checked | secret}

        if (target := plain.get("pipe_target")) and not piped:
            this = self._kinds.get(kind)
            ignored = target["options"].get("pipe_ignore") or (this and this.actor.options.get("pipe_ignore"))
            plain["pipe_target"] = follower(target) if ignored else follower(target, None)
        if plain.get("group_completion_callbacks"):
            plain["group_completion_callbacks"] = list(map(follower, plain["group_completion_callbacks"]))
        for name in CALLBACKS:
            if plain.get(name):
                check(plain[name], None, [None, None], {})
        return plain

    def _job_options(self, id: str, plain: dict[str, Any], delay: float | None) -> JobOptions:
        delay = delay or plain.get("delay")
        if delay and plain.get("run_at"):
            raise OptionError("the send has both delay and run_at. Keep one of them.")
        run_at = plain.get("run_at")
        if not (delay or run_at) and (eta := plain.get("eta")) is not None:
            # `eta` is Dramatiq's own option. A message that another broker has delayed still has it.
            if type(eta) not in (int, float) or not 0 <= eta < 1e14:
                raise OptionError(f"eta is Dramatiq's time in epoch milliseconds, not {eta!r}. Use run_at.")
            run_at = datetime.fromtimestamp(eta / 1000, UTC).isoformat()
        copy_of, members = plain.pop(MEMBERS, (None, ()))
        after = [*(parent for parent, _ in plain.get("after") or ()), *map(job_id, members)]
        if id in after:
            raise OptionError("the job is after itself, so it could never run. Remove it from after.")
        return JobOptions(
            delay=(delay or 0) / 1000,
            run_at=run_at,
            unique_key=plain.get("unique_key"),
            concurrency_key=plain.get("concurrency_key"),
            after=after,
            copy_of=copy_of and job_id(copy_of),
            cost=plain.get("cost"),
            idempotency_key=plain.get("idempotency_key"),
            min_version=3 if merging.followers_need_version_3(plain, self._kinds) else None,
        )


def _plain_message(message: object) -> Message:
    if not isinstance(message, dramatiq.Message | dramatiq.MessageProxy):
        raise OptionError(
            f"this {type(message).__name__} cannot be enqueued. Give a message: actor.message(...)."
        )
    return dramatiq.Message(**message.asdict())
