"""Playing the scenarios on small tables and then on large ones, with plans that were made in each way."""

import re
from contextlib import closing

import psycopg2

from mainline_jobs.store import Database, catalog, workers
from tests.store.plans.meter import lasting
from tests.store.plans.scenarios import SCENARIOS
from tests.store.plans.still_app import StillApp

# An index of a large table is up to three pages deep, where a small table's is one. Reading the whole of any
# table in ballast.sql takes more than 100 buffers.
FACTOR, MARGIN = 3, 40
# The first samples 1,000 notes of each sort. The second counts with bitmap scans, which suit a long line, and
# so visits dead rows until a vacuum. The third reads every pause twice. None may read any other whole table.
WIDER_MARGINS = {"upkeep": 120, "gauges": 400, "summarising_a_long_wait": 700}
# The others hold the catalog and the workers.
JOB_TABLES = """
    SELECT string_agg('dramatiq.' || tablename, ',') FROM pg_tables WHERE schemaname = 'dramatiq'
        AND tablename NOT IN ('migration', 'schema_state', 'worker')
        AND tablename NOT IN ('declaration', 'declared_queue', 'route', 'rate_rule', 'schedule')
"""
MANY_KINDS = """
    INSERT INTO dramatiq.route SELECT n, 'work', 0 FROM generate_series(1, 5000) AS n;
    INSERT INTO dramatiq.schedule SELECT n, 'work', '{}', now() FROM generate_series(1, 5000) AS n;
    ANALYZE dramatiq.route, dramatiq.schedule
"""
SUMMARY_WITH_PLANS = """
    INSERT INTO dramatiq.queue (message_id, queue_name, kind, state, started_at)
    SELECT gen_random_uuid(), 'work', 'plain', 'done', now() FROM generate_series(1, %s);
    LOAD 'auto_explain';
    SET auto_explain.log_min_duration = 0; SET auto_explain.log_analyze = on;
    SET auto_explain.log_nested_statements = on; SET auto_explain.log_level = notice;
    SELECT FROM dramatiq.summaries_between(date_trunc('second', now()), now() + '1 s')
"""
# PostgreSQL chooses between the two by itself, for each statement, once it has run five times.
GENERIC, CUSTOM = "force_generic_plan", "force_custom_plan"
# What a worker does for every job, or every second.
FREQUENT = (
    *("unique_sends", "children", "sends", "deep_lanes", "stored_steps"),
    *("heartbeats", "polls", "gauges"),
)


def most_rows_sorted_by_a_summary(url, jobs):
    """A sort in memory touches no buffers, so this reads the plans instead."""
    with closing(psycopg2.connect(url)) as connection, connection.cursor() as cursor:
        cursor.execute(SUMMARY_WITH_PLANS, [jobs])
        plans = "".join(connection.notices)
    assert "HashAggregate" in plans or "Sort" in plans
    return max(map(int, re.findall(r"Sort  .*actual.* rows=(\d+)", plans)), default=0)


def survey(meter, url):
    """A line for each statement that costs too much, as soon as it is found."""

    def play(names=SCENARIOS):
        """A session reads the catalog as it first runs a statement, and steps over dead entries once."""
        for name in names:
            SCENARIOS[name](app)

    def compiled(name, id, cost):
        """JIT takes far longer than these statements. A scan that a setting forbids is priced into it."""
        return cost.compiled and "JIT compiled"

    def grown(name, id, cost):
        before = small[name][id].each if id in small[name] else 0
        # A call from Python adds up many statements, each of which is held to the margin itself.
        margin = WIDER_MARGINS.get(name, MARGIN) * (1 if cost.nested else 2)
        if cost.each > FACTOR * before + margin:
            return f"{before:.0f} buffers grew to {cost.each:.0f}"
        return compiled(name, id, cost)

    def replanned(name, id, cost):
        """Planning one of these statements takes longer than running it."""
        return cost.nested and cost.plans and "it is planned again and again"

    def faults(judge, name):
        costs = meter.measure(SCENARIOS[name], app)
        return {id: f"{fault}: {cost}" for id, cost in costs.items() if (fault := judge(name, id, cost))}

    def check(judge, when, names=SCENARIOS):
        for name in names:
            yield from (f"{name}, {when}: {fault}" for fault in lasting(faults, judge, name))

    meter.set_for_every_session("plan_cache_mode", GENERIC)
    with Database(url) as database, StillApp(url) as app:
        play()
        small = {name: meter.measure(scenario, app) for name, scenario in SCENARIOS.items()}
        for name, costs in small.items():
            yield from (f"{name}, on small tables: JIT compiled: {c}" for c in costs.values() if c.compiled)

        if most_rows_sorted_by_a_summary(url, 1000) >= 1000:
            yield "a summary sorts every attempt, which takes up to twice as long as hashing them"

        # The statistics then tell of finished jobs alone, and of no rows. Every plan is made again.
        [(tables,)] = database.query(JOB_TABLES)
        database.query(f"ANALYZE; TRUNCATE {tables}; ANALYZE {tables}")
        # The jobs first, since deleting one may leave a note.
        empty = "; ".join(f"DELETE FROM {table}" for table in ["dramatiq.queue", *tables.split(",")])
        app.connection.query("PREPARE unaided (uuid) AS SELECT FROM dramatiq.queue WHERE message_id = $1")
        app.connection.query("EXECUTE unaided (gen_random_uuid())")
        for name in SCENARIOS:
            play([name])
            database.query(empty)
        app.take_on_ballast()
        app.bloat()
        play()
        plan = app.connection.query("EXPLAIN EXECUTE unaided (gen_random_uuid())")
        assert "Seq Scan" in str(plan), "the sessions have not kept their plans, so this would prove nothing"
        yield from check(grown, "with plans kept from empty tables")

        database.query("CREATE SCHEMA passing; DROP SCHEMA passing")  # It makes every session drop its plans.
        yield from check(grown, "with generic plans and stale statistics")
        meter.set_for_every_session("plan_cache_mode", CUSTOM)
        yield from check(grown, "with custom plans and stale statistics")

        database.query("ANALYZE", timeout=None)
        app.bloat()
        play()
        yield from check(grown, "with custom plans and fresh statistics")
        meter.set_for_every_session("plan_cache_mode", GENERIC)
        yield from check(grown, "with generic plans and fresh statistics")

        # With this threshold, the line stands for one that is a hundred times as long.
        app.connection.query("SET jit_above_cost = 1000")
        costs = meter.measure(workers.depths, app.connection, ["deep"])
        yield from (f"gauges, of a long line: JIT compiled: {c}" for c in costs.values() if c.compiled)
        app.connection.query("RESET jit_above_cost")

        database.query(MANY_KINDS)
        costs = meter.measure(catalog.reconcile, app.connection)
        yield from (f"a catalog of many kinds: JIT compiled: {c}" for c in costs.values() if c.compiled)

        meter.set_for_every_session("plan_cache_mode", "auto")
        play(FREQUENT * 5)
        yield from check(replanned, "in a long session", FREQUENT)
