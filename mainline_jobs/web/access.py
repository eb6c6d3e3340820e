"""The dashboard's authentication, read-only access, CSRF check and security headers."""

import hmac
import ipaddress
import secrets
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from urllib.parse import urlsplit

from flask import Flask, Request, Response, abort, g, request
from werkzeug import Response as AnyResponse

from mainline_jobs.operators import acting_as


@dataclass(frozen=True)
class Access:
    """What a dashboard's `authorize` function returns to let a named user in.

    Attributes:
        user: The user's name, for the audit record.
        read_only: If True, the user sees no buttons, and the server refuses their changes.

    Raises:
        TypeError: `user` is not a name, or `read_only` is not a bool.
    """

    user: str
    read_only: bool = False

    def __post_init__(self) -> None:
        # Without these checks, a session with no user would be let in, and a permission lookup that returned
        # None would grant the right to act.
        if not (isinstance(self.user, str) and self.user.strip()):
            raise TypeError("Access takes the user's name, as a string. To keep someone out, return False.")
        if not isinstance(self.read_only, bool):
            raise TypeError(f"read_only is True or False, not a {type(self.read_only).__name__}.")


Authorize = Callable[[Request], bool | Access | AnyResponse]

_TOKEN = "mainline_csrf"
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def guard(app: Flask, password: str | None, authorize: Authorize | None) -> None:
    """Install the checks on `app`. With neither a password nor `authorize`, only local browsers get in."""

    @app.before_request
    def check_access() -> AnyResponse | None:
        login = request.authorization
        if password and not _equals_secret(password, login.password if login else None):
            challenge = {"WWW-Authenticate": 'Basic realm="Mainline Jobs", charset="UTF-8"'}
            return Response("The dashboard needs its password.\n", 401, challenge, "text/plain")
        answer = authorize(request) if authorize else True
        if isinstance(answer, AnyResponse):
            return answer
        if answer is not True and not isinstance(answer, Access):
            return Response("You may not use this dashboard.\n", 403, mimetype="text/plain")
        if not password and not authorize and not _is_local():
            advice = (
                "Use http://localhost, or set MAINLINE_DASHBOARD_PASSWORD to serve other names and proxies."
            )
            return Response(f"This dashboard has no password. {advice}\n", 403, mimetype="text/plain")
        g.access = answer if isinstance(answer, Access) else Access(_default_user(password))
        if request.method in ("GET", "HEAD"):
            return None
        if not may_act():
            abort(403, "You may read this dashboard, but not change anything.")
        if not _is_from_our_page():
            abort(
                403, "That change did not come from this dashboard's own page. Reload the page and try again."
            )
        g.acting = ExitStack()
        g.acting.enter_context(acting_as(g.access.user, "dashboard"))
        return None

    @app.teardown_request
    def stop_acting(error: BaseException | None) -> None:
        g.pop("acting", ExitStack()).close()

    @app.template_global()
    def may_act() -> bool:
        return "access" in g and not g.access.read_only

    @app.template_global()
    def csrf_token() -> str:
        return str(g.setdefault("token", request.cookies.get(_TOKEN) or secrets.token_urlsafe()))

    @app.after_request
    def add_security_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        if "token" in g and g.token != request.cookies.get(_TOKEN):
            set_cookie(response, _TOKEN, g.token)
        return response


def set_cookie(response: Response, name: str, value: str, max_age: int | None = None) -> None:
    path = request.script_root or "/"
    response.set_cookie(
        name, value, max_age, path=path, secure=request.is_secure, httponly=True, samesite="Lax"
    )


def _default_user(password: str | None) -> str:
    """Return the audit record's name for a user whom `authorize` did not name.

    Anyone with the shared password can give any name with it, so such a name is marked.
    """
    if not password:
        return "anonymous"
    name = (request.authorization and request.authorization.username) or ""
    return f"{name[:100] if name and password not in name else 'anonymous'} (shared password)"


def _is_local() -> bool:
    # The Host header is checked because any site can point its own name at 127.0.0.1 (DNS rebinding).
    # Forwarded requests are refused because a proxy on this machine would let anyone in.
    proxied = any(name in request.headers for name in ("Forwarded", "X-Forwarded-For", "X-Real-IP"))
    try:
        return not proxied and is_loopback(urlsplit(f"//{request.host}").hostname or "")
    except ValueError:
        return False


def _is_from_our_page() -> bool:
    # Cookies ignore ports, so another app on this host could plant the token. The browser's Sec-Fetch-Site
    # header rules that out.
    same_origin = request.headers.get("Sec-Fetch-Site", "same-origin") == "same-origin"
    token = request.cookies.get(_TOKEN, "")
    return same_origin and bool(token) and _equals_secret(token, request.form.get("csrf_token"))


def _equals_secret(secret: str, given: str | None) -> bool:
    return hmac.compare_digest(secret.encode(errors="replace"), (given or "").encode(errors="replace"))
