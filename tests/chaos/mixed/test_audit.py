"""Each check of the mixed storm finds its violation in a doctored ledger."""

import itertools
from types import SimpleNamespace

import pytest

from tests.chaos.mixed.audit import CHECKS, Record, audit
from tests.chaos.mixed.users import User

_STATES = [None, "queued", "consumed", "done"]


def life(id, states=_STATES, ran=True, **fields):
    row = {"id": id, "kind": "a", "queue": "free", "tenant": None, "key": None, "by_worker": True} | fields
    moves = [("move", row | {"was": was, "becomes": becomes}) for was, becomes in itertools.pairwise(states)]
    run = [("began", {"id": id}), ("finished", {"id": id})] if ran else []
    return moves[:2] + run + moves[2:]


def sent(id):
    return [("sent", {"ids": [id], "began": None})]


def sending(action):
    """What a user writes down before this sort of send."""
    entries = []
    ledger = SimpleNamespace(write=lambda event, **fields: entries.append((event, fields)))
    User(None, None, ledger, None, None).intends(action, [SimpleNamespace(message_id="a")])
    return entries


def saw(value):
    return [("saw", {"id": "a", "details": ["step", value]})]


def items(*got):
    return [("items", {"id": "a", "details": [list(got)]})]


def record(entries):
    """Each entry comes a second after the last."""
    return Record(
        {"event": event, "at": at} | fields | ({"began": at} if event == "sent" else {})
        for at, (event, fields) in enumerate(entries)
    )


FOLD = [("folds", {"folds": [["b", "a"]]})]
AFTER = [("after", {"id": "b", "parents": ["a"]})]
ERASED = ("erased", {"tenant": "t", "began": 5.5})
ONCE = [("once", {"id": id, "key": "k"}) for id in "ab"]
RUNNING = _STATES[:3]
VIOLATIONS = {
    "unanswered: lost": sent("a"),
    "unanswered: merged into a job that had run": life("a") + sent("b") + FOLD,
    "rolled_back": [("rolled_back", {"ids": ["a"]}), *life("a")],
    "illegal_move: undone": life("a", [*_STATES, "queued"]),
    "illegal_move: never ran": life("a", ran=False),
    "illegal_move: removed half finished": life("a", [*RUNNING, "queued", None]),
    "never_ends": [("left", {"jobs": [["a", "blocked"]]})],
    "doctor": [("examined", {"stuck": [["key", 1, ["a"]]]})],
    "limits: key": life("a", RUNNING, key="k") + life("b", key="k"),
    "limits: fleet": [entry for id in "abc" for entry in life(id, RUNNING, queue="capped")],
    "limits: tenant": [entry for id in "abc" for entry in life(id, RUNNING, queue="shared", tenant="t")],
    "before_parent": AFTER + life("b") + life("a"),
    "not_erased": [*life("a", tenant="t"), ERASED],
    "step_twice: value": saw(1) + saw(2),
    "step_twice: in a group": sending("send group") + life("a") + saw(1) + saw(2),
    "step_twice: sent again while unfinished": [
        *(*sending("send"), *life("a", RUNNING), *saw(1)),
        *(*sending("send"), *saw(2)),
    ],
    "step_twice: rows": [("rows", {"rows": [["a", "write", 2]]})],
    "key_twice": ONCE + life("a") + life("b"),
    "stale_arguments": [
        *(("sending", {"ids": [id]}) for id in "ab"),
        ("debounced", {"id": "a", "label": "first", "began": 1}),
        ("debounced", {"id": "b", "label": "last", "began": 2.5}),
        *sent("b"),
        *FOLD,
        ("began", {"id": "a", "details": ["first"]}),
    ],
    "batches: other items in a retry": items(1) + items(1, 2),
    "batches: too many": items(*range(6)),
    "batches: lost": [("batched", {"id": "b", "items": [2]}), *sent("b"), *FOLD, *life("a"), *items(1)],
    "wrong_signal": [
        ("signalling", {"id": "b", "payload": 1}),
        ("took", {"id": "a", "details": ["", "", 1]}),
    ],
}
ALLOWED = {
    "a merged send": sent("a") + sent("b") + FOLD + life("a"),
    "a repeat of a job that has run": ONCE + life("a") + sent("b") + FOLD,
    "a key again once its job is pruned": ONCE + life("a", [*_STATES, None]) + life("b"),
    "a discarded job": sent("a") + life("a", [None, "queued", None], ran=False, by_worker=False),
    "a key in turns": life("a", key="k") + life("b", key="k"),
    "a child after its parent": AFTER + life("a") + life("b"),
    "a discarded parent": [("discarding", {"id": "a"}), *AFTER, *life("b")],
    "an erased parent": [
        *(*AFTER, ("erasing", {"tenant": "t"})),
        *life("a", [None, "queued", None], ran=False, tenant="t", by_worker=False),
        *(*life("b"), ERASED),
    ],
    "a group's member that is sent again once done": [
        *(*sending("send group"), *life("a", [*_STATES, None]), *saw(1)),
        *(*sending("send"), *life("a"), *saw(2)),
    ],
    "a retry from a step": [*saw(1), ("rewinding", {"id": "a"}), *saw(2)],
}


@pytest.mark.parametrize("case", VIOLATIONS)
def test_mixed_audit_finds_the_violation_and_nothing_else(case):
    assert list(audit(record(VIOLATIONS[case]))) == [case.partition(":")[0]]


@pytest.mark.parametrize("case", ALLOWED)
def test_mixed_audit_accepts_what_operators_ask_for(case):
    assert audit(record(ALLOWED[case])) == {}


def test_every_mixed_check_is_shown_a_violation():
    assert {check.__name__ for check in CHECKS} == {case.partition(":")[0] for case in VIOLATIONS}
