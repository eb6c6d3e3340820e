"""Other people's code is patched only where jobs run, and a job's programs notice nothing."""

import json
import sys

from tests.faults.support import send, start, write
from tests.support import wait_for_state

SENDER = """
from gevent import monkey
monkey.patch_all()

import asyncio, io, json, logging, os, signal, subprocess, sys, threading
import dramatiq, prometheus_client, psycopg2.extensions
import typing_extensions  # It patches `typing` itself.

def snapshot():
    found = {f"signal {number}": signal.getsignal(number) for number in signal.valid_signals()}
    found |= {f"environ {name}": sys.intern(value) for name, value in os.environ.items()}
    for module_name, module in list(sys.modules.items()):
        for name, value in list(getattr(module, "__dict__", {}).items()):
            if callable(value) and module_name != "__main__":
                found[f"{module_name}.{name}"] = value
            if isinstance(value, type) and value.__module__ == module_name:
                methods = {key: one for key, one in vars(value).items() if callable(one)}
                found |= {f"{module_name}.{name}.{key}": one for key, one in methods.items()}
    return found

before = snapshot()
from app import quick
quick.send("a")
asyncio.run(quick.asend("b"))
after = snapshot()

copied = io.StringIO()
psycopg2.connect(os.environ["DATABASE_URL"]).cursor().copy_expert("COPY (SELECT 1) TO STDOUT", copied)
assert copied.getvalue() == "1\\n"
print(json.dumps([name for name, value in before.items() if after.get(name) is not value]))
"""


def test_a_process_that_only_sends_is_left_alone_but_for_dramatiqs_pipelines_and_groups(app):
    write(app)
    (app.folder / "web.py").write_text(SENDER)
    web = app.start([sys.executable, "web.py"])
    assert web.wait() == 0, web.log
    assert json.loads(web.log.splitlines()[-1]) == [
        "dramatiq.composition.pipeline.run",
        "dramatiq.composition.group.run",
    ]


def test_a_jobs_program_gets_the_environment_that_it_would_get_outside_a_job(app, mode):
    source = """
    import subprocess
    from os import system

    @job()
    def starts():
        os.putenv("PUT", "a=b")
        os.unsetenv("UNSET")
        show = 'echo "$PUT ${UNSET:-gone} ${MAINLINE_STARTED_BY:+followed}" >> notes'
        subprocess.run(show, shell=True)
        system(show)
    """
    start(write(app, source), *mode, UNSET="still here")
    wait_for_state(app.database, send(app, "starts"), "done")
    assert app.notes == ["a=b gone followed"] * 2
