-- The routines that only release 0.2.0 (schema version 2) calls. Its processes keep running during and after an
-- upgrade. steps_version_2.sql has the routines for their steps.

-- Version 2's routines need this index, and the present ones cannot work with it. So it is dropped here, in the
-- transaction that replaces them.
DROP INDEX IF EXISTS dramatiq.queue_unique_key;

CREATE FUNCTION dramatiq.send_plain(
    ids uuid[], queues text, kinds text, priorities integer[], messages text, doubt float8, notify boolean DEFAULT NULL
) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    CALL dramatiq.enqueue_plain(ids, queues, kinds, priorities, messages, doubt, notify);
END
$$;

-- Version 2 passes `notify` only for a send that is outside a caller's transaction.
CREATE FUNCTION dramatiq.send_jobs(jobs json, doubt float8, notify boolean) RETURNS TABLE (id uuid, message text)
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT * FROM dramatiq.enqueue(jobs, doubt, notify, alone => notify IS NOT NULL);
END
$$;

-- This and send_plain_shared serve awaited sends. If a job meets a lock, they store nothing and return a row with no
-- id.
CREATE FUNCTION dramatiq.send_shared(jobs json, doubt float8) RETURNS TABLE (id uuid, message text)
LANGUAGE plpgsql SET lock_timeout = '10ms' AS $$
BEGIN
    RETURN QUERY SELECT * FROM dramatiq.enqueue(jobs, doubt, true, alone => true);
EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
    RETURN NEXT;
END
$$;

CREATE FUNCTION dramatiq.send_plain_shared(
    ids uuid[], queues text, kinds text, priorities integer[], messages text, doubt float8
) RETURNS TABLE (id uuid, message text)
LANGUAGE plpgsql SET lock_timeout = '10ms' AS $$
BEGIN
    CALL dramatiq.enqueue_plain(ids, queues, kinds, priorities, messages, doubt, true);
EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
    RETURN NEXT;
END
$$;

-- Version 2 sends heartbeats, prunes and counts jobs for one queue at a time.
CREATE FUNCTION dramatiq.heartbeat(
    me text, of_queue text, my_sessions integer[], my_budget integer, my_stuck integer, am_stopping boolean
) RETURNS json
LANGUAGE plpgsql SET enable_seqscan = off SET lock_timeout = '1500ms' AS $$
DECLARE
    declared text;
BEGIN
    UPDATE dramatiq.worker
    SET heartbeat_at = clock_timestamp(), sessions = my_sessions, budget = my_budget, stuck = my_stuck,
        stopping = stopping OR am_stopping
    WHERE id = me
    RETURNING declaration INTO declared;
    RETURN json_build_object(
        'now', date_part('epoch', clock_timestamp()),
        'budget', (SELECT budget FROM dramatiq.budget_override WHERE queue_name = of_queue),
        'cancelled', ARRAY(
            SELECT message_id FROM dramatiq.queue
            WHERE state = 'consumed' AND queue_name = of_queue AND cancelled AND worker = me
        ),
        'undeclared', declared IS NOT NULL AND NOT EXISTS (SELECT FROM dramatiq.declaration WHERE digest = declared),
        'catalog_changed', (SELECT max(transaction) FROM dramatiq.catalog_change) IS NOT NULL,
        'next_tick', (SELECT date_part('epoch', min(first_due)) FROM dramatiq.schedule_lanes(me, '-infinity'))
    );
END
$$;

CREATE FUNCTION dramatiq.prune(of_queue text, keep interval, batch integer) RETURNS boolean
LANGUAGE sql AS $$
    -- Version 2's workers never call summarise themselves.
    SELECT dramatiq.summarise();
    SELECT dramatiq.prune_queues(ARRAY[of_queue], keep, batch)
$$;

CREATE FUNCTION dramatiq.depth(of_queue text) RETURNS TABLE (state text, jobs bigint, oldest_age float8)
LANGUAGE sql STABLE AS $$
    SELECT state, jobs, oldest_age FROM dramatiq.depths(ARRAY[of_queue])
$$;

-- Version 2's test sandbox calls this to learn how long the next start must wait for a rate limit.
CREATE FUNCTION dramatiq.rate_allows(
    of_kind text, tenant text, own jsonb, wanted integer, OUT room integer, OUT wait float8
)
LANGUAGE sql AS $$
    SELECT coalesce(min(n)::integer - 1, wanted), max(wait) FILTER (WHERE n = 1)
    FROM dramatiq.rules_of(of_kind, tenant, own), generate_series(1, wanted) AS n
        LEFT JOIN dramatiq.rate_wait(subject, count, period, n) ON true
    WHERE per_tenant = (tenant <> '') AND period > 0 AND (n > count OR wait IS NOT NULL)
$$;
