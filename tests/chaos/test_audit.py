"""The audit is only worth its verdict if it finds each violation, and accepts no excuse too readily."""

import itertools

import pytest

from tests.chaos import settings
from tests.chaos.audit import CHECKS, audit
from tests.chaos.audit.ticks import UNBROKEN
from tests.chaos.history import History
from tests.chaos.ledger import command_of

IDLE = dict.fromkeys(settings.KINDS, 0)
CATALOG = settings.catalog(settings.LAST_DEPLOY)
FIVE = [0, 1, 2, 3, 4]
# Each command's first process. A process is named by its command and its pid.
A, B, C = "a.1", "b.2", "c.3"


class Ledger:
    """A quiet minute of commands a and b. Each method adds to it, and returns it."""

    def __init__(self):
        self.entries = []
        self._numbers = itertools.count()
        self.add("launched", 0, command="a", deploy="old").add("launched", 0, command="b", deploy="new")
        self.add("booted", 0, worker=A).add("booted", 0, worker=B).add("calm", 60)
        self.add("gauges", 61, worker="b", active=IDLE).add("catalog", 61, catalog=CATALOG)
        for name, tick in itertools.product(UNBROKEN, range(0, 60, settings.TICK)):
            self.run(f"{name}-{tick}", tick + 0.1, tick + 0.2, B, kind="tick", tick=tick, schedule=name)

    def add(self, event, at, **fields):
        self.entries.append({"event": event, "at": at} | fields)
        return self

    def sent(self, id="j", state="done", kind="plain", died_of=None, **promises):
        self.add("sent", 1, id=id, kind=kind, **promises)
        errors = {id: died_of} if died_of else {}
        return self.add("states", 61, states={id: state}, errors=errors) if state else self

    def run(self, id, start, end, worker=A, how="ok", kind="plain", attempt=1, **more):
        run = {"worker": worker, "run": next(self._numbers)}
        self.add("start", start, id=id, kind=kind, attempt=attempt, **run, **more)
        return self.add("end", end, how=how, **run) if end else self

    def job(self, id, start, end, kind="plain", **promises):
        return self.sent(id, **promises).run(id, start, end, kind=kind)

    def jobs(self, count, kind, **promises):
        for number in range(count):
            self.job(f"j{number}", 10 + number / 1000, 11, kind, **promises)
        return self

    def crowd(self, *tenants):
        for number, tenant in enumerate(tenants):
            self.sent(f"j{number}").run(
                f"j{number}", 10 + number / 10, 12, kind="tenant_capped", tenant=tenant
            )
        return self

    def claims(self, kind, count, span, tenant=None, command="a", lag=0, cost=1):
        """Evenly over `span` seconds. With `lag`, the jobs all start together that long after the first."""
        for number in range(count):
            id, at = f"{tenant}-{number}", 10 + span * number / (count - 1)
            self.add("claim", at, id=id, kind=kind, tenant=tenant, command=command, cost=cost)
            start = 10 + lag if lag else at
            self.sent(id).run(id, start, start, kind=kind, tenant=tenant)
        return self

    def steps(self, rows=FIVE, values=FIVE, got=(), results=(), ran=(), **promises):
        """A job of five steps. `got` has its signals, and `ran` the positions of its children."""
        self.job("j", 10, 11, steps=5, **promises).add("rows", 61, rows={"j": rows})
        for number, position in enumerate(ran):
            self.run(f"child-{number}", 10, 10.5, kind="called", caller="j", position=position)
        return self.add("stepped", 11, id="j", values=values, signals=list(got), results=list(results))

    def order(self, entries, fate="shipped", cancelled_at=None, parcels=(), **promises):
        self.job("j", 10, 11, "saga", fate=fate, **promises)
        if cancelled_at:
            self.add("called_off", cancelled_at, id="j")
        self.add("states", 61, states=dict.fromkeys(parcels, "cancelled"), errors={})
        return self.add("bookings", 61, rows={"j": entries.split()}, parcels=dict.fromkeys(parcels, "j"))

    def program(self, ended, last_sign):
        self.sent().run("j", 10, ended, kind="program")
        return self.add("program", last_sign, worker=A, run=self.entries[-1]["run"])

    def poison(self, crashes, last="dead"):
        self.sent(state="dead", expect="dead", kind="poison")
        for pid in range(crashes):
            self.kill_process(10 + pid, f"a.1{pid}")
        endings = [*(["crashed", f"1{pid}"] for pid in range(crashes)), [last, "1"]]
        return self.add("crashed_out", 61, id="j", endings=endings)

    def exited(self, at, worker=A):
        return self.add("exited", at + 0.01, worker=worker, seen_alive=at)

    def kill_process(self, at, worker=A):
        return self.fault("kill", at, worker=worker).exited(at, worker)

    def fault(self, sort, began, ended=None, worker="a"):
        return self.add("fault", ended or began, sort=sort, worker=worker, began=began)

    def kill(self, at, worker=A):
        command = command_of(worker)
        self.fault("kill", at, worker=command).exited(at, worker)
        return self.add("returned", at, command=command, status=-9)

    def term(self, at, exited):
        return self.fault("term", at).exited(exited).add("returned", exited, command="a", status=0)

    def crash(self, began, ended):
        return self.fault("crash", began, ended, worker=None)

    def twice(self, ended=11, again=30, how="ok"):
        """A job that starts on a at 10, and again on b."""
        return self.sent().run("j", 10, ended, how=how).run("j", again, again + 0.1, B)

    def without(self, id):
        self.entries = [entry for entry in self.entries if entry.get("id") != id]
        return self


VIOLATIONS = {
    "lost: gone from the database": Ledger().sent(state=None),
    "lost: done without a run": Ledger().sent(),
    "stuck: blocked": Ledger().sent(state="blocked"),
    "stuck: dead": Ledger().job("j", 10, 11, state="dead"),
    "never_sent: unknown": Ledger().run("j", 10, 11),
    "never_sent: rolled back": Ledger().job("j", 10, 11, state=None, expect=None),
    "overlap: before a kill": Ledger().twice(ended=None, again=12).kill(13),
    "overlap repeat: a short freeze": Ledger().twice(ended=18, again=16).fault("freeze", 10.5, 17),
    "repeat: no fault": Ledger().twice(),
    "repeat: a database crash": Ledger().twice().crash(10.5, 25),
    "repeat: a dropped connection": Ledger().twice().fault("drop", 10.5),
    "repeat: a kill long after": Ledger().twice().kill(20),
    "repeat: another worker's kill": Ledger().twice().kill(10.5, C),
    "repeat: a clean shutdown": Ledger().twice().term(10.5, 11.2),
    "repeat: another worker's freeze": Ledger().twice().fault("freeze", 10.5, 29, "c"),
    "attempts: a kill used one": Ledger().sent().run("j", 10, None).kill(11).run("j", 20, 21, B, attempt=2),
    "attempts: one skipped": Ledger().sent(fails=1).run("j", 10, 11, attempt=2),
    "attempts: a step job's kill used one": Ledger().steps().run("j", 20, 21, B, attempt=2),
    "own_error: another's": Ledger().job(
        "j", 10, 11, state="dead", expect="dead", error="Odd", died_of="Panic"
    ),
    "crashed_out: two real": Ledger()
    .kill(5)
    .kill(9, C)
    .add(
        "crashed_out",
        61,
        id="j",
        endings=[["crashed", "1"], ["crashed", "2"], ["crashed", "3"], ["dead", "2"]],
    ),
    "crashed_out: too soon": Ledger().poison(2),
    "crashed_out: too late": Ledger().poison(4),
    "crashed_out: no record of its death": Ledger().poison(3, last="interrupted"),
    "early: delay or pause": Ledger().job("j", 10, 11, not_before=10.1),
    "order: parent running": Ledger().job("p", 10, 12).job("c", 11, 13, after=["p"]),
    "fleet_limit: one over": Ledger().jobs(settings.FLEET_LIMIT + 1, "capped"),
    "concurrency_key: two": Ledger().jobs(2, "keyed", key="k"),
    "tenant_limit: one over": Ledger().crowd("x", "x", "y", "x"),
    "named_limit: a unit too much": Ledger().claims("costly_call", 3, 1.999, cost=67),
    "named_limit: one too many": Ledger().jobs(4, "cheap_call"),
    "tenant_limit: past its own": Ledger().crowd("a", "a"),
    "rate_limit: a millisecond early": Ledger().claims("rated", 31, 2.999),
    "rate_limit: claimed in time, started together": Ledger().claims("rated", 31, 3, lag=4),
    "rate_limit: a start with no claim": Ledger().job("j", 10, 11, "rated"),
    "tenant_rate_limit: a millisecond early": Ledger().claims("tenant_rated", 9, 1.999, "x"),
    "tenant_rate_limit: started together": Ledger().claims("tenant_rated", 9, 2, "x", lag=3),
    "disputed_limit: the old deploy's": Ledger().claims("disputed", 21, 3.9),
    "disputed_limit: the new deploy's": Ledger().claims("disputed", 5, 0.4, command="b"),
    "unique_key: two waiting": Ledger().jobs(2, "unique", unique_key="k", not_before=5),
    "unique_key: change dropped": Ledger().job("j", 10, 12).add("asked", 11, id="j", key="k", began=11),
    "unique_key: merged too late": (
        Ledger()
        .job("j", 10, 12)
        .add("asked", 11, id="m", key="k", began=11)
        .add("merged", 61, jobs={"m": "j"})
    ),
    "cancel: ran on": Ledger().job("j", 10, 20).add("cancelled", 11, id="j"),
    "cancel: started": Ledger().job("j", 10, 10.1, not_before=10).add("cancelled", 9.9, id="j"),
    "double_tick: two jobs": Ledger().run("other", 20, 21, kind="tick_latest", tick=20),
    "double_tick: stored": Ledger().run("other", 20, 21, kind="tick_stored", tick=20, schedule="stored-3"),
    "missed_tick: stored": Ledger().without("stored-3-20").crash(19, 23),
    "missed_tick: moved by a deploy": Ledger().without("tick_moved-20"),
    "missed_tick: no downtime": Ledger().without("tick_latest-20"),
    "missed_tick: one worker left": Ledger().without("tick_latest-20").kill(19),
    "missed_tick: not caught up": Ledger().without("tick_all-20").crash(19, 23),
    "gauge: drifted": Ledger().add("gauges", 61, worker="a", active=IDLE | {"bulk": 1}),
    "gauge: missing": Ledger().add("gauges", 61, worker="a", active={}),
    "worker_exit: the command by itself": Ledger().add("returned", 20, command="a", status=1),
    "worker_exit: with its process": Ledger().kill_process(20).add("returned", 20, command="a", status=137),
    "worker_exit: a process by itself": Ledger().exited(20),
    "repeat: the kill of a successor": Ledger().twice().kill_process(10.5, "a.7"),
    "silent_delay: no report": Ledger().job("j", 32, 33, prompt=True),
    "silent_delay: a report from before": Ledger().job("j", 32, 33, prompt=True).add("unhealthy", 0.5),
    "silent_delay: long after a report": Ledger().job("j", 40, 41, prompt=True).add("unhealthy", 5),
    "stray_program: after its job": Ledger().program(11, 14),
    "stray_program: an outage is no excuse": Ledger().program(11, 14).crash(10, 20),
    "stray_program: after a kill": Ledger().program(None, 14).kill(11).run("j", 20, 21, B),
    "stray_program: beside the next run": Ledger().program(None, 12).kill(11).run("j", 11.5, 13, B),
    "catalog: a route left over": Ledger().add(
        "catalog", 62, catalog=CATALOG | {"routes": settings.routes("old")}
    ),
    "catalog: no schedules": Ledger().add("catalog", 62, catalog=CATALOG | {"periods": {}}),
    "step_once: a row twice": Ledger().steps(rows=[*FIVE, 2]),
    "step_once: a row missing": Ledger().steps(rows=FIVE[1:]),
    "step_once: another step's value": Ledger().steps(values=[0, 1, 2, 2, 4]),
    "lost_signal: one missing": Ledger().steps(signals=3, got=[0, 2]),
    "lost_signal: out of order": Ledger().steps(signals=3, got=[1, 0, 2]),
    "lost_signal stuck: still waiting": Ledger().sent(state="scheduled", signals=1),
    "children_once: sent twice": Ledger().steps(children=2, ran=[0, 1, 1], results=[0, 1]),
    "children_once: one not sent": Ledger().steps(children=2, ran=[0], results=[0, 1]),
    "children_once: results out of order": Ledger().steps(children=2, ran=[0, 1], results=[1, 0]),
    "balance: charged twice": Ledger().order("charge charge reserve ship"),
    "balance: refunded and shipped": Ledger().order("charge reserve refund ship"),
    "balance: released before it shipped": Ledger().order("charge reserve release ship"),
    "balance: never refunded": Ledger().order("charge reserve release", "rejected"),
    "balance: never released": Ledger().order("charge reserve refund", cancelled_at=9, state="cancelled"),
    "balance: refunded twice": Ledger().order("charge refund refund", "out of stock"),
    "order_fate: refunded for no reason": Ledger().order("charge reserve refund release"),
    "order_fate: shipped though rejected": Ledger().order("charge reserve ship", "rejected"),
    "order_fate: shipped and cancelled": Ledger().order(
        "charge reserve ship", cancelled_at=9, state="cancelled"
    ),
    "stuck: an order that nobody cancelled": Ledger().order("", "declined", state="cancelled"),
    "stuck: a parcel that nobody cancelled": Ledger().order("charge reserve ship", parcels=["p"]),
    "repeat: a cancel that came later": Ledger().twice(how="interrupted").add("called_off", 12, id="j"),
}

ALLOWED = {
    "a send that a worker merged": (
        Ledger()
        .job("j", 10, 12)
        .add("sent", 9, id="m", kind="unique")
        .add("asked", 9, id="m", key="k", began=9)
        .add("merged", 61, jobs={"m": "j"})
    ),
    "a quiet minute": Ledger(),
    "a repeat after a kill": Ledger().twice(ended=None).kill(11),
    "a kill before the database is back": Ledger().twice().crash(10.5, 20).kill(19),
    "an interrupting shutdown": Ledger().twice(ended=12, how="interrupted").term(10.4, 12.5),
    "an overlap across a long freeze": Ledger().twice(ended=26, again=23).fault("freeze", 10.5, 25),
    "a freeze without sessions": Ledger().twice(18, 16).fault("freeze", 10.5, 17).fault("drop", 11),
    "a late start after a thaw": Ledger().fault("freeze", 9, 25).job("j", 25.1, 26).run("j", 22, 23, B),
    "a retry": Ledger().sent(fails=1).run("j", 10, 11, how="failed").run("j", 12, 13, attempt=2),
    "a snooze": Ledger().twice(how="snoozed"),
    "a full fleet": Ledger().jobs(settings.FLEET_LIMIT, "capped"),
    "a full named limit": Ledger().claims("costly_call", 3, 2, cost=100),
    "a tenant at its own limit": Ledger().crowd("b", "b", "b"),
    "a full rate": Ledger().claims("rated", 31, 3),
    "two full tenants": Ledger().crowd("x", "x", "y", "y"),
    "two tenants at their rate": Ledger()
    .claims("tenant_rated", 8, 0.1, "x")
    .claims("tenant_rated", 9, 2, "y"),
    "the new deploy's limit": Ledger().claims("disputed", 21, 3.9, command="b"),
    "a repeat after a process is killed": Ledger().twice(ended=None).kill_process(11),
    "a process replaced for a stuck job": (
        Ledger().sent(state="dead", expect="dead").run("j", 10, None, kind="locker").exited(15)
    ),
    "poison": Ledger().poison(3),
    "a delay that was reported": Ledger().job("j", 40, 41, prompt=True).add("unhealthy", 20),
    "a program that takes a second to end": Ledger().program(11, 12),
    "steps, signals and children": Ledger().steps(
        signals=2, got=[0, 1], children=2, ran=[1, 0], results=[0, 1]
    ),
    "a shipped order": Ledger().order("charge reserve ship"),
    "a cancel that came too late": Ledger().order("charge reserve ship", cancelled_at=10.9),
    "a cancelled order and its parcel": Ledger().order(
        "charge reserve refund release", cancelled_at=9, parcels=["p"], state="cancelled"
    ),
    "an order that was out of stock": Ledger().order("charge refund", "out of stock"),
    "a run to compensate": Ledger().twice(how="interrupted").add("called_off", 10.5, id="j"),
    "a tick lost to downtime": Ledger().without("tick_latest-20").crash(19, 23),
    "a tick lost to the skip rule": (
        Ledger()
        .without("tick_latest-18")
        .without("tick_latest-20")
        .run("late", 21, 21.1, kind="tick_latest", tick=18)
    ),
}


def checks_in(case):
    return set(case.partition(":")[0].split())


@pytest.mark.parametrize("case", VIOLATIONS)
def test_audit_finds_the_violation_and_nothing_else(case):
    assert set(audit(History(VIOLATIONS[case].entries))) == checks_in(case)


@pytest.mark.parametrize("case", ALLOWED)
def test_audit_accepts_what_the_guarantees_allow(case):
    assert audit(History(ALLOWED[case].entries)) == {}


def test_every_check_is_shown_a_violation():
    assert {check.__name__ for check in CHECKS} == set().union(*map(checks_in, VIOLATIONS))
