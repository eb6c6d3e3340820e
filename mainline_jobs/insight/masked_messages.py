"""Decoding jobs' messages, each with a mask that hides its secrets.

A mask needs more than the message. It needs the names that each kind declares secret, and the values of the
job's steps, which an error may quote. For a callback it also needs the steps of its subject, which is the job
that it reports on.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from mainline_jobs.insight.contents import MaskedMessage, Parse, parse
from mainline_jobs.masking import Mask, subject_ids
from mainline_jobs.model import MAX_STEPS
from mainline_jobs.store import Database
from mainline_jobs.store.reading import fleet, jobs, steps
from mainline_jobs.store.reading.jobs import JobPreview


class _StepLimit(NamedTuple):
    """How much of a job's steps is searched for secrets."""

    steps: int
    size: int  # In bytes.


_ALONE, _IN_A_LIST = _StepLimit(MAX_STEPS, 5_000_000), _StepLimit(1000, 100_000)


def read_masked(database: Database, id: str, message: str | None, parse: Parse = parse) -> MaskedMessage:
    """Decode and mask one job's message."""
    return _read(database, {id: message}, [id], _ALONE, parse)[id]


def read_masked_list(database: Database, glimpses: Collection[JobPreview]) -> dict[str, MaskedMessage]:
    """Decode and mask the messages of a list, by id.

    We read a job's steps only if the list shows its error or the names that it waits for. Nothing else in a
    list can quote a step's value.
    """
    quoting = [seen.id for seen in glimpses if seen.error or seen.signals or seen.events]
    return _read(database, {seen.id: seen.message for seen in glimpses}, quoting, _IN_A_LIST, parse)


def _read(
    database: Database,
    stored: Mapping[str, str | None],
    with_steps: Collection[str],
    limit: _StepLimit,
    parse: Parse,
) -> dict[str, MaskedMessage]:
    messages = {id: parse(text or "") for id, text in stored.items()}
    subjects = {id: subject_ids(message) for id, message in messages.items()}
    all_subjects = list({subject for ids in subjects.values() for subject in ids})
    values = steps.values(database, list({*with_steps, *all_subjects}), limit.steps, limit.size)
    # We read the jobs after their steps. Otherwise a job that is removed in between would seem to have no
    # steps.
    rows = jobs.by_id(database, [*all_subjects, *stored]) if all_subjects else []
    sent_at = {job.id: job.sent_at for job in rows}
    incomplete = {id for id, found in values.items() if not found.complete}
    published = fleet.secrets(database)

    def is_read(subject: str, callback: str) -> bool:
        """Whether we read all the steps that a callback may quote. A job that is sent again loses them."""
        present = subject in sent_at and callback in sent_at and sent_at[subject] <= sent_at[callback]
        return present and subject not in incomplete

    def decoded(id: str) -> MaskedMessage:
        found = [step for job in (id, *subjects[id]) if job in values for step in values[job].values]
        subjects_read = all(is_read(subject, id) for subject in subjects[id])
        named = [(sort, name, parse(value)) for sort, name, value in found]
        mask = Mask(messages[id], published, named, subjects_read)
        return MaskedMessage(stored[id], parse, mask, steps_read=id not in incomplete)

    return {id: decoded(id) for id in stored}
