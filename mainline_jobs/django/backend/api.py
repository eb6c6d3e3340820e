"""The Tasks framework: Django's own from 6.0, and before that the django-tasks package."""

import re
from importlib import metadata
from typing import TYPE_CHECKING

import django

from mainline_jobs.errors import ConfigurationError


def _require_django_tasks() -> None:
    """Refuse django-tasks before 0.12, whose statuses, errors and helpers are named unlike Django's."""
    try:
        version = metadata.version("django-tasks")
    except metadata.PackageNotFoundError:
        version = "none"
    if [int(number) for number in re.findall(r"\d+", version)] < [0, 12]:
        raise ConfigurationError(
            f"before Django 6, tasks need django-tasks 0.12 or later, and {version} is installed. "
            'Run `pip install "django-tasks>=0.12"`.'
        )


if TYPE_CHECKING or django.VERSION >= (6, 0):
    from django.tasks import signals
    from django.tasks.backends.base import BaseTaskBackend
    from django.tasks.base import (
        DEFAULT_TASK_QUEUE_NAME,
        Task,
        TaskContext,
        TaskError,
        TaskResult,
        TaskResultStatus,
    )
    from django.tasks.exceptions import InvalidTask, TaskException, TaskResultDoesNotExist
    from django.utils.json import normalize_json
else:
    _require_django_tasks()
    from django_tasks import signals
    from django_tasks.backends.base import BaseTaskBackend
    from django_tasks.base import (
        DEFAULT_TASK_QUEUE_NAME,
        Task,
        TaskContext,
        TaskError,
        TaskResult,
        TaskResultStatus,
    )
    from django_tasks.exceptions import InvalidTaskError as InvalidTask
    from django_tasks.exceptions import TaskException, TaskResultDoesNotExist
    from django_tasks.utils import normalize_json

__all__ = [
    "DEFAULT_TASK_QUEUE_NAME",
    "BaseTaskBackend",
    "InvalidTask",
    "Task",
    "TaskContext",
    "TaskError",
    "TaskException",
    "TaskResult",
    "TaskResultDoesNotExist",
    "TaskResultStatus",
    "normalize_json",
    "signals",
]
