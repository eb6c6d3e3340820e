"""Finding the jobs that nothing will ever wake.

Whatever ends a job's wait also frees the job or leaves a note for its queue, in the same transaction. So if
one snapshot shows a wait that is over and has no note, that is a fault and not work in progress. The query is
a single statement in order to have one snapshot.
"""

from typing import Literal, NamedTuple

from mainline_jobs.store.database import Database
from mainline_jobs.store.reading.rows import read

# How many jobs of each sort are named, and the longest circle of jobs that is looked for.
EXAMPLES = 20
LONGEST_CIRCLE = 20

STUCK = f"""
    WITH RECURSIVE noted AS MATERIALIZED (
        SELECT DISTINCT unnest(parents) AS id FROM dramatiq.changed_parent
    ), unmet AS MATERIALIZED (
        SELECT child, parent, status, called FROM dramatiq.dependency WHERE status <> 'met'
    ), blocked AS MATERIALIZED (
        SELECT message_id AS id FROM dramatiq.queue WHERE hold = 'parents'
    ),

    -- Jobs whose queue has no note that a parent has finished, or that stay blocked with no parent left.
    after_parents AS (
        SELECT child AS id FROM unmet LEFT JOIN dramatiq.queue AS its ON its.message_id = parent
        WHERE status = 'wait' AND NOT EXISTS (SELECT FROM noted WHERE id = parent) AND CASE
            WHEN its.state IS NOT NULL THEN its.state = 'done' OR (called AND its.state = 'rejected')
            ELSE called OR (SELECT fate <> 'unknown' FROM dramatiq.fate(parent))
        END AND (
            SELECT hold = 'parents' OR (called AND hold = 'time' AND error_type IS NULL)
            FROM dramatiq.queue WHERE message_id = child
        )
        UNION
        SELECT id FROM blocked
        WHERE NOT EXISTS (SELECT FROM unmet WHERE child = blocked.id)
            AND NOT EXISTS (SELECT FROM noted WHERE noted.id = blocked.id)
    ),

    -- Asking about every waiting step would be slow, so this starts from what may have ended a wait.
    maybe_over AS MATERIALIZED (
        SELECT job AS id FROM dramatiq.signal WHERE NOT taken
        UNION
        SELECT job FROM dramatiq.step JOIN dramatiq.event USING (name)
        WHERE ending IS NULL AND sort = 'wait_for_event'
        UNION
        SELECT job FROM (
            SELECT job, count(*) AS calls, bool_or(child IS NOT NULL) AS has_unmet
            FROM dramatiq.step LEFT JOIN (SELECT DISTINCT child FROM unmet) AS edge ON child = job
            WHERE ending IS NULL AND sort = 'call' GROUP BY job
        ) AS caller
        WHERE calls > 1 OR NOT has_unmet
        EXCEPT SELECT id FROM noted
        EXCEPT SELECT job FROM dramatiq.step JOIN dramatiq.event USING (name)
            WHERE ending IS NULL AND sort = 'wait_for_event' AND NOT announced
    ), in_step AS (
        SELECT id FROM maybe_over WHERE (
            -- One that is due soon may have been woken already, by a clock that has since stepped back.
            SELECT CASE
                WHEN error_type IS NULL AND (hold = 'parents' OR (hold = 'time' AND run_at > now() + '1 min'))
                THEN dramatiq.may_go_on(id)
            END
            FROM dramatiq.queue WHERE message_id = id
        )
        EXCEPT SELECT id FROM after_parents
    ),

    -- Parked jobs that nothing will free: no job holds their key, it has no note, and no ready job in their
    -- lane will take it and pass it on.
    behind_key AS (
        SELECT unnest(ids) AS id FROM (
            SELECT kind, concurrency_key AS key, queue_name, priority, coalesce(tenant, '') AS tenant,
                array_agg(message_id) AS ids
            FROM dramatiq.queue WHERE hold = 'key' GROUP BY 1, 2, 3, 4, 5
        ) AS lane
        WHERE NOT EXISTS (SELECT FROM dramatiq.changed_key WHERE (kind, key) = (lane.kind, lane.key))
            AND (SELECT true FROM dramatiq.key_turns(kind, key, parked => false) LIMIT 1) IS NULL
            AND (
                SELECT true FROM dramatiq.key_waiters(lane.kind, lane.key)
                WHERE (queue_name, priority, tenant) = (lane.queue_name, lane.priority, lane.tenant)
                    AND NOT parked
                LIMIT 1
            ) IS NULL
    ),

    -- Running jobs whose worker has no row. A rescue finds jobs only through that row.
    without_worker AS (
        SELECT message_id AS id FROM dramatiq.queue AS job
        WHERE state = 'consumed' AND NOT EXISTS (SELECT FROM dramatiq.worker WHERE worker.id = job.worker)
    ),

    -- Jobs that wait for each other in a circle. Each circle is walked from its lowest id, so only edges to a
    -- newer parent start a walk. Those are rare, since ids rise with time.
    ancestor (id, above, depth) AS (
        SELECT child, parent, 1 FROM unmet JOIN blocked ON id = parent WHERE parent > child
        UNION
        SELECT id, edge.parent, depth + 1 FROM ancestor, LATERAL (
            SELECT parent FROM dramatiq.dependency WHERE child = above AND status <> 'met' OFFSET 0
        ) AS edge
        WHERE above <> id AND edge.parent >= id AND depth < {LONGEST_CIRCLE}
            AND (SELECT hold = 'parents' FROM dramatiq.queue WHERE message_id = edge.parent)
    )

    SELECT sort, count(*), (array_agg(id::text ORDER BY id))[:{EXAMPLES}] FROM (
        SELECT 'parents', id FROM after_parents
        UNION ALL SELECT 'step', id FROM in_step
        UNION ALL SELECT 'key', id FROM behind_key
        UNION ALL SELECT 'worker', id FROM without_worker
        UNION ALL SELECT DISTINCT 'circle', id FROM ancestor WHERE above = id
    ) AS stuck (sort, id)
    GROUP BY sort ORDER BY sort
"""


class Stuck(NamedTuple):
    sort: Literal["parents", "step", "key", "worker", "circle"]
    jobs: int  # A circle counts once.
    examples: list[str]


def stuck(database: Database) -> list[Stuck]:
    return read(database, Stuck, STUCK)
