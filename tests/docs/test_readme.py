"""The README's first example, run as it stands, and the links between the pages."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import Process

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def test_the_first_example_runs_as_it_stands(tmp_path):
    section = (ROOT / "README.md").read_text().split("## A first job")[1]
    source, commands = re.findall(r"^```\w+\n(.*?)^```", section, re.M | re.S)[:2]
    send, work = map(shlex.split, commands.splitlines())
    (tmp_path / "jobs.py").write_text(source)
    env = os.environ | {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}

    subprocess.run(send, cwd=tmp_path, env=env, check=True)
    worker = Process(work, tmp_path, env, tmp_path / "log")
    try:
        worker.wait_for_log("Welcome, world!")
        worker.signal(signal.SIGTERM)
        assert worker.wait() == 0
    finally:
        worker.kill()
        # As root, the data is kept outside the folder.
        shutil.rmtree((tmp_path / ".mainline/postgres").resolve(), ignore_errors=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
