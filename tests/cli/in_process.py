"""Running a command in this process, against an app that is written for the test."""

import sys
import textwrap

import dramatiq
import pytest
from click.testing import CliRunner

from mainline_jobs.cli import main

SHOP = """
import dramatiq
from mainline_jobs import Broker, Registry, actor

registry = Registry()
broker = Broker(registry=registry)
dramatiq.set_broker(broker)
registry.add_queue("media", budget=3)
registry.add_queue("release", budget=1)
registry.add_kind("resize", queue="media")
registry.add_kind("submit", queue="release")

@actor
def resize(*args, **kwargs): ...

@actor
def submit(version): ...
"""


@pytest.fixture(name="command")
def command_fixture(tmp_path, monkeypatch):
    """`command("check", more="...")` runs against the app `shop`, with `more` added to its source."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(dramatiq.broker, "global_broker", None)
    monkeypatch.delitem(sys.modules, "django.conf", raising=False)  # Another test may have set Django up.

    def command(*arguments, more="", **env):
        (tmp_path / "shop.py").write_text(SHOP + textwrap.dedent(more))
        try:
            return CliRunner().invoke(
                main, arguments, env={"MAINLINE_APP": "shop"} | env, catch_exceptions=False
            )
        finally:
            if shop := sys.modules.pop("shop", None):
                shop.broker.close()
            dramatiq.broker.global_broker = None

    return command
