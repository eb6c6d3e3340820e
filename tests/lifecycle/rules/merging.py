"""What idempotency keys, debouncing and batches add to the merging of unique sends."""

from tests.lifecycle import app
from tests.lifecycle.rules.records import SLACK, require


def follow_repeat(job, first):
    require(first.once == job.once, job, f"was taken for a repeat of {first}, which has another key")
    job.stored, job.into = False, first.id
    first.signals += job.signals


def check_keys(records):
    holders = {}
    for job in records.live():
        if job.once and job.id in records.rows:
            require(holders.setdefault(job.once, job) is job, job, "is a second job for its idempotency key")


def debounce(kept, send):
    """The job takes the last send's message and time, up to the earliest deadline."""
    kept.deadline = min(kept.deadline, send.deadline)
    if send.last_sent > kept.last_sent:
        kept.last_sent, kept.message, kept.options = send.last_sent, send.message, send.options
        kept.turn, kept.earliest, kept.due = send.turn, send.earliest, send.due
    kept.earliest = 0.0 if kept.forced else min(kept.earliest, kept.deadline)
    kept.due, kept.idle_since = min(kept.due, kept.deadline), None


def join(kept, send):
    kept.sends = sorted(kept.sends + send.sends)
    require(len(kept.items) <= app.BATCH_SIZE, kept, "has more items than a batch may")
    if len(kept.items) == app.BATCH_SIZE:
        kept.due = 0.0


def seal_batches(records):
    """Sends that have been joined stay together, whatever the time of one that is joined later."""
    for job in records.live():
        if len(job.sends) > 1:
            job.sends = [(job.sends[0][0], job.items)]


def is_full(job, jobs):
    """Whether the next row may have found no room. If the clock was set back, that may be a joined batch."""
    waiting = [one for one in jobs if one.phase == "waiting" and one.sends]
    later = (len(one.items) for one in waiting if one.sent_at > job.sent_at)
    return len(job.items) + max([app.MOST_SENT_ITEMS, *later]) > app.BATCH_SIZE


def check_start(job, got, now, jobs):
    if job.sends:
        require(got["args"] == [job.items], job, f"got the items {got['args']}, and not {job.items}")
    if job.deadline:
        require(job.row.tenant == job.options.get("tenant"), job, "has another tenant than its last send")
    require(now >= job.earliest - SLACK or (job.sends and is_full(job, jobs)), job, "started before its time")


def may_be_passed_over(job):
    """A claim that merges sends into a job leaves it for the next trip, and may close it to further ones."""
    return bool(job.sends or (job.deadline and job.absorbed))
