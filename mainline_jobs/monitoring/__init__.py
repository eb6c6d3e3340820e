"""Prometheus and Grafana configuration, written from the registry."""

import json
from collections.abc import Collection, Iterable, Iterator
from importlib.resources import files
from pathlib import Path
from string import Template
from urllib.parse import SplitResult, urlsplit

from mainline_jobs.errors import ConfigurationError
from mainline_jobs.monitoring import grafana
from mainline_jobs.routing import Queue

__all__ = ["render", "write"]

# A file without this line was written or taken over by the user, and is never overwritten.
MARK = "Written by `mainline-jobs monitoring`, which overwrites this file while this line is in it."


class _Template(Template):
    delimiter = "@"  # Prometheus has uses of its own for $ and for braces.


def render(
    queues: Iterable[Queue], prefix: str, dashboard: str, password_file: Path | None = None
) -> dict[str, str]:
    """Return the text of each configuration file, by the file's name."""
    prefix = prefix.replace(".", "_")
    url = _dashboard_url(dashboard)
    # JSON is YAML too, so json.dumps quotes whatever comes from outside.
    login = password_file and {"username": "prometheus", "password_file": str(password_file.absolute())}
    values = {
        "mark": MARK,
        "prefix": prefix,
        "scheme": url.scheme,
        "address": json.dumps(url.netloc),
        "metrics_path": json.dumps(f"{url.path}/metrics"),
        "discovery_url": json.dumps(f"{url.geturl()}/discovery"),
        "login": json.dumps(login),
        "registry": "\n".join(_registry_rules(list(queues), prefix)),
    }
    texts = {
        name: _Template((files(__name__) / name).read_text(encoding="utf-8")).substitute(values)
        for name in ("prometheus.yml", "rules.yml")
    }
    return texts | {"grafana.json": json.dumps(grafana.dashboard(prefix, MARK), indent=2) + "\n"}


def write(folder: Path, texts: dict[str, str]) -> None:
    """Write the files into `folder`. If any of them exists and lacks our mark, write none."""
    try:
        for path in (folder / name for name in texts):
            if path.exists() and MARK.encode() not in path.read_bytes():
                raise ConfigurationError(
                    f"{path} was not written by this command, so nothing was changed. "
                    "Move it, or choose another folder."
                )
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigurationError(
            f"{error.filename} cannot be written: {error.strerror}. Choose another folder."
        ) from None


def _registry_rules(queues: Collection[Queue], prefix: str) -> Iterator[str]:
    """The lines of the recording rules that tell Prometheus which queues exist, and their targets."""

    def rule(name: str, queue: Queue, value: float) -> str:
        labels = f"{{queue: {json.dumps(queue.name)}}}"
        return f"      - {{record: queue:{prefix}_{name}, expr: vector({value}), labels: {labels}}}"

    yield "      # 1 for each `queue` in the registry."
    yield from (rule("declared", queue, 1) for queue in queues)
    yield "      # The `max_wait` of each `queue` that has one."
    for queue in queues:
        if queue.max_wait:
            yield rule("max_wait_seconds", queue, queue.max_wait.total_seconds())


def _dashboard_url(text: str) -> SplitResult:
    try:
        url = urlsplit((text if "://" in text else f"http://{text}").rstrip("/"))
        usable = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        usable = False
    if not usable or "@" in text or url.query or url.fragment:
        # The error does not quote the URL, since it may hold a password.
        raise ConfigurationError(
            "the dashboard's URL cannot be used. Give one like http://127.0.0.1:8642, "
            "and any password with --password-file."
        )
    return url
