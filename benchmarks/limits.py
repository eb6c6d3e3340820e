"""Named limits: how much of one is used, and what its waiting jobs cost the others."""

import socketserver
import tempfile
import threading
import time
from itertools import accumulate
from pathlib import Path

from benchmarks.compare import Figures
from benchmarks.harness import Servers
from benchmarks.loads import attempts_a_second, prepared
from benchmarks.run import run_on

TOKENS = 90_000
COSTS = {"classify": (20, 200), "embed": (200, 1500), "summarise": (1500, 6000)}
ANSWER_SECONDS = 0.02
WAITING, OTHERS = 100_000, 80_000


class MockApi(socketserver.ThreadingUnixStreamServer):
    """It refuses a call that would bring the tokens of the last `period` seconds above its limit."""

    request_queue_size = 128

    def __init__(self, path: str, period: float) -> None:
        super().__init__(path, _Call)
        self.period = period
        self.accepted: list[tuple[float, int]] = []
        self.refused = 0
        self._lock = threading.Lock()

    def charge(self, tokens: int) -> None:
        with self._lock:
            now = time.monotonic()
            if sum(used for at, used in self.accepted if at > now - self.period) + tokens > TOKENS:
                self.refused += 1
            else:
                self.accepted.append((now, tokens))


class _Call(socketserver.StreamRequestHandler):
    server: MockApi

    def handle(self) -> None:
        if tokens := self.rfile.readline():  # The workers are killed at the end.
            self.server.charge(int(tokens))
            time.sleep(ANSWER_SECONDS)


def drive_api(servers: Servers, period: float, windows: int) -> Figures:
    """Each kind has a backlog. Calls come in bursts, so the use is taken at its lowest in the last window."""
    with tempfile.TemporaryDirectory() as folder, MockApi(path := str(Path(folder, "api")), period) as api:
        threading.Thread(target=api.serve_forever, daemon=True).start()
        with run_on(servers) as run:
            run.env |= {"MAINLINE_APP": "benchmarks.limits_app", "API": path}
            run.env |= {"TOKENS": str(TOKENS), "PERIOD": str(period)}
            send = f"""
import random
broker.control.pause(limit="api")
for name, costs in {COSTS}.items():
    costs = [random.randint(*costs) for _ in range(5000)]
    broker.enqueue_many(kinds[name].message_with_options(args=[cost], cost=cost) for cost in costs)
"""
            assert run.python(send).wait() == 0
            for _ in range(3):
                run.worker()
            while run.value("SELECT count(*) FROM dramatiq.worker") < 3 * len(COSTS):
                time.sleep(0.1)
            assert run.python("broker.control.resume(limit='api')").wait() == 0
            while not api.accepted or api.accepted[-1][0] - api.accepted[0][0] < windows * period:
                time.sleep(0.1)
            sql = "SELECT kind, count(*) FROM dramatiq.job WHERE state = 'done' GROUP BY kind"
            done = dict(run.database.query(sql))
        api.shutdown()
    times = [(at - api.accepted[0][0]) / period for at, _ in api.accepted]
    before = accumulate((tokens for _, tokens in api.accepted), initial=0)
    use = min(used / (TOKENS * at) for at, used in zip(times, before, strict=False) if at > windows - 1)
    name = f"{TOKENS:,} tokens in {period:g} s"
    return {
        f"{name}: % of the limit used": 100 * use,
        f"{name}: refusals": api.refused,
        f"{name}: jobs of the kind that ran fewest": min(done.get(kind, 0) for kind in COSTS),
    }


def token_limit(servers: Servers) -> Figures:
    """A minute is what such APIs count by. The short period shows many windows, and is the harder case."""
    return drive_api(servers, 60, 2) | drive_api(servers, 2, 15)


def limit_waiters(servers: Servers) -> Figures:
    """The waiting jobs are in the same queue as the others, and are more urgent."""
    alone = _beside_waiting(servers, "spender", 0)
    return {
        f"{WAITING:,} jobs wait for {what}: times the others' cost": alone
        / _beside_waiting(servers, kind, WAITING)
        for what, kind in (("a named rate", "spender"), ("a named concurrency", "holder"))
    }


def _beside_waiting(servers: Servers, kind: str, count: int) -> float:
    with run_on(servers) as run:
        prepared(run, f"[*({kind}.message(3600) for _ in range({count})), *each({OTHERS})]")
        done = "SELECT count(*) FROM dramatiq.queue WHERE state = 'done'"
        return attempts_a_second(run, lambda: time.sleep(2) or run.value(done) < OTHERS)
