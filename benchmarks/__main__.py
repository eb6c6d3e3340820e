"""Run the benchmarks on a temporary PostgreSQL and Redis, and print the medians. It needs Linux."""

import argparse
import compileall
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import report
from benchmarks.awake import keep_awake
from benchmarks.compare import MEASURES, Comparison, Figures
from benchmarks.harness import MAINLINE, PEERS, ROOT, servers
from benchmarks.scenarios import SCENARIOS


def medians(steps: list[tuple[str, Callable[[], Figures]]], rounds: int) -> dict[str, Figures]:
    """Take the steps in turn, round after round, so that a slow spell of the machine falls on everyone."""
    runs: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(rounds):
        for who, step in steps:
            for name, value in step().items():
                runs[who][name].append(value)
                print(f"{who}: {name}: {report.number(value)}", file=sys.stderr)
    return {who: {name: statistics.median(values) for name, values in of.items()} for who, of in runs.items()}


def main() -> None:
    everything = [*MEASURES, *SCENARIOS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", action="append", choices=everything, help="only this measure or scenario")
    parser.add_argument(
        "--peer", action="append", choices=[peer.adapter for peer in PEERS], help="only this peer"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="write the drain rates to this SVG file")
    parser.add_argument("--awake", action="store_true", help="keep the cores from halting, on a shared host")
    options = parser.parse_args()
    chosen = options.only or everything
    measures = [name for name in MEASURES if name in chosen]
    peers = [peer for peer in PEERS if measures and peer.adapter in (options.peer or [peer.adapter])]
    if options.chart and "drain" not in measures:
        parser.error("--chart needs the drain measure")

    # As an installation does. Where Python writes no bytecode, each process would otherwise compile its own.
    for package in ("mainline_jobs", "middleware"):
        compileall.compile_dir(ROOT / package, quiet=1)
    for peer in peers:
        peer.install()
    if options.awake:
        keep_awake()
    with servers() as running:
        comparisons = [Comparison(running, peer) for peer in peers]
        steps = [(one.peer.name, getattr(one, name)) for name in measures for one in comparisons]
        if compared := medians(steps, options.rounds):
            print(report.table(compared), end="\n\n", flush=True)
        if options.chart:
            options.chart.write_text(report.chart(compared, MAINLINE.name))
        steps = [(MAINLINE.name, partial(run, running)) for name, run in SCENARIOS.items() if name in chosen]
        if alone := medians(steps, options.rounds):
            print(report.table(alone))


if __name__ == "__main__":
    main()
