"""Tests that need a run of their own."""

import unittest

import pytest
from django.db import transaction
from django.test import TransactionTestCase
from store.jobs import write
from store.tasks import add

from mainline_jobs import ConfigurationError
from mainline_jobs.django import broker


class Plain(unittest.TestCase):
    def test_a_send_is_refused(self):
        with pytest.raises(ConfigurationError, match="Make it a django"):
            write.send("real")
        with pytest.raises(ConfigurationError, match="Make it a django"), transaction.atomic():
            write.send("real")


class SerializedWithImmediateTasks(TransactionTestCase):
    serialized_rollback = True

    def test_no_job_outlasts_its_test(self):
        write.send("only")
        assert add.enqueue(1, 2).return_value == [3]
        assert broker.database.query("SELECT count(*) FROM dramatiq.job") == [(1,)]

    test_nor_this_one = test_no_job_outlasts_its_test
