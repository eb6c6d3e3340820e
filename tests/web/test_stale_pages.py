"""Every control, pressed in Chromium on a page that a colleague has made stale."""

from datetime import timedelta
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from playwright.sync_api import expect

from mainline_jobs import step
from mainline_jobs.testing import open_sandbox
from tests.support import count_states
from tests.web.browsing import follow, open_without_refreshes, press, refresh

DAY = timedelta(days=1)
TENANT = "Öresund\n100% \u202e"  # A form would rewrite the line break, and a page spells out the last mark.
TABLES = ("queue", "step", "signal", "paused", "budget_override", "tenant_limit", "stored_schedule", "audit")


class Case(NamedTuple):
    path: str
    control: str
    colleague: object  # What happens after the page has been shown.
    done: str  # The start of the notice, when the control is pressed on a fresh page.
    fill: dict | None = None
    then: str | None = None  # The control on that fresh page, if it is another.


@pytest.fixture
def shop(broker, routed, url, database):
    @routed(max_retries=0)
    def pay(works=True):
        step.run("check", lambda: 1 / works)
        step.wait_for("approve")  # The order,
        step.wait_for("approve")  # and then the payout.

    with open_sandbox(broker, url) as jobs:
        database.retrying(broker.publish)
        yield SimpleNamespace(
            pay=pay,
            control=broker.control,
            schedules=broker.schedules,
            signal=broker.signal,
            drain=lambda: jobs.drain(raise_errors=False),
        )


def dies_again(shop):
    id = shop.pay.send(False).message_id
    shop.drain()
    return id, lambda: (shop.control.retry(id), shop.drain())


def retry(shop):
    return Case("/failures", "Retry dead: pay ZeroDivisionError", dies_again(shop)[1], "Retried 1 job.")


def retry_from(shop):
    id, colleague = dies_again(shop)
    return Case(f"/jobs/{id}/retry?from=check", "Yes, retry it: this job", colleague, "Retried 1 job from")


def cancel(shop):
    id = shop.pay.send().message_id
    return Case(
        f"/jobs/{id}",
        "Cancel: this job",
        lambda: (shop.control.cancel(id), shop.control.retry(id)),
        "Cancelled 1 job.",
    )


def signal(shop):
    id = shop.pay.send().message_id
    shop.drain()
    return Case(
        f"/jobs/{id}",
        "Signal: this job",
        lambda: (shop.signal(id, "approve", "the order"), shop.drain()),
        "Sent the signal approve.",
        {"name": "Approve\xa0", "payload": "true"},
    )


def pause(shop):
    return Case(
        "/", "Pause: work", lambda: shop.control.pause("work", until=DAY), "Resumed", then="Resume: work"
    )


def resume(shop):
    shop.control.pause(kind="pay")
    return Case(
        "/",
        "Resume kind: pay",
        lambda: (shop.control.resume(kind="pay"), shop.control.pause(kind="pay")),
        "Resumed pay.",
    )


def budget(shop):
    return Case(
        "/",
        "Budget: work",
        lambda: shop.control.set_budget("work", 9),
        "work has a budget of 5",
        {"threads": "5.0"},
    )


def tenant_limit(shop):
    return Case(
        "/jobs?tenant=ann",
        "Limit tenant: ann",
        lambda: shop.control.set_tenant_limit("work", "ann", 1),
        "Tenant ann may run 3 jobs at once in work",
        {"jobs": "3"},
    )


def pause_schedule(shop):
    def give_to(tenant):
        shop.schedules.set("daily", shop.pay.message_with_options(tenant=tenant), every=DAY)

    give_to("ann")
    return Case("/schedules", "Pause: schedule daily", lambda: give_to("bob"), "Paused the schedule daily.")


def resume_schedule(shop):
    shop.schedules.set("daily", shop.pay.message(), every=DAY, catch_up="all")
    shop.schedules.pause("daily")
    return Case(
        "/schedules",
        "Resume: schedule daily",
        lambda: (shop.schedules.resume("daily"), shop.schedules.pause("daily")),
        "Resumed the schedule daily.",
    )


CASES = [
    retry,
    retry_from,
    cancel,
    signal,
    pause,
    resume,
    budget,
    tenant_limit,
    pause_schedule,
    resume_schedule,
]


def route_of(case):
    return "/" + case.__name__.replace("_", "-")


def stored(database):
    return [database.query(f"SELECT one::text FROM dramatiq.{table} AS one ORDER BY 1") for table in TABLES]


def test_every_route_that_changes_anything_has_a_case(site):
    changing = {rule.rule for rule in site.url_map.iter_rules() if rule.methods - {"GET", "HEAD", "OPTIONS"}}
    assert changing == set(map(route_of, CASES))


@pytest.mark.parametrize("make", CASES)
def test_a_control_on_a_stale_page_does_nothing_and_says_so(make, shop, database, page):
    case = make(shop)
    open_without_refreshes(page, case.path)
    case.colleague()
    before = stored(database)
    with page.expect_request(lambda request: request.method == "POST") as posted:
        assert press(page, case.control, case.fill).startswith("Nothing was done: ")
    assert posted.value.url.endswith(route_of(make))
    assert stored(database) == before

    page.goto(case.path)
    assert press(page, case.then or case.control, case.fill).startswith(case.done)
    assert stored(database) != before


def test_a_wide_pause_says_how_wide_it_is_and_a_tenants_reaches_its_exact_name(shop, database, page):
    for name in (TENANT, "bob"):
        shop.schedules.set(name, shop.pay.message_with_options(tenant=name), every=DAY)
    page.goto("/jobs?kind=pay")
    page.get_by_label("Pause kind: pay").click()
    expect(page.locator(".menu[open]")).to_contain_text("for every tenant, and the ticks of its 2 schedules")

    page.goto("/schedules")
    follow(page.get_by_role("link", name="Öresund"))
    page.get_by_text("Pause tenant…").click()
    page.locator(".menu[open] select").select_option("3600")
    follow(page.get_by_role("button", name="Yes, pause it"))
    expect(page.get_by_role("status")).to_contain_text("Paused tenant")
    assert database.query("SELECT name, until > now() FROM dramatiq.paused") == [(TENANT, True)]


def test_paging_goes_past_a_page_of_schedules_and_keeps_text_that_was_typed(shop, page):
    for number in range(52):
        shop.schedules.set(f"daily-{number:02}", shop.pay.message(), every=DAY)
    page.goto("/schedules?search=daily")
    follow(page.get_by_role("link", name="Next"))
    expect(page.locator(".lead > a")).to_have_text(["daily-50", "daily-51"])
    expect(page.get_by_role("link", name="Next")).to_have_count(0)

    page.get_by_label("Tenant", exact=True).fill("half a na")
    page.get_by_role("heading", name="Schedules").click()
    shop.schedules.remove("daily-51")
    refresh(page)
    expect(page.locator(".lead > a")).to_have_text(["daily-50"])
    expect(page.get_by_label("Tenant", exact=True)).to_have_value("half a na")
    page.goto("/schedules?page=3")
    expect(page.get_by_role("heading", name="No schedules match")).to_be_visible()


def test_a_search_goes_on_past_its_limit_and_cancels_only_what_its_page_lists(
    shop, broker, routed, database, page, monkeypatch
):
    monkeypatch.setattr("mainline_jobs.store.reading.lists.MOST_SEARCHED", 20)
    monkeypatch.setattr("mainline_jobs.store.reading.lists.MOST_COUNTED", 10)
    note = routed(actor_name="note")(lambda text: None)
    for number in range(45):
        note.send(f"needle {number}" if number % 11 == 0 else "hay")
    page.goto("/jobs?state=ready&search=needle")
    expect(page.locator(".alert")).to_contain_text("The search stopped short")
    found = page.locator("td .mono").all_inner_texts()
    while (older := page.get_by_role("link", name="Older jobs")).count():
        follow(older)
        found += page.locator("td .mono").all_inner_texts()
    assert found == [f'"needle {number}"' for number in (44, 33, 22, 11, 0)]

    assert press(page, "Cancel all: the jobs that match") == "Cancelled 1 job."
    shop.drain()
    assert count_states(database) == {"cancelled": 1, "done": 44}
    page.goto("/jobs?state=done")
    expect(page.locator("#total")).to_contain_text("Over 10 jobs")
    expect(page.locator("tbody tr")).to_have_count(44)
