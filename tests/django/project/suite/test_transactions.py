"""With real commits. The sandbox reads on a connection of its own, so it sees only what is committed."""

import asyncio
from contextlib import suppress
from datetime import timedelta
from unittest import mock

from asgiref.sync import async_to_sync
from django.core.management import call_command
from django.db import connection, transaction
from django.test import TransactionTestCase
from store import tasks
from store.framework import exceptions
from store.jobs import awrite, write, write_all
from store.models import Line

from mainline_jobs.django import broker
from mainline_jobs.django.testing import SandboxMixin


class TransactionTests(SandboxMixin, TransactionTestCase):
    databases = frozenset({"default", "other"})

    def sent(self):
        return sorted(job.args[0] for job in self.jobs.sent())

    def test_a_send_waits_for_the_commit_and_goes_with_its_savepoint(self):
        with transaction.atomic():
            write.send("kept")
            with suppress(KeyError), transaction.atomic():
                write.send("undone")
                broker.enqueue_many(write.message(str(n)) for n in range(3))
                raise KeyError
            transaction.on_commit(lambda: write.send("later"))
            assert self.sent() == []
        assert self.sent() == ["kept", "later"]

    def test_merged_sends_and_those_from_sql_go_with_their_transaction(self):
        def send(text):
            write.send_with_options(args=[f"once {text}"], idempotency_key=1)
            write.send_with_options(args=[f"last {text}"], unique_key=1, debounce=timedelta(minutes=1))
            with connection.cursor() as cursor:
                cursor.execute(
                    "SELECT dramatiq.send('write_all', json_build_array(%s::json))", [f'["{text}"]']
                )

        with transaction.atomic():
            with suppress(KeyError), transaction.atomic():
                send("undone")
                write_all.send(["undone"])
                raise KeyError
            send("a")
            write_all.send(["b"])
            send("c")
            assert broker.find(write, 1).args == ("once a",)
            assert self.sent() == []
        self.jobs.drain("write", "write_all", ahead=timedelta(minutes=2))
        assert sorted(Line.objects.values_list("text", flat=True)) == ["a b", "c", "last c", "once a"]

    def test_a_send_joins_a_transaction_that_is_managed_by_hand(self):
        transaction.set_autocommit(False)
        write.send("undone")
        transaction.rollback()
        transaction.set_autocommit(True)
        assert self.sent() == []

    def test_atomic_requests_take_back_a_failed_views_job(self):
        with mock.patch.dict(connection.settings_dict, ATOMIC_REQUESTS=True):
            self.client.get("/send/fine")
            self.client.get("/asend/async")
            self.client.raise_request_exception = False
            assert self.client.get("/send/fail").status_code == 500
        assert self.sent() == ["async", "fine"]

    def test_awaited_sends_join_the_transaction_of_the_coroutines_queries(self):
        async def send(text):
            await asyncio.gather(write.asend(text + "1"), write.asend(text + "2"))
            await broker.aenqueue_many([write.message(text + "3")])

        with suppress(KeyError), transaction.atomic():
            async_to_sync(send)("undone")
            raise KeyError
        with transaction.atomic():
            async_to_sync(send)("kept")
            assert self.sent() == []
        assert self.sent() == ["kept1", "kept2", "kept3"]

    def test_another_databases_transaction_cannot_hold_a_job_and_the_log_says_so(self):
        with self.assertLogs("mainline_jobs.django") as logs, transaction.atomic("other"):
            write.send("first")
            write.send("second")
            assert self.sent() == ["first", "second"]
        [line] = logs.output
        assert "on_commit(..., using='other')" in line

    def test_a_task_goes_with_its_transaction(self):
        with suppress(KeyError), transaction.atomic():
            result = tasks.add.enqueue(1, 2)
            result.refresh()
            assert result.status == "READY"
            raise KeyError
        with self.assertRaisesMessage(exceptions.TaskResultDoesNotExist, result.id):
            result.refresh()

    def test_a_drain_runs_sync_and_async_jobs(self):
        write.send("one")
        awrite.send("two")
        self.jobs.drain()
        assert sorted(map(str, Line.objects.all())) == ["one", "two after 1"]


class WithoutTheSandbox(TransactionTestCase):
    def test_no_job_outlasts_its_test(self):
        write.send("only")
        assert broker.database.query("SELECT count(*) FROM dramatiq.job") == [(1,)]

    test_nor_this_one = test_no_job_outlasts_its_test


class TriggerTests(TransactionTestCase):
    """With no sandbox, which would publish the routes itself."""

    def test_sql_can_send_in_any_test_and_after_a_flush(self):
        for _ in range(2):
            with connection.cursor() as cursor:
                cursor.execute("SELECT dramatiq.send('write', json_build_array('from a trigger'))::text")
                assert broker.job(cursor.fetchone()[0]).state == "ready"
            call_command("flush", interactive=False)
