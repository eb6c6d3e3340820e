"""A backend for django.tasks: `"BACKEND": "mainline_jobs.django.backend.TaskBackend"`."""

from mainline_jobs.django.backend.backend import TaskBackend, adopt_task

__all__ = ["TaskBackend", "adopt_task"]
