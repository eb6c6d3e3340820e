-- What operators do to jobs. Each function takes a batch of ids, passes over those in a state that it does
-- not apply to, and returns how many it changed. With JIT on, the price put on a sequential scan would have
-- each query of a small table compiled, which takes far longer than running it.

CREATE FUNCTION dramatiq.cancel(ids uuid[]) RETURNS integer
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    changed uuid[];
    to_tell uuid[];
BEGIN
    -- These first: a sender's open transaction may have one locked, and no worker must wait behind that.
    PERFORM FROM dramatiq.queue WHERE message_id = ANY (ids) AND coalesce(unique_key, '') <> '' FOR NO KEY UPDATE;
    PERFORM dramatiq.end_waits(ids);
    -- One that is compensating is left to finish.
    SELECT coalesce(array_agg(message_id), '{}'),
        coalesce(array_agg(message_id) FILTER (WHERE state = 'queued' AND dramatiq.has_steps(message_id)), '{}')
    INTO changed, to_tell FROM (
        SELECT message_id, state FROM dramatiq.queue
        WHERE message_id = ANY (ids) AND state::text IN ('queued', 'consumed') AND NOT cancelling FOR NO KEY UPDATE
    ) AS job;
    PERFORM dramatiq.wake_to_cancel(to_tell);
    -- A running job is only flagged. It keeps its thread and its limits until it has really stopped.
    UPDATE dramatiq.queue
    SET cancelled = true,
        state = CASE state WHEN 'queued' THEN 'rejected' ELSE state END,
        hold = NULL,
        unique_key = NULL,
        mtime = clock_timestamp()
    WHERE message_id = ANY (changed) AND NOT cancelling;
    PERFORM dramatiq.tell_callers(changed);
    PERFORM dramatiq.cancel_called(changed);
    PERFORM pg_notify('dramatiq.control', '');
    RETURN cardinality(changed);
END
$$;

-- A dead or cancelled job gets another attempt; a scheduled or retrying one stops waiting. One that was
-- cancelled before its time goes back to that time, and the jobs that were cancelled along with it come back too.
-- A cancellation that the job has not gone on from is withdrawn.
CREATE FUNCTION dramatiq.retry(ids uuid[]) RETURNS integer
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    chosen uuid[];
    blocked uuid[];
    served text[] := ARRAY(SELECT name FROM dramatiq.declared_queue);
    queues text[];
    moment timestamptz;
BEGIN
    chosen := ARRAY(
        SELECT message_id FROM dramatiq.queue
        WHERE message_id = ANY (ids) AND (
            state::text = 'rejected' OR coalesce(hold = 'time' OR (hold = 'parents' AND started_at IS NOT NULL), false)
            OR (state::text = 'queued' AND cancelling AND NOT dramatiq.was_told(message_id))
        )
        ORDER BY run_at FOR NO KEY UPDATE
    );
    moment := clock_timestamp();
    WITH unmet AS (
        UPDATE dramatiq.dependency SET status = 'check', noted_at = clock_timestamp()
        WHERE child = ANY (chosen) AND status <> 'met' RETURNING child, called
    )
    -- A caller runs, and finds out for itself what it waits for.
    SELECT array_agg(DISTINCT child) INTO blocked FROM unmet WHERE NOT called;
    WITH updated AS (
        UPDATE dramatiq.queue
        SET attempt = attempt + (state = 'rejected' AND NOT cancelled)::integer,
            state = 'queued',
            hold = CASE
                WHEN message_id = ANY (blocked) THEN 'parents'
                -- A stock job that died in a queue which nobody serves.
                WHEN concurrency_key IS NULL AND served <> '{}' AND queue_name <> ALL (served) THEN 'route'
                WHEN cancelled AND started_at IS NULL THEN dramatiq.hold_until(run_at)
            END,
            cancelled = false,
            -- One that died before it could compensate has that still to do.
            cancelling = cancelling AND (error_type IS NOT NULL OR dramatiq.was_told(message_id)),
            crashes = 0,
            forced = true,
            error_type = NULL,
            scheduled_at = coalesce(scheduled_at, run_at),
            -- A microsecond apart, so that they keep their order.
            run_at = greatest(
                moment + place * interval '1 microsecond', CASE WHEN cancelled AND started_at IS NULL THEN run_at END
            ),
            mtime = clock_timestamp(),
            result = NULL
        FROM unnest(chosen) WITH ORDINALITY AS line (id, place)
        WHERE message_id = line.id
        RETURNING queue_name, hold
    )
    SELECT array_agg(DISTINCT queue_name) INTO queues FROM updated WHERE hold IS DISTINCT FROM 'route';
    PERFORM dramatiq.wake(name) FROM unnest(queues) AS name;
    PERFORM dramatiq.route_strays(cardinality(chosen));
    UPDATE dramatiq.called SET cancelled_along = false WHERE child = ANY (chosen) AND cancelled_along;
    PERFORM dramatiq.retry_called(chosen);
    -- Any that are left were still stopping.
    PERFORM dramatiq.note_waiters(array_agg(DISTINCT job)) FROM dramatiq.called WHERE job = ANY (chosen) AND cancelled_along;
    RETURN cardinality(chosen);
END
$$;

-- Delete jobs that are not running. A child whose parent will now never be done is cancelled, and runs
-- without that parent if it is retried. A parent that was never sent can be discarded too, to that end.
CREATE FUNCTION dramatiq.discard(ids uuid[]) RETURNS integer
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    doomed uuid[];
    undone uuid[];
    unsent uuid[];
    orphans uuid[];
BEGIN
    -- Edges before jobs, the order in which a worker locks them to release a child.
    PERFORM FROM dramatiq.dependency WHERE child = ANY (ids) ORDER BY child, parent FOR UPDATE;
    -- Wait for workers, but pass over a job whose unique key an open transaction has just matched: that
    -- wait has no end, and workers would queue up behind these locks.
    PERFORM FROM dramatiq.queue WHERE message_id = ANY (ids) AND claim IS NULL FOR NO KEY UPDATE;
    SELECT array_agg(message_id), array_agg(message_id) FILTER (WHERE state <> 'done') INTO doomed, undone
    FROM (
        SELECT message_id, state FROM dramatiq.queue WHERE message_id = ANY (ids) AND claim IS NULL
        FOR UPDATE SKIP LOCKED
    ) AS job;
    PERFORM dramatiq.end_waits(undone);
    -- Nothing will read the results of the jobs that these have called.
    orphans := ARRAY(SELECT child FROM dramatiq.called WHERE job = ANY (undone) AND ending IS NULL EXCEPT SELECT unnest(doomed));
    IF cardinality(orphans) > 0 THEN
        PERFORM dramatiq.cancel(orphans);
    END IF;
    unsent := ARRAY(
        SELECT DISTINCT id FROM unnest(ids) AS id, dramatiq.fate(id)
        WHERE fate = 'unknown' AND (SELECT true FROM dramatiq.dependency WHERE parent = id AND (status = 'met')::integer = 0 LIMIT 1)
    );
    doomed := doomed || unsent;
    undone := undone || unsent;
    -- An edge that has not been checked yet may still name a send that matched the job's unique key.
    PERFORM dramatiq.abandon_children(undone || ARRAY(SELECT message_id FROM dramatiq.duplicate WHERE job = ANY (undone)));
    PERFORM dramatiq.remove(doomed);
    RETURN coalesce(cardinality(doomed), 0);
END
$$;

CREATE FUNCTION dramatiq.move(ids uuid[], to_queue text) RETURNS integer
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    moved uuid[];
BEGIN
    PERFORM FROM dramatiq.dependency WHERE child = ANY (ids) ORDER BY child, parent FOR UPDATE;
    PERFORM dramatiq.end_waits(ARRAY(
        SELECT message_id FROM dramatiq.queue WHERE message_id = ANY (ids) AND queue_name <> to_queue
    ));
    WITH updated AS (
        UPDATE dramatiq.queue
        SET queue_name = to_queue,
            ready_again_at = CASE state WHEN 'queued' THEN clock_timestamp() ELSE ready_again_at END,
            mtime = CASE state WHEN 'queued' THEN clock_timestamp() ELSE mtime END,
            hold = CASE hold WHEN 'route' THEN dramatiq.hold_until(run_at) ELSE hold END
        WHERE message_id = ANY (ids) AND state::text IN ('queued', 'rejected') AND queue_name <> to_queue
        RETURNING message_id
    )
    SELECT array_agg(message_id) INTO moved FROM updated;
    -- News of their parents may be on its way to the old queue.
    UPDATE dramatiq.dependency SET queue_name = to_queue, status = 'check', noted_at = clock_timestamp()
    WHERE child = ANY (moved) AND status <> 'met';
    PERFORM pg_notify('dramatiq.control', '');
    RETURN coalesce(cardinality(moved), 0);
END
$$;
