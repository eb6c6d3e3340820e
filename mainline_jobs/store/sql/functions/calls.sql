-- The routines behind step.call. A calling job waits for the jobs that it sent through rows of `dependency`, as `after`
-- does. Such a row is marked as `called`, and is met however the called job ends.
--
-- The two tables use "child" in opposite senses. In `called`, and in the comments here, the children are the called
-- jobs. In `dependency`, the child is whichever job waits, so it is the caller, and the called jobs are its parents.

-- Return how a job ended. `ending` is NULL if the job has not ended.
CREATE FUNCTION dramatiq.ending_of(id uuid) RETURNS TABLE (ending text, result json, error_type text, error text)
LANGUAGE sql STABLE AS $$
    SELECT CASE
        WHEN state IS NULL THEN 'discarded'
        WHEN state = 'done' THEN 'done'
        WHEN state = 'rejected' THEN CASE WHEN cancelled THEN 'cancelled' ELSE 'dead' END
    END, result, last.error_type, last.error
    FROM (SELECT) AS one LEFT JOIN dramatiq.queue ON message_id = id LEFT JOIN LATERAL (
        SELECT error_type, error FROM dramatiq.attempt WHERE message_id = id AND state = 'rejected'
        ORDER BY claim DESC LIMIT 1
    ) AS last ON true
$$;

-- Store a call step and send its children, unless the step is already stored.
CREATE FUNCTION dramatiq.begin_call(
    of_job uuid, by_claim bigint, its_name text, nth integer, children json,
    beginning bigint DEFAULT NULL, digests text DEFAULT NULL, cleaning_up boolean DEFAULT false
) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    jobs dramatiq.new_job[] := ARRAY(SELECT json_populate_recordset(NULL::dramatiq.new_job, children));
    ids uuid[] := ARRAY(SELECT id FROM unnest(jobs));
    renamed boolean := dramatiq.has_renames();
    sent uuid;
BEGIN
    PERFORM dramatiq.fence(of_job, by_claim);
    INSERT INTO dramatiq.step (job, sort, name, occurrence, claim, started_at, began, inputs)
    VALUES (of_job, 'call', its_name, nth, by_claim, clock_timestamp(), beginning, digests) ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    SELECT message_id INTO sent FROM dramatiq.queue
    WHERE message_id = ANY (ids) AND state IN ('queued', 'consumed') LIMIT 1;
    IF FOUND THEN
        RAISE 'job % has been sent already. Give step.call messages from actor.message(...), not from send', sent;
    END IF;
    PERFORM dramatiq.put(jobs, 0, NULL, alone => false);
    INSERT INTO dramatiq.called (job, name, occurrence, position, child, kind, cleanup)
    SELECT of_job, its_name, nth, ordinality, id, CASE WHEN renamed THEN dramatiq.stored_kind(kind) ELSE kind END, cleaning_up
    FROM unnest(jobs) WITH ORDINALITY;
    -- The children cannot end before this commits, so no worker needs to check whether they already have.
    INSERT INTO dramatiq.dependency (child, parent, queue_name, priority, status, called)
    SELECT of_job, id, queue_name, priority, 'wait', true FROM dramatiq.queue, unnest(ids) AS id
    WHERE message_id = of_job
    ON CONFLICT (child, parent) DO UPDATE SET status = 'wait', called = true;
    PERFORM dramatiq.note_waiters(ARRAY[of_job]);
END
$$;

-- Copy the endings of a call's children to `called`, and return whether every child has ended. With `afresh`, a call
-- that failed reads its failed children again, since an operator may have retried them. It does not if the caller has
-- already gone on to a later step.
CREATE FUNCTION dramatiq.end_call(of_job uuid, by_claim bigint, its_name text, nth integer, afresh boolean) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    it dramatiq.step;
    unfinished uuid[];
    failed boolean;
BEGIN
    PERFORM dramatiq.fence(of_job, by_claim);
    SELECT * INTO it FROM dramatiq.step WHERE (job, sort, name, occurrence) = (of_job, 'call', its_name, nth);
    -- Version 2 stored no positions, so a later step is the sign that the job has gone on.
    IF it.ending = 'failed' AND afresh AND it.position IS NULL AND (
        it.began IS NOT NULL OR NOT EXISTS (SELECT FROM dramatiq.step WHERE job = of_job AND started_at > it.ended_at)
    ) THEN
        UPDATE dramatiq.called SET ending = NULL
        WHERE (job, name, occurrence) = (of_job, its_name, nth) AND ending <> 'done'
            AND (SELECT true FROM dramatiq.queue WHERE message_id = child);
    ELSIF it.ending IS NOT NULL THEN
        RETURN true;
    END IF;
    -- A concurrent cancel cannot see the children that this retries, so leave a note for the workers to check the job.
    IF dramatiq.retry_called(ARRAY[of_job]) THEN
        PERFORM dramatiq.note_waiters(ARRAY[of_job]);
    END IF;

    -- A child that was cancelled along with its caller does not count as ended, since retrying the caller retries it.
    WITH copied AS (
        UPDATE dramatiq.called SET (ending, result, error_type, error) = (
            SELECT * FROM dramatiq.ending_of(child) AS its WHERE NOT (cancelled_along AND its.ending = 'cancelled')
        )
        WHERE (job, name, occurrence) = (of_job, its_name, nth) AND ending IS NULL
        RETURNING child, ending
    )
    SELECT array_agg(child) INTO unfinished FROM copied WHERE ending IS NULL;
    IF unfinished IS NOT NULL THEN
        -- Version 2 could leave a dependency marked as met, and in the job's old queue, when it moved the job.
        UPDATE dramatiq.dependency
        SET status = 'check', noted_at = clock_timestamp(),
            queue_name = (SELECT queue_name FROM dramatiq.queue WHERE message_id = of_job)
        WHERE child = of_job AND parent = ANY (unfinished) AND status = 'met';
    END IF;
    failed := EXISTS (
        SELECT FROM dramatiq.called WHERE (job, name, occurrence) = (of_job, its_name, nth) AND ending <> 'done'
    );
    UPDATE dramatiq.step
    SET claim = by_claim,
        ending = CASE WHEN unfinished IS NOT NULL THEN NULL WHEN failed THEN 'failed' ELSE 'done' END,
        ended_at = CASE WHEN unfinished IS NULL THEN clock_timestamp() END
    WHERE (job, sort, name, occurrence) = (of_job, 'call', its_name, nth);
    RETURN unfinished IS NULL;
END
$$;

-- Whether a call has no child left to wait for. It checks the last child first, as the likeliest to be unfinished.
CREATE FUNCTION dramatiq.call_is_over(of_job uuid, its_name text, nth integer) RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT (
        SELECT true FROM dramatiq.called AS one WHERE (job, name, occurrence) = (of_job, its_name, nth)
            AND (SELECT status <> 'met' FROM dramatiq.dependency WHERE (child, parent) = (of_job, one.child))
        ORDER BY position DESC LIMIT 1
    ) IS NULL
$$;
