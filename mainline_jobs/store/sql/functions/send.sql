-- Sending. Senders call `enqueue` for any jobs. For jobs that have no options, `enqueue_plain` and `send_one` are faster.
--
-- A send whose id is already waiting or running changes nothing, so a repeated send makes one job. A send whose id has
-- finished runs the job again, as in Dramatiq, unless the job finished within the last `since_first_try` seconds. That
-- is 0 on a first try. A sender that lost a reply passes the time since its first try, so that its retry does not run
-- the job twice. The routines that version 2 also has keep that version's name for the parameter, `doubt`.

-- Whether a sender should notify the queue's workers. If `notify` is NULL it always does, if false it never does, and
-- if true it does unless another sender is doing so. Transactions that notify commit one at a time, so skipping saves
-- waiting. No job is missed, because a woken worker soon looks again and finds the other senders' jobs.
CREATE FUNCTION dramatiq.should_wake(queue text, notify boolean) RETURNS boolean
LANGUAGE sql AS $$
    SELECT notify IS NULL OR (notify AND pg_try_advisory_xact_lock(hashtext('dramatiq.wake'), hashtext(queue)))
$$;

-- Delete those of these jobs that have finished, so that their ids can be sent again. Returns whether it deleted any.
CREATE FUNCTION dramatiq.forget_finished(ids uuid[], doubt float8) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    forgotten uuid[];
BEGIN
    SELECT array_agg(message_id) INTO forgotten FROM (
        SELECT message_id FROM dramatiq.queue
        WHERE message_id = ANY (ids) AND state IN ('done', 'rejected')
            -- On a first try we do not compare the time, since the clock may have been set back.
            AND (doubt = 0 OR mtime <= clock_timestamp() - make_interval(secs => doubt))
        FOR UPDATE
    ) AS finished;
    IF forgotten IS NULL THEN
        RETURN false;
    END IF;
    -- Masking needs the steps' values to find the secrets that these errors may quote, so the text goes with the steps.
    UPDATE dramatiq.attempt SET error = '', traceback = ''
    WHERE message_id = ANY (forgotten) AND error_type IS NOT NULL
        AND (SELECT true FROM dramatiq.step WHERE job = message_id LIMIT 1);
    PERFORM dramatiq.forget_steps(forgotten);
    PERFORM dramatiq.delete_jobs(forgotten);
    DELETE FROM dramatiq.dependency WHERE child = ANY (forgotten);
    RETURN true;
END
$$;

-- Send jobs that have no options. They come as lists, which are quicker to write and to read than JSON. Each list is
-- joined by a character that JSON and kinds cannot contain. A queue, kind or priority that all of the jobs share is
-- given once. This is a procedure because a CALL needs no query plan and returns no row.
CREATE PROCEDURE dramatiq.enqueue_plain(
    ids uuid[], queues text, kinds text, priorities integer[], messages text, since_first_try float8,
    notify boolean
)
LANGUAGE plpgsql AS $$
DECLARE
    added integer;
BEGIN
    -- We do not call `has_renames`, because the table is usually empty, and opening its index would then be most of the
    -- cost.
    IF EXISTS (SELECT FROM dramatiq.kind_name) THEN
        kinds := array_to_string(ARRAY(SELECT dramatiq.stored_kind(string_to_table(kinds, E'\x1e'))), E'\x1e');
    END IF;
    LOOP
        INSERT INTO dramatiq.queue (message_id, queue_name, state, kind, priority, message, run_at)
        SELECT id, coalesce(queue, queues), 'queued', coalesce(kind, kinds), coalesce(priority, priorities[1]),
            message::json, clock_timestamp()
        FROM (
            SELECT unnest(ids), unnest(string_to_array(queues, E'\x1e')), unnest(string_to_array(kinds, E'\x1e')),
                unnest(priorities), unnest(string_to_array(messages, E'\x1e'))
        ) AS job (id, queue, kind, priority, message)
        ON CONFLICT (message_id) DO NOTHING;
        GET DIAGNOSTICS added = ROW_COUNT;
        EXIT WHEN added = cardinality(ids) OR NOT dramatiq.forget_finished(ids, since_first_try);
    END LOOP;
    IF strpos(queues, E'\x1e') > 0 THEN
        PERFORM dramatiq.wake(queue) FROM (SELECT DISTINCT string_to_table(queues, E'\x1e')) AS sent (queue)
        WHERE dramatiq.should_wake(queue, notify);
    ELSIF dramatiq.should_wake(queues, notify) THEN
        PERFORM dramatiq.wake(queues);
    END IF;
END
$$;

-- The same for one job, which is the most common send. Without the lists it takes a tenth less of the server's time.
CREATE PROCEDURE dramatiq.send_one(
    id uuid, queue text, kind text, priority integer, message json, doubt float8, notify boolean
)
LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM dramatiq.kind_name) THEN
        kind := dramatiq.stored_kind(kind);
    END IF;
    LOOP
        INSERT INTO dramatiq.queue (message_id, queue_name, state, kind, priority, message, run_at)
        VALUES (id, queue, 'queued', kind, priority, message, clock_timestamp())
        ON CONFLICT (message_id) DO NOTHING;
        EXIT WHEN FOUND;
        EXIT WHEN NOT dramatiq.forget_finished(ARRAY[id], doubt);
    END LOOP;
    IF dramatiq.should_wake(queue, notify) THEN
        PERFORM dramatiq.wake(queue);
    END IF;
END
$$;

-- Insert the jobs, except those at the positions in `left_out` and those whose id exists. Returns the inserted ids.
CREATE FUNCTION dramatiq.insert_jobs(jobs dramatiq.new_job[], left_out bigint[]) RETURNS uuid[]
LANGUAGE plpgsql AS $$
DECLARE
    added uuid[];
BEGIN
    WITH inserted AS (
        INSERT INTO dramatiq.queue (
            message_id, queue_name, state, kind, priority, message, run_at, mtime, hold,
            unique_key, concurrency_key, tenant, cost, due_by, items, batch_size, min_version, sent_at
        )
        SELECT id, queue, 'queued', kind, priority, message::json, due, clock_timestamp(),
            CASE WHEN json_array_length(after) > 0 THEN 'parents' ELSE dramatiq.hold_until(due) END,
            key, concurrency_key, tenant, cost,
            CASE WHEN at_most IS NOT NULL THEN due + make_interval(secs => at_most - delay) END, items, batch_size,
            -- Version 2's workers must not claim these jobs: they ignore costs, and cannot read a batch's joined
            -- message.
            CASE WHEN cost IS NULL AND batch_size IS NULL THEN min_version ELSE 3 END,
            -- Jobs that share a key are ordered by when they were sent, and not by when their transactions began.
            CASE WHEN key IS NULL THEN now() ELSE clock_timestamp() END
        FROM (
            SELECT *, coalesce(run_at, clock_timestamp() + make_interval(secs => coalesce(delay, 0))) AS due,
                CASE WHEN batch_size IS NULL THEN dramatiq.scoped_key(unique_key, tenant)
                    ELSE dramatiq.batch_key(batch_size, queue, priority, tenant, concurrency_key) END AS key
            FROM unnest(jobs) WITH ORDINALITY WHERE ordinality <> ALL (left_out)
        ) AS job
        ON CONFLICT (message_id) DO NOTHING
        RETURNING message_id
    )
    SELECT coalesce(array_agg(message_id), '{}') INTO added FROM inserted;
    RETURN added;
END
$$;

-- Send one job whose id or key may match an existing row. Returns whether it was stored after all, or else the message
-- of the job that it was merged into. `tried` means that `put` has already tried to insert it, so any idempotency key
-- that it has is new.
CREATE FUNCTION dramatiq.send_again(
    job dramatiq.new_job, doubt float8, alone boolean, tried boolean, OUT stored boolean, OUT matched text
)
LANGUAGE plpgsql AS $$
BEGIN
    stored := false;
    IF job.idempotency_key IS NOT NULL AND NOT tried THEN
        matched := dramatiq.merge_repeat(job);
    END IF;
    -- A message must not be merged twice, since that would add its items again or bring back old arguments.
    IF matched IS NOT NULL OR (num_nonnulls(job.at_most, job.batch_size) > 0 AND dramatiq.is_answered_for(job.id, doubt)) THEN
        RETURN;
    END IF;
    LOOP
        IF EXISTS (SELECT FROM dramatiq.queue WHERE message_id = job.id) THEN
            -- If we went on, the existing job would get this idempotency key, and every send of the key would be
            -- dropped.
            IF job.idempotency_key IS NOT NULL THEN
                PERFORM dramatiq.refuse_send(
                    job.kind, 'a job without its idempotency_key has its id. Make a new message, since a copy keeps the id'
                );
            END IF;
            EXIT WHEN NOT dramatiq.forget_finished(ARRAY[job.id], doubt);
        END IF;
        IF job.unique_key IS NOT NULL THEN
            matched := dramatiq.merge_at_once(job, alone);
            EXIT WHEN matched IS NOT NULL;
        END IF;
        stored := cardinality(dramatiq.insert_jobs(ARRAY[job], '{}')) = 1;
        EXIT WHEN stored;
    END LOOP;
END
$$;

-- Send any jobs. For each one that was merged at once, it returns the message of the waiting job that it joined.
-- `alone` means that this is a brief transaction of our own, and not a caller's.
CREATE FUNCTION dramatiq.put(jobs dramatiq.new_job[], doubt float8, notify boolean, alone boolean)
RETURNS TABLE (id uuid, message text)
LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_column
DECLARE
    since timestamptz := CASE WHEN alone THEN '-infinity' ELSE now() END;
    -- Under SERIALIZABLE, reading the keys would make the caller's transaction conflict with senders of other keys. So
    -- we only insert the rows, and a worker merges them later.
    may_read boolean := alone OR current_setting('transaction_isolation') <> 'serializable';
    mergeable bigint[] := '{}';
    any_idempotent boolean := false;
    added uuid[] := '{}';
    inserted integer;
    job dramatiq.new_job;
    again record;
    queue text;
    queues text[] := '{}';
    keyed uuid[] := '{}';
    keyed_queue text;
    batch text;
    last_batch text;
    related boolean := false;
    next integer := 1;
    place bigint := 0;
BEGIN
    IF dramatiq.has_renames() THEN
        jobs := dramatiq.under_stored_kinds(jobs);
    END IF;
    -- `mergeable` has the positions of the jobs that the bulk insert leaves to the loop below. These are the jobs whose
    -- unique key matches a waiting row, or an earlier job in `jobs`.
    IF may_read AND cardinality(jobs) > 1 THEN
        mergeable := ARRAY(
            SELECT ordinality FROM (
                SELECT ordinality, kind, dramatiq.scoped_key(unique_key, tenant) AS unique_key, row_number() OVER (
                    PARTITION BY unique_key COLLATE "C", kind COLLATE "C", tenant COLLATE "C" ORDER BY ordinality
                ) AS rank
                FROM unnest(jobs) WITH ORDINALITY WHERE unique_key IS NOT NULL
            ) AS ranked
            WHERE rank > 1 OR (SELECT true FROM dramatiq.newest_with_key(kind, unique_key, since))
        );
    ELSIF may_read AND jobs[1].unique_key IS NOT NULL THEN
        PERFORM FROM dramatiq.newest_with_key(jobs[1].kind, dramatiq.scoped_key(jobs[1].unique_key, jobs[1].tenant), since);
        mergeable := CASE WHEN FOUND THEN '{1}' ELSE mergeable END;
    END IF;
    -- The loop also gets the jobs that may repeat an idempotency key, or a message that has been merged.
    IF cardinality(jobs) > 1 OR num_nonnulls(jobs[1].idempotency_key, jobs[1].at_most, jobs[1].batch_size) > 0 THEN
        SELECT bool_or(idempotency_key IS NOT NULL), mergeable || array_agg(ordinality) FILTER (
            WHERE may_read AND num_nonnulls(at_most, batch_size) > 0 AND ordinality <> ALL (mergeable)
                AND (SELECT true FROM dramatiq.duplicate WHERE message_id = one.id)
        ) INTO any_idempotent, mergeable FROM unnest(jobs) WITH ORDINALITY AS one;
    END IF;
    IF any_idempotent THEN
        mergeable := mergeable || dramatiq.take_new_keys(jobs);
    END IF;
    IF cardinality(mergeable) < cardinality(jobs) THEN
        added := dramatiq.insert_jobs(jobs, mergeable);
    END IF;
    inserted := cardinality(added);

    FOREACH job IN ARRAY jobs LOOP
        place := place + 1;
        related := related OR job.copy_of IS NOT NULL OR json_array_length(job.after) > 0;
        IF job.queue <> ALL (queues) THEN
            queues := queues || job.queue;
        END IF;
        -- `added` is in the order of `jobs`, so one pass finds which jobs were inserted.
        IF next <= inserted AND added[next] = job.id THEN
            next := next + 1;
            -- This job needs no note to have its key checked. A send of the same key in a caller's transaction leaves
            -- its own note, and any other is merged when it is claimed.
            CONTINUE WHEN alone AND num_nonnulls(job.delay, job.run_at, job.after) = 0;
        ELSE
            again := dramatiq.send_again(job, doubt, alone, tried => place <> ALL (mergeable));
            IF again.matched IS NOT NULL THEN
                RETURN QUERY SELECT job.id, again.matched;
            END IF;
            CONTINUE WHEN NOT again.stored;
            added := added || job.id;
        END IF;
        IF job.unique_key IS NOT NULL OR job.batch_size IS NOT NULL THEN
            -- Of several consecutive sends to one batch, the note needs to name only the last.
            batch := CASE WHEN job.batch_size IS NOT NULL THEN
                ROW(job.kind, job.queue, job.priority, job.tenant, job.concurrency_key)::text
            END;
            keyed[cardinality(keyed) + CASE WHEN batch = last_batch THEN 0 ELSE 1 END] := job.id;
            last_batch := batch;
            keyed_queue := job.queue;
        END IF;
    END LOOP;
    -- Other transactions may have sent the same keys, so leave a note that asks the workers to merge them.
    IF keyed_queue IS NOT NULL THEN
        PERFORM dramatiq.note_keyed(keyed_queue, keyed);
    END IF;

    IF related THEN
        -- Workers check whether each new dependency's parent has already finished, except in two cases. A parent that
        -- this transaction has written cannot finish before we commit. And if a Dramatiq group's member is done, that
        -- was an earlier run of it.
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
            SELECT DISTINCT ON (copy_of) copy_of, dramatiq.stands_for(id) FROM unnest(jobs) WHERE copy_of IS NOT NULL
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

-- The same as `put`, for jobs that are given as JSON.
CREATE FUNCTION dramatiq.enqueue(jobs json, since_first_try float8, notify boolean, alone boolean)
RETURNS TABLE (id uuid, message text)
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
    SELECT * FROM dramatiq.put(
        ARRAY(SELECT json_populate_recordset(NULL::dramatiq.new_job, jobs)), since_first_try, notify, alone
    );
END
$$;

-- Send jobs from a worker. A caller's open transaction may have sent the very same message, and waiting for that would
-- stall all of the queue's threads. In that case we store each job in `postponed`, and the queue's workers send it
-- later.
CREATE FUNCTION dramatiq.send_or_postpone(of_queue text, jobs dramatiq.new_job[]) RETURNS void
LANGUAGE plpgsql SET lock_timeout = '5ms' AS $$
BEGIN
    PERFORM dramatiq.put(jobs, 0, NULL, alone => true);
EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
    INSERT INTO dramatiq.postponed (queue_name, jobs) SELECT of_queue, json_build_array(job) FROM unnest(jobs) AS job;
END
$$;

-- Try a queue's postponed sends again, for about 5 ms at most. One that fails backs off, for up to 5 s.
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
            PERFORM dramatiq.enqueue(kept.jobs, 0, NULL, alone => true);
            DELETE FROM dramatiq.postponed WHERE id = kept.id;
        EXCEPTION WHEN OTHERS THEN
            UPDATE dramatiq.postponed
            SET due = began + least(interval '100 ms' + (began - first_tried) / 4, interval '5 s') WHERE id = kept.id;
        END;
        EXIT WHEN clock_timestamp() > began + interval '5 ms';
    END LOOP;
END
$$;
