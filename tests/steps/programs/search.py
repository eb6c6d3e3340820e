"""Looking for a program that goes wrong, and making it small."""

from dataclasses import replace
from itertools import count

from tests.steps.programs.generator import generate
from tests.steps.programs.oracle import foresee
from tests.steps.programs.story import Undetermined
from tests.steps.programs.trial import Trial

# Each program has two trials: one with long runs, and one that crashes between any two things that it does.
_LONG = ("never", "sometimes", "sometimes")
_SHORT = (*["before everything", "after everything"] * 5, "everywhere")


def trials_of(seed, leave_out=()):
    """For the first of the seed's drafts that has only one right outcome."""
    for draft in count():
        program = generate(seed, draft, leave_out)
        try:
            stories = foresee(program)
        except Undetermined:
            continue
        return [Trial(program, stories, plans[seed % len(plans)]) for plans in (_LONG, _SHORT)]


def check(driver, seeds, leave_out=()):
    trials = [trial for seed in seeds for trial in trials_of(seed, leave_out)]
    driver.run(trials)
    return trials


def shrink(driver, failed):
    """A trial that still fails, and from whose program no statement can be taken."""
    while True:
        trials = []
        for body in _smaller(failed.program.body):
            program = replace(failed.program, body=body)
            try:
                stories = foresee(program)
            except (Undetermined, SyntaxError):
                continue
            trials += [Trial(program, stories, plan) for plan in dict.fromkeys(("never", failed.plan))]
        trials.sort(key=lambda trial: len(trial.program.source))
        for start in range(0, len(trials), 8):
            driver.run(some := trials[start : start + 8])
            if smaller := next((trial for trial in some if trial.fault), None):
                failed = smaller
                break
        else:
            return failed


def _smaller(block):
    """The block without one statement, or with one replaced by a block of its own, at any depth."""
    for n, statement in enumerate(block):
        before, after = block[:n], block[n + 1 :]
        if statement != ["yield"] and [["yield"]] not in statement:
            yield before + after
        for m, part in enumerate(statement):
            if isinstance(part, list) and part != [["yield"]]:
                if not any(word in str(part) for word in ("'yield'", "savepoint")):
                    yield before + part + after
                for inner in _smaller(part):
                    yield [*before, [*statement[:m], inner, *statement[m + 1 :]], *after]
