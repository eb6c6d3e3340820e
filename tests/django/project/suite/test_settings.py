from unittest import mock

import dramatiq.broker
from django.core import checks
from django.test import SimpleTestCase, override_settings
from store.framework import tasks

from mainline_jobs import ConfigurationError, OptionError
from mainline_jobs.django.settings import read_settings


def undeclared():
    pass


class SettingsTests(SimpleTestCase):
    def test_a_bad_setting_is_refused_with_the_right_one(self):
        for setting, said in [
            ({"DATABSE": "other"}, "Did you mean 'DATABASE'?"),
            ({"DATABASE": "othr"}, "Did you mean 'other'?"),
            ({"DATABASE": None}, "is a string"),
            ("other", "is a dict"),
        ]:
            with override_settings(MAINLINE_JOBS=setting), self.assertRaisesMessage(ConfigurationError, said):
                read_settings()

    def test_a_misspelt_option_of_the_backend_is_too(self):
        backend = "mainline_jobs.django.backend.TaskBackend"
        with (
            override_settings(TASKS={"default": {"BACKEND": backend, "OPTIONS": {"max_retrys": 1}}}),
            self.assertRaisesMessage(OptionError, "Did you mean 'max_retries'?"),
        ):
            tasks.task(undeclared)

    def test_the_check_notices_another_broker(self):
        assert checks.run_checks(tags=["mainline_jobs"]) == []
        with mock.patch.object(dramatiq.broker, "global_broker", object()):
            assert [found.id for found in checks.run_checks(tags=["mainline_jobs"])] == ["mainline_jobs.E002"]
