from mainline_jobs.store import Database
from tests.cli.in_process import command_fixture  # noqa: F401
from tests.support import count_states

STOCK_JOB = """
    INSERT INTO dramatiq.queue (message_id, queue_name, state, message)
    VALUES (gen_random_uuid(), 'default', 'queued', json_build_object('actor_name', %s))
"""


def test_check_lists_a_sound_routing_without_a_database(command):
    done = command("check")
    assert done.exit_code == 0
    assert [line.split() for line in done.stdout.splitlines()[:2]] == [
        ["media", "3", "resize"],
        ["release", "1", "submit"],
    ]
    assert "The budgets come to 4." in done.stdout


def test_check_fails_with_every_problem(command):
    done = command("check", more="registry.add_queue('idle', 1); registry.add_kind('dead', 'media')")
    assert done.exit_code == 1
    assert done.stderr.startswith("RoutingError: the routing has 2 problems:")
    assert "'dead', routed at shop.py:" in done.stderr


def test_migrate_needs_no_app_and_may_be_repeated(command, empty_url):
    assert "is now at version" in command("migrate", MAINLINE_APP="", DATABASE_URL=empty_url).stdout
    assert "is up to date" in command("migrate", DATABASE_URL=empty_url).stdout


def test_migrate_without_a_url_says_so(command):
    done = command("migrate")
    assert done.exit_code == 1
    assert "Set DATABASE_URL" in done.stderr


def test_migrate_routes_stock_jobs_only_by_a_sound_registry_and_reports_the_rest(command, url):
    with Database(url) as database:
        for kind in ("resize", "forgotten", "forgotten"):
            database.query(STOCK_JOB, [kind])
        unsound = command("migrate", more="registry.add_kind('forgotten', 'nowhere')", DATABASE_URL=url)
        assert "routes were not applied" in unsound.stdout
        assert count_states(database) == {"blocked": 3}

        assert "no route yet: 2 of 'forgotten'." in command("migrate", DATABASE_URL=url).stdout
        assert count_states(database) == {"ready": 1, "blocked": 2}


def test_a_file_that_the_app_leaves_open_is_written_when_a_command_exits(app):
    app.write("""
        log = open("notes", "w")
        log.write("imported")
    """)

    assert app.run("status", "--app", "app").returncode == 0
    assert app.notes == ["imported"]


def test_an_interrupt_while_a_command_is_imported_prints_no_traceback(app):
    (app.folder / "rich.py").write_text("raise KeyboardInterrupt")

    done = app.run("status")
    assert (done.returncode, done.stderr) == (1, "\nAborted!\n")
