"""The dashboard: `mainline-jobs web`, or a WSGI app to mount in your own."""

from mainline_jobs.web.access import Access
from mainline_jobs.web.app import dashboard

__all__ = ["Access", "dashboard"]
