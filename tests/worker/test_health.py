import signal

from tests.faults.support import send, start, wait_for_heartbeats, wait_for_note, write
from tests.support import wait_until


def wait_for_health(worker, status, text):
    def matches():
        found = worker.get("/healthz")
        return found[0] == status and text in found[1]

    wait_until(matches, what=lambda: worker.get("/healthz"))


def test_healthz_names_the_one_group_that_cannot_claim_and_recovers_with_it(app):
    write(app, queues=["other"], unhealthy=1)
    worker = start(app)
    wait_for_health(worker, 200, "ok")
    wait_until(lambda: len(app.database.query("SELECT 1 FROM dramatiq.worker")) == 2)
    with app.database.connect() as holder:
        holder.query("BEGIN; SELECT FROM dramatiq.worker WHERE queue_name = 'work' FOR UPDATE")
        wait_for_health(worker, 503, "work has not been able to claim")
        wait_until(lambda: "other" not in worker.get("/healthz")[1])
    wait_for_health(worker, 200, "ok")


def test_a_full_budget_is_healthy_and_a_stopping_worker_is_not(app):
    write(app, budget=1, unhealthy=1)
    send(app, "gated", "a")
    worker = start(app)
    wait_for_note(app, "start a")
    wait_for_heartbeats(app.database, 1.2)
    wait_for_health(worker, 200, "ok")
    worker.signal(signal.SIGTERM)
    wait_for_health(worker, 503, "work is stopping")
