"""Jobs that would harm their neighbours through the process that they share."""

import signal
import sys

import psutil
import pytest

from tests.faults.support import open_gate, send, wait_for_note, write
from tests.support import endings, wait_for_state, wait_until

LOGGING = """
import logging
chatter = logging.getLogger("chatter")
chatter.propagate = False
chatter.addHandler(logging.FileHandler(os.devnull))

def chat():
    note("chatting")
    while True:
        chatter.warning("still here")
        if PAUSES:
            time.sleep(0.0001)

@job(time_limit=30, max_retries=0)
def until_its_limit():
    while True:
        chatter.warning("still here")

@job()
def until_stopped():
    chat()

@job()
def logs_once():
    chatter.warning("alive")

PAUSES = "gevent.monkey" in sys.modules  # Or the first job would keep the hub from starting the others.
"""


def cancel(app, jobs):
    done = app.run("cancel", *jobs)
    assert done.returncode == 0, done.stderr


def test_jobs_that_are_interrupted_while_they_log_end_alone(app, mode):
    write(app, LOGGING, budget=4)
    limited = [send(app, "until_its_limit") for _ in range(12)]
    worker = app.worker(*mode, "--grace", "0", "--metrics-port", "0")
    for job in limited:
        wait_for_state(app.database, job, "dead")
        assert endings(app.database, job) == [("dead", "TimeLimitExceeded")]

    cancelled = [send(app, "until_stopped") for _ in range(4)]
    wait_for_note(app, "chatting", times=4)
    cancel(app, cancelled)
    for job in cancelled:
        wait_for_state(app.database, job, "cancelled")
    wait_for_state(app.database, send(app, "logs_once"), "done")

    interrupted = [send(app, "until_stopped") for _ in range(4)]
    wait_for_note(app, "chatting", times=8)
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0
    assert [endings(app.database, job) for job in interrupted] == [[("interrupted", None)]] * 4
    assert "Stuck" not in worker.log


ODD_ERRORS = """
import logging

def refuse(*_):
    raise RuntimeError("refused")

ODDITIES = {
    "falsy": {"__bool__": lambda self: False},
    "str": {"__str__": refuse},
    "getattr": {"__getattr__": refuse},
    "class": {"__class__": property(refuse)},
    "notes": {"__notes__": property(refuse)},
    "filter": {},
    "handler": {},
}

class Broken(logging.Handler):
    def emit(self, record):
        if (job := current_job()) and job.message.args == ("handler",):
            refuse()

logging.basicConfig(level="INFO", force=True, handlers=[logging.StreamHandler(), Broken()])
logging.getLogger("mainline_middleware.jobs").addFilter(
    lambda record: current_job().message.args != ("filter",) or refuse()
)

@job()
def report(message, error):
    note("failed", message["args"][0], error["type"])

@job(max_retries=1, min_backoff=1, max_backoff=1, on_failure="report")
def odd(oddity):
    raise type("Odd", (Exception,), ODDITIES[oddity])()
"""


def test_odd_errors_and_broken_logging_are_ordinary_failures(app, mode):
    write(app, ODD_ERRORS, budget=1)
    oddities = ["falsy", "str", "getattr", "class", "notes", "filter", "handler"]
    jobs = {oddity: send(app, "odd", oddity) for oddity in oddities}
    worker = app.worker(*mode, "--metrics-port", "0")
    for oddity, job in jobs.items():
        wait_for_state(app.database, job, "dead")
        assert endings(app.database, job) == [("retry", "Odd"), ("dead", "Odd")], oddity
        wait_for_note(app, f"failed {oddity} Odd", times=2)
    assert worker.metric("river_job_count_total", kind="odd", status="error") == 2 * len(jobs)


UNSTORABLE = """
import logging

logging.basicConfig(level="INFO")
logging.root.handlers[0].addFilter(lambda record: record.levelno < logging.ERROR or 1 / 0)

@job(store_results=True, max_retries=0)
def unstorable():
    return object()
"""


def test_a_log_filter_that_raises_as_an_unstorable_result_is_reported_costs_no_thread(app, mode):
    write(app, UNSTORABLE, budget=1)
    job, after = send(app, "unstorable"), send(app, "quick", "after")
    worker = app.worker(*mode, "--metrics-port", "0")
    wait_for_state(app.database, job, "dead")
    wait_for_state(app.database, after, "done")
    [(_, error)] = endings(app.database, job)
    assert error != "ZeroDivisionError"
    assert "Logging failed with ZeroDivisionError" in worker.log


CONTEXT = """
import contextvars, decimal

at_import, at_boot, by_hook, by_job = (contextvars.ContextVar(name, default="unset") for name in "abcd")
at_import.set("import")
decimal.getcontext().prec = 7

class Prepare(dramatiq.Middleware):
    def after_worker_thread_boot(self, broker, thread):
        at_boot.set("boot")

    def before_process_message(self, broker, message):
        by_hook.set(message.args[0])

broker.add_middleware(Prepare())

def look_and_meddle():
    note(by_hook.get(), at_import.get(), at_boot.get(), by_job.get(), +decimal.Decimal("1234.56789"))
    at_boot.set("meddled")
    by_job.set("meddled")
    decimal.getcontext().prec = 2

@job()
def plain(name):
    look_and_meddle()

@job()
async def coroutine(name):
    look_and_meddle()
"""


@pytest.mark.dramatiq
@pytest.mark.parametrize("command", ["threads", "gevent", "dramatiq"])
def test_each_job_starts_from_the_workers_boot_context(app, command):
    write(app, CONTEXT, budget=1)
    jobs = [send(app, kind, str(n)) for n, kind in enumerate(["plain", "plain", "coroutine", "plain"])]
    if command == "dramatiq":
        app.start([sys.executable, "-m", "dramatiq", "app", "--processes", "1", "--threads", "1"])
    else:
        app.worker(*["--gevent"] * (command == "gevent"), "--metrics-port", "0")
    for job in jobs:
        wait_for_state(app.database, job, "done")
    assert sorted(app.notes) == [f"{n} import boot unset 1234.568" for n in range(4)]


PROGRAMS = """
import subprocess

def sleeper(name):
    return f"sh -c 'echo {name} $$ >> notes; exec sleep 60'"

WAYS = {
    "run": lambda name: subprocess.run(sleeper(name) + "; true", shell=True, check=True),
    "own_env": lambda name: subprocess.run(sleeper(name) + "; true", shell=True, env={"PATH": os.defpath}),
    "orphan": lambda name: subprocess.run(sleeper(name) + " &", shell=True, capture_output=True),
    "own_env_orphan": lambda name: subprocess.run(
        sleeper(name) + " &", shell=True, capture_output=True, env={"PATH": os.defpath}
    ),
    "stubborn": lambda name: subprocess.run("trap '' TERM; " + sleeper(name), shell=True),
    "system": lambda name: os.system(sleeper(name) + "; true"),
}

@job(max_retries=0)
def waits(way, name):
    try:
        WAYS[way](name)
    finally:
        note("cleaned", name, subprocess.run(["sleep", "0.05"]).returncode)

@job(max_retries=0)
async def awaits(name):
    program = await asyncio.create_subprocess_shell(sleeper(name) + "; true")
    await program.wait()

@job(max_retries=0)
def limited():
    from mainline_middleware.interrupts import watchdog

    subprocess.Popen(sleeper("own_session"), shell=True, start_new_session=True)
    program = subprocess.Popen(sleeper("limited"), shell=True)
    # The limit expires only once the test has seen both programs, however long they take to start.
    wait_for("expire")
    current_job()._deadline = time.perf_counter()
    watchdog.wake_by(time.perf_counter())
    program.wait()

@job()
def leaves():
    subprocess.Popen(sleeper("left"), shell=True)
    note("status", os.system("exit 3"), os.system("kill -9 $$"))
"""


def program(app, name):
    [pid] = wait_until(lambda: [note.split()[1] for note in app.notes if note.split()[0] == name], what=name)
    return int(pid)


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_jobs_programs_end_with_it_and_no_others_do(app, mode):
    write(app, PROGRAMS, budget=12, stuck=30)
    worker = app.worker(*mode, "--grace", "0", "--metrics-port", "0")
    wait_for_state(app.database, send(app, "leaves"), "done")
    assert "status 768 9" in app.notes
    bystander = send(app, "waits", "run", "bystander")

    limited = send(app, "limited")
    own_session = psutil.Process(program(app, "own_session"))
    try:
        program(app, "limited")
        open_gate(app, "expire")
        wait_for_state(app.database, limited, "dead")
        assert endings(app.database, limited) == [("dead", "TimeLimitExceeded")]
        assert (running(program(app, "limited")), running(own_session.pid)) == (False, True)
    finally:
        own_session.kill()

    ways = ["run", "own_env", "orphan", "own_env_orphan", "stubborn", "system"]
    jobs = {way: send(app, "waits", way, way) for way in ways}
    if not mode:  # gevent starts programs only from its main thread, which is not the event loop's.
        jobs["asyncio"] = send(app, "awaits", "asyncio")
    pids = {way: program(app, way) for way in jobs}
    cancel(app, jobs.values())
    for way, job in jobs.items():
        wait_for_state(app.database, job, "cancelled")
        wait_until(lambda way=way: not running(pids[way]), what=way)
    assert {f"cleaned {way} 0" for way in ways} <= set(app.notes)
    assert running(program(app, "left"))
    assert running(program(app, "bystander"))

    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0
    assert endings(app.database, bystander) == [("interrupted", None)]
    assert not running(program(app, "bystander"))
    assert not running(program(app, "left"))
