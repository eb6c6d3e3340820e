-- Sending. An id that is already waiting or running is left alone, so a repeated send makes one job.
-- One that has finished runs again, as in Dramatiq, unless it finished within the last `doubt` seconds:
-- a sender that lost a reply gives the time since its first try.

-- `notify` is NULL to notify in any case, true to do so unless another sender is doing it, and false not to.
-- Transactions that notify commit one at a time. A woken worker looks again soon, and finds the others' jobs.
CREATE FUNCTION dramatiq.should_wake(queue text, notify boolean) RETURNS boolean
LANGUAGE sql AS $$
    SELECT notify IS NULL OR (notify AND pg_try_advisory_xact_lock(hashtext('dramatiq.wake'), hashtext(queue)))
$$;

CREATE FUNCTION dramatiq.forget_finished(ids uuid[], doubt float8) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    forgotten uuid[];
BEGIN
    -- Here and below, a cast to text keeps the planner on the primary key: with stale statistics it would
    -- as soon read a whole partial index.
    SELECT array_agg(message_id) INTO forgotten FROM (
        SELECT message_id FROM dramatiq.queue
        WHERE message_id = ANY (ids) AND state::text IN ('done', 'rejected')
            AND mtime <= clock_timestamp() - make_interval(secs => doubt)
        FOR UPDATE
    ) AS finished;
    IF forgotten IS NULL THEN
        RETURN false;
    END IF;
    -- Only the steps tell which secrets these errors may quote.
    UPDATE dramatiq.attempt SET error = '', traceback = ''
    WHERE message_id = ANY (forgotten) AND error_type IS NOT NULL
        AND (SELECT true FROM dramatiq.step WHERE job = message_id LIMIT 1);
    PERFORM dramatiq.forget_steps(forgotten);
    DELETE FROM dramatiq.queue WHERE message_id = ANY (forgotten);
    DELETE FROM dramatiq.dependency WHERE child = ANY (forgotten);
    RETURN true;
END
$$;

CREATE FUNCTION dramatiq.insert_jobs(jobs dramatiq.new_job[]) RETURNS uuid[]
LANGUAGE plpgsql AS $$
DECLARE
    added uuid[];
BEGIN
    WITH inserted AS (
        INSERT INTO dramatiq.queue (
            message_id, queue_name, state, kind, priority, message, run_at, mtime, hold,
            unique_key, concurrency_key, tenant
        )
        SELECT id, queue, 'queued', kind, priority, message::json, due, clock_timestamp(),
            CASE WHEN json_array_length(after) > 0 THEN 'parents' ELSE dramatiq.hold_until(due) END,
            unique_key, concurrency_key, tenant
        FROM (
            SELECT *, coalesce(run_at, clock_timestamp() + make_interval(secs => coalesce(delay, 0))) AS due
            FROM unnest(jobs)
        ) AS job
        ON CONFLICT DO NOTHING
        RETURNING message_id
    )
    SELECT coalesce(array_agg(message_id), '{}') INTO added FROM inserted;
    RETURN added;
END
$$;

-- A job that met another row, by its id or its unique key. Returns whether it was stored after all, or else the
-- message of the waiting job that stands for it.
CREATE FUNCTION dramatiq.send_again(job dramatiq.new_job, doubt float8, OUT stored boolean, OUT matched text)
LANGUAGE plpgsql AS $$
DECLARE
    due timestamptz := coalesce(job.run_at, clock_timestamp() + make_interval(secs => coalesce(job.delay, 0)));
    match record;
BEGIN
    stored := false;
    LOOP
        IF EXISTS (SELECT FROM dramatiq.queue WHERE message_id = job.id) THEN
            EXIT WHEN NOT dramatiq.forget_finished(ARRAY[job.id], doubt);
        END IF;
        -- The weakest lock that a claim skips: the job cannot start until the sender's transaction ends,
        -- and other senders do not wait. If it has started meanwhile, the key is free for the next turn.
        SELECT message_id, queue_name, message, priority, greatest(run_at, clock_timestamp()) AS run_at, hold
        INTO match FROM dramatiq.queue WHERE kind = job.kind AND unique_key = job.unique_key FOR KEY SHARE;
        IF FOUND THEN
            due := greatest(due, clock_timestamp());
            IF job.priority < match.priority OR due < match.run_at THEN
                UPDATE dramatiq.queue
                SET priority = least(priority, job.priority), run_at = least(run_at, due), mtime = clock_timestamp(),
                    hold = CASE hold WHEN 'time' THEN dramatiq.hold_until(least(run_at, due)) ELSE hold END
                WHERE message_id = match.message_id;
            END IF;
            INSERT INTO dramatiq.duplicate (message_id, job) VALUES (job.id, match.message_id)
            ON CONFLICT (message_id) DO UPDATE SET job = excluded.job, sent_at = excluded.sent_at;
            -- Whether it has children can be told only once this has committed.
            INSERT INTO dramatiq.changed_parent VALUES (match.queue_name, job.priority, 'matched', ARRAY[job.id]);
            IF match.queue_name <> job.queue THEN
                PERFORM dramatiq.wake(match.queue_name);
            END IF;
            matched := match.message::text;
            EXIT;
        END IF;
        stored := cardinality(dramatiq.insert_jobs(ARRAY[job])) = 1;
        EXIT WHEN stored;
    END LOOP;
END
$$;

-- Any jobs. Returns the waiting job's message for each one that matched a unique key.
CREATE FUNCTION dramatiq.put(jobs dramatiq.new_job[], doubt float8, notify boolean)
RETURNS TABLE (id uuid, message text)
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_column
DECLARE
    added uuid[] := dramatiq.insert_jobs(jobs);
    inserted integer := cardinality(added);
    job dramatiq.new_job;
    again record;
    queue text;
    queues text[] := '{}';
    related boolean := false;
    next integer := 1;
BEGIN
    FOREACH job IN ARRAY jobs LOOP
        -- The rows were inserted in order.
        IF next <= inserted AND added[next] = job.id THEN
            next := next + 1;
        ELSE
            again := dramatiq.send_again(job, doubt);
            IF again.stored THEN
                added := added || job.id;
            ELSIF again.matched IS NOT NULL THEN
                RETURN QUERY SELECT job.id, again.matched;
            END IF;
        END IF;
        related := related OR job.copy_of IS NOT NULL OR json_array_length(job.after) > 0;
        IF job.queue <> ALL (queues) THEN
            queues := queues || job.queue;
        END IF;
    END LOOP;

    IF related THEN
        -- A parent that this transaction has written cannot finish unseen, so its edge needs no check. Nor
        -- does a group's member that is done: that was an earlier run.
        INSERT INTO dramatiq.dependency (child, parent, queue_name, priority, noted_at, status)
        SELECT new.id, parent.id, new.queue, new.priority, clock_timestamp(), coalesce((
            SELECT 'wait' FROM dramatiq.queue WHERE message_id = parent.id AND CASE state
                WHEN 'queued' THEN xmin = pg_current_xact_id()::xid
                WHEN 'done' THEN new.copy_of IS NOT NULL
            END
        ), 'check')
        FROM unnest(jobs) AS new, json_array_elements_text(new.after) AS given, CAST(given AS uuid) AS parent (id)
        WHERE new.id IN (SELECT unnest(added))
        ON CONFLICT DO NOTHING;

        WITH copied AS (
            INSERT INTO dramatiq.duplicate (message_id, job)
            SELECT DISTINCT ON (copy_of) copy_of, id FROM unnest(jobs) WHERE copy_of IS NOT NULL
            ON CONFLICT (message_id) DO UPDATE SET job = excluded.job, sent_at = excluded.sent_at
            RETURNING message_id
        )
        INSERT INTO dramatiq.changed_parent SELECT queues[1], 0, 'matched', ARRAY[message_id] FROM copied;
    END IF;

    FOREACH queue IN ARRAY queues LOOP
        IF dramatiq.should_wake(queue, notify) THEN
            PERFORM dramatiq.wake(queue);
        END IF;
    END LOOP;
END
$$;

CREATE FUNCTION dramatiq.send_jobs(jobs json, doubt float8, notify boolean) RETURNS TABLE (id uuid, message text)
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
    SELECT * FROM dramatiq.put(ARRAY(SELECT json_populate_recordset(NULL::dramatiq.new_job, jobs)), doubt, notify);
END
$$;

-- How a worker sends. A job's id or unique key may be in a caller's open transaction, and waiting for that
-- would stop the whole group. Then the jobs are kept, apart by key, and the queue's workers send them later.
CREATE FUNCTION dramatiq.send_or_postpone(of_queue text, jobs dramatiq.new_job[]) RETURNS void
LANGUAGE plpgsql SET lock_timeout = '5ms' AS $$
BEGIN
    PERFORM dramatiq.put(jobs, 0, NULL);
EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
    INSERT INTO dramatiq.postponed (queue_name, jobs)
    SELECT of_queue, json_agg(job) FROM unnest(jobs) AS job GROUP BY kind, coalesce(unique_key, id::text);
END
$$;

CREATE FUNCTION dramatiq.send_postponed(of_queue text) RETURNS void
LANGUAGE plpgsql SET lock_timeout = '1ms' AS $$
DECLARE
    began timestamptz := clock_timestamp();
    kept record;
BEGIN
    FOR kept IN
        SELECT id, jobs FROM dramatiq.postponed WHERE queue_name = of_queue AND due <= began
        ORDER BY due LIMIT 50 FOR UPDATE SKIP LOCKED
    LOOP
        BEGIN
            PERFORM dramatiq.send_jobs(kept.jobs, 0, NULL);
            DELETE FROM dramatiq.postponed WHERE id = kept.id;
        EXCEPTION WHEN OTHERS THEN
            UPDATE dramatiq.postponed
            SET due = began + least(interval '100 ms' + (began - first_tried) / 4, interval '5 s') WHERE id = kept.id;
        END;
        EXIT WHEN clock_timestamp() > began + interval '5 ms';
    END LOOP;
END
$$;
