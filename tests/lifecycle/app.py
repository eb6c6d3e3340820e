"""The queues and kinds, with every sort of limit and a declared schedule."""

from datetime import timedelta
from typing import NamedTuple

from mainline_jobs import actor
from tests.lifecycle import programs


class Limits(NamedTuple):
    budget: int
    fleet: int | None = None
    tenant: int | None = None


QUEUES = {"capped": Limits(3, fleet=2), "shared": Limits(3, tenant=2), "free": Limits(2)}
# In seconds. One queue keeps its jobs for less than the workers' default, and one for more.
KEEP = {"shared": 6, "free": 22}
KEEP_DEAD = {"shared": 12}
KINDS = {"a": "capped", "b": "capped", "c": "shared", "rated": "shared", "d": "free", "metered": "free"}
KINDS |= {"asks": "shared", "answers": "free"}
RATE_PERIOD = 2.0
RATES = {"rated": 2}
TENANT_RATES = {"metered": 1}
LIMIT, SHARING = "api", ("asks", "answers")
SHARED_RATE, SHARED_CONCURRENCY = 8, 2
TICK_PERIOD = 3.0
MAX_RETRIES = 2
FORMERLY = "~"  # A kind's former name ends so. The rules go by the present one.
BATCH_SIZE, BATCH_WAIT, MOST_SENT_ITEMS = 5, 2.0, 2
# jsonb would rewrite the number, reorder the keys and refuse the NUL.
AWKWARD = {"z": 1e22, "a": "\0"}


def declare(broker, stage, *, fair=True, schedule=None, renamed=False):
    """`schedule` has the options of the declared schedule, if there is to be one."""
    for name, limits in QUEUES.items():
        broker.registry.add_queue(
            name,
            limits.budget,
            fleet_limit=limits.fleet,
            tenant_limit=limits.tenant,
            fair=fair,
            keep=_span(KEEP.get(name)),
            keep_dead=_span(KEEP_DEAD.get(name)),
        )

    def add(kind, queue, function, **options):
        broker.registry.add_kind(kind, queue, formerly=[kind + FORMERLY] if renamed else [])
        retries = {"max_retries": MAX_RETRIES, "min_backoff": 500, "max_backoff": 2000}
        actor(function, actor_name=kind, broker=broker, throws=programs.Fatal, **retries, **options)

    def scripted(label, script, *piped, caller=None, awkward=None):
        return programs.perform(stage, label, script)

    async def racer(label, script, *piped, caller=None, awkward=None):
        return await programs.perform_async(stage, label, script)

    def callback(message, result):
        return programs.perform(stage, "callback", [])

    def bulk(items):
        stage.note("items", items)
        return programs.perform(stage, "bulk", [["hold"], ["fail"]])

    def tick():
        return programs.perform(stage, "tick", [["run"], ["sleep", 1.0]])

    period = timedelta(seconds=RATE_PERIOD)
    broker.registry.add_limit(LIMIT, rate=(SHARED_RATE, period), concurrency=SHARED_CONCURRENCY)
    for kind, queue in KINDS.items():
        rate = {"rate_limit": (RATES[kind], period)} if kind in RATES else {}
        rate |= {"tenant_rate_limit": (TENANT_RATES[kind], period)} if kind in TENANT_RATES else {}
        rate |= {"limit": LIMIT} if kind in SHARING else {}
        # An outcome with a result takes another way through the database than one without.
        add(kind, queue, scripted, store_results=kind in ("b", "c"), result_ttl=1000, **rate)
    add("racer", "free", racer)
    add("callback", "free", callback)
    add("bulk", "free", bulk, batch=(BATCH_SIZE, timedelta(seconds=BATCH_WAIT)))
    if schedule is not None:
        add("tick", "free", tick, every=timedelta(seconds=TICK_PERIOD), **schedule)


def _span(seconds):
    return seconds and timedelta(seconds=seconds)


def message(broker, order, caller=None, **options):
    kwargs = {"awkward": AWKWARD} | ({"caller": caller} if caller else {})
    return broker.actors[order["kind"]].message_with_options(
        args=(order["label"], order["script"]), kwargs=kwargs, **order["options"], **options
    )
