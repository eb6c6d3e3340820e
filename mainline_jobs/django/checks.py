"""Our part of `manage.py check`. It needs no database."""

import dramatiq.broker
from django.core.checks import CheckMessage, Error, Warning

from mainline_jobs.django.wiring import project_broker, project_databases
from mainline_jobs.django_advice import zone_warnings


def check_jobs(**arguments: object) -> list[CheckMessage]:
    broker = project_broker()
    found: list[CheckMessage] = []
    for problem in filter(None, (database.problem for database in project_databases().values())):
        found.append(Error(problem, id="mainline_jobs.E001"))
    if dramatiq.broker.global_broker is not broker:
        found.append(
            Error(
                "another broker has replaced the one that mainline_jobs.django set up.",
                hint="Remove the call to dramatiq.set_broker, or the app that makes it. "
                "To add middleware, import `broker` from mainline_jobs.django.",
                id="mainline_jobs.E002",
            )
        )
    elif broker.actors or broker.registry.queues or broker.registry.routes:
        found += [Error(problem, id="mainline_jobs.E003") for problem in broker.registry.problems(broker)]
    return found + [Warning(text, id="mainline_jobs.W001") for text in zone_warnings(broker.actors)]
