"""Check many generated programs, on DATABASE_URL's server or on a temporary one."""

import argparse
import gc
import logging
import sys
import warnings
from collections import Counter

from psycopg.conninfo import make_conninfo

from mainline_jobs.local import scratch_database
from tests.steps.programs.driver import open_driver
from tests.steps.programs.generator import FEATURES
from tests.steps.programs.search import check, shrink

_BATCH = 100


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.steps.programs", description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help="how many programs")
    parser.add_argument("--seed", type=int, default=1, help="the first program's seed; the next has one more")
    parser.add_argument("--leave-out", nargs="+", default=(), choices=FEATURES, metavar="FEATURE")
    parser.add_argument("--show", type=int, default=3, help="how many failures to shrink and print")
    parser.add_argument("--patience", type=float, default=60, help="the seconds after which a run has hung")
    options = parser.parse_args()
    gc.set_threshold(50_000)  # Collecting would otherwise take much of the time.
    logging.disable()  # The programs fail on purpose.
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")

    seeds, totals, failed = range(options.seed, options.seed + options.count), Counter(), {}
    with scratch_database() as url:
        # No crash here takes the server with it, so a commit need not wait for the disk.
        url = make_conninfo(url, options="-c synchronous_commit=off")
        with open_driver(url, options.patience) as driver:
            for start in range(0, len(seeds), _BATCH):
                for trial in check(driver, seeds[start : start + _BATCH], options.leave_out):
                    totals.update(runs=trial.runs, crashes=trial.crashes, repeats=trial.repeats)
                    if trial.fault and trial.program.seed not in failed:
                        failed[trial.program.seed] = trial
                        print(
                            f"Seed {trial.program.seed}, crashing {trial.plan}: {trial.fault:.200}",
                            flush=True,
                        )
                if (done := start + _BATCH) % 1000 == 0:
                    print(f"{done:,} programs so far, of which {len(failed):,} failed.", flush=True)
            for trial in list(failed.values())[: options.show]:
                print(f"\n{shrink(driver, trial).report()}", flush=True)
    print(
        f"\n{len(failed):,} of {len(seeds):,} programs failed, in {totals['runs']:,} runs with "
        f"{totals['crashes']:,} crashes and {totals['repeats']:,} allowed repeats."
    )
    return bool(failed)


sys.exit(main())
