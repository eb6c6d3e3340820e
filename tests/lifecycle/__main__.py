"""Run the model of a job's life cycle on seed after seed: `python -m tests.lifecycle --minutes 30`."""

import argparse
import itertools
import secrets
import sys
import time
from math import inf

from mainline_jobs.local.scratch import scratch_database
from tests.lifecycle.rules.records import Violation
from tests.lifecycle.seeds import play
from tests.lifecycle.site import Site


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.lifecycle", description=__doc__)
    parser.add_argument("--minutes", type=float, help="how long to go on for; 1 unless --runs is given")
    parser.add_argument(
        "--seed", type=int, default=secrets.randbelow(10**9), help="the first; random by default"
    )
    parser.add_argument(
        "--runs", type=int, help="the most seeds to try. With 1, a failure has its whole trace"
    )
    arguments = parser.parse_args()
    deadline = time.monotonic() + 60 * (arguments.minutes or (inf if arguments.runs else 1))
    runs = moves = failures = 0
    with scratch_database() as url, Site(url) as site:
        for seed in itertools.islice(itertools.count(arguments.seed), arguments.runs):
            if time.monotonic() > deadline:
                break
            runs += 1
            try:
                moves += play(site, seed, whole_trace=arguments.runs == 1)
            except Violation as violation:
                failures += 1
                print(violation, end="\n\n", flush=True)
                if not isinstance(violation.__cause__, Violation) and arguments.runs == 1:
                    raise violation.__cause__ from None
            if runs % 12 == 0:
                site.vacuum()
    print(f"{runs:,} seeds from {arguments.seed}, {moves:,} moves judged, {failures} failed.")
    return int(failures > 0)


sys.exit(main())
