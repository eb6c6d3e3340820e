"""Writes the metrics' reference from the instruments' definitions and the generated Prometheus rules."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from itertools import groupby

import yaml

from mainline_jobs import Registry, monitoring
from mainline_middleware.telemetry import instruments
from mainline_middleware.telemetry.instruments import DEFAULT_PREFIX, Instrument
from mainline_middleware.telemetry.series import BOUNDS


def markdown() -> str:
    """The page's sections, from its first second-level heading on."""
    bounds = ", ".join(f"{bound:g}" for bound in BOUNDS)
    rules = _rules()
    recorded = [(f"`{name}`", comment) for comment, rule in rules if (name := rule.get("record"))]
    alerts = [(f"`{name}`", comment, rule["for"]) for comment, rule in rules if (name := rule.get("alert"))]
    sections = [
        "## From each worker",
        _series(instruments.WORKER),
        "## From the dashboard",
        _series(instruments.DASHBOARD),
        "## From a web app",
        _series(instruments.WEB_APP),
        "## Labels",
        _table(("Label", "Value"), [(f"`{name}`", text) for name, text in instruments.LABELS.items()]),
        f"The histograms' buckets end at {bounds} seconds.",
        "## Recorded series",
        _table(("Series", "Meaning"), recorded),
        "## Alerts",
        _table(("Alert", "Fires when", "For"), alerts),
    ]
    return "\n\n".join(sections) + "\n"


def _rules() -> list[tuple[str, dict[str, str]]]:
    """Each rule that `mainline-jobs monitoring` writes for a sample queue, with the comment above it."""
    registry = Registry()
    registry.add_queue("sample", budget=1, max_wait=timedelta(seconds=1))
    text = monitoring.render(registry.queues.values(), DEFAULT_PREFIX, "localhost")["rules.yml"]
    lines = text.partition("    rules:\n")[2].splitlines()
    # Runs of comment lines and of other lines alternate, and each run of the latter is one rule.
    runs = [list(run) for _, run in groupby(lines, lambda line: line.lstrip().startswith("#"))]
    rules = []
    for comment, body in zip(runs[::2], runs[1::2], strict=True):
        [rule] = yaml.safe_load("\n".join(body))
        rules.append((" ".join(line.lstrip("# ") for line in comment), rule))
    return rules


def _series(served: Iterable[Instrument]) -> str:
    rows = [
        (
            f"`{one.prometheus_name(DEFAULT_PREFIX)}`",
            one.type,
            ", ".join(f"`{label}`" for label in one.labels),
            one.description,
        )
        for one in served
    ]
    return _table(("Series", "Type", "Labels", "Meaning"), rows)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))
