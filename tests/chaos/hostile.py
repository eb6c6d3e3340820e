"""Jobs that would harm their neighbours, and the errands that send them.

They share a queue with well-behaved jobs, and each must end in its own way:

- One that logs in a loop is dead of `TimeLimitExceeded`. So is one that is interrupted while it holds a lock,
  which leaves the next one stuck and has its process replaced.
- One that raises an odd exception, or makes a log handler or filter raise, is dead of that error after a
  retry.
- One whose result or error a constraint refuses is dead of `DatabaseError`.
- One that waits for a program, which may ignore SIGTERM, is done, cancelled or past its limit, and its
  program is gone.
- One that kills its process is dead after exactly three crashes.
"""

import json
import logging
import os
import signal
import subprocess
import threading
import time

from mainline_jobs import current_job

# The database refuses these two outcomes, as a constraint or a full disk might.
REFUSALS = """
ALTER TABLE dramatiq.queue ADD CHECK (result IS NULL OR result::text NOT LIKE '%unwelcome%');
ALTER TABLE dramatiq.attempt ADD CHECK (error_type IS DISTINCT FROM 'Unwelcome');
"""
# It runs under a shell of its own, so it is the job's grandchild. Each line says that it is still alive.
PROGRAM = """
for beat in $(seq "$BEATS"); do
    now=$(date +%s.%N) && printf '{"event": "program", "at": %s, %s\\n' "$now" "$FIELDS" >> "$LEDGER"
    sleep 0.25
done
"""

shared_log = logging.getLogger("chatter")
library_lock = threading.Lock()


def refuse(*_):
    raise RuntimeError("refused")


def odd_class(**members):
    return type("Odd", (Exception,), members)


ODD_ERRORS = {
    "falsy": odd_class(__bool__=lambda self: False),
    "str": odd_class(__str__=refuse),
    "getattr": odd_class(__getattr__=refuse),
    "notes": odd_class(__notes__=property(refuse)),
    "handler": odd_class(),
    "filter": odd_class(),
    "text": lambda: ValueError("café \0 \ud800 %s"),
    "long": lambda: ValueError("é" * 100_000),
    "group": lambda: BaseExceptionGroup("several", [KeyboardInterrupt(), ValueError()]),
    "exit": SystemExit,
    "keyboard": KeyboardInterrupt,
    "generator": GeneratorExit,
    "iteration": StopIteration,
}


def _breaks(part):
    return (job := current_job()) is not None and job.message.kwargs.get("oddity") == part


class BrokenHandler(logging.Handler):
    def emit(self, record):
        if _breaks("handler"):
            refuse()


def configure_logging():
    stream = logging.StreamHandler()
    stream.addFilter(lambda record: not _breaks("filter") or refuse())
    layout = "%(created).3f %(process)d %(levelname)s %(message).2000s"
    logging.basicConfig(level="INFO", format=layout, handlers=[stream, BrokenHandler()])
    shared_log.propagate = False
    shared_log.addHandler(logging.FileHandler(os.devnull))


def bystander(run):
    shared_log.warning("It needs the locks in which its neighbours are interrupted.")


def chatter(run):
    while True:
        shared_log.warning("still here")


def locker(run):
    """Its interrupt leaks the lock. The next in that process waits where no interrupt reaches a thread."""
    library_lock.acquire()
    while True:
        time.sleep(0.01)


def odd(run, oddity):
    raise ODD_ERRORS[oddity]()


def refused(run, part):
    if part == "error":
        raise type("Unwelcome", (Exception,), {})()
    return "unwelcome"


def program(run, beats, stubborn):
    env = {"PATH": os.defpath, "PROGRAM": PROGRAM, "BEATS": str(beats)}
    env |= {"FIELDS": json.dumps(run.fields)[1:], "LEDGER": str(run.folder / "programs.ledger")}
    command = "trap '' TERM; " * stubborn + 'sh -c "$PROGRAM"; true'
    subprocess.run(command, shell=True, env=env, check=False)


def poison(run):
    run.write("fault", sort="kill", name="poison", began=time.time())
    os.kill(os.getpid(), signal.SIGKILL)


BODIES = {body.__name__: body for body in (bystander, chatter, locker, odd, refused, program, poison)}


def _send_doomed(client, kind, error, count=1, options=(), attempts=1, **arguments):
    options = {"max_retries": attempts - 1} | dict(options)
    messages = [client.message(kind, options, **arguments) for _ in range(count)]
    client.send_many(messages, expect="dead", error=error, attempts=attempts)


def send_bystanders(client, random):
    """One in the hostile jobs' queue, and one in another queue of their processes."""
    client.send_many([client.message("bystander"), client.message("neighbour")], prompt=True)


def send_chatters(client, random):
    _send_doomed(client, "chatter", "TimeLimitExceeded", 4, {"time_limit": random.randint(20, 60)})


def send_lockers(client, random):
    _send_doomed(client, "locker", "TimeLimitExceeded", 4, {"time_limit": 200})


def send_odd_errors(client, random):
    for oddity, make in ODD_ERRORS.items():
        sort = type(make())
        error = sort.__name__ if issubclass(sort, Exception) else "Panic"
        _send_doomed(client, "odd", error, attempts=2, oddity=oddity)


def send_refused(client, random):
    for part in ("error", "result"):
        _send_doomed(client, "refused", "DatabaseError", part=part)


def send_programs(client, random):
    """One is ended by its time limit, and the other runs for long enough to meet the storm."""
    stubborn = random.random() < 0.5
    limit = {"time_limit": random.randint(5, 800)}
    _send_doomed(client, "program", "TimeLimitExceeded", options=limit, beats=200, stubborn=stubborn)
    client.send(client.message("program", beats=random.randint(4, 16), stubborn=stubborn))


def cancel_program(client, random):
    message = client.message("program", beats=200, stubborn=random.random() < 0.5)
    client.cancel_once_running(message, random.uniform(0, 1))


def send_poison(client, random):
    message = client.message("poison", {"concurrency_key": random.getrandbits(32)})
    client.send(message, expect="dead", error="WorkerCrashed")
