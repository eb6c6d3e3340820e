"""Importing a project's tasks, so that their routes are sound whichever backend TASKS names."""

from importlib.util import find_spec

import django
from django.conf import settings
from django.utils.module_loading import autodiscover_modules, import_string

from mainline_jobs.django.wiring import project_broker

_FRAMEWORKS = ("django.tasks.", "django_tasks.")


def find_tasks() -> None:
    """Import each app's tasks.py, and any other task that a route names. A message never causes an import."""
    backends = _backends()
    if any(backend.startswith("mainline_jobs.django.") for backend in backends):
        import mainline_jobs.django.backend  # noqa: F401 (it refuses a framework that it cannot work with)
    elif django.VERSION < (6, 0) and find_spec("django_tasks") is None:
        return
    if backends:
        autodiscover_modules("tasks")
    broker = project_broker()
    for kind in list(broker.registry.routes):
        if kind not in broker.actors and (task := _task_named(kind)) is not None:
            from mainline_jobs.django.backend import adopt_task

            adopt_task(task)


def _backends() -> list[str]:
    """Those that the project names itself. Before Django 6, its TASKS may be a setting for something else."""
    if not (settings.is_overridden("TASKS") and isinstance(settings.TASKS, dict)):
        return []
    return [one["BACKEND"] for one in settings.TASKS.values() if isinstance(one, dict) and "BACKEND" in one]


def _task_named(kind: str) -> object | None:
    if "." not in kind or not all(part.isidentifier() for part in kind.split(".")):
        return None
    try:
        found: object = import_string(kind)
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and not f"{kind}.".startswith(f"{error.name}."):
            raise  # One of that module's own imports.
        return None  # The routing check reports a route that has no actor.
    # Not isinstance: on Django 6, libraries such as Wagtail still make their tasks with django-tasks.
    bases = type(found).__mro__
    return (
        found if any(b.__name__ == "Task" and b.__module__.startswith(_FRAMEWORKS) for b in bases) else None
    )
