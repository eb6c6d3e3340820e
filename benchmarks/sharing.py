"""How a queue's threads are shared among kinds and tenants, and what many of them cost."""

import json
import subprocess
import time

from benchmarks.compare import Figures
from benchmarks.harness import PEERS, ROOT, Servers, percentile
from benchmarks.loads import attempts_a_second, drain, prepared
from benchmarks.run import Run, run_on

LENGTH, SHORT = 0.02, 0.005
BACKLOG = 100_000
NEWCOMERS, GAP = 60, 0.053


def newcomer(servers: Servers) -> Figures:
    """A newcomer's wait behind another's backlog, in those jobs' lengths. Short ones are claimed ahead."""
    figures = {}
    for name, length, backlog, late in (
        ("kind", LENGTH, f"nap.message({LENGTH})", "other_nap.send(0)"),
        ("kind with short jobs", SHORT, f"nap.message({SHORT})", "other_nap.send(0)"),
        (
            "tenant",
            LENGTH,
            f"nap.message_with_options(args=[{LENGTH}], tenant='large')",
            "nap.send_with_options(args=[0], tenant='small')",
        ),
    ):
        with run_on(servers) as run:
            prepared(run, f"({backlog} for _ in range({BACKLOG}))")
            run.worker("bench")
            run.release_to(1)
            run.python(f"for _ in range({NEWCOMERS}):\n    {late}\n    time.sleep({GAP})").wait()
            time.sleep(0.2)
            waits = run.waits_ms("(kind = 'other_nap' OR tenant = 'small')")
            assert len(waits) == NEWCOMERS
            figures[f"newcomer behind a {name}: p95 wait, in job lengths"] = (
                percentile(waits, 0.95) / 1000 / length
            )
    [peer] = [peer for peer in PEERS if peer.adapter == "pgqueuer"]
    peer.install()
    with servers.scratch() as target:
        peer.call("setup", target)
        call = f"newcomers({target.dsn!r}, {BACKLOG}, {LENGTH}, {NEWCOMERS}, {GAP})"
        code = f"from benchmarks.adapters.pgqueuer import newcomers; print({call})"
        waits = json.loads(subprocess.check_output([peer.python, "-c", code], cwd=ROOT))
    return figures | {"PgQueuer, newcomer behind a kind: started within 5 s, %": 100 * len(waits) / NEWCOMERS}


def shares(servers: Servers) -> Figures:
    """Two tenants with backlogs, whose jobs differ tenfold in length."""
    figures = {}
    cases = ((1, 10, LENGTH), (3, 10, LENGTH), (3, 2, LENGTH), (1, 10, 0.002), (3, 10, 0.002))
    for count, budget, short in cases:
        with run_on(servers) as run:
            lengths = f"(({short}, 'short', 60_000), ({10 * short}, 'long', 6000))"
            job = "nap.message_with_options(args=[length], tenant=tenant)"
            prepared(run, f"({job} for length, tenant, jobs in {lengths} for _ in range(jobs))")
            for _ in range(count):
                run.worker("bench", budget=budget)
            run.release_to(count)
            time.sleep(5)
            name = f"{count} x {budget} threads, jobs of {short * 1000:g} and {short * 10_000:g} ms"
            figures[f"{name}: the long jobs' tenant, % of thread time"] = run.value(
                """
                SELECT 100 * sum(seconds) FILTER (WHERE tenant = 'long') / sum(seconds) FROM (
                    SELECT tenant,
                        date_part('epoch', CASE state WHEN 'done' THEN mtime ELSE now() END - started_at)
                    FROM dramatiq.queue WHERE started_at IS NOT NULL
                ) AS job (tenant, seconds)
                """
            )
    return figures


def crowds(servers: Servers) -> Figures:
    plain = drain(servers, "each(100_000)")
    rates = {
        "10,000 tenants": drain(servers, "each(100_000, tenant=lambda n: n % 10_000)"),
        "100,000 tenants": drain(servers, "each(100_000, tenant=str)"),
        "2,000 kinds": drain(servers, "(kinds[n % 2000].message() for n in range(100_000))", kinds=2000),
    }
    figures = {f"{name}: % of the plain rate": 100 * rate / plain for name, rate in rates.items()}
    for how, queue in (
        ("paused", {}),
        ("at their rate limits", {}),
        ("at their tenant limit", {"tenant_limit": 10}),
    ):
        alone, beside = (_beside_held(servers, how, queue, held) for held in (0, 10_000))
        figures[f"10,000 tenants {how}: times the others' cost"] = alone / beside
    return figures


def _beside_held(servers: Servers, how: str, queue: dict[str, object], held: int) -> float:
    """The rate of five tenants, whose names are among those of the held ones."""
    with run_on(servers) as run:
        kind = "rated" if "rate" in how else "noop"
        waiting = f"[{kind}.message_with_options(tenant=n) for n in range({held})]"
        count = 20_000 if queue else 80_000
        prepared(run, f"[*{waiting}, *each({count}, tenant=lambda n: f'{{n % 5 * 2}}000 free')]", queue)
        _hold(run, how, held)
        left = "SELECT count(*) FROM dramatiq.queue WHERE state = 'done'"
        return attempts_a_second(run, lambda: time.sleep(2) or run.value(left) < count)


def _hold(run: Run, how: str, held: int) -> None:
    rows = {
        "paused": "dramatiq.paused (scope, name) SELECT 'tenant', n",
        "at their rate limits": "dramatiq.rate_start SELECT rate_subject('rated', n::text), 1, now()",
        "at their tenant limit": """
            dramatiq.queue (message_id, queue_name, state, kind, message, claim, worker, tenant)
            SELECT gen_random_uuid(), 'bench', 'consumed', 'noop', '{}', generate_series(1, 10), 'gone', n
        """,
    }[how]
    insert = f"INSERT INTO {rows} FROM generate_series(0, {held - 1}) AS n"
    run.database.query(f"SET LOCAL search_path = dramatiq; {insert}; ANALYZE", timeout=300)
