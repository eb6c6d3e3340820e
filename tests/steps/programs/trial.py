"""A program as one job on the product, and whether it ends as the oracle did."""

from collections import Counter, defaultdict
from random import Random

# For each plan, the sides of an effect, a record or a commit on which a run may crash, and the chance of it.
# A run that crashes at every point does one new thing at most, so the longer runs need plans of their own.
PLANS = {
    "never": ((), 0),
    "sometimes": (("before", "after"), 0.12),
    "before everything": (("before",), 1),
    "after everything": (("after",), 1),
    "everywhere": (("before", "after"), 1),
}


class Trial:
    """One job, through all of its runs."""

    def __init__(self, program, stories, plan):
        self.program, self.stories, self.plan = program, stories, plan
        self.random = Random(program.seed)
        self.id = None
        self.hour = self.failed_attempts = self.runs = self.crashes = self.repeats = 0
        self.log = []
        self.fault = None
        self.ending = None  # The state, with the result or the error's name.
        self.points = set()  # Those that have had their chance to crash.
        self.tries = defaultdict(list)  # When each call was tried. A repeat after a crash is the same try.
        self.performed = {}  # By call and try, the number of crashes before it last ran.
        self.final = set()  # Calls whose function must never start again.
        self.furthest = Counter()  # For each attempt, how many endings its runs have seen.
        self.children = Counter()
        self.cancel = "not yet"
        self.read_unstorable = False

    @property
    def story(self):
        return self.stories[min(self.failed_attempts, len(self.stories) - 1)]

    def fail(self, fault):
        if self.fault is None:
            self.fault = fault
            self.log.append(f"  FAULT: {fault}")

    def check_the_end(self, state, rows):
        story = self.stories[-1]
        if self.ending is None:
            return self.fail(f"it is {state} after {self.hour} hours, and should be {story.state}")
        ending, result = self.ending
        if self.read_unstorable:
            story = None
        elif ending != story.state or not (
            result in story.result if ending == "dead" else result == story.result
        ):
            self.fail(f"it ended {ending} with {result}, and should be {story.state} with {story.result}")
        if state != ending or len(set(rows)) < len(rows):
            self.fail(f"it ended {ending}, and is stored as {state} with the rows {rows}")
        if story is None:
            return self.ending == ("dead", "StepError") or self.fail("a refusal was swallowed")
        attempts = self.failed_attempts + 1
        if attempts < len(self.stories) or (story.last and attempts > len(self.stories)):
            self.fail(f"it made {attempts} attempts, and should make {len(self.stories)}")
        if missing := {effect for one in self.stories for effect in one.effects} - set(self.performed):
            self.fail(f"these tries never ran: {sorted(missing)}")
        if sorted(rows) != sorted(map(repr, story.rows)):
            self.fail(f"its rows are {sorted(rows)}, and should be {sorted(story.rows)}")
        allowed = {name for one in self.stories for name in one.children}
        needed = {name for name, needed in story.children.items() if needed}
        if not needed <= set(self.children) <= allowed or set(self.children.values()) - {1}:
            self.fail(f"its children ran as {dict(self.children)}, and should be {sorted(needed)}")

    def report(self):
        moves = "".join(
            f"\n  hour {hour}: {' '.join(map(str, move))}" for hour, *move in self.stories[-1].moves
        )
        endings = "".join(f"\n  hour {hour}: {call} gives {what}" for call, what, hour in self.story.endings)
        return (
            f"Seed {self.program.seed}, crashing {self.plan}: {self.fault}\n{self.program}\n"
            f"From outside:{moves or ' nothing'}\nWith no replay:{endings}\nOn the product:\n"
        ) + "\n".join(self.log[-40:])
