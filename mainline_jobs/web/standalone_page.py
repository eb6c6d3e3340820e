"""A self-contained error page, for when the app that mounts the dashboard cannot identify the visitor."""

import base64
import hashlib
from importlib.resources import files

from jinja2 import Environment, PackageLoader
from markupsafe import Markup


def standalone_page(
    title: str, message: str, *, link: tuple[str, str], retry: bool
) -> tuple[str, dict[str, str]]:
    """Return the page and its headers. The style is inline, since the visitor may not fetch static files."""
    style = (files("mainline_jobs.web") / "static/page.css").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    templates = Environment(loader=PackageLoader("mainline_jobs.web"), autoescape=True)
    page = templates.get_template("standalone_page.html").render(
        title=title, message=message, link=link, retry=retry, style=Markup(style)
    )
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; frame-ancestors 'none'"
    return page, {"Content-Security-Policy": policy, "Cache-Control": "no-store"}
