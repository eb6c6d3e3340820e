"""Inside a TestCase's transaction."""

import threading
import warnings
from datetime import UTC, datetime, timedelta
from io import StringIO

import dramatiq
from asgiref.sync import sync_to_async
from django.core.management import CommandError, call_command
from django.db import IntegrityError, connection
from django.test import SimpleTestCase, TestCase, override_settings
from store.jobs import awrite, flaky, nightly, relay, spend, write
from store.models import Line

from mainline_jobs import ConfigurationError, DatabaseError
from mainline_jobs.django import broker
from mainline_jobs.django.testing import SandboxMixin
from mainline_jobs.store import Database
from mainline_jobs.testing import open_sandbox


def lines():
    return [line.text for line in Line.objects.order_by("pk")]


class SandboxTests(SandboxMixin, TestCase):
    @classmethod
    def setUpTestData(cls):
        write.send("from the class's data")

    def tearDown(self):
        with Database(self.jobs.url) as outside:
            assert outside.query("SELECT count(*) FROM dramatiq.queue") == [(0,)], "It was committed."

    def test_the_assertions_see_a_job_that_is_not_committed(self):
        assert self.jobs.sent() == []
        self.client.get("/send/hello")
        assert self.jobs.assert_sent(write, "hello").state == "ready"
        with self.assertRaisesMessage(AssertionError, "found 1"):
            self.jobs.assert_not_sent(write)

    async def test_an_async_view_sends_inside_it(self):
        await self.async_client.get("/asend/hello")
        self.jobs.assert_sent(write, "hello")
        message = await write.asend("again")
        await sync_to_async(self.jobs.drain)()
        assert await message.aget_result() == "again"

    def test_another_thread_sends_inside_it(self):
        thread = threading.Thread(target=write.send, args=["hello"])
        thread.start()
        thread.join()
        self.jobs.assert_sent(write, "hello")

    def test_sync_and_async_jobs_see_the_tests_rows(self):
        Line.objects.create(text="mine")
        message = write.send("one")
        awrite.send("two")
        self.jobs.drain()
        assert lines() == ["mine", "one", "two after 2"]
        assert message.get_result() == "one"

    def test_a_named_limit_and_a_pauses_end_go_by_the_drains_time(self):
        broker.control.set_tenant_limit("quick", "acme", 1)
        broker.control.pause(limit="api", until=timedelta(minutes=1))
        for text in ("one", "two"):
            spend.send_with_options(args=[text], cost=6, tenant="acme")
        self.jobs.drain()
        for expected in ([], ["one"], ["one", "two"]):
            assert lines() == expected
            self.jobs.drain(ahead=timedelta(minutes=1))

    def test_what_an_async_job_sends_runs_too(self):
        relay.send()
        self.jobs.drain()
        assert lines() == ["awaited", "blocking"]

    def test_a_job_fails_again_and_again_and_keeps_what_it_wrote(self):
        flaky.send()
        runs = self.jobs.drain(flaky, ahead=timedelta(days=1), raise_errors=False)
        assert [run.ending for run in runs] == ["retry", "retry", "retry", "done"]
        assert lines() == [f"attempt {n}" for n in (1, 2, 3, 4)]

    def test_a_jobs_database_error_leaves_the_transaction_usable(self):
        Line.objects.create(text="taken")
        write.send("taken")
        with self.assertRaisesMessage(IntegrityError, "taken"):
            self.jobs.drain()
        assert (self.jobs.assert_sent(write).state, lines()) == ("dead", ["taken"])

    def test_a_refusal_of_ours_does_too(self):
        with self.assertRaisesMessage(DatabaseError, "division by zero"):
            broker.database.query("SELECT 1 / 0")
        assert lines() == []

    def test_delays_keys_parents_pipelines_and_schedules_apply(self):
        self.jobs.now = datetime(2030, 1, 1, tzinfo=UTC)
        last = write.send_with_options(args=["delayed"], delay=timedelta(hours=1), unique_key="k")
        twin = write.send_with_options(args=["twin"], delay=timedelta(hours=1), unique_key="k")
        assert twin.message_id == last.message_id
        write.send_with_options(args=["child"], after=[last])
        for text in "key 1", "key 2":
            write.send_with_options(args=[text], concurrency_key="c")
        self.jobs.drain()
        assert lines() == ["key 1", "key 2"]
        dramatiq.pipeline([write.message("piped"), awrite.message()]).run()
        self.jobs.drain(ahead=timedelta(days=2))
        assert lines()[2:] == ["piped", "piped after 3", "delayed", "child"]
        assert [job.state for job in self.jobs.sent(nightly)] == ["done", "done"]

    @override_settings(TIME_ZONE="Europe/Berlin")
    def test_a_stored_cron_that_ignores_the_projects_zone_is_pointed_out(self):
        with warnings.catch_warnings(record=True, action="always") as said:
            broker.schedules.set("zoned", write.message("a"), cron="0 3 * * *", timezone="UTC")
            broker.schedules.set("bare", write.message("a"), cron="0 3 * * *")
        [warning] = said
        assert "it ticks in UTC, although TIME_ZONE is 'Europe/Berlin'" in str(warning.message)
        assert warning.filename == __file__

    def test_commands_and_control_reach_its_jobs(self):
        message = write.send("hello")
        broker.control.cancel(message)
        for command in ["show", message.message_id], ["list", "--state", "cancelled"]:
            call_command("jobs", *command, stdout=(out := StringIO()))
            assert "write" in out.getvalue()
            assert "cancelled" in out.getvalue()
        with self.assertRaisesMessage(CommandError, "`jobs show` failed"):
            call_command("jobs", "show", "no-such-job", stderr=StringIO())

    def test_rows_have_the_types_that_our_own_connections_give(self):
        sql = """
            SELECT 1; SELECT md5('')::uuid, '{"a": 1}'::jsonb, '[1]'::json, '2030-01-01Z'::timestamptz,
                interval '1 day', ARRAY(SELECT unnest(%s)), %s, 2 IN %s, %s::integer[]
        """
        values = [["it's", "b\\", None], "100%", (1, 2), []]
        with Database(self.jobs.url) as ours:
            rows = ours.query(sql, values)
        assert broker.database.query(sql, values) == rows
        assert type(rows[0][0]) is str

    def test_nothing_of_ours_can_commit_it(self):
        with self.assertRaisesMessage(ConfigurationError, "TransactionTestCase"):
            broker.database.query("BEGIN; SELECT 1; COMMIT")
        assert connection.in_atomic_block

    def test_a_sandbox_elsewhere_is_refused(self):
        with self.assertRaisesMessage(ConfigurationError, "SandboxMixin"):
            self.enterContext(open_sandbox(broker, self.jobs.url))


class WithoutADatabase(SimpleTestCase):
    def test_a_send_is_refused_as_a_query_is(self):
        with self.assertRaisesMessage(Exception, "not allowed"):
            write.send("hello")

    async def test_so_is_an_awaited_one(self):
        with self.assertRaisesMessage(Exception, "not allowed"):
            await write.asend("hello")
