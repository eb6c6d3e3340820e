"""What the chain's tests share, also with the scripts that they run in other processes."""

import time
import urllib.error
import urllib.request
import uuid

import dramatiq
from dramatiq.brokers.stub import StubBroker
from dramatiq.middleware import Callbacks, CurrentMessage, Pipelines, Retries
from prometheus_client.parser import text_string_to_metric_families

from mainline_middleware import Chain, Job, metrics_app

PATIENCE = 30


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return value


def spin():
    """Compute until interrupted."""
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        pass


def unique():
    """A name with no series yet: metrics are shared by the whole process."""
    return "q" + uuid.uuid4().hex[:10]


def page():
    return b"".join(metrics_app()({}, lambda *_: None)).decode()


def samples(name, text=None, **labels):
    # Parsing only the lines that can match keeps a large page cheap.
    lines = [line for line in (text or page()).splitlines() if line.startswith(name)]
    lines = [line for line in lines if all(value in line for value in labels.values())]
    return [
        sample
        for family in text_string_to_metric_families("\n".join(lines))
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    ]


def total(name, text=None, **labels):
    """The sum of the matching series, or None if there is none."""
    found = samples(name, text, **labels)
    return sum(sample.value for sample in found) if found else None


def requests(route, status, method="GET", part="count"):
    labels = {"http_route": route, "http_response_status_code": str(status), "http_request_method": method}
    return total(f"http_server_request_duration_seconds_{part}", **labels) or 0


def get(address, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://{address[0]}:{address[1]}{path}", timeout=PATIENCE) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


class Outcomes(dramatiq.Middleware):
    """What Dramatiq's own hooks were told."""

    def __init__(self):
        self.results, self.errors, self.dead, self.settled = [], [], [], 0

    def after_process_message(self, broker, message, *, result=None, exception=None):
        if exception is None:
            self.results.append(result)
        else:
            self.errors.append(exception)

    def after_ack(self, broker, message):
        self.settled += not message.queue_name.endswith(".DQ")

    def after_nack(self, broker, message):
        self.dead.append(message.message_id)
        self.settled += 1


class App:
    """A broker with the chain, a queue of its own, and Dramatiq's stock worker."""

    def __init__(self, broker=None, **chain_options):
        self.broker = broker or StubBroker(
            middleware=[CurrentMessage(), Callbacks(), Pipelines(), Retries(max_retries=0)]
        )
        self.chain, self.outcomes, self.queue = Chain(**chain_options), Outcomes(), unique()
        self.broker.add_middleware(self.outcomes)
        self.broker.add_middleware(self.chain)
        self.worker = None

    def actor(self, fn=None, **options):
        return dramatiq.actor(fn, broker=self.broker, **{"queue_name": self.queue} | options)

    def start(self, threads=1):
        if self.worker is None:
            self.worker = dramatiq.Worker(self.broker, worker_timeout=10, worker_threads=threads)
            self.worker.start()

    def settle(self, attempts):
        self.start()
        until(lambda: self.outcomes.settled >= attempts)

    def stop(self):
        if self.worker is not None:
            self.worker.stop()
            self.worker = None

    def count(self, **labels):
        return total("river_job_count_total", queue=self.queue, **labels)

    def active(self):
        return total("river_job_active", queue=self.queue)

    def job(self, actor, *args, waited=0.0):
        """A job as a broker that keeps its own records supplies it."""
        message = dramatiq.MessageProxy(actor.message(*args))
        message.job = Job(message, 1, time.time(), time.perf_counter() - waited)
        return message.job

    def run(self, job):
        """Run it on this thread, with only the chain's hooks."""
        self.chain.before_process_message(self.broker, job.message)
        try:
            return self.broker.get_actor(job.kind).fn(*job.message.args)
        finally:
            self.chain.after_process_message(self.broker, job.message)
