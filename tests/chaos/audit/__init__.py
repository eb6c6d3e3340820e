"""The promises. Each check takes a History, and yields a line for each time that its promise was broken."""

from tests.chaos.audit import jobs, limits, sagas, steps, ticks, workers

CHECKS = (*jobs.CHECKS, *limits.CHECKS, *ticks.CHECKS, *steps.CHECKS, *sagas.CHECKS, *workers.CHECKS)


def audit(history):
    """The violations, by the name of the check that found them."""
    found = {check.__name__: list(check(history)) for check in CHECKS}
    return {name: lines for name, lines in found.items() if lines}
