-- Outcomes. Each counts only if it carries the job's current claim. A worker gives times as seconds ago,
-- so that every stored time is the database's.

-- Jobs that are done with nothing to store or send. `ids` is sorted: width_bucket finds a job's position by
-- binary search, which spares a join whose plan would depend on the table's statistics. Times are in microseconds.
-- Returns the ids whose outcome did not count.
CREATE FUNCTION dramatiq.finish(ids uuid[], claims bigint[], started_ago bigint[], ended_ago bigint[])
RETURNS uuid[]
LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    finished uuid[];
BEGIN
    WITH updated AS (
        UPDATE dramatiq.queue
        SET state = 'done',
            claim = NULL,
            cancelled = false,
            started_at = moment - started_ago[width_bucket(message_id, ids)] * interval '1 microsecond',
            mtime = moment - ended_ago[width_bucket(message_id, ids)] * interval '1 microsecond'
        WHERE message_id = ANY (ids) AND claim = claims[width_bucket(message_id, ids)]
        RETURNING message_id
    )
    SELECT coalesce(array_agg(message_id), '{}') INTO finished FROM updated;
    PERFORM dramatiq.recheck_children(finished);
    IF cardinality(finished) = cardinality(ids) THEN
        RETURN '{}';
    END IF;
    RETURN ARRAY(SELECT unnest(ids) EXCEPT ALL SELECT unnest(finished));
END
$$;

CREATE TYPE dramatiq.outcome AS (
    id uuid,
    claim bigint,
    -- done, retry, dead, snoozed or cancelled; interrupted by a shutdown; returned unstarted; or crashed.
    ending text,
    started_ago float8,
    ended_ago float8,
    delay float8,
    message text,
    error_type text,
    error text,
    traceback text,
    result text,
    result_ttl float8,
    followers json,
    barrier text,
    barrier_followers json
);

-- A follower's unique key may be in a caller's open transaction, which could yet roll back. Waiting for it
-- would stop the whole group, so the follower goes without its key: one job too many, and none lost.
CREATE FUNCTION dramatiq.send_without_waiting(jobs json) RETURNS void
LANGUAGE plpgsql SET lock_timeout = '50ms' AS $$
BEGIN
    PERFORM dramatiq.send(jobs, 0);
EXCEPTION WHEN lock_not_available THEN
    PERFORM dramatiq.send(json_agg(job::jsonb - 'unique_key'), 0) FROM json_array_elements(jobs) AS job;
END
$$;

-- Any outcome, with its record, its result and the jobs that follow from it. Returns whether it counted.
CREATE FUNCTION dramatiq.settle(outcome dramatiq.outcome) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    job record;
    ending text := outcome.ending;
    moment timestamptz := clock_timestamp();
    ended timestamptz := moment - make_interval(secs => coalesce(outcome.ended_ago, 0));
    started timestamptz := moment - make_interval(secs => outcome.started_ago);
    due timestamptz := ended + make_interval(secs => coalesce(outcome.delay, 0));
    unfinished integer;
    followers json[] := ARRAY[outcome.followers];
    jobs json;
BEGIN
    SELECT queue_name, kind, worker, attempt, crashes, cancelled, ahead, started_at,
        greatest(run_at, sent_at) AS ready_at
    INTO job FROM dramatiq.queue WHERE message_id = outcome.id AND claim = outcome.claim FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    started := coalesce(started, job.started_at);

    IF ending = 'crashed' AND NOT job.ahead THEN
        job.crashes := job.crashes + 1;
        IF job.crashes >= 3 THEN
            ending := 'dead';
            outcome.error := 'Its worker crashed 3 times while it ran. It may be what kills the process.';
        END IF;
    ELSIF ending IN ('retry', 'snoozed') THEN
        job.crashes := 0;
    END IF;
    IF job.cancelled AND ending <> 'done' THEN
        ending := 'cancelled';
    END IF;

    IF ending IN ('done', 'dead', 'cancelled') THEN
        UPDATE dramatiq.queue
        SET state = CASE ending WHEN 'done' THEN 'done' ELSE 'rejected' END::dramatiq.state,
            cancelled = ending = 'cancelled',
            claim = NULL,
            crashes = job.crashes,
            error_type = outcome.error_type,
            started_at = started,
            mtime = ended,
            result = outcome.result::json,
            result_ttl = moment + make_interval(secs => outcome.result_ttl)
        WHERE message_id = outcome.id;
    ELSIF ending IN ('retry', 'snoozed') THEN
        UPDATE dramatiq.queue
        SET state = 'queued',
            claim = NULL,
            crashes = job.crashes,
            error_type = outcome.error_type,
            attempt = attempt + (ending = 'retry')::integer,
            scheduled_at = coalesce(scheduled_at, run_at),
            run_at = due,
            hold = dramatiq.hold_for(due, concurrency_key),
            mtime = ended,
            message = coalesce(outcome.message::json, message)
        WHERE message_id = outcome.id;
        PERFORM dramatiq.wake(job.queue_name);
    ELSE
        -- Not the job's own doing, so it keeps its place in the queue and its turn at its key.
        UPDATE dramatiq.queue
        SET state = 'queued',
            claim = NULL,
            crashes = job.crashes,
            error_type = CASE ending WHEN 'returned' THEN error_type ELSE outcome.error_type END,
            never_ahead = never_ahead OR ending = 'crashed',
            started_at = CASE WHEN ending <> 'returned' THEN started END,
            mtime = ended
        WHERE message_id = outcome.id;
        PERFORM dramatiq.wake(job.queue_name);
    END IF;

    IF ending = 'done' THEN
        PERFORM dramatiq.recheck_children(ARRAY[outcome.id]);
        -- A stock producer waits for a result on this channel, and a payload holds less than 8000 bytes.
        IF octet_length(outcome.result) < 8000 THEN
            PERFORM pg_notify('dramatiq.' || outcome.id || '.results', outcome.result);
        END IF;
    ELSIF ending <> 'returned' THEN
        INSERT INTO dramatiq.attempt VALUES (
            outcome.id, outcome.claim, job.attempt, job.queue_name, job.kind, job.worker,
            job.ready_at, started, ended, ending, outcome.error_type, outcome.error, outcome.traceback
        );
        -- A job may snooze or retry without end; its record keeps the latest 50.
        DELETE FROM dramatiq.attempt WHERE message_id = outcome.id AND claim <= (
            SELECT claim FROM dramatiq.attempt WHERE message_id = outcome.id ORDER BY claim DESC OFFSET 50 LIMIT 1
        );
    END IF;

    IF ending = 'done' AND outcome.barrier IS NOT NULL THEN
        UPDATE dramatiq.barrier SET remaining = remaining - 1 WHERE key = outcome.barrier
        RETURNING remaining INTO unfinished;
        IF unfinished = 0 THEN
            DELETE FROM dramatiq.barrier WHERE key = outcome.barrier;
            followers := followers || outcome.barrier_followers;
        END IF;
    END IF;
    FOREACH jobs IN ARRAY followers LOOP
        IF EXISTS (SELECT FROM json_array_elements(jobs) AS one WHERE one ->> 'unique_key' IS NOT NULL) THEN
            PERFORM dramatiq.send_without_waiting(jobs);
        ELSIF jobs IS NOT NULL THEN
            PERFORM dramatiq.send(jobs, 0);
        END IF;
    END LOOP;
    RETURN true;
END
$$;

-- Returns the ids whose outcome did not count.
CREATE FUNCTION dramatiq.settle_all(outcomes json) RETURNS uuid[]
LANGUAGE plpgsql AS $$
DECLARE
    outcome dramatiq.outcome;
    dropped uuid[] := '{}';
BEGIN
    -- In one order for every worker, so that two of them never wait for each other's barriers.
    FOR outcome IN SELECT * FROM json_populate_recordset(NULL::dramatiq.outcome, outcomes) ORDER BY barrier LOOP
        IF NOT dramatiq.settle(outcome) THEN
            dropped := dropped || outcome.id;
        END IF;
    END LOOP;
    RETURN dropped;
END
$$;
