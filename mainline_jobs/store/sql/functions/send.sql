-- Sending. An id that is already waiting or running is left alone, so a repeated send makes one job.
-- One that has finished runs again, as in Dramatiq, unless it finished within the last `doubt` seconds:
-- a sender that lost a reply gives the time since its first try.

CREATE FUNCTION dramatiq.forget_finished(ids uuid[], doubt float8) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    forgotten uuid[];
BEGIN
    -- Here and below, a cast to text keeps the planner on the primary key: with stale statistics it would
    -- as soon read a whole partial index.
    WITH deleted AS (
        DELETE FROM dramatiq.queue
        WHERE message_id = ANY (ids) AND state::text IN ('done', 'rejected')
            AND mtime <= clock_timestamp() - make_interval(secs => doubt)
        RETURNING message_id
    )
    SELECT array_agg(message_id) INTO forgotten FROM deleted;
    DELETE FROM dramatiq.dependency WHERE child = ANY (forgotten);
    RETURN forgotten IS NOT NULL;
END
$$;

-- Any jobs. Returns the message of the waiting job for each one that matched a unique key.
CREATE FUNCTION dramatiq.send(jobs json, doubt float8) RETURNS SETOF text
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    job record;
    due timestamptz;
    held dramatiq.hold;
    match record;
    last_key text[];
BEGIN
    <<next_job>>
    FOR job IN
        SELECT * FROM json_to_recordset(jobs) AS job (
            id uuid, queue text, kind text, priority integer, message text,
            delay float8, run_at timestamptz, unique_key text, concurrency_key text, after json
        )
    LOOP
        due := coalesce(job.run_at, clock_timestamp() + make_interval(secs => coalesce(job.delay, 0)));
        held := dramatiq.hold_for(due, job.concurrency_key);
        IF json_array_length(job.after) > 0 THEN
            held := 'parents';
        END IF;
        PERFORM dramatiq.wake(job.queue);

        LOOP
            INSERT INTO dramatiq.queue (
                message_id, queue_name, state, kind, priority, message, run_at, hold, unique_key, concurrency_key
            ) VALUES (
                job.id, job.queue, 'queued', job.kind, job.priority, job.message::json, due, held,
                job.unique_key, job.concurrency_key
            ) ON CONFLICT DO NOTHING;
            EXIT WHEN FOUND;
            CONTINUE WHEN dramatiq.forget_finished(ARRAY[job.id], doubt);
            CONTINUE next_job WHEN EXISTS (SELECT FROM dramatiq.queue WHERE message_id = job.id);

            -- The weakest lock that a claim skips: the job cannot start until the sender's transaction ends,
            -- and other senders do not wait. If it has started meanwhile, the key is free for the next turn.
            SELECT message_id, queue_name, message INTO match FROM dramatiq.queue
            WHERE kind = job.kind AND unique_key = job.unique_key
            FOR KEY SHARE;
            IF FOUND THEN
                INSERT INTO dramatiq.duplicate (message_id, job) VALUES (job.id, match.message_id)
                ON CONFLICT (message_id) DO UPDATE SET job = excluded.job, sent_at = excluded.sent_at;
                PERFORM dramatiq.recheck_children(ARRAY[job.id]), dramatiq.wake(match.queue_name);
                RETURN NEXT match.message::text;
                CONTINUE next_job;
            END IF;
        END LOOP;

        IF held = 'parents' THEN
            INSERT INTO dramatiq.dependency (child, parent, queue_name, maybe_pruned)
            SELECT DISTINCT ON (1, 2) job.id, (parent ->> 0)::uuid, job.queue, (parent ->> 1)::boolean
            FROM json_array_elements(job.after) AS parent;
        ELSIF held = 'key' AND last_key IS DISTINCT FROM ARRAY[job.queue, job.kind, job.concurrency_key] THEN
            last_key := ARRAY[job.queue, job.kind, job.concurrency_key];
            INSERT INTO dramatiq.changed_key VALUES (job.queue, job.kind, job.concurrency_key);
        END IF;
    END LOOP;
END
$$;
