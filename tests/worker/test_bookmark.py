from types import SimpleNamespace

from mainline_jobs.store.claims import START
from mainline_jobs.worker.bookmark import Bookmark

KINDS = {
    "ours": SimpleNamespace(rate=None, priority=0, actor=SimpleNamespace(queue_name="work")),
    "pinned": SimpleNamespace(rate=None, priority=0, actor=SimpleNamespace(queue_name="other")),
}
WHOLE_INDEX = {"ours": START, "pinned": START}


def claim(bookmark, now, scan_seconds):
    """Claim one job that was due at 500, and return where each kind's scan started."""
    starts = {lane.kind: lane.position for lane in bookmark.lanes(now)}
    report = {"scan_seconds": scan_seconds, "now": 1000 + now, "heads": {"ours": [0, 500.0]}}
    bookmark.advance([SimpleNamespace(kind="ours", priority=0, run_at=500.0)], report, now)
    return starts


def bloated():
    bookmark = Bookmark("work", KINDS)
    for now in (0, 1):
        assert claim(bookmark, now, scan_seconds=0.3) == WHOLE_INDEX
    return bookmark


def test_a_slow_index_is_read_from_the_last_position_until_its_turn_comes():
    bookmark = bloated()
    assert claim(bookmark, 2, scan_seconds=0.001) == {"ours": (0, 500.0)}
    assert claim(bookmark, bookmark.look_back_at(), scan_seconds=0.3) == WHOLE_INDEX


def test_one_stall_of_the_database_does_not_put_off_looking_back():
    bookmark = Bookmark("work", KINDS)
    claim(bookmark, 0, scan_seconds=0.0001)
    claim(bookmark, 1, scan_seconds=5)
    assert claim(bookmark, 2, scan_seconds=0.0001) == WHOLE_INDEX


def test_a_rescue_or_a_resume_is_seen_at_once_however_slow_the_index():
    bookmark = bloated()
    bookmark.look_back()
    assert claim(bookmark, 2, scan_seconds=0.3) == WHOLE_INDEX
