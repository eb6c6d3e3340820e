"""A few of the model's seeds, the same ones each time. `python -m tests.lifecycle` goes on to others."""

import pytest

from tests.lifecycle.seeds import play
from tests.lifecycle.site import Site

SEEDS_EACH = 6


@pytest.mark.parametrize("first", range(0, 4 * SEEDS_EACH, SEEDS_EACH))
def test_every_job_keeps_to_its_life_cycle_whatever_happens_to_it(empty_url, first):
    with Site(empty_url) as site:
        for seed in range(first, first + SEEDS_EACH):
            play(site, seed)
