"""Scans keep to their share of the time."""

import pytest

from mainline_jobs.worker.claiming import tuning
from mainline_jobs.worker.claiming.lookback import EVERYTHING, LookBack

COST = 0.001


def scans_in_ten_seconds(*, news):
    look_back, spans = LookBack(0.02, share=0.02), []
    for now in (n / 10_000 for n in range(100_000)):
        if news:
            look_back.scan_sooner()
        if span := look_back.span(now):
            look_back.note(span, COST - tuning.SCAN_OVERHEAD, now)
            spans.append(span)
    return len(spans), spans.count(EVERYTHING)


def test_a_stream_of_news_doubles_the_short_scans_and_no_more():
    assert scans_in_ten_seconds(news=False) == pytest.approx((200, 200), abs=5)
    assert scans_in_ten_seconds(news=True) == pytest.approx((400, 200), abs=5)
