"""Random jobs as Python source.

A block is a list of statements. A statement is a list of lines and of the blocks that are indented under
them, so that `shrinking` can take a program apart without parsing it.
"""

import linecache
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf
from random import Random

ERRORS = ("Declined", "OutOfStock", "Gateway.Busy", "KeyError", "ConnectionResetError")
CAUGHT = (
    *["Exception"] * 8,
    *["(Exception, Cancelled)"] * 4,
    "Cancelled",
    "BaseException",
    "(Declined, LookupError)",
    "(OSError, ResultFailure)",
)
SIGNALS = ("yes", "no")
EVENTS = ("paid", "sent")
# What a program may be made of, and how often each is chosen.
WEIGHTS = {
    "run": 14,
    "failure": 7,
    "options": 4,
    "sleep": 6,
    "signal": 4,
    "any": 2,
    "event": 2,
    "call": 2,
    "try": 12,
    "with": 3,
    "loop": 3,
    "retry": 3,
    "if": 2,
    "raise": 1,
    "transaction": 7,
    "conflict": 2,
    "savepoint": 12,
    "gather": 5,
    "wait": 5,
    "as_completed": 3,
    "task_group": 4,
    "timeout": 5,
    "dawdle": 3,
    "overrun": 1,
    "refusal": 0.3,
}
FEATURES = (*WEIGHTS, "cancel", "transaction_in_task")
_SIDE_BY_SIDE = {"gather", "wait", "as_completed", "task_group"}
_WAITS = {"sleep", "signal", "any", "event", "call"}


@dataclass(frozen=True)
class Program:
    seed: int
    is_async: bool
    may_be_cancelled: bool
    body: list

    @cached_property
    def source(self):
        head = "async def job():" if self.is_async else "def job():"
        return "\n".join(_lines([[head, [["seen = []"], *self.body, ["return seen"]]]], ""))

    @cached_property
    def code(self):
        name = f"program_{hash(self.source):x}.py"
        linecache.cache[name] = (len(self.source), None, self.source.splitlines(keepends=True), name)
        return compile(self.source, name, "exec")

    def cleans_up_at(self, line):
        """Whether this line is inside an `except` or a `finally`."""
        depth = inf
        for text in reversed(self.source.splitlines()[:line]):
            if (indent := len(text) - len(text.lstrip())) < depth:
                depth = indent
                if text.lstrip().startswith(("except", "finally")):
                    return True
        return False

    def __str__(self):
        return "\n".join(f"{n:3} {line}" for n, line in enumerate(self.source.splitlines(), 1))


def _lines(block, indent):
    for statement in block or [["pass"]]:
        for part in statement:
            yield from [indent + part] if isinstance(part, str) else _lines(part, indent + "    ")


def generate(seed, draft=0, leave_out=()):
    random = Random(f"{seed}/{draft}")
    # By the seed alone, so that the sort of program whose drafts are more often unusable is no rarer.
    is_async = seed % 2 == 1
    writer = _Writer(random, is_async, leave_out)
    body = writer.block(_Place(), random.randint(2, 4))
    return Program(seed, is_async, "cancel" not in leave_out and random.random() < 0.3, body)


@dataclass(frozen=True)
class _Place:
    depth: int = 0
    in_transaction: bool = False
    in_task: bool = False
    guarded: bool = False  # Some enclosing statement may catch an error.
    counter: str | None = None  # The variable of the nearest loop.

    def inner(self, **changes):
        return replace(self, depth=self.depth + 1, **changes)


class _Writer:
    def __init__(self, random, is_async, leave_out):
        self.random = random
        self.is_async = is_async
        # Each program lacks some features, which makes the others meet more often.
        self.features = [f for f in WEIGHTS if f not in leave_out and (f == "run" or random.random() < 0.75)]
        self.transactions_in_tasks = random.random() < 0.3 and "transaction_in_task" not in leave_out
        self.room = random.randint(4, 12)
        self.names = 0
        self.a = "async " if is_async else ""

    def block(self, place, size=None):
        return [self.statement(place) for _ in range(size or self.random.choice((1, 1, 2, 2, 3)))]

    def statement(self, place):
        features = [feature for feature in self.features if self.fits(feature, place)]
        [feature] = self.random.choices(features, [self.weight(feature, place) for feature in features])
        self.room -= 1
        return getattr(self, f"write_{feature}")(place)

    def fits(self, feature, place):
        if feature in _WAITS or feature == "options":
            return not (place.in_transaction and place.in_task)
        if feature in ("run", "failure", "raise"):
            return True
        if feature == "dawdle":
            return place.in_task
        if self.room <= 0 or place.depth >= 3:
            return False
        if feature in _SIDE_BY_SIDE or feature == "timeout":
            return self.is_async and not place.in_transaction
        if feature in ("transaction", "conflict") and self.transactions_in_tasks:
            return not place.in_transaction
        if feature in ("transaction", "conflict", "overrun", "refusal"):
            return not (place.in_transaction or place.in_task)
        return feature != "savepoint" or place.in_transaction

    def weight(self, feature, place):
        """Most programs should get to their end, neither dead of an error nor refused."""
        if feature in ("failure", "raise"):
            return WEIGHTS[feature] * (2 if place.guarded else 0.3)
        if place.in_transaction and feature in _WAITS:
            return WEIGHTS[feature] * 0.15
        return WEIGHTS[feature]

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def fresh(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def hours(self):
        return self.random.randint(1, 5)

    def step(self, method, arguments, options=""):
        owner = f"step.with_options({options})" if options else "step"
        if not self.is_async:
            return [f"seen.append({owner}.{method}({arguments}))"]
        return [f"seen.append(await {owner}.a{method}({arguments}))"]

    def name(self):
        return repr(self.pick("a", "a", "b", "c"))

    def work(self, place, failure="", options=""):
        inputs = self.pick("", "", "len(seen)", place.counter or "7")
        arguments = ", ".join(filter(None, (inputs, failure)))
        # Beside other tasks, what a function finds in `seen` would depend on when it runs.
        as_lambda = self.chance(0.15) and not (place.in_task and "seen" in inputs)
        function = f"lambda: work({arguments})" if as_lambda else f"work, {arguments}".rstrip(", ")
        return self.step("run", f"{self.name()}, {function}", options)

    def failure(self):
        return f"fails={self.pick(*ERRORS)}, times={self.pick(1, 1, 1, 2, 99)}"

    def timeout(self):
        return self.pick("", f", timeout=hours({self.hours()})")

    def write_run(self, place):
        return self.work(place)

    def write_failure(self, place):
        return self.work(place, self.failure())

    def write_options(self, place):
        options = f"max_retries={self.pick(0, 1, 2, 2)}, **HOURLY" + self.pick("", "", ", throws=Declined")
        return self.work(place, self.failure(), self.pick(options, options, "retry_when=once, **HOURLY"))

    def write_sleep(self, place):
        return self.step("sleep", f"{self.name()}, hours({self.hours()})")

    def write_signal(self, place):
        return self.step("wait_for", f"{self.pick(*SIGNALS)!r}{self.timeout()}")

    def write_any(self, place):
        return self.step("wait_for_any", f"{self.name()}, {list(SIGNALS)}{self.timeout()}")

    def write_event(self, place):
        return self.step("wait_for_event", f"event({self.pick(*EVENTS)!r}){self.timeout()}")

    def write_call(self, place):
        children = [self.chance(0.75) for _ in range(self.pick(0, 1, 1, 1, 2))]
        option = self.pick("", ", return_exceptions=True")
        return self.step("call", f"{self.name()}, children({children}, {self.hours()}){option}")

    def write_dawdle(self, place):
        return [f"await dawdle({self.pick(1, 2, 5)})"]

    def write_raise(self, place):
        return [self.pick("raise Mistake", "raise Mistake", "return seen")]

    def write_try(self, place):
        statement = ["try:", self.block(place.inner(guarded=True))]
        shape = self.pick("except", "except", "except", "finally", "both")
        if shape != "finally":
            handler = [["seen.append(describe(error))"], *self.block(place.inner(), 1)[: self.pick(0, 1, 1)]]
            if self.chance(0.02) and "refusal" in self.features and not place.in_task:
                handler.append(["read_response(error)"])
            if self.chance(0.2):
                handler.append([self.pick("raise", "raise", "raise Mistake from error", "return seen")])
            statement += [f"except {self.pick(*CAUGHT)} as error:", handler]
            if self.chance(0.2):
                statement += ["else:", self.block(place.inner(), 1)]
        if shape != "except":
            statement += ["finally:", self.block(place.inner(), 1)]
        return statement

    def write_with(self, place):
        if self.chance(0.4):
            return ["with suppress(Exception):", self.block(place.inner(guarded=True))]
        name = self.fresh("holding")
        body = [self.work(place), ["try:", [["yield"]], "finally:", [self.work(place)]]]
        manager = [f"@{self.a.strip()}contextmanager", f"{self.a}def {name}():", body]
        return [*manager, f"{self.a}with {name}():", self.block(place.inner())]

    def write_loop(self, place):
        counter = self.fresh("i")
        self.room -= 2
        return [f"for {counter} in range({self.pick(2, 2, 3)}):", self.block(place.inner(counter=counter))]

    def write_retry(self, place):
        counter = self.fresh("i")
        inner = place.inner(counter=counter, guarded=True)
        body = [self.write_failure(inner)]
        if self.chance(0.5):
            body = self.block(inner, 1) + body
        return self.retrying(counter, body, "Exception", self.block(inner, 1)[: self.pick(0, 0, 1)])

    def retrying(self, counter, body, caught, between):
        attempt = ["try:", [*body, ["break"]], f"except {caught} as error:"]
        return [f"for {counter} in range(3):", [[*attempt, [["seen.append(describe(error))"], *between]]]]

    def write_if(self, place):
        return ["if len(str(seen)) % 2:", self.block(place.inner()), "else:", self.block(place.inner(), 1)]

    def write_transaction(self, place):
        ending = self.pick("", "", "", "roll_back=True")
        return [f"{self.a}with transaction({ending}):", self.block(place.inner(in_transaction=True))]

    def write_conflict(self, place):
        counter = self.fresh("i") if self.chance(0.7) else None
        inner = place.inner(in_transaction=True, counter=counter or place.counter)
        statement = [f"{self.a}with transaction(conflicts=1):", [self.work(inner), *self.block(inner)[1:]]]
        return self.retrying(counter, [statement], "SerializationFailure", []) if counter else statement

    def write_savepoint(self, place):
        statement = [f"{self.a}with savepoint({self.pick('', 'roll_back=True')}):"]
        statement.append(self.block(place.inner(guarded=True)))
        return self.pick(statement, ["with suppress(Exception):", [statement]])

    def branches(self, place):
        """The definitions of some coroutine functions, and the calls of them."""
        names = [self.fresh("branch") for _ in range(self.pick(2, 2, 3))]
        definitions = []
        for name in names:
            body = self.block(place.inner(in_task=True), self.pick(1, 1, 2))
            definitions += [f"async def {name}():", [*body, [f"return {name!r}"]]]
        return definitions, [f"{name}()" for name in names]

    def write_gather(self, place):
        if self.chance(0.5):
            definitions, calls = self.branches(replace(place, guarded=True))
            gather = f"asyncio.gather({', '.join(calls)}, return_exceptions=True)"
            return [*definitions, f"seen.append(describe(await {gather}))"]
        return self.with_tasks(
            place, lambda tasks: [[f"seen.append(describe(await asyncio.gather(*{tasks})))"]]
        )

    def write_wait(self, place):
        until = self.pick("FIRST_COMPLETED", "FIRST_COMPLETED", "FIRST_EXCEPTION", "ALL_COMPLETED")
        timeout = self.pick("", "", f", timeout={self.hours()} * 3600")
        return self.with_tasks(
            replace(place, guarded=True),
            lambda tasks: [
                [f"await asyncio.wait({tasks}, return_when=asyncio.{until}{timeout})"],
                [f"seen.append([task.done() for task in {tasks}])"],
                *self.block(place.inner(in_task=True), 1)[: self.pick(0, 1)],
            ],
        )

    def write_as_completed(self, place):
        def loop(over):
            body = [
                ["seen.append(describe(await first))"],
                *self.block(place.inner(in_task=True), 1)[: self.pick(0, 1)],
            ]
            return [f"for first in asyncio.as_completed({over}):", body]

        if self.chance(0.75) or place.in_task:
            return self.with_tasks(place, lambda tasks: [loop(tasks)])
        # Given coroutines, as_completed starts them in the order of a set, which differs from run to run.
        steps = f"[step.arun({self.name()}, work, item) for item in range(3)]"
        return [f"for first in asyncio.as_completed({steps}):", [["seen.append(await first)"]]]

    def with_tasks(self, place, body):
        definitions, calls = self.branches(place)
        tasks = self.fresh("tasks")
        return [*definitions, f"async with started({', '.join(calls)}) as {tasks}:", body(tasks)]

    def write_task_group(self, place):
        definitions, calls = self.branches(place)
        group = self.fresh("group")
        body = [[f"{group}.create_task({call})"] for call in calls]
        body += self.block(place.inner(in_task=True), 1)[: self.pick(0, 0, 1)]
        return [*definitions, f"async with asyncio.TaskGroup() as {group}:", body]

    def write_timeout(self, place):
        body = self.block(place.inner())
        body.insert(self.random.randint(0, len(body)), self.pick(self.write_sleep, self.write_signal)(place))
        if self.chance(0.7):
            limited = [f"async with asyncio.timeout({self.hours()} * 3600):", body]
        else:
            name = self.fresh("branch")
            body = [*self.block(place.inner(in_task=True), 1), self.write_sleep(place)]
            limited = [
                f"async def {name}():",
                body,
                f"await asyncio.wait_for({name}(), {self.hours()} * 3600)",
            ]
        return self.falling_back(place, limited) if self.chance(0.85) else limited

    def write_overrun(self, place):
        """A function that never returns, so that its limit passes however slow the machine is."""
        arguments = f"{self.name()}, hang"
        if self.is_async and (self.chance(0.6) or "options" not in self.features):
            return self.falling_back(
                place, ["async with asyncio.timeout(0.005):", [self.step("run", arguments)]]
            )
        if "options" not in self.features:
            return self.work(place)
        options = f"max_retries={self.pick(0, 1)}, time_limit=MOMENT, **HOURLY"
        return self.falling_back(place, self.step("run", arguments, options))

    def falling_back(self, place, statement):
        return ["try:", [statement], "except TimeoutError:", [["seen.append('late')"], self.work(place)]]

    def write_refusal(self, place):
        if self.chance(0.5):
            return self.step("run", f"{self.name()}, return_unstorable")
        return [f"{self.a}with transaction():", [self.step("run", f"{self.name()}, commit_inside")]]
