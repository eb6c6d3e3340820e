import functools
import json
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, StrEnum
from typing import Annotated, Any, Literal
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import dramatiq
import pytest
from pydantic import BaseModel, Field, SecretStr, field_validator

from mainline_jobs import MessageError, actor, current_job
from mainline_jobs.testing import open_sandbox
from mainline_jobs.typed.function import Types, dump_returned, restore_returned
from tests.cli.in_process import command_fixture  # noqa: F401
from tests.middleware.support import total
from tests.support import count_states, endings, wait_for_state

pytestmark = pytest.mark.dramatiq

ID = UUID("0190b7a2-58f4-7c11-8000-00000000002a")


class Size(Enum):
    SMALL = 1
    LARGE = "large"


class Colour(StrEnum):
    RED = "red"


@dataclass
class Line:
    price: Decimal
    size: Size = Size.SMALL
    colour: Colour = Colour.RED


@dataclass
class GiftLine(Line):
    note: str = ""


@dataclass(eq=False)
class Reading:
    values: list[float] = field(default_factory=list)


class Order(BaseModel):
    id: UUID = Field(default_factory=uuid4, alias="orderId")
    lines: list[Line] = []


class Patch(BaseModel):
    name: str | None = None
    email: str | None = None


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Login(BaseModel):
    password: SecretStr


class Doubling(BaseModel):
    n: int

    @field_validator("n")
    @classmethod
    def double(cls, n):
        return 2 * n


def taking(annotation):
    def take(value): ...

    take.__annotations__["value"] = annotation
    return take


def round_trip(annotation, value):
    types = Types("take", taking(annotation), ["value"])
    args, kwargs, places = types.dump_arguments([value], {})
    return types.restore_arguments(json.loads(json.dumps(args)), kwargs, places)[0][0]


@pytest.fixture
def sandbox(broker, url):
    with open_sandbox(broker, url) as sandbox:
        yield sandbox


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (UUID, ID),
        ("UUID | None", ID),
        (date, date(2030, 1, 31)),
        (time, time(2, 30, 0, 1)),
        (timedelta, -timedelta(days=400, microseconds=1)),
        (Decimal, Decimal("19.90")),
        (Decimal, Decimal("0.12345678901234567890123456789012345")),
        (Size, Size.LARGE),
        (bytes, b"\0\xff"),
        (set[int], {1}),
        (dict[UUID, list[tuple[date, Line]]], {ID: [(date(2030, 1, 31), Line(Decimal("1.50")))]}),
        (Order, Order(lines=[Line(Decimal(2), Size.LARGE)])),
        (Annotated[Cat | Dog, Field(discriminator="kind")], Dog()),
        (Cat | Dog, Dog()),
        (Reading, Reading([float("nan"), float("inf")])),
    ],
)
def test_a_value_comes_back_with_its_types(annotation, value):
    assert repr(round_trip(annotation, value)) == repr(value)


@pytest.mark.parametrize(
    "moment",
    [
        datetime.fromisoformat("2030-01-31T02:00:00.000001"),
        datetime(2030, 1, 31, tzinfo=UTC),
        datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")),
    ],
)
def test_a_time_keeps_its_moment_and_offset_in_the_hour_that_repeats_too(moment):
    assert round_trip(list[datetime], [moment])[0].isoformat() == moment.isoformat()


def test_a_model_remembers_which_fields_were_given():
    assert round_trip(Patch, Patch(name=None)).model_dump(exclude_unset=True) == {"name": None}


@pytest.mark.parametrize(
    ("annotation", "value", "reason"),
    [
        (Any, ID, "has no annotation"),
        ("Unimported", ID, "'Unimported' is not defined"),
        (str, ID, "would not come back equal as str"),
        (date, datetime(2030, 1, 31, 2, tzinfo=UTC), "would not come back equal as date"),
        (dict[str, Any], {"id": ID}, "would not come back equal"),
        (Line, GiftLine(Decimal(1), note="hunter2"), "serializable), and would not come back equal as Line"),
        (Line, Line("hunter2"), "price: "),
        (Login, Login(password="hunter2"), "would not come back equal"),
        (Doubling, Doubling(n=1), "would not come back equal"),
        (ZeroDivisionError, ZeroDivisionError("hunter2"), "would not come back equal"),
    ],
)
def test_a_value_that_would_not_come_back_equal_is_refused_by_name(annotation, value, reason):
    with pytest.raises(MessageError, match=r"'take' cannot be sent: argument 1 \('value'\)") as error:
        round_trip(annotation, value)
    assert reason in str(error.value)
    assert "hunter2" not in str(error.value)


def test_what_json_can_hold_arrives_as_json_has_it_whatever_the_annotation(routed, sandbox, ran):
    @routed()
    def work(id: UUID, colour: Colour, pair: tuple[int, int], counts: dict[int, int], day: date):
        ran.append((id, colour, pair, counts, day))

    work.send(str(ID), Colour.RED, (1, 2), {1: 2}, date(2030, 1, 31))
    sandbox.drain()
    assert repr(ran) == repr([(str(ID), "red", [1, 2], {"1": 2}, date(2030, 1, 31))])


def test_arguments_and_results_keep_their_types_through_a_retry(database, routed, start_either_worker, ran):
    @routed(store_results=True, min_backoff=1, max_backoff=1)
    async def price(order: Order, *days: date, rate: Decimal, **sizes: Size) -> Line:
        ran.append((order.model_copy(deep=True), days, rate, sizes))
        order.lines.clear()
        if current_job().attempt == 1:
            raise ConnectionError
        return Line(rate)

    order, day = Order(lines=[Line(Decimal(1))]), date(2030, 1, 31)
    start_either_worker()
    message = price.send(order, day, rate=Decimal("0.10"), hat=Size.LARGE)
    assert message.get_result(block=True, timeout=30_000) == Line(Decimal("0.10"))
    assert ran == 2 * [(order, (day,), Decimal("0.10"), {"hat": Size.LARGE})]
    [(stored,)] = database.query("SELECT message::text || result::text FROM dramatiq.queue")
    assert not any(name in stored for name in ("Order", "Line", "Decimal", __name__))


def test_types_pass_through_pipelines_groups_and_callbacks(broker, routed, sandbox, ran):
    @routed()
    def priced(message: dict, line: Line):
        ran.append(("callback", message["args"], line))

    @routed(on_success="priced")
    def price(id: UUID) -> Line:
        return Line(Decimal("1.50"))

    @routed(store_results=True)
    def bill(day: date, line: Line) -> dict[date, Decimal]:
        return {day: line.price}

    @routed()
    def report(id: UUID):
        ran.append(("report", id))

    day = date(2030, 1, 31)
    pipeline = (price.message(ID) | bill.message(day)).run()
    sandbox.drain()
    assert pipeline.get_result() == {day: Decimal("1.50")}
    assert broker.backend.get_result(pipeline.messages[-1].message_id) == {day: Decimal("1.50")}
    group = dramatiq.group([bill.message(day, Line(Decimal(n))) for n in (1, 2)])
    group.add_completion_callback(report.message(ID))
    group.run()
    sandbox.drain()
    assert ran == [("callback", [str(ID)], Line(Decimal("1.50"))), ("report", ID)]
    with pytest.raises(MessageError, match=r"'bill' cannot be sent: argument 1 \('day'\)"):
        (price.message(ID) | bill.message(ID)).run()


def test_the_sandbox_compares_typed_arguments(broker, routed, sandbox):
    work = routed(actor_name="work")(taking(UUID))
    broker.enqueue_many([work.message(ID)])
    assert sandbox.assert_sent(work, value=ID).args == (ID,)
    sandbox.assert_not_sent(work, uuid4())


def test_annotations_are_found_through_decorators_and_on_generic_actors(broker, routed, sandbox, ran):
    def logged(fn):
        return functools.wraps(fn)(lambda *args, **kwargs: fn(*args, **kwargs))

    @routed()
    @logged
    def decorated(id: "UUID", other: "Unimported" = None):  # noqa: F821
        ran.append(id)

    broker.registry.add_kind("Generic", queue="work")

    class Generic(dramatiq.GenericActor):
        class Meta:
            actor = actor

        def perform(self, id: "UUID"):
            ran.append(id)

    decorated.send(ID)
    Generic.send(ID)
    sandbox.drain()
    assert ran == [ID, ID]


def test_a_job_may_send_itself_again_with_other_typed_arguments(broker, routed, sandbox, ran):
    @routed()
    def work(day: date):
        ran.append(day.day)
        if day.day == 1:
            broker.enqueue(current_job().message.copy(args=(day + timedelta(1),)))

    work.send(date(2030, 1, 1))
    sandbox.drain()
    assert ran == [1, 2]


@pytest.mark.parametrize("changed", [int, Any])
def test_a_changed_annotation_fails_the_job_which_runs_once_it_is_put_back(
    broker, database, routed, start_either_worker, ran, changed
):
    kind = f"work_{uuid4().hex}"

    def deploy(annotation):
        broker.kinds[kind].types = Types(kind, taking(annotation), ["id"])

    @routed(actor_name=kind, max_retries=1, min_backoff=1, max_backoff=1)
    def work(id: UUID):
        ran.append(id)

    message = work.send(ID)
    deploy(changed)
    start_either_worker()
    wait_for_state(database, message, "dead")
    assert endings(database, message) == [("retry", "MessageError"), ("dead", "MessageError")]
    [(error,)] = database.query("SELECT DISTINCT error FROM dramatiq.history")
    assert "argument 1 ('id') cannot be restored" in error
    assert total("river_job_count_total", kind=kind, status="error") == 2
    deploy(UUID)
    broker.control.retry(message)
    wait_for_state(database, message, "done")
    assert ran == [ID]


def test_a_result_is_refused_or_kept_apart_from_plain_ones(broker, database, routed, sandbox):
    @routed(store_results=True)
    def work(which: str) -> UUID:
        return {"typed": ID, "text": str(ID), "alike": {"mainline:typed": 1}, "wrong": Size.SMALL}[which]

    sent = [work.send(which) for which in ("typed", "text", "alike")]
    sandbox.drain()
    assert [message.get_result() for message in sent] == [ID, str(ID), {"mainline:typed": 1}]
    work.send("wrong")
    with pytest.raises(MessageError, match="its result cannot be encoded"):
        sandbox.drain()
    assert count_states(database) == {"done": 3, "dead": 1}
    del broker.kinds["work"]
    with pytest.raises(MessageError, match="Import the module"):
        sent[0].get_result()
    with pytest.raises(MessageError, match="Import the module"):
        work.send(ID)


def test_a_functions_value_is_stored_by_its_return_annotation():
    def pair(n) -> tuple[Colour, int]: ...
    def order() -> "Order": ...

    for fn, value, back in [
        (functools.partial(pair, 1), (Colour.RED, 1), (Colour.RED, 1)),
        (order, Order(orderId=ID), Order(orderId=ID)),
        (Line, Line(Decimal(1)), Line(Decimal(1))),
        (lambda: None, (1, 2), [1, 2]),
        (order, None, None),
    ]:
        assert repr(restore_returned("step", fn, dump_returned("step", fn, value))) == repr(back)
    with pytest.raises(MessageError, match=r"'step' ran.*no annotation"):
        dump_returned("step", lambda: ID, ID)


def test_the_send_command_reads_values_by_the_annotations(command, database, url):
    more = """
        from dataclasses import dataclass
        from datetime import date
        from decimal import Decimal
        from uuid import UUID

        @dataclass
        class Trip:
            day: date

        registry.add_kind("book", queue="media")

        @actor
        def book(id: UUID, price: Decimal, trip: Trip | None, seats: int): ...
    """
    for trip in '{"day": "2030-01-31"}', "null":
        done = command(
            "send", "book", ID.hex, "19.90", f"trip={trip}", "seats=x", more=more, DATABASE_URL=url
        )
        assert done.exit_code == 0, done.output
    stored = [json.loads(text) for (text,) in database.query("SELECT message::text FROM dramatiq.queue")]
    assert [(one["args"], one["kwargs"], one["options"]["typed_arguments"]) for one in stored] == [
        ([str(ID), "19.90"], {"trip": {"day": "2030-01-31"}, "seats": "x"}, [0, 1, "trip"]),
        ([str(ID), "19.90"], {"trip": None, "seats": "x"}, [0, 1]),
    ]
    refused = command("send", "book", "nonsense", "1", "null", "1", more=more, DATABASE_URL=url)
    assert refused.exit_code == 1
    assert "argument 1 ('id') does not fit UUID" in refused.stderr


def test_an_app_that_sends_plain_data_imports_none_of_this(app):
    app.write("""
        from uuid import UUID
        registry.add_queue("work", budget=1)
        registry.add_kind("work", queue="work")

        @actor(store_results=True)
        def work(id: UUID) -> list[str]:
            return [name for name in sys.modules if name.startswith(("pydantic", "mainline_jobs.typed"))]
    """)
    app.worker()
    code = "print(work.send_with_options(args=['7'], priority=1).get_result(block=True), work(7))"
    assert app.python(code) == "[] []"
