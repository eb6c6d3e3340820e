-- Jobs as users see them.
CREATE VIEW dramatiq.job AS
SELECT
    message_id AS id,
    kind,
    queue_name AS queue,
    CASE
        WHEN state = 'done' THEN 'done'
        WHEN state = 'consumed' THEN 'running'
        WHEN state = 'rejected' THEN CASE WHEN cancelled THEN 'cancelled' ELSE 'dead' END
        WHEN hold IN ('parents', 'route') THEN 'blocked'
        -- now() would stand still in a caller's transaction.
        WHEN hold = 'time' AND run_at > statement_timestamp()
            -- A job that failed under dramatiq-pg is retrying too, though it has no error or start here.
            THEN CASE WHEN attempt > 1 AND (error_type IS NOT NULL OR started_at IS NULL) THEN 'retrying' ELSE 'scheduled' END
        ELSE 'ready'
    END AS state,
    state AS stored_state,
    hold,
    priority,
    attempt,
    crashes,
    cancelled,
    worker,
    CASE WHEN state IN ('queued', 'rejected') AND NOT cancelled THEN error_type END AS error_type,
    -- Not through has_started, which a role that may only read could not call.
    CASE WHEN started_at IS NULL AND batch_size IS NULL THEN
        CASE WHEN starts_with(unique_key, E'\x1etenant ') THEN substr(unique_key, 29) ELSE unique_key END  -- See scoped_key.
    END AS unique_key,
    concurrency_key,
    sent_at,
    coalesce(scheduled_at, run_at) AS scheduled_at,
    run_at,
    greatest(run_at, sent_at, ready_again_at) AS ready_at,
    started_at,
    mtime AS changed_at,
    message,
    result,
    tenant
FROM dramatiq.queue;

-- Every attempt that has ended.
CREATE VIEW dramatiq.history AS
SELECT message_id AS id, kind, queue_name AS queue, attempt, worker, ready_at, started_at, ended_at,
    ending, error_type, error, traceback
FROM dramatiq.attempt
UNION ALL
SELECT message_id, kind, queue_name, attempt, worker, greatest(run_at, sent_at, ready_again_at), started_at, mtime,
    'done', NULL, NULL, NULL
FROM dramatiq.queue
WHERE state = 'done';

-- Count these queues' unfinished and dead jobs by state. Each branch reads one partial index, and no done jobs.
-- Every worker calls this every other second. It is in PL/pgSQL, which keeps its plan, since planning is most of the cost.
CREATE FUNCTION dramatiq.depths(queues text[]) RETURNS TABLE (queue text, state text, jobs bigint, oldest_age float8)
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    SELECT of_queue, state, count(*), date_part('epoch', now() - min(ready_at))
    FROM unnest(queues) AS of_queue, LATERAL (
        SELECT 'ready' AS state, ready_at FROM dramatiq.job
        WHERE queue = of_queue AND stored_state = 'queued' AND hold IS NULL
        UNION ALL
        SELECT state, ready_at FROM dramatiq.job
        WHERE queue = of_queue AND hold IN ('time', 'parents', 'key', 'route')
        UNION ALL
        SELECT state, ready_at FROM dramatiq.job
        WHERE queue = of_queue AND stored_state IN ('consumed', 'rejected') AND state <> 'cancelled'
    ) AS unfinished
    GROUP BY of_queue, state;
END
$$;
