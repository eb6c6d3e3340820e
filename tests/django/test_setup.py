"""The entry in INSTALLED_APPS, the settings, and what is said when either is wrong."""

import json
from contextlib import nullcontext
from uuid import uuid4

import django
import pytest

from mainline_jobs.store import Database
from tests.faults.support import pgbouncer

BY_HAND = """
import django, dramatiq
from django.conf import settings
from mainline_jobs import Broker, actor, registry

settings.configure()
django.setup()
dramatiq.set_broker(Broker())
registry.add_queue("mail", budget=1)
registry.add_kind("send", queue="mail")
actor(actor_name="send")(print)
"""
ENTRY = '"mainline_jobs.django"'


def test_check_tells_a_project_without_the_entry_what_it_lacks(project):
    (project.folder / "by_hand.py").write_text(BY_HAND)
    done = project.run("check", "--app", "by_hand")
    assert (done.returncode, "The routing is sound" in done.stdout) == (0, True)
    assert f"has no {ENTRY} in INSTALLED_APPS" in done.stderr
    assert "database restart" in done.stderr

    for arguments in ["check"], ["check", "--app", "store.jobs"]:
        said = project.run(*arguments).stderr
        assert f"With {ENTRY} in INSTALLED_APPS, run `manage.py jobs" in said
        assert "Traceback" not in said

    project.configure("INSTALLED_APPS.remove('mainline_jobs.django')")
    assert f"add {ENTRY} to INSTALLED_APPS" in project.manage("check", status=1)


def test_djangos_check_reports_the_database_and_the_routing_and_a_send_is_refused(project):
    project.configure("MAINLINE_JOBS = {'DATABASE': 'other'}")
    with (project.folder / "store" / "tasks.py").open("a") as file:
        file.write("@tasks.task\ndef unrouted(): ...\n")
    sqlite = "jobs need PostgreSQL, but the ENGINE of DATABASES['other'] is 'django.db.backends.sqlite3'"
    said = project.manage("migrate", status=1)
    assert sqlite in said
    assert "'store.tasks.unrouted' has no route" in said
    code = """
from store import jobs, tasks
for send in tasks.unrouted.enqueue, jobs.nightly.send, jobs.write.broker.flush_all:
    try:
        send()
    except Exception as error:
        print(type(error).__name__, error)
"""
    unrouted, *others = project.manage("shell", "-v0", "-c", code).splitlines()
    assert unrouted.startswith("InvalidTask")
    assert "registry.add_kind('store.tasks.unrouted'" in unrouted
    assert [line.startswith(f"ConfigurationError {sqlite}") for line in others] == [True, True]


MIGRATING = """
from django.core.management import call_command
from mainline_jobs.django import broker

def migrate(*arguments):
    try:
        call_command("migrate", "--database", "jobs", *arguments)
    except SystemExit as end:
        print("Exits with", end.code)
    print("---")

call_command("migrate")
print("---")
migrate("--plan"), migrate("--check"), migrate(), migrate("--check", "--plan")
broker.database.query("UPDATE dramatiq.schema_state SET version = 2")
migrate("--check")
with broker.database.connect() as connection:
    print({connection.query("SELECT current_user, %s", ["100%"])[0][0] for _ in range(6)})
"""


@pytest.mark.parametrize("pooled", [False, True])
def test_migrate_plans_checks_and_builds_the_schema_in_a_database_and_a_role_of_its_own(
    project, empty_url, request, pooled
):
    role = f"jobs 100% owner {uuid4().hex}"
    [(name,)] = project.database.query("SELECT current_database()")
    project.database.query(f'CREATE ROLE "{role}"; GRANT CREATE ON DATABASE {name} TO "{role}"')
    project.database.query(f'GRANT CREATE ON SCHEMA public TO "{role}"')
    request.addfinalizer(
        lambda: project.database.query(f'DROP OWNED BY "{role}" CASCADE; DROP ROLE "{role}"')
    )
    project.configure(
        "DATABASES = {'default': DATABASES['other'], 'jobs': DATABASES['default']}",
        "MAINLINE_JOBS = {'DATABASE': 'jobs'}",
        "INSTALLED_APPS, ROOT_URLCONF = ['mainline_jobs.django'], None",
        f"options['assume_role'] = {role!r}",
    )
    with pgbouncer(empty_url) if pooled else nullcontext(empty_url) as url:
        project.env["PROJECT_DATABASE"] = json.dumps(Database(url).parameters)
        said = project.manage("shell", "-v0", "-c", MIGRATING)
    elsewhere, plan, missing, built, current, old, users = said.split("---\n")
    assert "Mainline Jobs" not in elsewhere + current
    assert plan.endswith("Mainline Jobs: The schema is missing, and `migrate` will build it.\n")
    assert missing.endswith("will build it.\nExits with 1\n")
    assert "The schema is now at version" in built
    assert "Exits" not in current
    assert "is at version 2, and `migrate` will upgrade it" in old
    assert old.endswith("Exits with 1\n")
    assert users == f"{ {role} }\n"
    owner = "SELECT pg_get_userbyid(nspowner) FROM pg_namespace WHERE nspname = 'dramatiq'"
    assert project.database.query(owner) == [(role,)]


@pytest.mark.skipif(django.VERSION >= (6, 0), reason="Django has its own Tasks framework.")
def test_an_old_django_tasks_is_refused_with_the_version_needed(project):
    (installed := project.folder / "django_tasks-0.11.0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: django-tasks\nVersion: 0.11.0\n")
    assert "django-tasks 0.12 or later, and 0.11.0 is installed" in project.manage("check", status=1)


def test_sql_can_send_once_migrate_has_run(project):
    project.manage("migrate")
    project.database.query("SELECT dramatiq.send('write', json_build_array('from a trigger'))")
    assert project.database.query("SELECT kind, queue FROM dramatiq.job") == [("write", "quick")]


def test_the_procfile_goes_through_manage_py(project):
    (project.folder / "Procfile").write_text(
        "web: gunicorn\n"
        "worker-quick: mainline-jobs worker quick --app old --gevent\n"
        "worker-gone: python manage.py jobs worker gone\n"
    )
    project.manage("jobs", "procfile")
    assert (project.folder / "Procfile").read_text().splitlines() == [
        "web: gunicorn",
        "worker-quick: python manage.py jobs worker quick --gevent",
        "worker-slow: python manage.py jobs worker slow",
        "dashboard: python manage.py jobs web",
    ]


def test_advice_gives_commands_that_go_through_manage_py(project):
    assert "Run `python manage.py jobs migrate`" in project.manage("jobs", "status", status=1)
    project.manage("jobs", "migrate")
    job = project.manage("jobs", "send", "nightly").strip()
    assert "Run `python manage.py jobs worker quick`" in project.manage("jobs", "why", job)
    for command in ("why", job), ("show", job), ("status",):
        assert "Run `python manage.py jobs worker quick`" in project.manage("jobs", *command, "--json")


def test_an_app_without_django_imports_none_of_it(app):
    code = """
        import mainline_jobs.cli.setup, mainline_jobs.testing.plugin, mainline_jobs.worker.process.main
        ping.send()
        print([name for name in sys.modules if {"django", "asgiref"} & set(name.split("."))])
    """
    app.write("""
        registry.add_queue("work", budget=1)
        registry.add_kind("ping", queue="work")
        ping = actor(actor_name="ping")(print)
    """)
    assert app.python(code) == "[]"
