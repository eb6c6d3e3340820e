from datetime import timedelta
from io import StringIO
from unittest import mock

import dramatiq.broker
from django.core import checks
from django.core.management import call_command
from django.db import connection
from django.test import SimpleTestCase, override_settings
from django.utils.functional import lazy
from store.framework import tasks

from mainline_jobs import ConfigurationError, OptionError, Timings
from mainline_jobs.django import broker
from mainline_jobs.django.settings import read_settings
from mainline_jobs.django.wiring import project_broker


def undeclared():
    pass


class SettingsTests(SimpleTestCase):
    def test_a_bad_setting_is_refused_with_the_right_one(self):
        for setting, said in [
            ({"DATABSE": "other"}, "Did you mean 'DATABASE'?"),
            ({"DATABASE": "othr"}, "Did you mean 'other'?"),
            ({"DATABASE": None}, "is a string"),
            ({"TIMINGS": {"keep": 1}}, "is a mainline_jobs.Timings"),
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

    def test_the_broker_gets_the_timings(self):
        timings = Timings(keep=timedelta(days=1))
        with (
            override_settings(MAINLINE_JOBS={"TIMINGS": timings}),
            mock.patch.object(dramatiq.broker, "global_broker"),
        ):
            assert project_broker.__wrapped__().timings == timings

    def test_a_lazy_password_is_used(self):
        with mock.patch.dict(connection.settings_dict, PASSWORD=lazy(lambda: "from a vault", str)()):
            assert broker.database.parameters["password"] == "from a vault"

    def test_both_checks_point_out_a_cron_that_ignores_the_projects_zone(self):
        with override_settings(TIME_ZONE="Europe/London"):
            [warning] = checks.run_checks(tags=["mainline_jobs"])
            call_command("jobs", "check", stdout=StringIO(), stderr=(said := StringIO()))
            with mock.patch.dict(broker.actors["nightly"].options, timezone="UTC"):
                assert checks.run_checks(tags=["mainline_jobs"]) == []
        assert (warning.id, warning.is_serious()) == ("mainline_jobs.W001", False)
        assert "'nightly' has a cron and no timezone, so it ticks in UTC" in warning.msg
        assert warning.msg in said.getvalue()
