"""The one model, which is here for its permissions.

Django also sends its migration signals only for an app that has this module.
"""

from typing import ClassVar

from django.db import models


class _NoRows(models.Manager["JobPermissions"]):
    """For whatever reads every model, such as `dumpdata`."""

    def get_queryset(self) -> "models.QuerySet[JobPermissions]":
        return super().get_queryset().none()


class JobPermissions(models.Model):
    """It has no table. Read jobs with `broker.job`, or from the view `dramatiq.job`."""

    id = models.UUIDField(primary_key=True)

    objects: ClassVar[_NoRows] = _NoRows()

    class Meta:
        managed = False
        base_manager_name = "objects"
        verbose_name = "job"
        default_permissions = ()
        permissions = (("view_job", "Can view jobs"), ("change_job", "Can control jobs"))
