import sys
from datetime import datetime, timedelta
from io import StringIO
from unittest import mock
from uuid import uuid4

from asgiref.sync import sync_to_async
from django.core.management import call_command
from django.test import TestCase, override_settings
from django.utils import timezone
from store.framework import InvalidTask, exceptions, signals, tasks
from store.jobs import write
from store.models import Line
from store.tasks import Declined, add, count, decline, third_time, unstorable

from mainline_jobs.django import broker
from mainline_jobs.django.backend import TaskBackend
from mainline_jobs.django.testing import SandboxMixin
from mainline_jobs.routing import Queue
from mainline_middleware import Cancelled


class TaskTests(SandboxMixin, TestCase):
    def setUp(self):
        super().setUp()
        self.heard = []
        for signal in signals.task_enqueued, signals.task_started, signals.task_finished:
            signal.connect(self.hear)
            self.addCleanup(signal.disconnect, self.hear)

    def hear(self, sender, task_result, **rest):
        assert sender is TaskBackend
        self.heard.append((task_result.status, task_result.attempts, sys.exc_info()[0]))

    def ran(self, result, **drain):
        self.jobs.drain(result.task.module_path, raise_errors=False, **drain)
        result.refresh()
        return result

    def test_a_result_follows_its_task_to_success(self):
        result = add.enqueue(1, b=2)
        for ready in result, add.get_result(result.id):
            assert (ready.task, ready.args, ready.kwargs, ready.backend) == (add, [1], {"b": 2}, "default")
            assert (ready.status, ready.attempts, ready.started_at, ready.finished_at) == (
                "READY",
                0,
                None,
                None,
            )
        assert self.jobs.assert_sent("store.tasks.add", a=1).queue == "quick"
        self.ran(result)
        assert (result.status, result.return_value, result.errors) == ("SUCCESSFUL", [3], [])
        assert result.enqueued_at <= result.started_at == result.last_attempted_at <= result.finished_at
        assert len(result.worker_ids) == 1
        assert self.heard == [("READY", 0, None), ("RUNNING", 1, None), ("SUCCESSFUL", 1, None)]

    async def test_a_coroutine_gets_its_context(self):
        await Line.objects.acreate(text="one")
        result = await count.aenqueue()
        await sync_to_async(self.jobs.drain)()
        assert (await count.aget_result(result.id)).return_value == [1, 1, result.id, "RUNNING"]

    def test_a_failure_is_final_and_names_its_class(self):
        result = self.ran(decline.enqueue("no\nos.Declined: no"), ahead=timedelta(days=1))
        [error] = result.errors
        assert (result.status, result.attempts, error.exception_class) == ("FAILED", 1, Declined)
        assert "raise Declined(text)" in error.traceback
        assert self.heard[-1] == ("FAILED", 1, Declined)

    def test_a_value_that_is_not_json_is_refused_going_in_and_fails_coming_out(self):
        with self.assertRaisesMessage(TypeError, "Unsupported type"):
            add.enqueue(timezone.now(), 1)
        assert self.jobs.sent() == []
        assert self.ran(unstorable.enqueue()).errors[0].exception_class is TypeError

    def test_options_allow_retries_and_it_finishes_once(self):
        result = self.ran(third_time.enqueue())
        assert (result.status, result.attempts, result.finished_at) == ("READY", 1, None)
        self.ran(result, ahead=timedelta(days=1))
        assert (result.return_value, result.attempts, result.backend) == (None, 3, "patient")
        assert [error.exception_class for error in result.errors] == [KeyError, KeyError]
        assert result.started_at < result.last_attempted_at
        assert [status for status, *_ in self.heard] == ["READY", *["RUNNING"] * 3, "SUCCESSFUL"]

    def test_the_higher_priority_runs_first_and_run_after_waits(self):
        later = add.using(run_after=timezone.now() + timedelta(hours=1), priority=100, queue_name="slow")
        assert add.get_result(later.enqueue(0, 0).id).task == later
        assert self.jobs.assert_sent("store.tasks.add").queue == "slow"
        for priority in -5, 0, 5:
            add.using(priority=priority).enqueue(priority, 1)
        self.jobs.drain("store.tasks.add", ahead=timedelta(hours=2))
        assert [line.text for line in Line.objects.order_by("pk")] == ["5+1", "0+1", "-5+1", "0+0"]

    @override_settings(USE_TZ=False, TIME_ZONE="Asia/Tokyo")
    def test_without_time_zones_times_are_local(self):
        moment = datetime.fromisoformat("2040-01-01T09:00")
        result = add.get_result(add.using(run_after=moment).enqueue(1, 2).id)
        assert (result.task.run_after, result.enqueued_at.tzinfo) == (moment, None)
        assert self.jobs.sent()[0].scheduled_at == datetime.fromisoformat("2040-01-01T00:00Z")

    def test_using_chooses_any_declared_queue_even_the_defaults_or_the_decorators(self):
        queues = {name: Queue(name, 1) for name in ("default", "a_librarys_own")}
        add.using(queue_name="default").enqueue(1, 2)
        with mock.patch.dict(broker.registry._queues, queues):
            for task, args in (add, [1, 2]), (count, []):
                task.using(priority=1).enqueue(*args)
                task.using(queue_name=str(task.queue_name)).using(priority=1).enqueue(*args)
        assert [job.queue for job in self.jobs.sent()] == [
            "quick",
            "quick",
            "default",
            "quick",
            "a_librarys_own",
        ]

    def test_an_undeclared_queue_is_refused(self):
        with self.assertRaisesMessage(InvalidTask, "Did you mean 'slow'?"):
            add.using(queue_name="slo").enqueue(1, 2)

    def test_only_a_tasks_own_id_finds_a_result(self):
        for id in "nonsense", str(uuid4()), write.send("an actor's").message_id:
            with self.assertRaisesMessage(exceptions.TaskResultDoesNotExist, id):
                tasks.default_task_backend.get_result(id)
        with self.assertRaisesMessage(exceptions.TaskResultMismatch, "store.tasks.add"):
            decline.get_result(add.enqueue(1, 2).id)

    def test_a_cancelled_task_has_failed(self):
        broker.control.cancel((result := add.enqueue(1, 2)).id)
        result.refresh()
        assert (result.status, result.attempts, result.errors[0].exception_class) == ("FAILED", 0, Cancelled)

    def test_a_secret_argument_is_masked_behind_the_context(self):
        call_command("jobs", "show", count.enqueue("hunter2").id, stdout=(out := StringIO()))
        assert "store.tasks.count" in out.getvalue()
        assert "hunter2" not in out.getvalue()
