"""A stand-in for the App Store, on loopback. Its charts, profiles and reviews are made up."""

import json
import random
import secrets
import sys
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

COUNTRIES = [f"country-{number:03}" for number in range(100)]
CHART = [f"app-{number}" for number in range(1, 51)]


class StandIn(ThreadingHTTPServer):
    """Serves in a thread inside a `with` block, and counts the charts being fetched at once."""

    request_queue_size = 128  # The default of 5 would drop connections in a burst.

    def __init__(self, port: int = 0, *, chart_seconds: float = 1, review_seconds: float = 2) -> None:
        super().__init__(("127.0.0.1", port), _StandInHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.chart_seconds = chart_seconds
        self.review_seconds = review_seconds
        self.charts_in_flight = self.peak_charts_in_flight = 0
        self.submitted: dict[str, tuple[float, str]] = {}
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self.shutdown()
        self.server_close()

    def answer(self, method: str, path: list[str], body: Any) -> object:
        match method, path:
            case "GET", ["countries"]:
                return COUNTRIES
            case "GET", ["charts", day, country]:
                return self.chart(day, country)
            case "POST", ["profiles"]:
                expires_at = datetime.now(UTC) + timedelta(days=365)
                return {"serial": secrets.token_hex(8), "expires_at": expires_at.isoformat()}
            case "PUT", ["releases", release]:
                self.submitted.setdefault(release, (time.monotonic(), body["notes"]))
                return self.review(release)
            case "GET", ["releases", release] if release in self.submitted:
                return self.review(release)
        return None

    def chart(self, day: str, country: str) -> list[str]:
        with self._lock:
            self.charts_in_flight += 1
            self.peak_charts_in_flight = max(self.peak_charts_in_flight, self.charts_in_flight)
        self.take_time()
        with self._lock:
            self.charts_in_flight -= 1
        return random.Random(f"{day} {country}").sample(CHART, len(CHART))

    def take_time(self) -> None:
        time.sleep(self.chart_seconds)

    def review(self, release: str) -> dict[str, object]:
        submitted_at, notes = self.submitted[release]
        left = submitted_at + self.review_seconds - time.monotonic()
        if left > 0:
            return {"state": "in_review", "retry_after": left}
        return {"state": "approved" if notes else "rejected"}


class _StandInHandler(BaseHTTPRequestHandler):
    server: StandIn
    server_version = "AppStoreStandIn"

    def do_GET(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        answer = self.server.answer(self.command, self.path.strip("/").split("/"), body)
        with suppress(ConnectionError):  # The worker that asked may have been stopped since.
            self.send_response(404 if answer is None else 200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    do_POST = do_PUT = do_GET

    def log_message(self, format: str, *args: object) -> None:
        """A line per request would bury the demo's output."""


if __name__ == "__main__":
    server = StandIn(int(sys.argv[1]))
    print(f"A stand-in for the App Store, with made-up data, is at {server.url}", flush=True)
    with suppress(KeyboardInterrupt):
        server.serve_forever()
