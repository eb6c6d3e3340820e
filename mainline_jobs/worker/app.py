"""What a worker needs of an app. The broker provides it."""

from collections.abc import Mapping
from datetime import datetime
from typing import Protocol

from mainline_jobs.execution.executor import Executor
from mainline_jobs.execution.thread_needs import ThreadNeeds
from mainline_jobs.hooks import Hooks
from mainline_jobs.kinds import Kind
from mainline_jobs.model import NewJob, Timings
from mainline_jobs.routing import Registry
from mainline_jobs.store import Database
from mainline_jobs.store.catalog import Declarations
from mainline_jobs.store.shards import Shards
from mainline_middleware import Chain


class App(Protocol):
    registry: Registry
    timings: Timings
    database: Database
    shards: Shards
    chain: Chain
    hooks: Hooks
    executor: Executor
    declarations: Declarations
    thread_needs: ThreadNeeds
    metrics_address: str | None

    @property
    def kinds(self) -> Mapping[str, Kind]: ...

    def tick_job(self, kind: str, tick: datetime, message: str | None = None) -> NewJob: ...

    def boot(self, metrics_port: int | None = None, metrics_host: str = "127.0.0.1") -> None: ...
