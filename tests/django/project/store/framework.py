"""The Tasks framework, under either of its names."""

import importlib

import django

name = "django.tasks" if django.VERSION >= (6, 0) else "django_tasks"
tasks, exceptions, signals = (
    importlib.import_module(name + part) for part in ("", ".exceptions", ".signals")
)
InvalidTask = exceptions.InvalidTask if django.VERSION >= (6, 0) else exceptions.InvalidTaskError
