"""What the entry in INSTALLED_APPS does."""

from types import ModuleType

from django.apps import AppConfig
from django.core import checks
from django.db.models.signals import post_migrate, pre_migrate
from django.utils.module_loading import autodiscover_modules

from mainline_jobs.django.checks import check_jobs
from mainline_jobs.django.finding_tasks import find_tasks
from mainline_jobs.django.migrating import empty_test_database, extend_djangos_commands, migrate_schema
from mainline_jobs.django.wiring import project_broker


class MainlineJobsConfig(AppConfig):
    name = "mainline_jobs.django"
    label = "mainline_jobs"
    verbose_name = "Mainline Jobs"

    def __init__(self, app_name: str, app_module: ModuleType) -> None:
        super().__init__(app_name, app_module)
        # Set the broker now and not in `ready`, since any app's models or admin may import actors.
        vars(app_module)["broker"] = project_broker()

    def ready(self) -> None:
        checks.register(check_jobs, "mainline_jobs")
        pre_migrate.connect(migrate_schema, sender=self)
        post_migrate.connect(empty_test_database, sender=self)
        extend_djangos_commands()
        autodiscover_modules("jobs")
        find_tasks()
