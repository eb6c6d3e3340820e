"""Describing a named limit's use. It makes no queries."""

from collections.abc import Sequence
from dataclasses import dataclass

from mainline_jobs.insight.queues import QueueFacts
from mainline_jobs.insight.text import counted, duration, listed
from mainline_jobs.store.reading.limits import SharedLimit


@dataclass(frozen=True)
class LimitStatus:
    name: str
    kinds: Sequence[str]
    # The most cost allowed in a period. If deploys disagree, we give the rate that has the least room left.
    rate: int | None
    period: float | None
    used: int
    concurrency: int | None
    running: int
    ready: int
    paused: bool
    text: str


def limit_status(limit: SharedLimit, queues: Sequence[QueueFacts]) -> LimitStatus:
    job_counts = [
        job_count for queue in queues for job_count in queue.job_counts if job_count.kind in limit.kinds
    ]
    tightest = min(limit.rates, key=lambda use: use.count - use.used, default=None)
    return LimitStatus(
        limit.name,
        limit.kinds,
        tightest.count if tightest else None,
        tightest.period if tightest else None,
        tightest.used if tightest else 0,
        limit.concurrency,
        sum(job.kind in limit.kinds for queue in queues for job in queue.running),
        sum(job_count.jobs for job_count in job_counts if job_count.state == "ready"),
        limit.paused,
        use_text(limit),
    )


def use_text(limit: SharedLimit) -> str:
    """'the limit llm, of a and b, has used 80 of 100 in 60 s and has 2 of 5 jobs running'."""
    uses = [f"has used {use.used:,} of {use.count:,} in {duration(use.period)}" for use in limit.rates]
    if limit.concurrency is not None:
        uses.append(f"has {sum(limit.running.values()):,} of {counted(limit.concurrency, 'job')} running")
    if not uses:
        return f"no worker declares the limit {limit.name}"
    return f"the limit {limit.name}, of {listed(limit.kinds)}, {listed(uses, len(uses))}"
