"""A project whose two aliases are shards, each on a server of its own."""

import json
import sys

import pytest

from mainline_jobs.store import Database
from tests.support import count_states, wait_until

SCRIPT = """
import asyncio
from types import SimpleNamespace

import pytest
from django.db import transaction
from django.http import Http404
from django.test import RequestFactory

from mainline_jobs import ConfigurationError
from mainline_jobs.django import broker
from mainline_jobs.django.urls import dashboard
from store.jobs import where

sent = {}
for alias in ("default", "us"):
    with broker.shard(alias):
        with transaction.atomic(using=alias):
            sent[alias] = where.send()
        with transaction.atomic(using=alias):
            where.send()
            transaction.set_rollback(True, using=alias)
with broker.shard("us"):
    asyncio.run(where.asend())
with pytest.raises(ConfigurationError, match="no shard is chosen"), transaction.atomic(using="us"):
    where.send()
with pytest.raises(ConfigurationError, match="transaction that is open on 'us'"):
    with broker.shard("default"), transaction.atomic(using="us"):
        where.send()

request = RequestFactory().get("/jobs", HTTP_HOST="localhost")
request.user = SimpleNamespace(
    is_authenticated=True, is_active=True, is_staff=True, has_perm=bool, get_username=lambda: "ann"
)
for alias, message in sent.items():
    with broker.shard(alias):
        assert message.get_result(block=True, timeout=30_000) == alias
    page = dashboard(request, "jobs", shard=alias).content.decode()
    assert [name for name, one in sent.items() if one.message_id in page] == [alias]
with pytest.raises(Http404):
    dashboard(request, "jobs", shard="other")
"""

JOB = """
from mainline_jobs.django import broker

registry.add_queue("sharded", budget=1)
registry.add_kind("where", queue="sharded")


@actor(store_results=True)
def where():
    return broker.current_shard
"""

OWN_TEST = """
from django.test import TestCase

from mainline_jobs.django import broker
from mainline_jobs.django.testing import SandboxMixin
from store.jobs import where


class Test(SandboxMixin, TestCase):
    databases = {"default", "us"}

    def test(self):
        here = where.send()
        with broker.shard("default"):
            there = where.send()
        self.jobs.drain()
        self.assertEqual(here.get_result(), "us")
        with broker.shard("default"):
            self.assertEqual(broker.job(there).state, "ready")
"""


@pytest.fixture
def us(project, other_empty_url):
    with Database(other_empty_url) as us:
        options = dict(us.parameters)
        alias = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname"), "OPTIONS": options}
        project.configure(
            f"DATABASES['us'] = {json.dumps(alias)}", "MAINLINE_JOBS = {'SHARDS': ['default', 'us']}"
        )
        with (project.folder / "store" / "jobs.py").open("a") as file:
            file.write(JOB)
        yield us


def test_the_sandbox_runs_one_shards_jobs_and_the_other_keeps_its_own(project, us):
    (project.folder / "own_test.py").write_text(OWN_TEST)
    project.env["MAINLINE_SHARD"] = "us"
    assert "Ran 1 test" in project.manage("test", "own_test")


def test_each_alias_has_its_own_transactions_workers_results_and_dashboard(project, us):
    for shard in ("default", "us"):
        project.manage("migrate", "--database", shard)
        project.start([sys.executable, "manage.py", "jobs", "worker", "sharded"], MAINLINE_SHARD=shard)
    project.manage("shell", "-c", SCRIPT)
    wait_until(lambda: (count_states(project.database), count_states(us)) == ({"done": 1}, {"done": 2}))
