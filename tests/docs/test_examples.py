"""The examples that a team copies when it moves over: they pass strict mypy, and they run."""

import os
import re
import subprocess
import sys
from datetime import timedelta
from decimal import Decimal
from pathlib import Path
from uuid import uuid4

import pytest

import mainline_jobs
from mainline_jobs.testing import assert_every_kind_resolves, open_sandbox

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"


def python_in(text):
    return re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)


def examples():
    """Each page's blocks of Python, by a name that a module can have."""
    pages = [
        DOCS / "how-to" / "from-celery.md",
        DOCS / "how-to" / "deploying.md",
        DOCS / "how-to" / "steps.md",
        *DOCS.rglob("async*.md"),
        *DOCS.rglob("django*.md"),
    ]
    found = {"page_" + page.stem.replace("-", "_"): python_in(page.read_text()) for page in pages}
    typed = (
        (DOCS / "how-to" / "sending.md").read_text().partition("## Typed arguments")[2].partition("\n## ")[0]
    )
    return found | {"page_typed": python_in(typed)}


def test_the_examples_pass_strict_mypy(tmp_path):
    files = set()
    for page, blocks in examples().items():
        assert blocks, page
        for block in blocks:
            # A block that starts with a file's name goes in that file, and a page's others in one module.
            named = re.match(r"# ([\w/]+\.py)\b", block)
            path = tmp_path / (named[1] if named else f"{page}.py")
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.parent != tmp_path:
                (path.parent / "__init__.py").touch()
            with path.open("a") as file:
                file.write(block)
            files.add(path)
    # With the project's own settings, so that the cache which `make lint` leaves is of use.
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *sorted(files)],
        cwd=ROOT,
        env=os.environ | {"MYPYPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def sandbox(broker, url, monkeypatch):
    monkeypatch.setattr(mainline_jobs, "registry", broker.registry)
    monkeypatch.setattr(mainline_jobs, "Broker", lambda: broker)
    with open_sandbox(broker, url) as sandbox:
        yield sandbox


def run(page):
    exec("\n".join(examples()[page]), names := {"__name__": __name__})
    return names


def test_the_task_from_celery_bills_and_reminds(broker, sandbox, capsys):
    page = run("page_from_celery")
    assert_every_kind_resolves(broker)
    page["bill"](uuid4(), "shop@example.com")
    page["remind"]("late@example.com", Decimal("5.00"))
    sandbox.drain("total", "send_invoice", ahead=timedelta(days=7))
    assert capsys.readouterr().out == "shop@example.com owes 19.90\nlate@example.com owes 5.00\n"


def test_typed_lines_add_up_to_a_decimal(sandbox):
    message = run("page_typed")["message"]
    sandbox.drain()
    assert message.get_result() == Decimal("19.90")
