from contextvars import ContextVar
from unittest import mock

from asgiref.sync import sync_to_async
from django.test import TestCase
from django.utils import translation
from store.framework import tasks

from mainline_jobs import registry
from mainline_jobs.django import broker
from mainline_jobs.django.testing import SandboxMixin

language = ContextVar("language", default=None)


@tasks.task
def greet():
    return language.get()


@tasks.task
async def agreet():
    return await sync_to_async(lambda: [language.get(), translation.get_language()])()


def in_language(job, proceed):
    with translation.override(language.get()):
        return proceed(job)


# After its task is declared, as is usual for a task.
registry.add_kind(greet.module_path, queue="quick", formerly=["store.old.greet"])
registry.add_kind(agreet.module_path, queue="quick", formerly=["store.old.agreet"])


class ContextTests(SandboxMixin, TestCase):
    def test_renamed_tasks_run_in_the_senders_language(self):
        self.enterContext(mock.patch.object(broker, "middleware", list(broker.middleware)))
        self.enterContext(mock.patch.object(broker.sender, "carrier", None))
        self.enterContext(mock.patch.multiple(broker.chain, layers=list(broker.chain.layers), _run=None))
        broker.carry(language)
        broker.chain.add_layer(in_language)
        token = language.set("sv")
        results = greet.enqueue(), agreet.enqueue()
        language.reset(token)
        assert {run.kind for run in self.jobs.drain()} == {greet.module_path, agreet.module_path}
        for result in results:
            result.refresh()
        assert [result.return_value for result in results] == ["sv", ["sv", "sv"]]
