"""What a deploy would leave behind is reported before it is due."""

import json
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from uuid import UUID

from click.testing import CliRunner

from mainline_jobs.cli import main
from mainline_jobs.insight.doctor import examine
from mainline_jobs.web.app import build

WEEK = timedelta(days=7)


@dataclass
class Order:
    id: int


def findings(database, release):
    found = examine(database, release.broker.registry, kinds=release.broker.kinds).findings
    return [(one.severity, one.problem) for one in found if one.check == "arguments"]


def test_doctor_finds_each_sort_of_misfit_and_quotes_no_argument(release, database):
    before, after = release(), release()

    def priced(price: Decimal, *_): ...
    def repriced(price: UUID, *_): ...
    def retyped(order: Order, note: str = ""): ...

    sound = before.add("sound")
    after.add("fine", lambda *args, extra=1: None, formerly=["sound"])
    shrunk, _ = before.add("shrunk"), after.add("shrunk", lambda: None)
    typed, _ = before.add("typed", priced), after.add("typed", repriced)
    plain, _ = before.add("plain"), after.add("plain", retyped)
    gone = before.add("gone")
    before.enter()
    sound.send("hunter2")
    plain.send({"id": 1}, None)
    assert findings(database, after) == []

    first = shrunk.send_with_options(args=["hunter2"], delay=WEEK)
    shrunk.send("hunter2")
    before.broker.control.cancel(shrunk.send(1))
    typed.send(Decimal("19.90"))
    plain.send("hunter2")
    gone.send()
    sound.send_with_options(on_failure=shrunk)
    before.broker.schedules.set("weekly", sound.message() | shrunk.message(), every=WEEK)
    assert findings(database, before) == [], "the app that sent them can run them"

    found = findings(database, after)
    expected = [
        ("warning", "1 waiting job of gone", "it has no actor 'gone'"),
        ("warning", "1 waiting job of plain", "does not fit Order"),
        ("error", "2 waiting jobs of shrunk", "too many positional arguments"),
        ("error", "1 waiting job of sound", "for shrunk, too many"),
        ("error", "1 waiting job of typed", "does not fit UUID"),
        ("error", "1 stored schedule of sound, such as weekly", "for shrunk, too many"),
    ]
    for (severity, problem), (wanted, *parts) in zip(found, expected, strict=True):
        assert (severity, [part for part in parts if part in problem]) == (wanted, parts), problem
    assert first.message_id[:10] in found[2][1]
    assert "hunter2" not in str(found)
    assert "19.9" not in str(found)


def test_a_schedule_whose_kind_is_renamed_without_formerly_is_reported_everywhere_at_once(
    release, database, url, rename
):
    before, careless, mended = release(), release(), release()
    before.broker.schedules.set("acme", before.add("digest").message(), every=WEEK)
    careless.add("summary")
    mended.add("summary", formerly=["digest"])

    def reports():
        failing = CliRunner().invoke(main, ["schedules", "--failing", "--json"], env={"DATABASE_URL": url})
        overview = build(database, None, None, "river").test_client().get("/").text
        return [
            any("formerly=['digest']" in one.fix for one in examine(database).findings),
            [one["name"] for one in json.loads(failing.stdout)] == ["acme"],
            "cannot tick" in overview,
        ]

    before.enter()
    assert reports() == [False] * 3
    careless.enter()
    before.leave()
    assert reports() == [True] * 3
    mended.enter()
    assert reports() == [False] * 3
