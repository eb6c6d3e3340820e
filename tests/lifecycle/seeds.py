"""Playing one seed, and saying what went wrong."""

import logging
import re
from random import Random

import pytest

from tests.lifecycle.rules.records import Violation
from tests.lifecycle.scenario import Scenario

_LABEL = re.compile(r"\b(?:j\d+|tick)\b")


def play(site, seed, whole_trace=False):
    """Returns how many moves were judged. A failure gives the seed, and the trace of the jobs concerned."""
    logging.disable(logging.CRITICAL)  # The scripts fail on purpose, and the workers log every rescue.
    with pytest.MonkeyPatch.context() as monkeypatch:
        scenario = Scenario(site, Random(seed), monkeypatch)
        began = site.watch.moves
        try:
            scenario.run()
        except Exception as error:
            lines = scenario.world.trace
            trace = "\n".join(lines if whole_trace else _lines_about(str(error), lines))
            again = f"python -m tests.lifecycle --seed {seed} --runs 1"
            raise Violation(f"Seed {seed}: {error}\n{trace}\nFor the whole trace: {again}") from error
        finally:
            scenario.world.close()
            logging.disable(logging.NOTSET)
    return site.watch.moves - began


def _lines_about(error, trace):
    named = set(_LABEL.findall(error))
    about = [line for line in trace[:-6] if named.intersection(_LABEL.findall(line))]
    return [*about[:3], *about[3:][-17:], "     ...", *trace[-6:]]
