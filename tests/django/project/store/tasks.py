from mainline_jobs import registry
from store.framework import tasks
from store.models import Line


class Declined(Exception):
    pass


@tasks.task
def add(a, b):
    Line.objects.create(text=f"{a}+{b}")
    return (a + b,)


@tasks.task(takes_context=True, queue_name="a_librarys_own")
async def count(context, token=None):
    result = context.task_result
    return [await Line.objects.acount(), context.attempt, result.id, result.status]


@tasks.task
def decline(text):
    raise Declined(text)


@tasks.task
def unstorable():
    return object()


@tasks.task(takes_context=True, backend="patient")
def third_time(context):
    if context.attempt < 3:
        raise KeyError(context.attempt)


for task in add, count, decline, unstorable, third_time:
    registry.add_kind(task.module_path, queue="quick")
