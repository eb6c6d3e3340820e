"""An engine with django-tenants' interface: the tenant belongs to one thread's connection."""

from django.db.backends.postgresql import base


class DatabaseWrapper(base.DatabaseWrapper):
    tenant, include_public_schema = "public", True

    def set_tenant(self, tenant, include_public=True):
        self.tenant = tenant

    def set_schema_to_public(self):
        self.set_tenant("public")

    def _cursor(self, name=None):
        cursor = super()._cursor(name)
        cursor.execute(f"SET search_path = {self.tenant}")
        return cursor
