"""A backend for django.tasks: `"BACKEND": "mainline_jobs.django.backend.TaskBackend"`."""

from mainline_jobs.django.backend.backend import TaskBackend, find_tasks

__all__ = ["TaskBackend", "find_tasks"]
