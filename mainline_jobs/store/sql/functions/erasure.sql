-- Erasing a tenant. Each routine does one bounded batch, and skips rows that are locked. store/erasure.py repeats them
-- until nothing is left.

-- The ids of the messages that follow this one in its pipeline. Returns none if the message is not JSON.
CREATE FUNCTION dramatiq.later_steps(message text) RETURNS SETOF uuid
LANGUAGE plpgsql AS $$
DECLARE
    step json;
BEGIN
    -- Reading any field fails if the document holds a NUL or half a surrogate pair anywhere.
    step := regexp_replace(message, '\\u(0000|d[89a-f]..)', '\\u003f', 'gi');
    LOOP
        step := step #> '{options,pipe_target}';
        EXIT WHEN step ->> 'message_id' IS NULL;
        RETURN NEXT step ->> 'message_id';
    END LOOP;
EXCEPTION WHEN data_exception THEN
    RETURN;
END
$$;

-- Return those of these ids that have no job. Discarding them cancels the jobs that wait for them.
CREATE FUNCTION dramatiq.never_sent(ids uuid[]) RETURNS uuid[]
LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(SELECT id FROM unnest(ids) AS id WHERE (SELECT fate = 'unknown' FROM dramatiq.fate(id)));
END
$$;

-- Record that these jobs were erased before they were done, so that a job sent `after` one of them is cancelled.
CREATE FUNCTION dramatiq.remember_erased(ids uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO dramatiq.erased_undone (id_prefix, marks)
    SELECT left(id::text, 10), string_agg(dramatiq.mark_of(id), '') FROM unnest(dramatiq.never_sent(ids)) AS id GROUP BY 1;
END
$$;

-- Return a row if this job was erased before it was done. Its message may have been sent again since.
CREATE FUNCTION dramatiq.erasure_of(id uuid) RETURNS TABLE (erased boolean)
LANGUAGE sql STABLE AS $$
    SELECT true FROM dramatiq.erased_undone
    WHERE id_prefix = left(id::text, 10) AND position(dramatiq.mark_of(id) IN marks) > 0 LIMIT 1
$$;

-- Discard those of these jobs that are the tenant's and are not running. Returns how many.
CREATE FUNCTION dramatiq.erase_jobs(of_tenant text, ids uuid[], entry jsonb) RETURNS integer
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    unsent uuid[];
    merged_sends uuid[];
BEGIN
    -- Lock edges before jobs, as `discard` does. A locked job cannot be folded into another tenant's job.
    PERFORM FROM dramatiq.dependency WHERE child = ANY (ids) ORDER BY child, parent FOR UPDATE;
    ids := ARRAY(
        SELECT message_id FROM dramatiq.queue
        WHERE message_id = ANY (ids) AND coalesce(tenant = of_tenant, false) AND claim IS NULL FOR UPDATE SKIP LOCKED
    );
    unsent := dramatiq.never_sent(ARRAY(
        SELECT dramatiq.later_steps(message::text) FROM dramatiq.queue
        WHERE message_id = ANY (ids) AND state <> 'done' AND strpos(message::text, '"pipe_target"') > 0
    ));
    PERFORM dramatiq.discard(ids || unsent);
    PERFORM dramatiq.erase_endings(of_tenant, ids);
    -- Delete the ids that stand for these jobs, because an idempotency key's id is a digest of the key. As in pruning,
    -- a merged send is remembered as done if its job was done.
    WITH merged AS (
        DELETE FROM dramatiq.duplicate
        WHERE ctid = ANY (ARRAY(SELECT ctid FROM dramatiq.duplicate WHERE job = ANY (ids) FOR UPDATE SKIP LOCKED))
        RETURNING message_id, job
    ), done AS (
        INSERT INTO dramatiq.was_done (id_prefix, marks)
        SELECT left(message_id::text, 10), string_agg(dramatiq.mark_of(message_id), '') FROM merged
        WHERE (SELECT fate = 'done' FROM dramatiq.fate(job)) GROUP BY 1
    )
    SELECT array_agg(message_id) INTO merged_sends FROM merged;
    PERFORM dramatiq.remember_erased(ids || unsent || merged_sends);
    DELETE FROM dramatiq.audit_job WHERE job = ANY (ids);
    PERFORM dramatiq.record_action(entry, counted => cardinality(ids));
    RETURN cardinality(ids);
END
$$;

-- Delete the results and errors of these removed jobs from other tenants' jobs that called them. Those callers then see
-- the calls as discarded. A caller that has already read a result keeps it until it is done, since every replay must
-- see the same value.
CREATE FUNCTION dramatiq.erase_endings(of_tenant text, children uuid[]) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    callers uuid[] := ARRAY(SELECT DISTINCT job FROM dramatiq.called WHERE child = ANY (children) AND tenant = of_tenant);
    busy uuid[];
BEGIN
    -- This lock keeps a caller from storing a step, so it cannot read the call's result meanwhile.
    busy := ARRAY(
        SELECT message_id FROM dramatiq.queue WHERE message_id = ANY (callers)
        EXCEPT SELECT * FROM (SELECT message_id FROM dramatiq.queue WHERE message_id = ANY (callers) FOR UPDATE SKIP LOCKED) AS locked
    );
    UPDATE dramatiq.called AS one
    SET tenant = NULL, result = NULL, error_type = NULL, error = NULL,
        ending = CASE WHEN num_nonnulls(result, error_type, error) = 0 THEN ending ELSE 'discarded' END
    WHERE child = ANY (children) AND tenant = of_tenant AND job <> ALL (busy) AND (
        num_nonnulls(result, error_type, error) = 0
        OR coalesce((SELECT state = 'done' FROM dramatiq.queue WHERE message_id = one.job), true)
        OR (
            SELECT step.ending FROM dramatiq.step
            WHERE (step.job, step.sort, step.name, step.occurrence) = (one.job, 'call', one.name, one.occurrence)
        ) IS NULL
    );
END
$$;

CREATE FUNCTION dramatiq.has_tenant(postponed_jobs json, of_tenant text) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT EXISTS (SELECT FROM json_array_elements(postponed_jobs) AS job WHERE job ->> 'tenant' = of_tenant)
$$;

-- Remove a batch of the tenant's sends that workers have postponed. Returns whether there may be more.
CREATE FUNCTION dramatiq.erase_postponed(of_tenant text, batch integer) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    ids uuid[];
BEGIN
    WITH removed AS (
        DELETE FROM dramatiq.postponed WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM dramatiq.postponed WHERE dramatiq.has_tenant(jobs, of_tenant) LIMIT batch FOR UPDATE SKIP LOCKED
        ))
        RETURNING queue_name, jobs
    ), send AS (
        SELECT queue_name, job, coalesce(job ->> 'tenant' = of_tenant, false) AS erased
        FROM removed, json_array_elements(jobs) AS job
    ), others AS (
        -- Version 2 put the sends of one unique key in one row.
        INSERT INTO dramatiq.postponed (queue_name, jobs) SELECT queue_name, json_build_array(job) FROM send WHERE NOT erased
    )
    SELECT array_agg(id) INTO ids FROM send, LATERAL (
        SELECT (job ->> 'id')::uuid UNION ALL SELECT dramatiq.later_steps(job ->> 'message')
    ) AS step (id)
    WHERE erased;
    IF ids IS NOT NULL THEN
        PERFORM dramatiq.discard(dramatiq.never_sent(ids)), dramatiq.remember_erased(ids);
    END IF;
    RETURN ids IS NOT NULL;
END
$$;

-- Removing a waiting job leaves a note of its concurrency key, and the key may contain the tenant's name. The note
-- stays for as long as no worker runs. Delete a batch of the notes for keys that no job waits for, and return whether
-- there may be more.
CREATE FUNCTION dramatiq.forget_unused_keys(batch integer) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    places tid[] := ARRAY(
        SELECT ctid FROM dramatiq.changed_key
        WHERE (SELECT true FROM dramatiq.key_waiters(kind, key) LIMIT 1) IS NULL LIMIT batch FOR UPDATE SKIP LOCKED
    );
    locked tid[] := ARRAY(SELECT ctid FROM dramatiq.changed_key WHERE ctid = ANY (places) AND dramatiq.try_key_lock(kind, key));
BEGIN
    -- This is a separate statement, so that it sees a job that the lock's last holder parked.
    DELETE FROM dramatiq.changed_key
    WHERE ctid = ANY (locked) AND (SELECT true FROM dramatiq.key_waiters(kind, key) LIMIT 1) IS NULL;
    RETURN FOUND AND cardinality(places) = batch;
END
$$;

-- An exiting worker may leave outcomes in its row for a rescue to store. Delete those whose jobs are gone.
CREATE FUNCTION dramatiq.forget_last_outcomes() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE dramatiq.worker SET last_outcomes = (
        SELECT coalesce(json_agg(outcome), '[]') FROM json_array_elements(last_outcomes) AS outcome
        -- Find the id in the text, since reading a field fails if the error holds a NUL. The outcome's own id comes
        -- first.
        WHERE (SELECT true FROM dramatiq.queue WHERE message_id = substring(outcome::text FROM '"id": ?"([^"]+)"')::uuid)
    )
    WHERE last_outcomes IS NOT NULL;
END
$$;
