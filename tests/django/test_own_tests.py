"""A project's own tests, under each runner and each driver. They are in project/suite."""

import re
import sys


def leaves_the_real_database_alone(project):
    [(name,)] = project.database.query("SELECT current_database()")
    copies = project.database.query("SELECT datname FROM pg_database WHERE datname ~ %s", [f"^test_{name}"])
    return not copies and project.database.query("SELECT to_regnamespace('dramatiq')") == [(None,)]


def pytest_in(project, *arguments):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--ds=settings", "--nomigrations"]
    done = project._run([*command, *arguments], {})
    assert done.returncode == 0, done.stdout + done.stderr
    return int(re.search(r"(\d+) passed", done.stdout)[1])


def test_manage_py_test_in_parallel_on_psycopg2(project):
    project.configure("import sys; sys.modules['psycopg'] = None")
    output = project.manage("test", "--parallel", "2")
    assert int(re.search(r"Ran (\d+) tests", output)[1]) > 30
    assert leaves_the_real_database_alone(project)


def test_pytest_django_on_psycopg_3_with_its_pool(project):
    project.configure("options |= {'pool': True, 'server_side_binding': True}")
    assert pytest_in(project, "suite", "-o", "python_files=test_*.py with_pytest.py") > 30
    assert leaves_the_real_database_alone(project)


def test_with_no_test_database_made_nothing_reaches_the_real_one(project):
    said = project.manage("test", "-v2", "suite.test_sandbox.WithoutADatabase", "suite.alone.Plain")
    assert "Skipping setup of unused" in said
    assert pytest_in(project, "suite/with_pytest.py", "-k", "fixture") == 1
    assert leaves_the_real_database_alone(project)


def test_tests_run_on_djangos_immediate_backend_and_serialized_rollback_leaks_no_job(project):
    project.configure(
        "import django",
        "name = 'django.tasks' if django.VERSION >= (6, 0) else 'django_tasks'",
        "backend = {'BACKEND': f'{name}.backends.immediate.ImmediateBackend', 'QUEUES': []}",
        "TASKS = dict.fromkeys(TASKS, backend)",
    )
    (project.folder / "library.py").write_text(
        "from store.framework import tasks\n@tasks.task\ndef tidy(): ..."
    )
    with (project.folder / "store" / "jobs.py").open("a") as file:
        file.write("registry.add_package('library', queue='slow')\n")
    assert "Ran 2 tests" in project.manage("test", "suite.alone.SerializedWithImmediateTasks")
