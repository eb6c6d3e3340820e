"""A call gets its own value, or is refused, whatever a deploy or a query has changed."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial
from types import MappingProxyType, SimpleNamespace

import pytest

from mainline_jobs import MessageError, step
from mainline_jobs.steps import inputs

DAY = timedelta(days=1)


@dataclass
class Parcel:
    number: int


class Row:
    def __init__(self, id):
        self.id, self.read_at = id, datetime.now(UTC)

    def ship(self):
        return self.id


def _local(item):
    def ship():
        return item

    return step.run("ship", ship)


SHAPES = {
    "argument": lambda item: step.run("ship", int, item),
    "keyword": lambda item: step.run("ship", dict, item=item)["item"],
    "lambda": lambda item: step.run("ship", lambda: item),
    "default": lambda item: step.run("ship", lambda item=item: item),
    "local function": _local,
    "partial": lambda item: step.run("ship", partial(int, item)),
    "dict": lambda item: step.run("ship", lambda row: row["n"][0], {"n": [item]}),
    "dataclass": lambda item: step.run("ship", lambda parcel: parcel.number, Parcel(item)),
    "object": lambda item: step.run("ship", lambda parcel: parcel.number, SimpleNamespace(number=item)),
    "mapping": lambda item: step.run("ship", lambda row: row["n"], MappingProxyType({"n": item})),
    "dict with an id": lambda item: step.run(
        "ship", lambda row: row["id"], {"id": item, "at": datetime.now(UTC)}
    ),
    "row": lambda item: step.run("ship", Row.ship, Row(item)),
    "method": lambda item: step.run("ship", Row(item).ship),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_loops_items_get_their_own_values_or_are_refused(routed, jobs, refused, ran, shape):
    items = {"reordered": [1, 2, 3], "shifted": [1, 2, 3]}

    @routed()
    def job(name):
        ran.extend([(item, SHAPES[shape](item)) for item in items[name]])
        step.sleep("replay", DAY)

    reordered = job.send("reordered")
    job.send("shifted")
    jobs.drain()
    items.update(reordered=[3, 1, 2], shifted=[0, 1, 2, 3])
    refused("step 'ship' was stored with other arguments")
    assert jobs.broker.job(reordered).state == "done"
    assert len(ran) == 9
    assert all(item == value for item, value in ran)


def test_a_deploy_may_change_a_function_and_add_an_argument(routed, jobs, finish, ran):
    calls = [lambda: step.run("version", lambda: 1), lambda: step.run("price", int, "7")]

    @routed()
    def job():
        ran.append([call() for call in calls])
        step.sleep("replay", DAY)

    job.send()
    jobs.drain()
    calls[:] = [lambda: step.run("version", lambda: 2), lambda: step.run("price", str.strip, "7", None)]
    assert (finish().ending, ran) == ("done", [[1, 7]] * 2)


@pytest.mark.parametrize("change", ["added", "removed"])
def test_an_earlier_step_of_the_same_name_is_refused(routed, jobs, refused, ran, change):
    functions = [lambda: ran.append("mail"), lambda: ran.append("text")]
    code = functions[change == "added" :]

    @routed()
    def job():
        for fn in code:
            step.run("notify", fn)
        step.sleep("replay", DAY)

    job.send()
    jobs.drain()
    before, code[:] = list(ran), functions[change == "removed" :]
    refused("step 'notify' has moved")
    assert ran == before


def test_a_call_with_another_list_is_refused(routed, jobs, refused):
    items, child = [1, 2], routed(actor_name="child")(lambda n: n)
    routed(actor_name="job")(lambda: step.call("all", map(child.message, items))).send()
    jobs.drain("job")
    items.reverse()
    refused("step 'all' was stored with other arguments")


@pytest.mark.parametrize(("annotation", "value"), [(Decimal, Decimal(5)), (Parcel, None), (str, None)])
def test_a_stored_value_follows_its_changed_annotation(routed, jobs, finish, ran, annotation, value):
    def price() -> int:
        return 5

    @routed()
    def job():
        ran.append(step.run("price", price))
        step.sleep("replay", DAY)

    job.send()
    jobs.drain()
    price.__annotations__["return"] = annotation
    last = finish()
    if value is None:
        assert (last.ending, isinstance(last.error, MessageError), ran) == ("dead", True, [5])
    else:
        assert (ran, type(ran[1])) == ([5, value], Decimal)


def test_a_signal_wakes_a_wait_that_a_deploy_has_renamed(routed, jobs, ran):
    names = ["old"]
    message = routed(actor_name="job")(lambda: ran.append(step.wait_for(names[0]))).send()
    jobs.drain()
    names[0] = "new"
    jobs.signal(message, "new", 1)
    assert ([run.ending for run in jobs.drain()], ran) == (["done"], [1])


def test_what_a_call_changes_or_is_not_data_does_not_count(routed, jobs, finish):
    log = []

    @routed()
    def job():
        seen = []
        for item in range(2):
            step.run("note", list.append, log, item)
            step.run("see", lambda client: seen.append(item), object())  # noqa: B023
        step.sleep("replay", DAY)

    job.send()
    assert (finish(replay=True).ending, log) == ("done", [0, 1])


def test_equal_data_has_one_digest_and_a_large_value_is_not_read_whole():
    def digest(value):
        return inputs.of_run(print, [value], {}, "").arguments

    class Counted(int):
        reads = 0

        def __str__(self):
            Counted.reads += 1
            return "1"

    cycle = []
    cycle.append(cycle)
    assert (
        digest({"a": {1, 2}, "b": (3,)}) == digest({"b": [3], "a": {2, 1}}) != digest({"a": {1, 2}, "b": [4]})
    )
    assert digest(cycle)
    assert digest([[Counted(1)] * 1000] * 1000)
    assert Counted.reads <= 200
