"""An app that every release runs. It uses only what the first release documents."""

import os
import time
from datetime import timedelta

import dramatiq

from mainline_jobs import Broker, Snooze, Timings, actor, current_job, registry

broker = Broker(timings=Timings(poll=timedelta(seconds=0.1), heartbeat=timedelta(seconds=0.2)))
dramatiq.set_broker(broker)
HOUR = timedelta(hours=1)

for queue, kinds in {
    "main": ["work", "halted", "flaky", "doomed", "sleepy", "answer", "rated", "tick", "yearly"],
    "slow": ["gated"],
    "paused": ["waiting"],
}.items():
    registry.add_queue(queue, budget=4)
    for kind in kinds:
        registry.add_kind(kind, queue=queue)


def note(text):
    with open("notes", "a") as file:
        file.write(f"{text}\n")


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.02)


def run(name):
    note(f"ran {name}")


work, halted, waiting = (actor(run, actor_name=kind) for kind in ("work", "halted", "waiting"))
rated = actor(run, actor_name="rated", rate_limit=(1, HOUR))


@actor
def gated(name):
    run(name)
    wait_for("gate")


@actor(min_backoff=3_600_000, max_backoff=3_600_000)
def flaky():
    run(f"flaky {current_job().attempt}")
    if current_job().attempt == 1:
        raise ValueError


@actor(max_retries=0)
def doomed():
    run("doomed")
    raise ValueError


@actor
def sleepy():
    if not os.path.exists("gate"):
        raise Snooze(HOUR)
    run("sleepy")


@actor(store_results=True, result_ttl=3_600_000)
def answer(number):
    return number + 1


@actor(every=timedelta(seconds=0.25), catch_up="all")
def tick():
    note(f"tick {current_job().scheduled_at.timestamp()}")


yearly = actor(lambda: run("yearly"), actor_name="yearly", cron="0 0 1 1 *")


def fill():
    """Leave jobs that a worker will take into every state, and print the message of one with a result."""
    broker.control.pause("paused")
    broker.control.pause(kind="halted")
    broker.control.set_budget("slow", 2)
    work.send("done")
    waiting.send("in a paused queue")
    halted.send("of a paused kind")
    flaky.send()
    sleepy.send()
    rated.send("within the rate")
    rated.send("over the rate")
    work.send_with_options(args=["child of the dead"], after=[doomed.send()])
    broker.control.cancel(work.send_with_options(args=["cancelled"], delay=HOUR))

    work.send_with_options(args=["unique"], unique_key="once", delay=HOUR)
    duplicate = work.message_with_options(args=["duplicate"], unique_key="once", delay=HOUR)
    broker.enqueue(duplicate)
    work.send_with_options(args=["child of a duplicate"], after=[duplicate])

    holder = gated.send_with_options(args=["holds a key"], concurrency_key="key")
    gated.send_with_options(args=["waits for a key"], concurrency_key="key")
    work.send_with_options(args=["child of the running"], after=[holder])
    group = dramatiq.group([gated.message("in a group"), work.message("also in a group")])
    group.add_completion_callback(work.message("callback"))
    group.run()
    (
        waiting.message("first of a pipeline") | work.message_with_options(args=["piped"], pipe_ignore=True)
    ).run()
    print(answer.send(41).encode().decode())


def fill_without_workers():
    """Leave what no worker has looked at yet."""
    work.send("ready")
    broker.enqueue_many(work.message_with_options(args=[f"keyed {n}"], concurrency_key="key") for n in (1, 2))
    work.send_with_options(args=["child of the ready"], after=[work.send("parent")])
    # A pipeline's last step has no row yet, and SQL cannot read a field of a message that holds a NUL.
    piped = waiting.message("unstarted 2") | work.message_with_options(args=["unstarted 3"], pipe_ignore=True)
    group = dramatiq.group([work.message_with_options(args=["unstarted 1"], _note="\0"), piped])
    group.add_completion_callback(work.message("callback of the unstarted"))
    group.add_completion_callback(work.message("second callback é"))
    group.run()
    # The first release took a missing parent for done if its message was older than any kept job.
    pruned = work.message("pruned").copy(message_timestamp=1)
    work.send_with_options(args=["child of the pruned"], after=[pruned])
    work.send_with_options(args=["child of the pruned and the paused"], after=[pruned, waiting.send("late")])
    work.send_with_options(args=["child of the unsent"], after=[work.message("unsent")])


def let_everything_run():
    work.send_with_options(args=["a later duplicate"], unique_key="once")
    broker.control.resume("paused")
    broker.control.resume(kind="halted")
    broker.control.retry(state="scheduled")
    broker.control.retry(state="retrying")
