-- Merging sends. The sends of one kind, tenant and unique key make one job, for as long as that has not started.
--
-- No index enforces this, because an insert into a unique index waits for other transactions, and a sender must not. A
-- sender in a caller's transaction merges only into a row of that transaction (and not under SERIALIZABLE, where
-- looking would conflict with other senders). Otherwise it inserts a row, and leaves a note in `changed_parent`. The
-- queue's workers then fold the key's committed rows into the oldest: when they read the note, and again when they
-- claim one. So a job starts only after every send that it stands for has committed.
--
-- Two workers that claim two rows of a key at the same instant each run theirs, which costs a run and loses no send.
-- While an open transaction holds off vacuum, a fold steps over the dead index entries of the key's earlier rows, so a
-- very busy key or batch gets slower to fold.
--
-- The job keeps the first send's message, or takes the last one's if it is debounced. batches.sql joins the messages of
-- all, and idempotency.sql merges a send into a job in any state.

-- The value of the column `unique_key` for a send. Each tenant has its own keys, so that one tenant's send is never
-- dropped in favour of another's job. The tenant is hashed so that the key fits an index entry. The view `job`
-- removes this prefix of 28 characters again.
-- A key with no tenant gets a prefix only if it could otherwise pass for a tenant's key or a batch's.
CREATE FUNCTION dramatiq.scoped_key(key text, tenant text) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN key IS NULL OR (tenant IS NULL AND NOT starts_with(key, E'\x1e')) THEN key
        ELSE E'\x1etenant ' || encode(substr(sha256(convert_to(coalesce(tenant, ''), 'UTF8')), 1, 15), 'base64') || key END
$$;

-- The job that a message's id stands for: its own, or the one that it was merged into.
CREATE FUNCTION dramatiq.stands_for(id uuid) RETURNS uuid
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(
        (SELECT message_id FROM dramatiq.queue WHERE message_id = id),
        (SELECT job FROM dramatiq.duplicate WHERE message_id = id),
        id
    );
END
$$;

-- The same for several ids.
CREATE FUNCTION dramatiq.jobs_behind(ids uuid[]) RETURNS uuid[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT DISTINCT dramatiq.stands_for(id) FROM unnest(ids) AS id);
END
$$;

CREATE FUNCTION dramatiq.unstarted_with_key(of_kind text, key text) RETURNS TABLE (id uuid, sent_at timestamptz)
LANGUAGE sql STABLE AS $$
    SELECT message_id, sent_at FROM dramatiq.queue AS job
    WHERE kind = of_kind AND unique_key = key AND NOT dramatiq.has_started(job)
$$;

CREATE FUNCTION dramatiq.newest_with_key(of_kind text, key text, since timestamptz) RETURNS TABLE (id uuid)
LANGUAGE sql STABLE AS $$
    SELECT id FROM dramatiq.unstarted_with_key(of_kind, key) WHERE sent_at >= since ORDER BY sent_at DESC LIMIT 1
$$;

-- A send, and the locked job that it is being merged into.
CREATE TYPE dramatiq.merger AS (
    job uuid, send uuid, sent_at timestamptz, priority integer, run_at timestamptz,
    -- If the send is debounced, the latest that it may run.
    due_by timestamptz,
    -- What a debounced job takes from its last send. The tenant differs only for a job that version 2 stored, whose key
    -- is not scoped.
    message text, tenant text, concurrency_key text, cost integer
);

-- Record that each send's id now stands for its job. Every sort of merge calls this.
CREATE FUNCTION dramatiq.let_stand_for(sends uuid[], jobs uuid[], times timestamptz[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO dramatiq.duplicate (message_id, job, sent_at) SELECT unnest(sends), unnest(jobs), unnest(times)
    ON CONFLICT (message_id) DO UPDATE SET job = excluded.job, sent_at = excluded.sent_at;
    -- A merged send may have children, even in a transaction that is still open. This note has a worker move them to
    -- the job later.
    INSERT INTO dramatiq.changed_parent SELECT queue_name, priority, 'matched', its_sends
    FROM (SELECT job, array_agg(send) FROM (SELECT unnest(jobs), unnest(sends)) AS one (job, send) GROUP BY job) AS merged (job, its_sends),
        LATERAL (SELECT queue_name, priority FROM dramatiq.queue WHERE message_id = job OFFSET 0) AS kept;
END
$$;

-- Delete the locked rows of sends that have been merged into these jobs.
CREATE FUNCTION dramatiq.drop_merged(sends uuid[], jobs uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    -- The ids that stood for these sends, and the signals that were sent to them, pass to their jobs.
    UPDATE dramatiq.duplicate SET job = jobs[array_position(sends, job)] WHERE job = ANY (sends);
    PERFORM dramatiq.pass_signals(sends);
    -- This does not call `remove`, which would delete a signal that has committed since. That signal's own note will
    -- pass it on.
    PERFORM dramatiq.delete_jobs(sends);
    DELETE FROM dramatiq.attempt WHERE message_id = ANY (sends);
    DELETE FROM dramatiq.dependency WHERE child = ANY (sends);
END
$$;

-- Merge sends into the jobs that have their unique keys, for a sender or a worker. Each job takes the most urgent
-- priority, and runs no later than any of its sends allows.
CREATE FUNCTION dramatiq.merge_sends(mergers dramatiq.merger[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    ids uuid[];
    priorities integer[];
    times timestamptz[];
    debounced uuid[];
BEGIN
    SELECT array_agg(job) FILTER (WHERE sooner), array_agg(priority) FILTER (WHERE sooner),
        array_agg(run_at) FILTER (WHERE sooner), array_agg(job) FILTER (WHERE is_debounced)
    INTO ids, priorities, times, debounced FROM (
        SELECT most.*, most.priority < kept.priority OR most.run_at < kept.run_at AS sooner,
            any_debounced OR kept.due_by IS NOT NULL AS is_debounced
        FROM (
            SELECT job, min(priority) AS priority, min(coalesce(due_by, run_at)) AS run_at,
                bool_or(due_by IS NOT NULL) AS any_debounced
            FROM unnest(mergers) GROUP BY job
        ) AS most, LATERAL (SELECT priority, run_at, due_by FROM dramatiq.queue WHERE message_id = job OFFSET 0) AS kept
    ) AS wanted;
    IF ids IS NOT NULL THEN
        PERFORM dramatiq.hasten_jobs(ids, priorities, times);
    END IF;
    IF debounced IS NOT NULL THEN
        PERFORM dramatiq.take_last_sends(ARRAY(SELECT one FROM unnest(mergers) AS one WHERE one.job = ANY (debounced)));
    END IF;
    PERFORM dramatiq.let_stand_for(array_agg(send), array_agg(job), array_agg(sent_at)) FROM unnest(mergers);
END
$$;

-- Give each debounced job the message and time of its last send, going by when the sends were made and not by when they
-- committed. A job is never put off past the earliest `due_by`, nor past the time set by an undebounced send or by an
-- operator's retry.
CREATE FUNCTION dramatiq.take_last_sends(mergers dramatiq.merger[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    put_off uuid[];  -- The jobs that were ready, and now wait again.
BEGIN
    WITH last AS (
        SELECT DISTINCT ON (job) *, min(coalesce(due_by, run_at)) OVER (PARTITION BY job) AS earliest
        FROM unnest(mergers) ORDER BY job, sent_at DESC, send DESC
    ), changed AS (
        SELECT last.*, kept.* FROM last, LATERAL (
            SELECT last.message IS NOT NULL AND last.sent_at >= coalesce(last_sent_at, sent_at) AS is_later,
                least(last.earliest, due_by, CASE WHEN due_by IS NULL OR forced THEN run_at END) AS deadline,
                run_at AS old_run_at, queue_name, kind, CASE WHEN coalesce(hold = 'key', true) THEN concurrency_key END AS old_key
            FROM dramatiq.queue WHERE message_id = last.job OFFSET 0
        ) AS kept
    ), noted AS (
        -- The job leaves its place in its concurrency key's line, so a worker must look at the jobs parked behind it.
        INSERT INTO dramatiq.changed_key (queue_name, kind, key, due)
        SELECT queue_name, kind, old_key, clock_timestamp() FROM changed WHERE is_later AND old_key IS NOT NULL
    )
    SELECT array_agg((
        job, send, sent_at, priority, least(CASE WHEN is_later THEN run_at ELSE old_run_at END, deadline), deadline,
        CASE WHEN is_later THEN replace(message, send::text, job::text) END, tenant, concurrency_key, cost
    )::dramatiq.merger), array_agg(job) FILTER (WHERE is_later AND old_run_at < least(sent_at, run_at, deadline))
    INTO mergers, put_off FROM changed;
    IF put_off IS NOT NULL THEN
        PERFORM dramatiq.end_waits(put_off);
    END IF;
    PERFORM dramatiq.debounce_jobs(mergers);
END
$$;

-- Whether this transaction, or a savepoint in it, wrote a row that it can see. The row must be recent.
CREATE FUNCTION dramatiq.is_own(writer xid) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    mine bigint := pg_current_xact_id()::text;
    -- A row's xmin is only the lower 32 bits of its transaction's id. A savepoint's id is higher than its
    -- transaction's.
    later bigint := (writer::text::bigint - mine) & 4294967295;
BEGIN
    RETURN later < 2147483648 AND pg_xact_status((mine + later)::text::xid8) = 'in progress';
END
$$;

-- Merge a send without inserting it, if locking the job would hold nobody up. That is so if this transaction wrote the
-- job, or if the send is `alone` in a brief transaction of our own. Returns the job's message, or NULL if the send
-- needs a row.
CREATE FUNCTION dramatiq.merge_at_once(send dramatiq.new_job, alone boolean) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    due timestamptz := coalesce(send.run_at, clock_timestamp() + make_interval(secs => coalesce(send.delay, 0)));
    send_key text := dramatiq.scoped_key(send.unique_key, send.tenant);
    found_id uuid;
    found_message text;
    debounced boolean;
BEGIN
    -- A claim skips a locked job, so a stream of senders must not keep the oldest row locked. Each therefore locks the
    -- newest row, exclusively. A sender that finds it locked inserts another, and later senders move on to that one.
    SELECT message_id, message, due_by IS NOT NULL OR send.at_most IS NOT NULL INTO found_id, found_message, debounced
    FROM dramatiq.queue AS job
    WHERE message_id = (
        SELECT id FROM dramatiq.newest_with_key(send.kind, send_key, CASE WHEN alone THEN '-infinity' ELSE now() END)
    ) AND unique_key = send_key AND NOT dramatiq.has_started(job) AND (alone OR dramatiq.is_own(xmin))
    FOR NO KEY UPDATE SKIP LOCKED;
    IF FOUND THEN
        PERFORM dramatiq.merge_sends(ARRAY[(
            found_id, send.id, clock_timestamp(), send.priority, greatest(due, clock_timestamp()),
            clock_timestamp() + make_interval(secs => send.at_most),
            CASE WHEN debounced THEN send.message END, send.tenant, send.concurrency_key, send.cost
        )::dramatiq.merger]);
    END IF;
    IF debounced THEN
        SELECT message INTO found_message FROM dramatiq.queue WHERE message_id = found_id;
    END IF;
    RETURN found_message;
END
$$;

-- Whether a message was merged into a job that is unfinished, or that finished after the send's first try (see
-- send.sql).
CREATE FUNCTION dramatiq.is_answered_for(id uuid, since_first_try float8) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM dramatiq.queue WHERE message_id = (SELECT job FROM dramatiq.duplicate WHERE message_id = id)
            AND (state IN ('queued', 'consumed') OR since_first_try > 0 AND mtime > clock_timestamp() - make_interval(secs => since_first_try))
    );
END
$$;

-- Ask a queue's workers to fold these jobs with any others of their keys.
CREATE FUNCTION dramatiq.note_keyed(of_queue text, ids uuid[], delay interval DEFAULT '0') RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    -- The note has the least urgent priority, because a claim folds the job anyway if it comes first.
    INSERT INTO dramatiq.changed_parent VALUES (of_queue, 2147483647, 'keyed', ids, clock_timestamp() + delay);
END
$$;

-- Fold each key's unstarted rows into its oldest, skipping any that is locked. The caller lists a key once for each of
-- its rows that the caller has. `occasion` says who calls: a 'claim', an 'operator' or 'upkeep'. Returns whether rows
-- may be left to fold.
CREATE FUNCTION dramatiq.fold_keys(kinds text[], keys text[], occasion text DEFAULT 'claim') RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    -- A backlog is joined over several trips, so that outcomes and other kinds' claims go on meanwhile.
    deadline timestamptz := CASE occasion WHEN 'operator' THEN 'infinity' ELSE clock_timestamp() + interval '50 ms' END;
    batches_left boolean;
    mergers dramatiq.merger[];
BEGIN
    SELECT bool_or(dramatiq.fold_batches(kind, key, occasion, row_count::integer, deadline)) INTO batches_left FROM (
        SELECT kind, key, count(*) AS row_count FROM unnest(kinds, keys) AS one (kind, key)
        WHERE dramatiq.is_batch_key(key) GROUP BY kind, key
    ) AS batch;
    SELECT array_agg(kind), array_agg(key) INTO kinds, keys FROM (
        SELECT DISTINCT kind, key FROM unnest(kinds, keys) AS one (kind, key)
        WHERE NOT dramatiq.is_batch_key(key) AND (SELECT true FROM dramatiq.unstarted_with_key(kind, key) OFFSET 1 LIMIT 1)
    ) AS shared;
    IF keys IS NULL THEN
        RETURN coalesce(batches_left, false);
    END IF;

    SELECT array_agg((
        oldest, id, last_sent_at, priority, run_at, due_by, CASE WHEN debounced AND is_last THEN message::text END,
        tenant, concurrency_key, cost
    )::dramatiq.merger) INTO mergers FROM (
        SELECT locked.*, first_value(id) OVER whole AS oldest, bool_or(due_by IS NOT NULL) OVER whole AS debounced,
            last_sent_at = max(last_sent_at) OVER whole AS is_last
        FROM unnest(kinds, keys) WITH ORDINALITY AS one (kind, key), LATERAL (
            SELECT message_id AS id, sent_at, coalesce(last_sent_at, sent_at) AS last_sent_at, priority, run_at, due_by,
                message, tenant, concurrency_key, cost
            FROM dramatiq.queue AS job
            WHERE job.kind = one.kind AND unique_key = one.key AND NOT dramatiq.has_started(job)
            ORDER BY sent_at LIMIT 1000 FOR UPDATE SKIP LOCKED
        ) AS locked
        WINDOW whole AS (PARTITION BY one.ordinality ORDER BY sent_at, id ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING)
    ) AS send
    -- Deleting a send deletes its rows in `dependency`, so skip it unless all of those can be locked. A worker that has
    -- locked one may be about to wait for the send's row, which would be a deadlock.
    WHERE id <> oldest AND (SELECT count(*) FROM dramatiq.dependency WHERE child = id)
        = (SELECT count(*) FROM (SELECT FROM dramatiq.dependency WHERE child = id FOR UPDATE SKIP LOCKED) AS edge)
        -- The same goes for its rows in `duplicate`, which pruning may have locked.
        AND (SELECT count(*) FROM dramatiq.duplicate WHERE job = id)
        = (SELECT count(*) FROM (SELECT FROM dramatiq.duplicate WHERE job = id FOR UPDATE SKIP LOCKED) AS merged);

    IF mergers IS NOT NULL THEN
        PERFORM dramatiq.merge_sends(mergers);
        PERFORM dramatiq.drop_merged(array_agg(send), array_agg(job)) FROM unnest(mergers);
        -- Giving a job a new message changes its ctid, so this claim will skip it. Close it to further sends, or a
        -- stream of them could keep it from ever starting.
        IF occasion = 'claim' THEN
            PERFORM dramatiq.close_jobs(array_agg(message_id)) FROM dramatiq.queue
            WHERE message_id = ANY (ARRAY(SELECT DISTINCT job FROM unnest(mergers) WHERE message IS NOT NULL))
                AND run_at <= clock_timestamp()
            HAVING count(*) > 0;
        END IF;
    END IF;
    RETURN true;
END
$$;

-- The same for the keys of these jobs.
CREATE FUNCTION dramatiq.fold_jobs(ids uuid[], occasion text DEFAULT 'upkeep') RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT dramatiq.fold_keys(array_agg(kind), array_agg(unique_key), occasion) FROM dramatiq.queue AS job
        WHERE message_id = ANY (ids) AND coalesce(unique_key, '') <> '' AND NOT dramatiq.has_started(job)
    );
END
$$;

-- Fold the jobs that notes name. A lock or a backlog may leave some rows unfolded, so a key that still has several gets
-- a new note. That names the key's newest row, which is the last to be folded.
CREATE FUNCTION dramatiq.fold_noted(of_queue text, ids uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF dramatiq.fold_jobs(ids) THEN
        PERFORM dramatiq.note_keyed(of_queue, array_agg(message_id), '20 ms') FROM (
            SELECT DISTINCT ON (kind, unique_key) message_id, kind, unique_key FROM dramatiq.queue
            WHERE message_id = ANY (ids) ORDER BY kind, unique_key, sent_at DESC
        ) AS newest
        WHERE (SELECT true FROM dramatiq.unstarted_with_key(kind, unique_key) OFFSET 1 LIMIT 1)
        HAVING count(*) > 0;
    END IF;
END
$$;

-- Give the signals of merged sends to their jobs, and delete those that have none. It is one statement, so that it
-- deletes no signal that it has not seen.
CREATE FUNCTION dramatiq.pass_signals(sends uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    WITH removed AS (DELETE FROM dramatiq.signal WHERE job = ANY (sends) RETURNING *)
    INSERT INTO dramatiq.signal (job, id, number, name, payload, sent_at, trace) OVERRIDING SYSTEM VALUE
    SELECT heir, id, number, name, payload, sent_at, trace FROM removed, LATERAL (
        SELECT message_id FROM dramatiq.queue
        WHERE message_id = (SELECT merged.job FROM dramatiq.duplicate AS merged WHERE merged.message_id = removed.job)
    ) AS kept (heir)
    ORDER BY number
    ON CONFLICT DO NOTHING;
END
$$;

-- The jobs that an operator means by these ids. They are folded first, so that the answer does not depend on whether
-- a worker has got to them.
CREATE FUNCTION dramatiq.jobs_for(ids uuid[]) RETURNS uuid[]
LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    ids := dramatiq.jobs_behind(ids);
    PERFORM FROM dramatiq.queue WHERE message_id = ANY (ids) AND unique_key IS NOT NULL FOR NO KEY UPDATE;
    PERFORM dramatiq.fold_jobs(ids, 'operator');
    RETURN dramatiq.jobs_behind(ids);
END
$$;
