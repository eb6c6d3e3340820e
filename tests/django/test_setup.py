"""The entry in INSTALLED_APPS, the settings, and what is said when either is wrong."""

from uuid import uuid4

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


def test_jobs_can_have_a_database_and_a_role_of_their_own(project, request):
    role = f"jobs owner {uuid4().hex}"
    [(name,)] = project.database.query("SELECT current_database()")
    project.database.query(f'CREATE ROLE "{role}"; GRANT CREATE ON DATABASE {name} TO "{role}"')
    request.addfinalizer(
        lambda: project.database.query(f'DROP OWNED BY "{role}" CASCADE; DROP ROLE "{role}"')
    )
    project.configure(
        "DATABASES = {'default': DATABASES['other'], 'jobs': DATABASES['default']}",
        "MAINLINE_JOBS = {'DATABASE': 'jobs'}",
        "INSTALLED_APPS, ROOT_URLCONF = ['mainline_jobs.django'], None",
        f"options['assume_role'] = {role!r}",
    )
    assert "Mainline Jobs" not in project.manage("migrate")
    assert "Mainline Jobs" in project.manage("migrate", "--database", "jobs")
    owner = "SELECT pg_get_userbyid(nspowner) FROM pg_namespace WHERE nspname = 'dramatiq'"
    assert project.database.query(owner) == [(role,)]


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
