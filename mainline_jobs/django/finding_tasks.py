"""Importing a project's tasks, so that their routes are sound whichever backend TASKS names."""

import sys
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import django
from django.conf import settings
from django.utils.module_loading import autodiscover_modules

from mainline_jobs.django.wiring import project_broker
from mainline_jobs.packages import Package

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
    named = [kind for kind in broker.registry.routes if kind not in broker.actors]
    found = [_task_named(kind) for kind in named]
    for package in list(broker.registry.packages.values()):
        found += _tasks_in(package)
    for task in filter(None, found):
        from mainline_jobs.django.backend import adopt_task

        adopt_task(task)


def _backends() -> list[str]:
    """The backends that the project's own TASKS names. Before Django 6, TASKS may mean something else."""
    if not (settings.is_overridden("TASKS") and isinstance(settings.TASKS, dict)):
        return []
    return [one["BACKEND"] for one in settings.TASKS.values() if isinstance(one, dict) and "BACKEND" in one]


def _task_named(kind: str) -> object | None:
    module, _, name = kind.rpartition(".")
    found = getattr(_imported(module), name, None)
    return found if _is_task(found) else None


def _tasks_in(package: Package) -> Iterator[object]:
    """The tasks in a package's loaded modules. The routing check reports modules that are not imported."""
    _imported(package.name)
    for path, module in list(sys.modules.items()):
        if module is not None and package.covers("", path):
            for name, found in vars(module).items():
                if (
                    _is_task(found)
                    and found.module_path == (kind := f"{path}.{name}")
                    and package.covers(kind, path)
                ):
                    yield found


def _imported(module: str) -> ModuleType | None:
    if not all(part.isidentifier() for part in module.split(".")):
        return None
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # The module exists, and one of its own imports failed.
        return None  # The routing check reports a route that has no actor.


def _is_task(found: object) -> bool:
    """Checked by name, since on Django 6 libraries such as Wagtail still make tasks with django-tasks."""
    return any(
        base.__name__ == "Task" and base.__module__.startswith(_FRAMEWORKS) for base in type(found).__mro__
    )
