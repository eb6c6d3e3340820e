"""No limit is passed."""

from collections import Counter, defaultdict

from tests.chaos import settings

# A rate limit counts claims, and the ledger sees starts, which follow them by up to this many seconds.
START_LAG = 1.0


def crowds(history, runs):
    """Each run, and how many were running once it had started. A rescue frees a frozen run's place."""
    ends = []
    for run in runs:
        if not history.frozen_out(run):
            ends = [end for end in ends if end > run.start] + [run.end]
            yield run, len(ends)


def fleet_limit(history):
    """The fleet limit is never passed, not counting runs that a long freeze caught."""
    for run, running in crowds(history, history.of_kind("capped")):
        if running > settings.FLEET_LIMIT:
            yield f"{run} made {running} at once"


def concurrency_key(history):
    """No two jobs with one key run at once, not counting runs that a long freeze caught."""
    by_key = defaultdict(list)
    for run in history.of_kind("keyed"):
        by_key[history.sent.get(run.id, {}).get("key")].append(run)
    for key, runs in by_key.items():
        for run, running in crowds(history, runs):
            if running > 1:
                yield f"{run} started while another job had key {key!r}"


def by_tenant(history, *kinds):
    runs = defaultdict(list)
    for run in history.runs:
        if run.kind in kinds:
            runs[run.labels["tenant"]].append(run)
    return runs


def tenant_limit(history):
    """No tenant passes the queue's limit or its own, not counting runs that a long freeze caught."""
    for tenant, runs in by_tenant(history, *settings.KINDS["tenants"]).items():
        for run, running in crowds(history, runs):
            if running > settings.OWN_TENANT_LIMITS.get(tenant, settings.TENANT_LIMIT):
                yield f"{run} made {running} at once for tenant {tenant!r}"


def _too_fast(history, kind, rate_of):
    """To the microsecond, by the claims that the database saw. `rate_of` gives each one's limit."""
    claims = defaultdict(list)
    for claim in history.events["claim"]:
        if claim["kind"] == kind:
            earlier, rate = claims[claim["tenant"]], rate_of(claim)
            if len(earlier) >= rate.starts and (span := claim["at"] - earlier[-rate.starts]) < rate.seconds:
                yield f"{kind} {claim['id']} was claim {rate.starts + 1} within {span:.6f} s"
            earlier.append(claim["at"])
    unseen = Counter(run.id for run in history.of_kind(kind))
    unseen.subtract(claim["id"] for claim in history.events["claim"])
    for id in +unseen:
        yield f"{kind} {id} started more often than it was claimed"


def _started_too_fast(history, runs, rate):
    def held_up(run):
        freezes = history.befell(run.worker, "freeze")
        return any(freeze["began"] < run.start < freeze["at"] + START_LAG for freeze in freezes)

    runs = [run for run in runs if not held_up(run)]
    for first, last in zip(runs, runs[rate.starts :], strict=False):
        if (span := last.start - first.start) < rate.seconds - START_LAG:
            yield f"{last} was start {rate.starts + 1} within {span:.3f} s"


def rate_limit(history):
    """No claim is too early, to the microsecond. A trigger notes the claims.

    The starts keep to the limit too, given 1 s for a start to follow its claim. Those just after a thaw are
    left out.
    """
    yield from _too_fast(history, "rated", lambda claim: settings.RATE)
    yield from _started_too_fast(history, history.of_kind("rated"), settings.RATE)


def tenant_rate_limit(history):
    """Each tenant keeps to its rate, in the way that `rate_limit` describes."""
    yield from _too_fast(history, "tenant_rated", lambda claim: settings.TENANT_RATE)
    for runs in by_tenant(history, "tenant_rated").values():
        yield from _started_too_fast(history, runs, settings.TENANT_RATE)


def disputed_limit(history):
    """Each claim keeps to its own deploy's limit, counting the other deploy's claims too."""

    def rate_of(claim):
        return settings.DEPLOYS[history.deploys[claim["command"]]].disputed_rate

    return _too_fast(history, "disputed", rate_of)


def named_limit(history):
    """Two kinds in two queues keep to one concurrency, and their claims' costs to one rate."""
    for run, running in crowds(history, [run for run in history.runs if run.kind in settings.SHARING]):
        if running > settings.SHARED_CONCURRENCY:
            yield f"{run} made {running} at once"
    window, (most, seconds) = [], settings.SHARED_RATE
    for claim in history.events["claim"]:
        if claim["kind"] in settings.SHARING:
            window = [*(earlier for earlier in window if earlier["at"] > claim["at"] - seconds), claim]
            if (cost := sum(one["cost"] for one in window)) > most:
                yield f"{claim['kind']} {claim['id']} brought the cost within {seconds} s to {cost}"


CHECKS = (
    *(fleet_limit, concurrency_key, tenant_limit, rate_limit, tenant_rate_limit, disputed_limit),
    named_limit,
)
