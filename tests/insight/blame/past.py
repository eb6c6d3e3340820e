"""Writing a history after the event. Pauses, limits, workers and cancels go through the real triggers."""

import json
from datetime import timedelta

from mainline_jobs.insight.timeline import read_timeline
from mainline_jobs.store.reading import fleet


class Past:
    """The queue `work`, with times in seconds from `ago` before now. Changes must be made in order."""

    def __init__(self, database, ago=600, max_wait=5):
        self.database = database
        self.start = fleet.now(database).replace(microsecond=0) - timedelta(seconds=ago)
        database.query("UPDATE dramatiq.circumstance SET noted_at = %s", [self.at(-1)])
        database.query(
            "INSERT INTO dramatiq.declared_queue VALUES ('work', 4, NULL, %s)", [timedelta(seconds=max_wait)]
        )

    def at(self, second):
        return None if second is None else self.start + timedelta(seconds=second)

    def change(self, second, sql, *values):
        self.database.query(
            f"""
            {sql};
            UPDATE dramatiq.circumstance
            SET noted_at = %s, happened_at = CASE WHEN happened_at >= now() THEN %s ELSE happened_at END
            WHERE noted_at >= now();
            UPDATE dramatiq.ended_wait SET ended_at = %s WHERE ended_at >= now()
            """,
            [*values, *[self.at(second)] * 3],
        )

    def enter(self, second, worker, budget, kinds):
        self.change(
            second,
            "INSERT INTO dramatiq.worker (id, queue_name, host, pid, budget, routes, heartbeat_at) "
            "VALUES (%s, 'work', 'host', 1, %s, %s, now() + interval '1 day')",
            *(worker, budget, json.dumps(dict.fromkeys(kinds, "work"))),
        )

    def pause(self, second, scope, name):
        self.change(second, "INSERT INTO dramatiq.paused VALUES (%s, %s, %s)", scope, name, self.at(second))

    def resume(self, second, scope, name):
        self.change(second, "DELETE FROM dramatiq.paused WHERE scope = %s AND name = %s", scope, name)

    def limit_rate(self, second, kind, count, period, per_tenant=False):
        sql = "INSERT INTO dramatiq.rate_rule VALUES (%s, %s, %s, %s)"
        self.change(second, sql, kind, per_tenant, count, timedelta(seconds=period))

    def job(self, kind, ready, started=None, ended=None, worker="w", tenant=None, key=None, again=None):
        """A job that is done or, with no start, still waiting. Returns its id."""
        [(id,)] = self.database.query(
            """
            INSERT INTO dramatiq.queue (
                message_id, queue_name, kind, state, worker, tenant, concurrency_key,
                sent_at, run_at, ready_again_at, started_at, mtime
            ) VALUES (gen_random_uuid(), 'work', %s, %s, %s, %s, %s, %s, %s, %s, %s, coalesce(%s, now()))
            RETURNING message_id::text
            """,
            [
                *(kind, "queued" if started is None else "done", worker, tenant, key),
                *map(self.at, (ready, ready, again, started, ended)),
            ],
        )
        return id

    def traffic(self, jobs, since, until, queue="other"):
        """Jobs that took no time to speak of, and did not wait."""
        self.database.query(
            """
            INSERT INTO dramatiq.queue (
                message_id, queue_name, kind, state, worker, sent_at, run_at, started_at, mtime
            )
            SELECT gen_random_uuid(), %s, 'noise', 'done', 'w', at, at, at, at + '10 us'
            FROM generate_series(0, %s - 1) AS n, LATERAL (SELECT %s + n * %s) AS job (at)
            """,
            [queue, jobs, self.at(since), timedelta(seconds=(until - since) / jobs)],
        )

    def summarise(self, second=None):
        """As a worker would have at that time, or else up to the last whole second."""
        sql = "SELECT dramatiq.summarise_until(coalesce(%s, date_trunc('second', now())))"
        self.database.query(sql, [self.at(second)])

    def forget_attempts(self):
        """So that only the summaries are left to go by."""
        self.summarise()
        self.database.query("DELETE FROM dramatiq.queue WHERE state = 'done'; DELETE FROM dramatiq.attempt")

    def cancel(self, second, ids):
        self.change(second, "SELECT dramatiq.cancel(%s::uuid[])", ids)

    def lane(self, span=None, until=None):
        lanes = read_timeline(self.database, span and timedelta(seconds=span), self.at(until)).queues
        return next((lane for lane in lanes if lane.queue == "work"), None)


def shares(causes):
    """By reason, and for threads and the fleet limit by reason and kind."""
    return {" ".join(filter(None, (cause.reason, cause.kind))): cause.share for cause in causes}
