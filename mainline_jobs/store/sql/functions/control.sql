-- What operators do to jobs: cancel, retry, discard and move. Each of those takes a batch of ids, skips the jobs whose
-- state it does not apply to, and returns how many it changed. If it is given an audit `entry`, it records the changed
-- jobs under that.

-- Cancel these jobs, but not the jobs that they have called. Returns the ones that changed. A waiting job that has
-- steps is made ready instead, so that it gets Cancelled at a step and can compensate.
CREATE FUNCTION dramatiq.cancel_only(ids uuid[]) RETURNS uuid[]
LANGUAGE plpgsql AS $$
DECLARE
    changed uuid[];
    to_compensate uuid[];
BEGIN
    PERFORM dramatiq.end_waits(ids);
    -- A job that is already compensating is left to finish.
    SELECT coalesce(array_agg(message_id), '{}'),
        coalesce(array_agg(message_id) FILTER (WHERE state = 'queued' AND dramatiq.has_steps(message_id)), '{}')
    INTO changed, to_compensate FROM (
        SELECT message_id, state FROM dramatiq.queue
        WHERE message_id = ANY (ids) AND state IN ('queued', 'consumed') AND NOT cancelling FOR NO KEY UPDATE
    ) AS job;
    PERFORM dramatiq.wake_to_cancel(to_compensate);
    PERFORM dramatiq.cancel_jobs(changed);
    PERFORM dramatiq.tell_callers(changed);
    PERFORM pg_notify('dramatiq.control', '');
    RETURN changed;
END
$$;

-- Cancel these jobs, and the jobs that they have called.
CREATE FUNCTION dramatiq.cancel(ids uuid[], entry jsonb DEFAULT NULL) RETURNS integer
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    changed uuid[] := dramatiq.cancel_only(dramatiq.jobs_behind(ids));
BEGIN
    PERFORM dramatiq.cancel_called(changed);
    PERFORM dramatiq.record_action(entry, changed);
    RETURN cardinality(changed);
END
$$;

-- Make the workers of these jobs' queues check their unmet edges again. Returns the jobs that wait for a parent through
-- `after`. A job that waits in a step.call is left out, since it finds out what it waits for when it runs.
CREATE FUNCTION dramatiq.recheck_parents(ids uuid[]) RETURNS uuid[]
LANGUAGE plpgsql AS $$
BEGIN
    WITH unmet AS (
        UPDATE dramatiq.dependency
        SET status = 'check', noted_at = clock_timestamp(),
            queue_name = (SELECT queue_name FROM dramatiq.queue WHERE message_id = child)
        WHERE child = ANY (ids) AND coalesce(status <> 'met', false) RETURNING child, called
    )
    SELECT array_agg(DISTINCT child) INTO ids FROM unmet WHERE NOT called;
    RETURN ids;
END
$$;

-- Retry these jobs, but not the jobs that were cancelled along with them. Returns the ones that changed.
CREATE FUNCTION dramatiq.retry_only(ids uuid[]) RETURNS uuid[]
LANGUAGE plpgsql AS $$
DECLARE
    chosen uuid[] := ARRAY(
        SELECT message_id FROM dramatiq.queue AS job
        WHERE message_id = ANY (ids) AND (
            state = 'rejected' OR coalesce(hold = 'time' OR (hold = 'parents' AND dramatiq.has_started(job)), false)
            OR (state = 'queued' AND cancelling AND NOT dramatiq.was_told(message_id))
        )
        ORDER BY run_at FOR NO KEY UPDATE
    );
BEGIN
    PERFORM dramatiq.end_waits(chosen);  -- An overdue job gets a new run_at too, which ends its present wait.
    PERFORM dramatiq.requeue_jobs(chosen, blocked => dramatiq.recheck_parents(chosen));
    PERFORM dramatiq.route_strays(cardinality(chosen));
    UPDATE dramatiq.called SET cancelled_along = false WHERE child = ANY (chosen) AND cancelled_along;
    RETURN chosen;
END
$$;

-- Free those of these jobs that wait for something that has already happened, and return them. Only a fault or a manual
-- change leaves a job in that state.
CREATE FUNCTION dramatiq.free_stranded(ids uuid[]) RETURNS uuid[]
LANGUAGE plpgsql AS $$
DECLARE
    job dramatiq.queue;
    outcome dramatiq.outcome;
    freed uuid[] := '{}';
BEGIN
    FOR job IN
        SELECT * FROM dramatiq.queue AS one WHERE message_id = ANY (ids) AND CASE
            -- The job has no unmet parent, its queue missed the note of one, or an edge is in the wrong queue.
            WHEN hold = 'parents' THEN NOT dramatiq.has_started(one) AND (
                SELECT coalesce(bool_or(
                    edge.queue_name <> one.queue_name
                    OR status = 'wait' AND (SELECT fate IN ('done', 'matched') FROM dramatiq.fate(parent))
                ), true) FROM dramatiq.dependency AS edge WHERE child = one.message_id AND coalesce(status <> 'met', false)
            )
            -- No job holds the key, and no job of this lane is ready to take it and pass it on.
            WHEN hold = 'key' THEN NOT EXISTS (SELECT FROM dramatiq.key_turns(kind, concurrency_key, parked => false)) AND (
                SELECT parked FROM dramatiq.key_waiters(kind, concurrency_key) AS waiter
                WHERE waiter.queue_name = one.queue_name AND waiter.priority = one.priority
                    AND waiter.tenant = coalesce(one.tenant, '')
                ORDER BY waiter.run_at LIMIT 1
            )
            -- A rescue finds running jobs only through their worker's row.
            ELSE claim IS NOT NULL AND NOT EXISTS (SELECT FROM dramatiq.worker WHERE id = one.worker)
        END
        ORDER BY run_at
    LOOP
        IF job.hold = 'parents' THEN
            PERFORM dramatiq.recheck_parents(ARRAY[job.message_id]), dramatiq.unblock_jobs(ARRAY[job.message_id]);
        ELSIF job.hold = 'key' THEN
            INSERT INTO dramatiq.changed_key VALUES (job.queue_name, job.kind, job.concurrency_key, clock_timestamp());
        ELSE
            outcome.id := job.message_id;
            outcome.claim := job.claim;
            outcome.ending := 'interrupted';
            PERFORM dramatiq.end_claims(job.queue_name, ARRAY[outcome]);
        END IF;
        PERFORM dramatiq.wake(job.queue_name);
        freed := freed || job.message_id;
    END LOOP;
    RETURN freed;
END
$$;

-- Give dead and cancelled jobs another attempt, and end the wait of scheduled, retrying, suspended and stranded ones. A
-- job that was cancelled before its time is scheduled for that time again, and the jobs that were cancelled along with
-- it are retried too. If a job has not yet acted on its cancellation, that is withdrawn.
CREATE FUNCTION dramatiq.retry(ids uuid[], entry jsonb DEFAULT NULL) RETURNS integer
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    jobs uuid[] := dramatiq.jobs_behind(ids);
    chosen uuid[] := dramatiq.retry_only(jobs);
    freed uuid[] := dramatiq.free_stranded(ARRAY(SELECT unnest(jobs) EXCEPT SELECT unnest(chosen)));
BEGIN
    PERFORM dramatiq.retry_called(chosen);
    PERFORM dramatiq.note_still_stopping(chosen);
    PERFORM dramatiq.record_action(entry, chosen || freed);
    RETURN cardinality(chosen) + cardinality(freed);
END
$$;

-- Delete jobs that are not running. A child whose parent will now never be done is cancelled, and runs without that
-- parent if it is retried. Discarding the id of a parent that was never sent has the same effect on its children.
CREATE FUNCTION dramatiq.discard(ids uuid[], entry jsonb DEFAULT NULL) RETURNS integer
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    doomed uuid[];
    undone uuid[];
    unsent uuid[];
    orphans uuid[];
BEGIN
    ids := dramatiq.jobs_behind(ids);
    -- Lock edges before jobs, as a worker does when it unblocks a child, so that the two cannot deadlock.
    PERFORM FROM dramatiq.dependency WHERE child = ANY (ids) ORDER BY child, parent FOR UPDATE;
    -- Wait for workers' locks, but skip a job that a step's open transaction has locked. That wait could last for ever,
    -- and workers would queue up behind the locks taken here.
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
        WHERE fate = 'unknown' AND (
            SELECT true FROM dramatiq.dependency
            WHERE parent = ANY (id || ARRAY(SELECT message_id FROM dramatiq.duplicate WHERE job = id))
                AND (status = 'met')::integer = 0
            LIMIT 1
        )
    );
    doomed := doomed || unsent;
    undone := undone || unsent;
    -- An edge that has not been checked yet may still name a send that was merged into the job.
    PERFORM dramatiq.abandon_children(undone || ARRAY(SELECT message_id FROM dramatiq.duplicate WHERE job = ANY (undone)));
    entry := dramatiq.with_tenant(entry);
    PERFORM dramatiq.remove(doomed);
    PERFORM dramatiq.record_action(entry, doomed);
    RETURN coalesce(cardinality(doomed), 0);
END
$$;

-- Move waiting, dead and cancelled jobs to another queue.
CREATE FUNCTION dramatiq.move(ids uuid[], to_queue text, entry jsonb DEFAULT NULL) RETURNS integer
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    moved uuid[];
BEGIN
    ids := dramatiq.jobs_behind(ids);
    PERFORM FROM dramatiq.dependency WHERE child = ANY (ids) ORDER BY child, parent FOR UPDATE;
    PERFORM dramatiq.end_waits(ARRAY(
        SELECT message_id FROM dramatiq.queue WHERE message_id = ANY (ids) AND queue_name <> to_queue
    ));
    moved := dramatiq.move_jobs(ids, to_queue);
    -- Move the met edges too, since a step.call may reopen one. The lock that orders the work on a job's edges and
    -- notes is for one queue, so two queues' workers could each leave the wake-up to the other.
    UPDATE dramatiq.dependency SET queue_name = to_queue WHERE child = ANY (moved) AND status = 'met';
    -- A note about their parents may have been left for the old queue.
    PERFORM dramatiq.recheck_parents(moved);
    -- The moved jobs may fill a batch in the new queue.
    PERFORM dramatiq.note_keyed(to_queue, array_agg(message_id)) FROM dramatiq.queue
    WHERE message_id = ANY (moved) AND dramatiq.is_batch_key(unique_key) HAVING count(*) > 0;
    PERFORM pg_notify('dramatiq.control', '');
    PERFORM dramatiq.record_action(entry, moved);
    RETURN cardinality(moved);
END
$$;
