"""Choosing jobs by a filter. Lists, counts and bulk changes all use it, so they agree."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime

from mainline_jobs.model import STATES

# Each partial index's condition, spelt so that the planner can match it, and the states of the jobs in it.
_INDEXES = {
    "stored_state = 'done'": {"done"},
    "stored_state = 'consumed'": {"running"},
    "stored_state = 'rejected' AND NOT cancelled": {"dead"},
    "stored_state = 'rejected' AND cancelled": {"cancelled"},
    "stored_state = 'queued' AND hold IS NULL": {"ready"},
    "hold IS NOT NULL": {"ready", "scheduled", "retrying", "blocked"},
}
_ERROR = """(
    SELECT error FROM dramatiq.attempt WHERE message_id = {} AND error_type IS NOT NULL
        AND (%(unchanged_since)s IS NULL OR ended_at <= %(unchanged_since)s)
    ORDER BY claim DESC LIMIT 1
)"""
_CONDITIONS = {
    "ids": "id = ANY (%(ids)s::uuid[])",
    "queue": "queue = %(queue)s",
    "kind": "kind = ANY ((SELECT dramatiq.names_of(%(kind)s))::text[])",
    "tenant": "tenant = %(tenant)s",
    "error": 'lower(error_type) = lower(%(error)s COLLATE "C")',
    "error_as_in": f"{_ERROR.format('job.id')} = {_ERROR.format('%(error_as_in)s::uuid')}",
    # A job whose time has come is ready without any change to its row.
    "unchanged_since": (
        "changed_at <= %(unchanged_since)s AND (state <> 'ready' OR run_at <= %(unchanged_since)s)"
    ),
    # A row's time is when it was written, not when it committed. So only its transaction id shows that the
    # operator could not have seen it.
    "uncommitted": """NOT (
        SELECT xmin = ANY (ids) OR age(xmin) BETWEEN 0 AND age(ids[cardinality(ids)])
        FROM dramatiq.queue, CAST(%(uncommitted)s::text[] AS xid[]) AS ids WHERE message_id = job.id
    )""",
}


@dataclass(frozen=True)
class Filter:
    """The jobs that match every field that is given. Its `vars` are the parameters of its SQL."""

    ids: Sequence[str] | None = None
    queue: str | None = None
    kind: str | None = None
    state: str | None = None
    error: str | None = None  # The type of error that the job died of, or is waiting to retry after.
    tenant: str | None = None
    error_as_in: str | None = None  # The id of a job whose latest error has the same message.
    unchanged_since: datetime | None = None  # When the operator saw the jobs.
    uncommitted: Sequence[str] | None = None  # The transactions that had not committed by then.

    def conditions(self, among: Collection[str] = STATES) -> list[str]:
        """Return a condition on `dramatiq.job` for each index that may hold matching jobs in these states."""
        states = {state for state in among if self.state in (None, state)}
        if self.error is not None:
            states -= {"done", "running", "cancelled"}
        given = [sql for name, sql in _CONDITIONS.items() if getattr(self, name) is not None]
        return [
            " AND ".join([index, *given, *([] if held <= states else [_in(held & states)])])
            for index, held in _INDEXES.items()
            if held & states
        ] or ["false"]

    def where(self, among: Collection[str] = STATES) -> str:
        """Return `conditions` joined into one."""
        return "(" + " OR ".join(self.conditions(among)) + ")"


def _in(states: set[str]) -> str:
    return "state IN (" + ", ".join(f"'{state}'" for state in sorted(states)) + ")"
