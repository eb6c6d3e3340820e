"""Reading what it takes to mask jobs: their kinds' rules, and the steps whose values they may quote."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from mainline_jobs.insight.contents import Opened, Parse, parse
from mainline_jobs.masking import Mask, subject_ids
from mainline_jobs.model import MAX_STEPS
from mainline_jobs.store import Database
from mainline_jobs.store.reading import fleet, jobs, steps
from mainline_jobs.store.reading.jobs import Glimpse


class _Reach(NamedTuple):
    """How much of a job's steps is searched for secrets."""

    steps: int
    size: int  # In bytes.


_ALONE, _IN_A_LIST = _Reach(MAX_STEPS, 5_000_000), _Reach(1000, 100_000)


def open_job(database: Database, id: str, message: str | None, parse: Parse = parse) -> Opened:
    return _open(database, {id: message}, [id], _ALONE, parse)[id]


def open_listed(database: Database, glimpses: Collection[Glimpse]) -> dict[str, Opened]:
    """Of all that a list shows, only the error and the names that it waits for can quote the job's steps."""
    quoting = [seen.id for seen in glimpses if seen.error or seen.signals or seen.events]
    return _open(database, {seen.id: seen.message for seen in glimpses}, quoting, _IN_A_LIST, parse)


def _open(
    database: Database,
    stored: Mapping[str, str | None],
    with_steps: Collection[str],
    reach: _Reach,
    parse: Parse,
) -> dict[str, Opened]:
    messages = {id: parse(text or "") for id, text in stored.items()}
    subjects = {id: subject_ids(message) for id, message in messages.items()}
    all_subjects = list({subject for ids in subjects.values() for subject in ids})
    values = steps.values(database, list({*with_steps, *all_subjects}), reach.steps, reach.size)
    # After the steps, so that a job which is removed in between is not taken for one that had none.
    rows = jobs.by_id(database, [*all_subjects, *stored]) if all_subjects else []
    sent_at = {job.id: job.sent_at for job in rows}
    cut = {id for id, found in values.items() if not found.complete}
    published = fleet.secrets(database)

    def is_read(subject: str, callback: str) -> bool:
        """A subject that has been sent again since has lost the steps that its callback may quote."""
        present = subject in sent_at and callback in sent_at and sent_at[subject] <= sent_at[callback]
        return present and subject not in cut

    def opened(id: str) -> Opened:
        found = [step for job in (id, *subjects[id]) if job in values for step in values[job].values]
        subjects_read = all(is_read(subject, id) for subject in subjects[id])
        named = [(sort, name, parse(value)) for sort, name, value in found]
        mask = Mask(messages[id], published, named, subjects_read)
        return Opened(stored[id], parse, mask, steps_read=id not in cut)

    return {id: opened(id) for id in stored}
