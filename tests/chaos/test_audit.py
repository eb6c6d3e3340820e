"""The audit is only worth its verdict if it finds each violation, and accepts no excuse too readily."""

import itertools

import pytest

from tests.chaos import settings
from tests.chaos.audit import CHECKS, audit
from tests.chaos.history import History

IDLE = dict.fromkeys(settings.KINDS, 0)


class Ledger:
    """A quiet minute of workers a and b. Each method adds to it, and returns it."""

    def __init__(self):
        self.entries = []
        self._numbers = itertools.count()
        self.add("booted", 0, worker="a").add("booted", 0, worker="b").add("calm", 60)
        self.add("gauges", 61, worker="b", active=IDLE)
        for kind, tick in itertools.product(settings.KINDS["clock"], range(0, 60, settings.TICK)):
            self.run(f"{kind}-{tick}", tick + 0.1, tick + 0.2, "b", kind=kind, tick=tick)

    def add(self, event, at, **fields):
        self.entries.append({"event": event, "at": at} | fields)
        return self

    def sent(self, id="j", state="done", **promises):
        self.add("sent", 1, id=id, kind="plain", **promises)
        return self.add("states", 61, states={id: state}) if state else self

    def run(self, id, start, end, worker="a", how="ok", kind="plain", attempt=1, **more):
        run = {"worker": worker, "run": next(self._numbers)}
        self.add("start", start, id=id, kind=kind, attempt=attempt, **run, **more)
        return self.add("end", end, how=how, **run) if end else self

    def job(self, id, start, end, kind="plain", **promises):
        return self.sent(id, **promises).run(id, start, end, kind=kind)

    def jobs(self, count, kind, **promises):
        for number in range(count):
            self.job(f"j{number}", 10 + number / 1000, 11, kind, **promises)
        return self

    def fault(self, sort, began, ended=None, worker="a"):
        return self.add("fault", ended or began, sort=sort, worker=worker, began=began)

    def kill(self, at, worker="a"):
        return self.fault("kill", at, worker=worker).add("exited", at, worker=worker, status=-9)

    def term(self, at, exited):
        return self.fault("term", at).add("exited", exited, worker="a", status=0)

    def crash(self, began, ended):
        return self.fault("crash", began, ended, worker=None)

    def twice(self, ended=11, again=30, how="ok"):
        """A job that starts on a at 10, and again on b."""
        return self.sent().run("j", 10, ended, how=how).run("j", again, again + 0.1, "b")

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
    "repeat: another worker's kill": Ledger().twice().kill(10.5, "c"),
    "repeat: a clean shutdown": Ledger().twice().term(10.5, 11.2),
    "repeat: another worker's freeze": Ledger().twice().fault("freeze", 10.5, 29, "c"),
    "attempts: a kill used one": Ledger().sent().run("j", 10, None).kill(11).run("j", 20, 21, "b", attempt=2),
    "attempts: one skipped": Ledger().sent(fails=1).run("j", 10, 11, attempt=2),
    "crashed_out: two real": Ledger().kill(5).kill(9, "c").add("crashed_out", 61, id="j", workers="abc"),
    "early: delay or pause": Ledger().job("j", 10, 11, not_before=10.1),
    "order: parent running": Ledger().job("p", 10, 12).job("c", 11, 13, after=["p"]),
    "fleet_limit: one over": Ledger().jobs(settings.FLEET_LIMIT + 1, "capped"),
    "concurrency_key: two": Ledger().jobs(2, "keyed", key="k"),
    "rate_limit: one over": Ledger().jobs(settings.RATE + 1, "rated"),
    "unique_key: two waiting": Ledger().jobs(2, "unique", unique_key="k", not_before=5),
    "unique_key: change dropped": Ledger().job("j", 10, 12).add("asked", 11, id="j", key="k", began=11),
    "cancel: ran on": Ledger().job("j", 10, 20).add("cancelled", 11, id="j"),
    "cancel: started": Ledger().job("j", 10, 10.1, not_before=10).add("cancelled", 9.9, id="j"),
    "double_tick: two jobs": Ledger().run("other", 20, 21, kind="tick_latest", tick=20),
    "missed_tick: no downtime": Ledger().without("tick_latest-20"),
    "missed_tick: one worker left": Ledger().without("tick_latest-20").kill(19),
    "missed_tick: not caught up": Ledger().without("tick_all-20").crash(19, 23),
    "gauge: drifted": Ledger().add("gauges", 61, worker="a", active=IDLE | {"bulk": 1}),
    "gauge: missing": Ledger().add("gauges", 61, worker="a", active={}),
    "worker_exit: by itself": Ledger().add("exited", 20, worker="a", status=1),
}

ALLOWED = {
    "a quiet minute": Ledger(),
    "a repeat after a kill": Ledger().twice(ended=None).kill(11),
    "a kill before the database is back": Ledger().twice().crash(10.5, 20).kill(19),
    "an interrupting shutdown": Ledger().twice(ended=12, how="interrupted").term(10.4, 12.5),
    "an overlap across a long freeze": Ledger().twice(ended=26, again=23).fault("freeze", 10.5, 25),
    "a freeze without sessions": Ledger().twice(18, 16).fault("freeze", 10.5, 17).fault("drop", 11),
    "a late start after a thaw": Ledger().fault("freeze", 9, 25).job("j", 25.1, 26).run("j", 22, 23, "b"),
    "a retry": Ledger().sent(fails=1).run("j", 10, 11, how="failed").run("j", 12, 13, attempt=2),
    "a snooze": Ledger().twice(how="snoozed"),
    "a full fleet": Ledger().jobs(settings.FLEET_LIMIT, "capped"),
    "a full rate": Ledger().jobs(settings.RATE, "rated"),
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
