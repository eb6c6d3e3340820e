"""The one way to the App Store: JSON over HTTP, at the address in APP_STORE_URL."""

import json
import os
import urllib.request
from typing import Any

TIMEOUT = 300  # Seconds. One country's chart can take minutes.

# No proxy: an http_proxy variable would otherwise carry off calls meant for the loopback stand-in.
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def call(method: str, path: str, body: object = None) -> Any:
    address = os.environ.get("APP_STORE_URL")
    if not address:
        raise RuntimeError("APP_STORE_URL is not set. Set it, or use `make up`, which runs a stand-in.")
    request = urllib.request.Request(
        address.rstrip("/") + path,
        method=method,
        data=None if body is None else json.dumps(body).encode(),
        headers={"Content-Type": "application/json"},
    )
    with _opener.open(request, timeout=TIMEOUT) as response:
        return json.load(response)
