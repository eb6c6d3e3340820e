"""Answering the wait that a job's page showed, and no later one."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from mainline_jobs.errors import JobFinished, NoSuchJob
from mainline_jobs.insight.jobs import find_job
from mainline_jobs.insight.opening import open_job
from mainline_jobs.insight.signalling import recording_signal
from mainline_jobs.insight.text import either
from mainline_jobs.insight.typing_slips import folded, tidied
from mainline_jobs.orders.order import Offer, Order, Receipt, nothing
from mainline_jobs.steps import signals
from mainline_jobs.store import Database
from mainline_jobs.store.reading import jobs
from mainline_jobs.store.reading.listening import Listening, read_listening


@dataclass(frozen=True)
class SendSignal(Order):
    job: str
    shown: str
    name: str = ""  # As it was typed, or as the page showed it with a secret masked.
    payload: object = None

    @property
    def subject(self) -> str:
        return f"job {self.job}"

    def objection(self, database: Database) -> str | None:
        return self._objection(read_listening(database, self.job))

    def _objection(self, listening: Listening) -> str | None:
        if _digest(listening) == self.shown:
            return None
        return "the job has had another signal, or has left that wait, since that page was shown."

    def act(self, database: Database) -> Receipt:
        # Workers and the app take no turns with operators. So the waits are checked as they are read here,
        # and the signal is addressed to one of them.
        listening = read_listening(database, self.job)
        if objection := self._objection(listening):
            return nothing(objection)
        mask = open_job(database, self.job, jobs.contents(database, self.job).message).mask
        masked = list(map(mask.name, listening.names))
        meant = _meant(self.name, listening.names, masked)
        if len({listening.names[place] for place in meant}) > 1:
            return nothing(f"{tidied(self.name)} could be several of the job's signals. Type the whole name.")
        name = listening.names[meant[0]] if meant else tidied(self.name)
        wait = listening.began[meant[0]] if meant else None
        try:
            query = recording_signal(database, self.job, name)
            signals.send(query, self.job, name, self.payload, for_wait=wait)
            dead = find_job(database, self.job).state == "dead"
        except (JobFinished, NoSuchJob) as error:
            return nothing(str(error))
        sent = f"Sent the signal {mask.name(name)}"
        if dead:
            return Receipt(f"{sent}, but the job is dead, and keeps it for its retry.", "partial")
        if meant and read_listening(database, self.job).signals_sent > listening.signals_sent + 1:
            return Receipt(f"{sent}, but another came meanwhile, and may have answered that wait.", "partial")
        if not meant:
            return Receipt(f"{sent}, but no step waits for it. The job keeps it for a later wait.", "partial")
        return Receipt(f"{sent}.")


def _meant(typed: str, names: Sequence[str], masked: Sequence[str]) -> list[int]:
    exact = [place for place, name in enumerate(names) if name == typed]
    return exact or [
        place
        for place, ways in enumerate(zip(names, masked, strict=True))
        if folded(typed) in map(folded, ways)
    ]


def _digest(listening: Listening) -> str:
    """Without the names, which may hold a secret."""
    began = [time.timestamp() for time in listening.began]
    return hashlib.sha256(repr((listening.signals_sent, listening.waits_begun, began)).encode()).hexdigest()


def offer_signal(job: str, listening: Listening, shown_names: Sequence[str]) -> Offer:
    """`listening` must have been read before the rest of what is shown."""
    if listening.names and shown_names:
        reach = f"{either(shown_names)} answers the wait shown here, and no later one. Any other name"
        question = f"The signal {reach} is kept for the job's next wait for it."
    else:
        question = "No step waits for a signal now. The job keeps this one for its next wait of that name."
    return Offer(SendSignal(job, _digest(listening)), question)
