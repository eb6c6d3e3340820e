"""The worst waits that `waits.ended` finds in a period, against generated waits."""

import random
from collections import Counter
from math import ceil, floor

import pytest

from mainline_jobs.store.reading import history, waits
from tests.insight.blame.past import Past

# Few enough that no summary has to leave a tenant out.
TENANTS = [None, "a", "b", "c"]


def generate(rng, ends):
    """Waits as (kind, tenant, ready, started), which end at or near each of `ends`."""
    made = []
    for end in ends:
        # A kind with only one wait cannot hide its loss behind a longer one.
        for seconds in (2.25, 400.25):
            made.append((f"alone{len(made)}", None, end - seconds, end))
    for quarters in rng.sample(range(8, 1200), 60):  # No two are equally long.
        end = rng.choice(ends) - rng.randrange(20)
        made.append((f"shared{rng.randrange(4)}", rng.choice(TENANTS), end - quarters / 4, end))
    return made


def store(database, made):
    database.query(
        """
        INSERT INTO dramatiq.queue (
            message_id, queue_name, kind, tenant, state, sent_at, run_at, started_at, mtime
        )
        SELECT gen_random_uuid(), 'work', kind, tenant, 'done',
            to_timestamp(ready), to_timestamp(ready), to_timestamp(started), to_timestamp(started + 0.125)
        FROM unnest(%s, %s::text[], %s, %s) AS job (kind, tenant, ready, started)
        """,
        [list(column) for column in zip(*made, strict=True)],
    )


def longest_of_each_tenant(made):
    by_length = sorted(made, key=lambda wait: wait[3] - wait[2])
    return Counter({wait[:2]: wait for wait in by_length}.values())


@pytest.mark.parametrize(("span", "width", "wide"), [(300, 1, 10), (2400, 1, 120), (20_000, 10, 1800)])
def test_a_long_period_has_the_worst_of_the_waits_that_overlap_it(database, span, width, wide):
    rng = random.Random(span)
    now = Past(database, ago=0).start.timestamp()
    # The edges are well inside wide summaries, whatever the time is.
    first = (now - span - wide - 900) // wide * wide
    last = first + span // wide * wide
    since, until = first - wide * 0.6 + 0.25, last + wide * 0.4 + 0.25
    edges = [since, first, first + wide, (first + last) // 2, last - wide, last, until]
    ends = [floor(edge) + offset for edge in edges for offset in (-width - 0.5, -0.5, 0, 0.5, width + 0.5)]
    ends += [first - wide - 0.5, first - wide + 0.5, floor(until) + wide // 3, until + 300, until + 600]
    made = generate(rng, ends)
    store(database, made)

    # Beyond the narrowest width, the period is rounded out to whole summaries.
    after, before = (since, until) if width == 1 else (since // width * width, ceil(until / width) * width)
    overlapping = [wait for wait in made if wait[2] < before and wait[3] >= after]
    assert 0 < len(overlapping) < len(made)

    # The summaries end before the period, inside a wide summary, in the last part, and after everything.
    for summarised in (first - 2 * wide - 30, (first + last) // 2 + 3, last + 1, now):
        database.query("SELECT dramatiq.summarise_until(to_timestamp(%s))", [summarised])
        known = history.coverage(database)
        found = waits.ended(database, known, since, until, width, ["work"])
        assert Counter((w.kind, w.tenant, w.since, w.until) for w in found) == longest_of_each_tenant(
            overlapping
        )


@pytest.mark.parametrize("tenants", [8, 9, 60])
def test_a_kinds_eight_worst_served_tenants_are_found_among_any_number(database, tenants):
    rng = random.Random(tenants)
    start = Past(database, ago=3000).start.timestamp()
    lengths = rng.sample(range(2, 500), 2 * tenants)
    # Each ends in a summary of its own.
    made = [("k", f"t{n % tenants}", start + 10 * n - took, start + 10 * n) for n, took in enumerate(lengths)]
    store(database, made)
    database.query("SELECT dramatiq.summarise_until(date_trunc('second', now()))")
    found = waits.ended(database, history.coverage(database), start - 10, start + 2000, 10, ["work"])
    worst = sorted(longest_of_each_tenant(made), key=lambda wait: wait[2] - wait[3])[:8]
    assert sorted((wait.kind, wait.tenant, wait.since, wait.until) for wait in found) == sorted(worst)
