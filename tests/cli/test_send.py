from datetime import UTC, datetime
from uuid import UUID

import pytest

from tests.cli.in_process import command_fixture  # noqa: F401
from tests.support import job_row


def test_values_are_json_where_they_can_be_and_text_otherwise(command, url, database):
    values = ["7", "-1.5", "007", "NaN", '"7"', '{"a": [null]}', "a b=c", "size=2", "name=a=b"]
    done = command("send", "resize", *values, DATABASE_URL=url)
    [(id, queue, message)] = database.query("SELECT id::text, queue, message FROM dramatiq.job")
    assert (done.stdout.strip(), queue) == (id, "media")
    assert UUID(id).version == 7
    assert message["args"] == [7, -1.5, "007", "NaN", "7", {"a": [None]}, "a b=c"]
    assert message["kwargs"] == {"size": 2, "name": "a=b"}


def test_a_number_stays_as_it_was_typed_where_the_actor_takes_text(command, url, database):
    more = """
    registry.add_kind("tag", queue="release")

    @actor
    def tag(version: str, build: str | None, note: str | None, name: str, count: int): ...
    """
    command("send", "tag", "1.10", "42", "null", '"7"', "3", more=more, DATABASE_URL=url)
    [(message,)] = database.query("SELECT message FROM dramatiq.job")
    assert message["args"] == ["1.10", "42", None, "7", 3]


def test_options_reach_the_job(command, url, database):
    def send(line):
        return job_row(database, command("send", *line.split(), DATABASE_URL=url).stdout.strip())

    job = send("unknown --queue release --priority -3 --run-at 2100-01-31T02:00Z")
    assert (job["kind"], job["queue"], job["priority"]) == ("unknown", "release", -3)
    assert job["run_at"] == datetime(2100, 1, 31, 2, tzinfo=UTC)
    keyed = "resize --delay 3600 --unique-key a --concurrency-key b"
    assert send(keyed)["state"] == "scheduled"
    send(keyed)
    keys = database.query("SELECT unique_key, concurrency_key FROM dramatiq.job WHERE kind = 'resize'")
    assert keys == [("a", "b")]


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("resise", "Did you mean 'resize'"),
        ("resize --queue medai", "Did you mean 'media'"),
        ("resize --dealy 5", "--delay"),
        ("resize --delay nan", "number of seconds"),
        ("resize --run-at 2100-01-31", "with a timezone"),
        ("resize {a:1}", "not valid JSON"),
        ("resize a=1 a=2", "'a' is given twice"),
        ("submit", "missing a required argument: 'version'"),
        ("submit 1", "Set DATABASE_URL"),
    ],
)
def test_a_send_that_cannot_work_says_why(command, line, error):
    done = command("send", *line.split())
    assert done.exit_code != 0
    assert error in done.stderr
