from datetime import UTC, date, datetime, timedelta

from mainline_actors import apprank

DAY = date(2031, 3, 1)


def partitions(database):
    return {name for (name,) in database.query("SELECT tablename FROM pg_tables WHERE tablename ~ '^ranks_'")}


def add_ranks(*ranks):
    with apprank.transaction() as db:
        for day, *rest in ranks:
            apprank._create_partition(db, day)
            db.execute("INSERT INTO mainline.ranks VALUES (%s, %s, %s, %s)", (day, *rest))


def test_the_daily_scan_sends_a_scan_for_each_country_and_holds_the_trend_back(mainline, database):
    apprank.apprank_daily_scan()
    assert sorted(database.query("SELECT kind, state, count(*) FROM dramatiq.job GROUP BY 1, 2")) == [
        ("apprank_daily_trend", "blocked", 1),
        ("apprank_scan_country", "ready", 100),
    ]


def test_a_scan_stores_the_ranks_of_our_products_once(mainline, database, app_store):
    add_ranks((DAY, "de", "app-1", 999))
    apprank.apprank_scan_country(str(DAY), "de")
    apprank.apprank_scan_country(str(DAY), "de")

    chart = app_store.chart(str(DAY), "de")
    assert database.query("SELECT product_id, rank FROM mainline.ranks ORDER BY 1") == [
        (f"app-{n}", chart.index(f"app-{n}") + 1) for n in range(1, 6)
    ]


def test_the_trend_averages_the_countries_and_compares_with_the_day_before(mainline, database):
    before = DAY - timedelta(days=1)
    add_ranks((before, "de", "a", 10), (DAY, "de", "a", 3), (DAY, "fr", "a", 6))
    for day in (before, DAY, DAY):
        apprank.apprank_daily_trend(str(day))

    assert database.query("TABLE mainline.trends ORDER BY day") == [
        (before, "a", 1, 10, None),
        (DAY, "a", 2, 4.5, 5.5),
    ]


def test_thinning_keeps_recent_days_and_old_mondays(mainline, database):
    today = datetime.now(UTC).date()
    tuesday = today - timedelta(days=today.weekday() + 6)
    old_tuesday = tuesday - timedelta(weeks=20)
    old_monday = old_tuesday - timedelta(days=1)
    add_ranks(*[(day, "de", "a", 1) for day in (tuesday, old_tuesday, old_monday)])

    apprank.apprank_thin_ranks()

    assert database.query("SELECT day FROM mainline.ranks ORDER BY day") == [(old_monday,), (tuesday,)]


def test_upkeep_adds_next_month_and_drops_expired_months(mainline, database):
    today = datetime.now(UTC).date()
    last_year = today - timedelta(days=365)
    add_ranks((date(2020, 1, 1), "de", "a", 1), (last_year, "de", "a", 1))

    apprank.apprank_partition_upkeep()
    apprank.apprank_partition_upkeep()

    next_month = today.replace(day=28) + timedelta(days=4)
    assert partitions(database) == {f"ranks_{last_year:%Y_%m}", f"ranks_{next_month:%Y_%m}"}
