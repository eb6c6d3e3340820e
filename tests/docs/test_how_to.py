"""Each how-to's example, taken from its Markdown and run."""

import re
import shlex
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace
from uuid import uuid4

import psycopg
import pytest
from click.testing import CliRunner

import mainline_jobs
from mainline_jobs.cli import main
from mainline_jobs.store import Database
from mainline_jobs.testing import assert_every_kind_resolves, open_sandbox
from tests.support import COMMAND, App, count_states

pytest_plugins = ["pytester"]

PAGES = Path(__file__).parents[2] / "docs" / "how-to"
MINUTE, DAY = timedelta(minutes=1), timedelta(days=1)


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", (PAGES / f"{page}.md").read_text(), re.M | re.S)


@pytest.fixture
def sandbox(broker, url):
    with open_sandbox(broker, url) as sandbox:
        yield sandbox


@pytest.fixture
def example(broker, sandbox, monkeypatch):
    """Run a page's Python as one module, and return its names."""
    monkeypatch.setattr(mainline_jobs, "registry", broker.registry)

    def example(page):
        names = {"__name__": page}
        exec(compile("\n".join(blocks(page)), f"{page}.md", "exec"), names)
        assert_every_kind_resolves(broker)
        return SimpleNamespace(**names)

    return example


@pytest.fixture
def printed(sandbox, capsys):
    """Drain, and return the lines that the jobs printed."""

    def printed(**options):
        sandbox.drain(**options)
        return capsys.readouterr().out.splitlines()

    return printed


def test_every_page_is_listed_and_has_its_example_run_here_unless_it_is_excepted():
    pages = {path.stem for path in PAGES.glob("*.md")} - {"README"}
    assert set(re.findall(r"\(([\w-]+)\.md\)", (PAGES / "README.md").read_text())) == pages
    run_in_other_files = {"async", "django", "encryption", "from-celery", "sending"}
    # These show commands, or fragments that need an app around them.
    not_run = {
        *("audit", "dashboard", "deploying", "ecosystem", "from-dramatiq-pg", "local", "middleware"),
        *("monitoring", "operating", "planning", "routing", "upgrading", "workers"),
    }
    run_here = {name.split("_")[1] for name in globals() if name.startswith("test_")}
    assert pages - run_here == run_in_other_files | not_run


def test_transactions_send_a_receipt_only_for_an_order_that_is_kept(example, printed, url):
    page = example("transactions")
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("CREATE TABLE orders (id serial, total integer)")
        with pytest.raises(ValueError, match="nothing to pay"):
            page.place_order(connection, 0)
        page.place_order(connection, 30)
        [(order,)] = connection.execute("SELECT id FROM orders")
    assert printed() == [f"receipt for order {order}"]


def test_ordering_goes_by_priority_and_time(example, printed):
    example("ordering")
    assert printed() == ["Reset your password", "Welcome"]
    assert printed(ahead=13 * DAY) == ["How is it going?"]
    assert printed(ahead=DAY) == ["Your trial ends"]


def test_idempotency_charges_a_resubmitted_order_once(example, printed):
    page = example("idempotency")
    first = page.submit(7)
    assert printed() == ["charging for order 7"]
    assert (page.submit(7), printed(), page.payment_state(7)) == (first, [], "done")


def test_debounce_renders_only_the_last_revision(example, printed):
    page = example("debounce")
    for revision in range(3):
        page.draft_saved(7, revision)
        assert printed(ahead=MINUTE / 3) == []
    assert printed(ahead=MINUTE / 3) == ["rendering revision 2 of draft 7"]


def test_batches_store_several_views_in_one_call(example, printed):
    page = example("batches")
    for path in "/", "/about":
        page.page_viewed(uuid4(), path)
    assert printed(ahead=MINUTE) == ["storing ['/', '/about']"]


def test_sql_welcomes_a_user_from_a_trigger(broker, example, printed, database):
    example("sql")
    database.retrying(broker.publish)  # The page's routes came after the sandbox had opened.
    database.query(blocks("sql", "sql")[0])
    database.query("INSERT INTO users VALUES (%s, 'acme')", [str(id := uuid4())])
    assert printed(ahead=6 * MINUTE) == [f"welcome {id.hex}"]


def test_unique_gathers_a_burst_of_changes_into_one_job(example, printed):
    page = example("unique")
    assert len({page.product_changed(product).message_id for product in (1, 1, 2, 1)}) == 2
    assert printed(ahead=MINUTE) == ["reindexing 1", "reindexing 2"]
    page.product_changed(1)
    assert printed(ahead=MINUTE) == ["reindexing 1"]


def test_workflows_summarise_after_every_scan(example, printed):
    page = example("workflows")
    for start in (page.scan_all, page.scan_as_group):
        start(["de", "fr", "jp"])
        assert printed() == ["scanned de", "scanned fr", "scanned jp", "summary"]


def test_schedules_tick_at_their_times(example, printed, sandbox):
    example("schedules")
    sandbox.now = datetime(2025, 1, 1, tzinfo=UTC)
    assert printed(ahead=DAY) == [
        "report at 2025-01-01 01:00:00+00:00",
        "billing up to 2025-01-01 12:00:00+00:00",
        "billing up to 2025-01-02 00:00:00+00:00",
    ]


def test_schedules_can_be_stored_for_each_customer(example, sandbox, capsys):
    page = example("schedules")
    page.subscribe("acme", "Asia/Tokyo")
    sandbox.now = datetime(2025, 1, 1, tzinfo=UTC)
    sandbox.drain(page.send_digest, ahead=7 * DAY)
    assert sandbox.assert_sent(page.send_digest, "acme").scheduled_at == datetime(2025, 1, 5, 23, tzinfo=UTC)
    assert capsys.readouterr().out == "digest for acme\n"


def test_limits_give_each_account_one_turn_and_let_ten_through_a_minute(example, printed, database):
    page = example("limits")
    for contact in range(12):
        page.contact_changed("large", contact)
    page.contact_changed("small", 0)
    assert database.query("SELECT DISTINCT concurrency_key FROM dramatiq.job ORDER BY 1") == [
        ("large",),
        ("small",),
    ]
    assert printed() == [f"pushed large {contact}" for contact in range(10)]
    assert printed(ahead=MINUTE) == ["pushed large 10", "pushed large 11", "pushed small 0"]


def test_limits_share_a_services_tokens_among_kinds(example, printed):
    page = example("limits")
    page.ask(page.summarise, "x" * 300_000)
    assert printed() == ["summarised 300000 characters"]
    page.ask(page.reply, "x" * 40_000), page.ask(page.reply, "x" * 40_001)
    assert printed() == ["replied to 40000 characters"]
    assert printed(ahead=MINUTE) == ["replied to 40001 characters"]


def test_limits_stop_every_kind_for_as_long_as_a_refusal_asks(example, printed):
    page = example("limits")
    answers = [SimpleNamespace(status_code=code, headers={"Retry-After": "60"}) for code in (200, 429)]
    page.ask.__globals__["call_llm"] = lambda text: answers.pop()
    page.translate.send("hello")
    assert printed() == []
    page.ask(page.reply, "x")
    assert printed(ahead=MINUTE / 2) == []
    assert sorted(printed(ahead=MINUTE)) == ["replied to 1 characters", "translated hello"]


def test_tenants_take_turns_and_are_limited_and_cancelled_apart(example, printed, database, broker, url):
    page = example("tenants")
    page.request_exports("acme", "abc")
    page.request_exports(7, "z")
    lines = printed()
    assert [line for line in lines if line.startswith("exported")] == [
        *("exported a for acme", "exported z for 7", "exported b for acme", "exported c for acme")
    ]
    assert {line for line in lines if line.startswith("announced")} == {
        *("announced a to acme", "announced z to 7", "announced b to acme")
    }
    assert printed(ahead=MINUTE) == ["announced c to acme"]

    for plan, limits in (("pro", [("acme", 8)]), ("free", [])):
        page.change_plan("acme", plan)
        assert database.query("SELECT tenant, most FROM dramatiq.tenant_limit") == limits

    page.request_exports("acme", "d")
    page.request_exports(7, "y")
    database.retrying(broker.publish)
    for line in blocks("tenants", "sh")[0].splitlines():
        result = CliRunner().invoke(main, shlex.split(line)[1:], env={"DATABASE_URL": url})
        assert result.exit_code == 0, result.output
    assert printed() == ["exported y for 7", "announced y to 7"]


def test_retention_prunes_by_queue_and_erases_a_customer(
    example, printed, broker, database, url, monkeypatch
):
    monkeypatch.setattr(mainline_jobs, "Broker", lambda: broker)
    page = example("retention")
    for customer in ("acme", "globex", "initech"):
        page.order_placed(customer, f"buyer@{customer}.example")
    assert len(printed()) == 3
    page.account_deleted("globex")
    assert printed() == ["erased 1 jobs"]
    command = shlex.split(blocks("retention", "sh")[0])[1:]
    result = CliRunner().invoke(main, command, input="y\n", env={"DATABASE_URL": url})
    assert result.exit_code == 0, result.output

    database.retrying(broker.publish)
    database.query("UPDATE dramatiq.queue SET mtime = mtime - interval '2 hours'")
    database.query("SELECT dramatiq.prune_queues('{}', '7 days', 100)")
    assert database.query("SELECT kind, tenant FROM dramatiq.job") == [("send_receipt", "initech")]


def test_snooze_waits_for_the_review_and_gives_up_in_the_end(example, printed, sandbox):
    page = example("snooze")
    page.await_review.send(41)
    assert [run.ending for run in sandbox.drain(ahead=25 * MINUTE)] == ["snoozed"] * 3
    page.approved.add(41)
    assert printed(ahead=10 * MINUTE) == ["releasing 41"]
    page.await_review.send_with_options(args=[42], run_at=datetime.now(UTC) - 4 * DAY)
    with pytest.raises(TimeoutError):
        sandbox.drain()


def test_steps_ship_an_order_or_refund_it(example, broker, sandbox, database, url, monkeypatch, capsys):
    monkeypatch.setenv("DATABASE_URL", url)
    monkeypatch.setattr(mainline_jobs, "Broker", lambda: broker)
    database.query("CREATE TABLE ledger (id integer, amount integer)")
    page = example("steps")
    packed, cancelled, forgotten = (page.fulfil.send(order, ["a", "b"]) for order in range(3))
    sandbox.drain(ahead=DAY)
    page.on_webhook(0)
    broker.control.cancel(cancelled)
    sandbox.drain(ahead=3 * DAY, replay=True, raise_errors=False)
    assert capsys.readouterr().out.splitlines() == ["shipping a", "shipping b"]
    assert database.query("SELECT id, sum(amount) FROM ledger GROUP BY 1 ORDER BY 1") == [
        (0, 100),
        (1, 0),
        (2, 0),
    ]
    assert [broker.job(one).state for one in (packed, cancelled, forgotten)] == ["done", "cancelled", "dead"]
    assert broker.job(packed).progress.done == 2


def test_control_works_from_python_and_the_command_line(example, printed, sandbox, database, url):
    page = example("control")
    assert printed() == []
    assert count_states(database) == {"ready": 1, "cancelled": 1}
    database.retrying(page.broker.publish)
    for line in blocks("control", "sh")[0].splitlines():
        result = CliRunner().invoke(main, shlex.split(line)[1:], env={"DATABASE_URL": url})
        assert result.exit_code == 0, result.output
    assert printed() == ["resized a.png"]
    assert [(job.id, job.queue) for job in sandbox.sent()] == [(page.wanted.message_id, "overflow")]
    assert database.query("SELECT * FROM dramatiq.budget_override") == [("overflow", 16)]


def test_testing_passes_as_an_apps_own_suite_with_no_database_given(pytester):
    shop, tests = blocks("testing")
    pytester.makepyfile(shop=shop, test_shop=tests)
    pytester.runpytest_subprocess().assert_outcomes(passed=3)


def test_shards_each_keep_and_run_their_own_orders_jobs(tmp_path, empty_url, other_empty_url):
    (tmp_path / "shop.py").write_text(blocks("shards")[0])
    (tmp_path / "app.py").write_text("from shop import *")
    with closing(App(tmp_path, empty_url)) as app, Database(other_empty_url) as us:
        del app.env["DATABASE_URL"], app.env["MAINLINE_APP"]
        app.env |= {"EU_URL": empty_url, "US_URL": other_empty_url}
        for database in (app.database, us):
            database.query("CREATE TABLE orders (id serial, total numeric)")
        for choice, _, *arguments in map(shlex.split, blocks("shards", "sh")[0].splitlines()):
            process = app.start([*COMMAND, *arguments], **dict([choice.split("=")]))
            assert process.wait_for_log("Working on") if "worker" in arguments else process.wait() == 0

        *amounts, id = app.python(
            """
            from contextlib import suppress
            for shard, total in ("eu", 10), ("us", 20):
                message = place_order(shard, total)
                with suppress(ValueError):
                    place_order(shard, 0)
                print(repr(amount_due(shard, message)))
            print(message.message_id)
            """
        ).split()
        assert amounts == ["Decimal('12.0')", "Decimal('24.0')"]
        assert count_states(app.database) == count_states(us) == {"done": 1}

        # The shard overrules DATABASE_URL, also for a command that would not otherwise import the app.
        app.env |= {"DATABASE_URL": empty_url}
        assert "add_tax" in app.run("show", id, MAINLINE_SHARD="us", MAINLINE_APP="shop").stdout
        assert "no app is given" in app.run("migrate", MAINLINE_SHARD="us").stderr
        assert "no shard is chosen" in app.run("worker", "--app", "shop").stderr


def test_context_reaches_the_job_that_a_job_sends(example, printed):
    page = example("context")
    page.place_order(7, "req-1")
    page.fulfil.send(8)
    assert sorted(printed()) == ["receipt for order 7, in request req-1", "receipt for order 8, in request -"]


def test_renaming_runs_the_jobs_of_both_names(example, printed, sandbox, url):
    with closing(mainline_jobs.Broker(url, registry=mainline_jobs.Registry())) as old:
        old.registry.add_queue("mail", budget=4)
        old.registry.add_kind("mail_receipt", queue="mail")
        mainline_jobs.actor(lambda order: None, actor_name="mail_receipt", broker=old).send(1)
    page = example("renaming")
    page.send_receipt.send(2, "sv")
    assert len(sandbox.sent(page.send_receipt)) == 2
    assert printed() == ["receipt for order 1 in en", "receipt for order 2 in sv"]
