"""Orders that send a signal to one wait, so that a late or repeated signal cannot answer the next."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from shlex import quote

from mainline_jobs.errors import JobFinished, NoSuchJob
from mainline_jobs.insight.jobs import find_job
from mainline_jobs.insight.masked_messages import read_masked
from mainline_jobs.insight.signalling import recording_signal
from mainline_jobs.insight.steps import label
from mainline_jobs.insight.text import either
from mainline_jobs.insight.typed_names import folded, tidied
from mainline_jobs.model import MAX_STEPS
from mainline_jobs.orders.order import Offer, Order, Receipt, nothing
from mainline_jobs.steps import signals
from mainline_jobs.store import Database
from mainline_jobs.store.reading import jobs, steps
from mainline_jobs.store.reading.listening import Listening, read_listening
from mainline_jobs.store.reading.steps import StepRow


@dataclass(frozen=True)
class SendSignal(Order):
    """The dashboard's order. It answers the wait that the job's page showed."""

    job: str
    shown: str  # The fingerprint of the job's waits and signals when the page was drawn.
    name: str = ""  # As it was typed, or as the page showed it with a secret masked.
    payload: object = None

    @property
    def subject(self) -> str:
        return f"job {self.job}"

    def objection(self, database: Database) -> str | None:
        return self._objection(read_listening(database, self.job))

    def _objection(self, listening: Listening) -> str | None:
        if _fingerprint(listening) == self.shown:
            return None
        return "the job has had another signal, or has left that wait, since that page was shown."

    def act(self, database: Database) -> Receipt:
        # Workers and the app do not take the order's lock. So we check the waits again as we read them here,
        # and address the signal to one of them.
        listening = read_listening(database, self.job)
        if objection := self._objection(listening):
            return nothing(objection)
        mask = read_masked(database, self.job, jobs.contents(database, self.job).message).mask
        masked = list(map(mask.name, listening.names))
        matches = _matching_places(self.name, listening.names, masked)
        if len({listening.names[place] for place in matches}) > 1:
            return nothing(f"{tidied(self.name)} could be several of the job's signals. Type the whole name.")
        name = listening.names[matches[0]] if matches else tidied(self.name)
        wait = listening.began[matches[0]] if matches else None
        try:
            query = recording_signal(database, self.job, name)
            signals.send(query, self.job, name, self.payload, for_wait=wait)
            dead = find_job(database, self.job).state == "dead"
        except (JobFinished, NoSuchJob) as error:
            return nothing(str(error))
        sent = f"Sent the signal {mask.name(name)}"
        if dead:
            return Receipt(f"{sent}, but the job is dead, and keeps it for its retry.", "partial")
        if matches and read_listening(database, self.job).signals_sent > listening.signals_sent + 1:
            return Receipt(f"{sent}, but another came meanwhile, and may have answered that wait.", "partial")
        if not matches:
            return Receipt(f"{sent}, but no step waits for it. The job keeps it for a later wait.", "partial")
        return Receipt(f"{sent}.")


@dataclass(frozen=True)
class AnswerWait(Order):
    """The `signal` command's order. It answers the wait that `step` names, or the first wait for `name`.

    A command cannot know what its operator has seen, so its command line has to identify the wait. Otherwise
    the second of two operators who both approve would approve the job's next wait.
    """

    job: str
    name: str
    payload: object
    step: str | None = None

    @property
    def subject(self) -> str:
        return f"job {self.job}"

    def objection(self, database: Database) -> str | None:
        return None  # `act` checks, because it must address the signal to the same wait that it checked.

    def act(self, database: Database) -> Receipt:
        # Open waits are read first. One that opens between the two reads is then refused, not mistaken.
        listening = read_listening(database, self.job)
        open_waits = set(zip(listening.names, listening.began, strict=True))
        waits = [row for row in steps.latest(database, self.job, None, 0) if self._is_awaited_by(row)]
        mask = read_masked(database, self.job, jobs.contents(database, self.job).message).mask
        still_open = [row for row in waits if not row.ending and (self.name, row.started_at) in open_waits]
        chosen = next(
            (row for row in waits if self.step in (None, row.step.label, label(row.step, mask))), None
        )
        signal = f"the signal {mask.name(self.name)!r}"

        if chosen is None and self.step is not None:
            problem = f"the job has no step {self.step!r} that waits for {signal}."
        elif chosen is None and self._is_pending(database):
            problem = f"the job has {signal} already, and keeps it for its first wait."
        elif chosen is not None and chosen not in still_open:
            problem = f"step {label(chosen.step, mask)!r} has been answered, or no longer waits."
        else:
            query = recording_signal(database, self.job, self.name)
            signals.send(query, self.job, self.name, self.payload, chosen.started_at if chosen else None)
            return Receipt(f"Sent {self.name!r}.")

        if still_open:
            step = quote(label(still_open[0].step, mask))
            return nothing(f"{problem} To answer the wait that is open now, give --step {step}.")
        return nothing(f"{problem} To leave a signal for the job's next wait, use --any-wait.")

    def _is_awaited_by(self, row: StepRow) -> bool:
        return row.name == self.name if row.sort == "wait_for" else self.name in (row.signals or ())

    def _is_pending(self, database: Database) -> bool:
        return any(one.name == self.name for one in steps.pending_signals(database, self.job, MAX_STEPS))


def _matching_places(typed: str, names: Sequence[str], masked: Sequence[str]) -> list[int]:
    """Return the indexes of the names that match the typed text exactly, or else loosely or as masked."""
    exact = [place for place, name in enumerate(names) if name == typed]
    return exact or [
        place
        for place, ways in enumerate(zip(names, masked, strict=True))
        if folded(typed) in map(folded, ways)
    ]


def _fingerprint(listening: Listening) -> str:
    """Summarise the job's waits and signals. We leave out their names, which may contain a secret."""
    began = [time.timestamp() for time in listening.began]
    return hashlib.sha256(repr((listening.signals_sent, listening.waits_begun, began)).encode()).hexdigest()


def offer_signal(job: str, listening: Listening, shown_names: Sequence[str]) -> Offer:
    """Offer to send a signal. Read `listening` before the rest of the page, so that it is never newer."""
    if listening.names and shown_names:
        reach = f"{either(shown_names)} answers the wait shown here, and no later one. Any other name"
        question = f"The signal {reach} is kept for the job's next wait for it."
    else:
        question = "No step waits for a signal now. The job keeps this one for its next wait of that name."
    return Offer(SendSignal(job, _fingerprint(listening)), question)
