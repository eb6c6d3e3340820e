from datetime import timedelta

import pytest
from django.test import TestCase, TransactionTestCase
from store.jobs import compensating, stepwise
from store.models import Line

from mainline_jobs import MessageError
from mainline_jobs.django.testing import SandboxMixin


class Steps(SandboxMixin):
    def test_a_step_commits_with_its_atomic_block(self):
        message = stepwise.send()
        self.jobs.drain(ahead=timedelta(days=1), raise_errors=False)
        self.jobs.signal(message, "text", "signalled")
        assert self.jobs.drain()[-1].ending == "done"
        assert sorted(Line.objects.values_list("text", flat=True)) == ["once", "signalled"]

    def test_failures_and_rollbacks_are_replayed(self):
        message = compensating.send()
        assert self.jobs.drain(ahead=timedelta(days=1), replay=True)[-1].ending == "done"
        assert list(Line.objects.values_list("text", flat=True)) == ["after"]
        states = [one.state for one in self.jobs.steps(message)]
        assert states == ["failed", "done", "rolled_back", "failed", "done"]

    def test_a_value_that_cannot_be_stored_is_explained(self):
        stepwise.send(storable=False)
        with pytest.raises(MessageError, match="'object' ran"):
            self.jobs.drain()


class InOneTransaction(Steps, TestCase):
    pass


class WithCommits(Steps, TransactionTestCase):
    pass
