-- Deciding which jobs with steps to suspend, wake, cancel or retry from a step. life_cycle.sql changes their rows.

-- Ask these jobs' queues to recheck what the jobs wait for. The request is an insert, so it blocks nobody. Signalling
-- and suspending each request a recheck, so no wake-up is lost whichever commits last.
CREATE FUNCTION dramatiq.note_waiters(ids uuid[], delay interval DEFAULT '0') RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    queues text[];
BEGIN
    WITH noted AS (
        INSERT INTO dramatiq.changed_parent (queue_name, priority, change, parents, noted_at)
        SELECT queue_name, min(priority), 'waiter', array_agg(id), clock_timestamp() + delay
        FROM unnest(ids) AS id, LATERAL (
            SELECT queue_name, priority FROM dramatiq.queue WHERE message_id = id
            -- It may have been merged into another job since a signal found it.
            UNION ALL SELECT queue_name, priority FROM dramatiq.queue
            WHERE message_id = (SELECT job FROM dramatiq.duplicate WHERE message_id = id)
            LIMIT 1
        ) AS job
        GROUP BY queue_name
        RETURNING queue_name
    )
    SELECT array_agg(queue_name) INTO queues FROM noted;
    IF delay = '0' THEN
        PERFORM dramatiq.wake_all(queues);
    END IF;
END
$$;

-- Given jobs that have just been snoozed, suspend those that are waiting in a step.
CREATE FUNCTION dramatiq.suspend(ids uuid[], claims bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    suspended record;
BEGIN
    -- A signal for a step that this run did not reach would wake the job again and again, and never be taken.
    UPDATE dramatiq.step SET claim = 0
    WHERE job = ANY (ids) AND ending IS NULL AND claim NOT IN (0, claims[array_position(ids, job)]);
    SELECT array_agg(id) AS ids, array_agg(due) AS times, array_agg(calls) AS calls, array_agg(id) FILTER (WHERE listens) AS waiters
    INTO suspended FROM unnest(ids, claims) AS ended (id, claim), LATERAL (
        SELECT min(due_at) AS due, bool_or(sort = 'call') AS calls, bool_or(sort = 'call' OR sort LIKE 'wait%') AS listens
        FROM dramatiq.step WHERE job = ended.id AND ending IS NULL AND step.claim = ended.claim
    ) AS open
    WHERE listens IS NOT NULL;
    IF suspended.ids IS NOT NULL THEN
        PERFORM dramatiq.suspend_jobs(suspended.ids, suspended.times, suspended.calls);
    END IF;
    IF suspended.waiters IS NOT NULL THEN
        PERFORM dramatiq.note_waiters(suspended.waiters);
    END IF;
END
$$;

-- Whether any wait of a suspended job is over. A job that waits for signals or events is also woken once by a signal
-- of any other name, since a deploy may have renamed its wait.
CREATE FUNCTION dramatiq.may_go_on(of_job uuid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    it dramatiq.step;
    calls integer;
BEGIN
    SELECT count(*) INTO calls FROM dramatiq.step WHERE job = of_job AND ending IS NULL AND sort = 'call';
    FOR it IN SELECT * FROM dramatiq.step WHERE job = of_job AND ending IS NULL AND claim <> 0 LOOP
        IF (CASE
            WHEN it.sort = 'call' AND calls = 1 THEN
                (SELECT true FROM dramatiq.dependency WHERE child = of_job AND coalesce(status <> 'met', false) LIMIT 1) IS NULL
            WHEN it.sort = 'call' THEN dramatiq.call_is_over(of_job, it.name, it.occurrence)
            WHEN it.sort LIKE 'wait%' THEN EXISTS (SELECT FROM dramatiq.next_signal(it))
                OR EXISTS (SELECT FROM dramatiq.signal WHERE job = of_job AND NOT taken AND NOT seen)
                OR (it.sort = 'wait_for_event' AND EXISTS (SELECT FROM dramatiq.event WHERE name = it.name))
        END) THEN
            RETURN true;
        END IF;
    END LOOP;
    RETURN false;
END
$$;

-- Wake those of these jobs for which a wait is over.
CREATE FUNCTION dramatiq.review_waiters(ids uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    locked uuid[];
    given_up uuid[];
    gone uuid[] := ARRAY(SELECT unnest(ids) EXCEPT SELECT message_id FROM dramatiq.queue WHERE message_id = ANY (ids));
BEGIN
    -- A signal may commit after its job has been merged into another, or removed.
    IF cardinality(gone) > 0 THEN
        -- Resolve the ids first. If a job is merged again while it gets the signals, it is then rechecked below.
        ids := ARRAY(SELECT dramatiq.stands_for(id) FROM unnest(ids) AS id);
        PERFORM dramatiq.pass_signals(gone);
    END IF;
    SELECT coalesce(array_agg(message_id), '{}'), array_agg(message_id) FILTER (WHERE cancelled) INTO locked, given_up
    FROM (
        SELECT message_id, cancelled FROM dramatiq.queue WHERE message_id = ANY (ids) FOR NO KEY UPDATE SKIP LOCKED
    ) AS job;
    PERFORM dramatiq.note_waiters(ARRAY(SELECT unnest(ids) EXCEPT SELECT unnest(locked)), '10 ms');
    -- These jobs were cancelled while they were sending their children.
    IF given_up IS NOT NULL THEN
        PERFORM dramatiq.cancel_called(given_up);
    END IF;
    PERFORM dramatiq.retry_called(locked);
    PERFORM dramatiq.wake_jobs(ARRAY(
        SELECT message_id FROM dramatiq.queue
        -- A job with an error is in a retry's backoff, which a signal or an event must not cut short.
        WHERE message_id = ANY (locked) AND coalesce(hold IN ('time', 'parents'), false) AND error_type IS NULL
            AND dramatiq.may_go_on(message_id)
    ));
END
$$;

-- Given jobs that are dead or cancelled, ask for a recheck of the jobs that wait for them in step.call.
CREATE FUNCTION dramatiq.tell_callers(ids uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    queues text[];
BEGIN
    WITH noted AS (
        INSERT INTO dramatiq.changed_parent (queue_name, priority, change, parents)
        SELECT queue_name, min(priority), 'failed', array_agg(parent) FROM (
            SELECT queue_name, priority, parent, row_number() OVER () / 500 AS batch FROM dramatiq.dependency
            WHERE parent = ANY (ids) AND called AND (status = 'met')::integer = 0
        ) AS edge
        GROUP BY queue_name, batch
        RETURNING queue_name
    )
    SELECT array_agg(queue_name) INTO queues FROM noted;
    PERFORM dramatiq.wake_all(queues);
    -- A caller may have been retried while these were stopping.
    PERFORM dramatiq.note_waiters(array_agg(DISTINCT job)) FROM dramatiq.called WHERE child = ANY (ids) AND cancelled_along;
END
$$;

CREATE FUNCTION dramatiq.has_steps(of_job uuid) RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT (SELECT true FROM dramatiq.step WHERE job = of_job LIMIT 1) IS NOT NULL
$$;

-- Whether a step of the job has Cancelled as its final error, which every later run then raises.
CREATE FUNCTION dramatiq.was_told(of_job uuid) RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT (SELECT true FROM dramatiq.step WHERE job = of_job AND ending = 'cancelled' LIMIT 1) IS NOT NULL
$$;

-- Called when a running job has stored steps' endings. `told` says that it has been given its Cancelled.
CREATE FUNCTION dramatiq.note_endings(of_job uuid, told boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    -- It may have sent children since it was cancelled.
    IF told AND (SELECT cancelled FROM dramatiq.queue WHERE message_id = of_job) THEN
        PERFORM dramatiq.cancel_called(ARRAY[of_job]);
    END IF;
    PERFORM dramatiq.mark_jobs(ARRAY[of_job], told);
END
$$;

-- Cancel these jobs' unfinished children, and theirs in turn. This routine and the next loop instead of recursing,
-- since a chain of calls can be deeper than the server's stack.
CREATE FUNCTION dramatiq.cancel_called(ids uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    children uuid[];
    changed uuid[];
BEGIN
    LOOP
        children := ARRAY(
            SELECT child FROM dramatiq.called WHERE job = ANY (ids) AND ending IS NULL AND NOT cleanup
                AND (SELECT cancelled OR cancelling FROM dramatiq.queue WHERE message_id = job)
                AND (SELECT state IN ('queued', 'consumed') AND NOT (cancelled OR cancelling) FROM dramatiq.queue WHERE message_id = child)
        );
        EXIT WHEN cardinality(children) = 0;
        changed := dramatiq.cancel_only(children);
        UPDATE dramatiq.called SET cancelled_along = true WHERE child = ANY (children) AND job = ANY (ids);
        ids := changed;
    END LOOP;
END
$$;

-- Retry the jobs that were cancelled along with these, and theirs in turn. Returns whether there were any.
CREATE FUNCTION dramatiq.retry_called(ids uuid[]) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    children uuid[];
    retried uuid[] := '{}';
BEGIN
    LOOP
        children := ARRAY(
            SELECT child FROM dramatiq.called WHERE job = ANY (ids) AND cancelled_along
                AND (SELECT NOT (cancelled OR cancelling) FROM dramatiq.queue WHERE message_id = job)
                AND (
                    SELECT CASE state::text WHEN 'rejected' THEN cancelled WHEN 'queued' THEN cancelling AND NOT dramatiq.was_told(child) END
                    FROM dramatiq.queue WHERE message_id = child
                )
        );
        EXIT WHEN cardinality(children) = 0;
        ids := dramatiq.retry_only(children);
        retried := retried || ids;
    END LOOP;
    IF cardinality(retried) > 0 THEN
        PERFORM dramatiq.note_still_stopping(retried);
    END IF;
    RETURN cardinality(retried) > 0;
END
$$;

-- Given jobs that have been retried, ask for a recheck of those with children that were cancelled along with them. A
-- child that was still stopping could not be retried yet.
CREATE FUNCTION dramatiq.note_still_stopping(ids uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM dramatiq.note_waiters(array_agg(DISTINCT job)) FROM dramatiq.called WHERE job = ANY (ids) AND cancelled_along;
END
$$;

-- A step, and those that began after it. Version 2 stored no order, so its steps go by the clock.
CREATE FUNCTION dramatiq.steps_from(of_job uuid, its_name text, nth integer) RETURNS SETOF dramatiq.step
LANGUAGE sql STABLE AS $$
    SELECT later.* FROM dramatiq.step AS later, (
        SELECT coalesce(began, 0) AS began, started_at FROM dramatiq.step
        WHERE job = of_job AND name = its_name AND occurrence = nth AND sort <> 'timer'
        ORDER BY sort = 'backoff', 1, 2 LIMIT 1
    ) AS first
    WHERE later.job = of_job AND (
        (coalesce(later.began, 0), later.started_at) >= (first.began, first.started_at)
        -- A timeout that was set before the step, and had not run out by then.
        OR (later.sort = 'timer' AND coalesce(later.position > first.began, true))
    )
$$;

-- Forget a step and the later ones, and retry the job. Returns 'retried', or why not: 'unknown' for the job,
-- 'no step', 'running', 'done', or 'compensated' if the job would go on as if it had not been cancelled.
CREATE FUNCTION dramatiq.retry_from(of_job uuid, its_name text, nth integer) RETURNS text
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    its_state text;
    forgotten dramatiq.step[];
    children uuid[];
BEGIN
    PERFORM FROM dramatiq.dependency WHERE child = of_job ORDER BY child, parent FOR UPDATE;
    SELECT state INTO its_state FROM dramatiq.queue WHERE message_id = of_job FOR NO KEY UPDATE;
    IF its_state IS NULL OR its_state IN ('consumed', 'done') THEN
        RETURN CASE its_state WHEN 'consumed' THEN 'running' ELSE coalesce(its_state, 'unknown') END;
    END IF;
    -- The strongest lock, which waits for the transaction of a step whose claim has just ended.
    PERFORM FROM dramatiq.queue WHERE message_id = of_job FOR UPDATE;
    forgotten := ARRAY(SELECT one FROM dramatiq.steps_from(of_job, its_name, nth) AS one);
    IF cardinality(forgotten) = 0
        AND NOT EXISTS (SELECT FROM dramatiq.step_failure WHERE (job, name, occurrence) = (of_job, its_name, nth))
    THEN
        RETURN 'no step';
    ELSIF EXISTS (SELECT FROM unnest(forgotten) WHERE ending = 'cancelled') THEN
        RETURN 'compensated';
    END IF;

    -- Stored values are needed to mask the secrets that these errors may quote, so the errors' text goes with them.
    IF EXISTS (SELECT FROM unnest(forgotten) WHERE value IS NOT NULL) THEN
        UPDATE dramatiq.attempt SET error = '', traceback = '' WHERE message_id = of_job AND error_type IS NOT NULL;
        UPDATE dramatiq.step_failure SET error = '', traceback = '' WHERE job = of_job;
    END IF;
    DELETE FROM dramatiq.step USING unnest(forgotten) AS one
    WHERE (step.job, step.sort, step.name, step.occurrence) = (of_job, one.sort, one.name, one.occurrence)
        OR (step.job, step.sort, step.name, step.occurrence, one.sort) = (of_job, 'backoff', one.name, one.occurrence, 'run');
    WITH removed AS (
        DELETE FROM dramatiq.called USING unnest(forgotten) AS one
        WHERE (called.job, called.name, called.occurrence, one.sort) = (of_job, one.name, one.occurrence, 'call')
        RETURNING child
    )
    SELECT array_agg(child) INTO children FROM removed;
    IF children IS NOT NULL THEN
        DELETE FROM dramatiq.dependency WHERE child = of_job AND parent = ANY (children);
        PERFORM dramatiq.cancel(children);
    END IF;
    PERFORM dramatiq.retry(ARRAY[of_job]);
    -- A second retry withdraws a cancellation that the job has yet to get. Otherwise it would only repeat its
    -- clean-up.
    PERFORM dramatiq.retry(ARRAY[of_job]) FROM dramatiq.queue WHERE message_id = of_job AND cancelling AND hold IS NULL;
    RETURN 'retried';
END
$$;
