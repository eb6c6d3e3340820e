-- Reading individual attempts, for the summaries of the history and for the explanations of waits.

-- Return the time up to which the summaries have counted the attempts that ended.
CREATE FUNCTION dramatiq.summarised_until() RETURNS timestamptz
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT until FROM dramatiq.summarised ORDER BY until DESC LIMIT 1), '-infinity');
END
$$;

-- Return every running job. The latest summary lists the ids of the jobs that were running then, so the index scan
-- needs to cover only later claims. That skips the dead index entries of every job since the last vacuum. The scan
-- starts 10 s early, to find claims that were slow to commit.
CREATE FUNCTION dramatiq.running_jobs() RETURNS SETOF dramatiq.queue
LANGUAGE sql STABLE AS $$
    WITH known AS MATERIALIZED (
        SELECT running, until - interval '10 s' AS before FROM dramatiq.summarised
        WHERE running IS NOT NULL ORDER BY until DESC LIMIT 1
    )
    SELECT job.* FROM (SELECT DISTINCT queue_name FROM dramatiq.worker) AS served,
        unnest('{false,true}'::boolean[]) AS flagged, dramatiq.queue AS job
    WHERE state = 'consumed' AND job.queue_name = served.queue_name AND cancelled = flagged
        AND mtime >= coalesce((SELECT before FROM known), '-infinity')
    UNION ALL
    SELECT job.* FROM known, unnest(running) AS id,
        LATERAL (SELECT * FROM dramatiq.queue WHERE message_id = id OFFSET 0) AS job
    WHERE job.state = 'consumed' AND job.mtime < before
$$;

-- Return the attempts that are running or have ended since `since`, in one queue or in all. From each table it reads
-- only the first `most` to end.
--
-- An attempt held a thread until `ended_at`. If its worker stopped sending heartbeats, that is the time of the last
-- one, and the job stayed claimed until `claimed_until`. Besides the usual endings there are three more. 'running' is a
-- running job, and 'unheard' is one whose worker may have died. 'left' stands for jobs that were cancelled, discarded
-- or moved while they waited, and `jobs` says how many of them were past max_wait.
--
-- Where `id` is set, the caller must read the concurrency key and the cost from that job's row.
CREATE FUNCTION dramatiq.attempts_since(since timestamptz, of_queue text, most integer)
RETURNS TABLE (
    id uuid, queue_name text, kind text, tenant text, key text, worker text, ready_at timestamptz,
    started_at timestamptz, ended_at timestamptz, claimed_until timestamptz, ending text, jobs integer, cost integer
)
LANGUAGE sql STABLE AS $$
    (
        SELECT NULL::uuid, queue_name, kind, tenant, concurrency_key, worker, greatest(run_at, sent_at, ready_again_at),
            started_at, mtime, NULL::timestamptz, 'done', 1, cost
        FROM dramatiq.queue WHERE of_queue IS NULL AND state = 'done' AND mtime >= since ORDER BY mtime LIMIT most
    ) UNION ALL (
        SELECT NULL, queue_name, kind, tenant, concurrency_key, worker, greatest(run_at, sent_at, ready_again_at),
            started_at, mtime, NULL, 'done', 1, cost
        FROM dramatiq.queue WHERE queue_name = of_queue AND coalesce(state = 'done', false) AND mtime >= since
        ORDER BY mtime LIMIT most
    ) UNION ALL SELECT * FROM (
        (
            SELECT message_id, queue_name COLLATE "C", kind COLLATE "C", tenant COLLATE "C", NULL COLLATE "C", worker,
                ready_at, started_at,
                CASE WHEN last_heard_at IS NULL THEN ended_at ELSE greatest(started_at, last_heard_at) END,
                CASE WHEN last_heard_at IS NOT NULL THEN ended_at END, ending, 1, NULL::integer
            FROM dramatiq.attempt WHERE ended_at >= since ORDER BY attempt.ended_at LIMIT most
        ) UNION ALL (
            SELECT NULL, queue_name, kind, tenant, NULL, worker, ready_at, started_at, ended_at, NULL, ending, 1, NULL::integer
            FROM dramatiq.removed_attempt WHERE ended_at >= since ORDER BY ended_at LIMIT most
        ) UNION ALL (
            SELECT NULL, queue_name, kind, tenant, concurrency_key, NULL, ready_at, ended_at, ended_at, NULL, 'left', late, NULL
            FROM dramatiq.ended_wait WHERE ended_at >= since ORDER BY ended_at LIMIT most
        ) UNION ALL
        SELECT NULL, queue_name, kind, tenant, concurrency_key, worker, greatest(run_at, sent_at, ready_again_at), started_at,
            CASE
                -- A prefetched job may have no thread yet. Within a second it starts or is given back.
                WHEN ahead AND started_at > now() - interval '1 s' THEN started_at
                WHEN alive THEN greatest(started_at, now())
                ELSE greatest(started_at, heartbeat_at)
            END,
            CASE WHEN alive IS NOT TRUE THEN now() END, CASE WHEN alive IS NULL THEN 'unheard' ELSE 'running' END, 1, cost
        FROM dramatiq.running_jobs() AS job JOIN (
            -- Behind a pooler we cannot check for a worker's sessions, so `alive` is NULL while its heartbeat is late.
            SELECT id, heartbeat_at, CASE
                WHEN heartbeat_at < now() - coalesce(silent_after, '90 s') THEN false
                WHEN sessions IS NOT NULL THEN EXISTS (SELECT FROM dramatiq.sessions_of(w))
                WHEN heartbeat_at >= now() - coalesce(stale_after, '4 s') THEN true
            END AS alive
            FROM dramatiq.worker AS w
        ) AS holder ON holder.id = job.worker
    ) AS other (id, queue_name)
    WHERE of_queue IS NULL OR queue_name = of_queue
$$;

-- Copy attempts that are being deleted to removed_attempt, if the summaries have not counted them yet.
CREATE FUNCTION dramatiq.keep_for_summary(attempts dramatiq.attempt[]) RETURNS void
LANGUAGE plpgsql STRICT AS $$
BEGIN
    INSERT INTO dramatiq.removed_attempt
    SELECT queue_name, kind, tenant, worker, ready_at, started_at,
        CASE WHEN last_heard_at IS NULL THEN ended_at ELSE greatest(started_at, last_heard_at) END, ending
    FROM unnest(attempts) WHERE ended_at >= (SELECT dramatiq.summarised_until());
END
$$;

-- Count outcomes that are stored after the period in which they ended has been summarised, as happens after an outage.
-- The summaries have counted those jobs as running, so only their endings are added here.
CREATE FUNCTION dramatiq.count_late_outcomes(ids uuid[], endings text[], seconds_ago float8[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    summarised timestamptz := dramatiq.summarised_until();
BEGIN
    INSERT INTO dramatiq.removed_attempt (queue_name, kind, started_at, ended_at, ending)
    SELECT queue_name, kind, moment, moment, ending FROM unnest(ids, endings, seconds_ago) AS outcome (id, ending, ago),
        LATERAL (SELECT queue_name, kind FROM dramatiq.queue WHERE message_id = id OFFSET 0) AS job
    WHERE ending <> 'returned' AND moment - make_interval(secs => ago) < summarised;
END
$$;
