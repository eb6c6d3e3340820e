-- Merging sends. Sends of one kind and unique key make one job, for as long as that has not started.
--
-- A sender never waits for another, and keeps no lock on a committed job while its own transaction is open. It
-- inserts a row, and leaves a note. The queue's workers fold the committed rows of a key into the oldest, when they
-- read the note and again when they claim one. So a job starts after every send that it stands for has committed.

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

-- A send, and the locked job that will answer for it.
CREATE TYPE dramatiq.merger AS (job uuid, send uuid, sent_at timestamptz, priority integer, run_at timestamptz);

-- What merging means, whether a sender or a worker does it. The job keeps its own message, and takes the earliest
-- time and the most urgent priority. The sends' ids stand for it from now on.
CREATE FUNCTION dramatiq.merge_sends(mergers dramatiq.merger[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    ids uuid[];
    priorities integer[];
    times timestamptz[];
BEGIN
    WITH merged AS (
        INSERT INTO dramatiq.duplicate (message_id, job, sent_at) SELECT send, job, sent_at FROM unnest(mergers)
        ON CONFLICT (message_id) DO UPDATE SET job = excluded.job, sent_at = excluded.sent_at
    ), wanted AS (
        SELECT most.*, queue_name, most.priority < kept.priority OR most.run_at < kept.run_at AS sooner FROM (
            SELECT job, min(priority) AS priority, min(run_at) AS run_at, array_agg(send) AS sends
            FROM unnest(mergers) GROUP BY job
        ) AS most, LATERAL (SELECT queue_name, priority, run_at FROM dramatiq.queue WHERE message_id = job OFFSET 0) AS kept
    ), noted AS (
        -- Whether the sends have children can be told only once this has committed.
        INSERT INTO dramatiq.changed_parent SELECT queue_name, priority, 'matched', sends FROM wanted
    )
    SELECT array_agg(job), array_agg(priority), array_agg(run_at) INTO ids, priorities, times FROM wanted WHERE sooner;
    IF ids IS NOT NULL THEN
        PERFORM dramatiq.hasten_jobs(ids, priorities, times);
    END IF;
END
$$;

-- Whether this transaction, or a savepoint in it, wrote a row that it can see. The row must be recent.
CREATE FUNCTION dramatiq.is_own(writer xid) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    mine bigint := pg_current_xact_id()::text;
    -- A row has only the lower half of its transaction's number. A savepoint's comes after its transaction's.
    later bigint := (writer::text::bigint - mine) & 4294967295;
BEGIN
    RETURN later < 2147483648 AND pg_xact_status((mine + later)::text::xid8) = 'in progress';
END
$$;

-- Merge a send without inserting it, if that holds nobody up: the job is this transaction's own, or this is `alone`,
-- a brief transaction of ours. Returns the job's message, or NULL if the send needs a row.
CREATE FUNCTION dramatiq.merge_at_once(send dramatiq.new_job, alone boolean) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    due timestamptz := coalesce(send.run_at, clock_timestamp() + make_interval(secs => coalesce(send.delay, 0)));
    found_id uuid;
    found_message text;
BEGIN
    -- A claim skips a locked job. So senders do not share the lock, and take the newest row: one that finds it locked
    -- inserts another, and a stream of them cannot keep the oldest from starting.
    SELECT message_id, message INTO found_id, found_message FROM dramatiq.queue AS job
    WHERE message_id = (
        SELECT id FROM dramatiq.newest_with_key(send.kind, send.unique_key, CASE WHEN alone THEN '-infinity' ELSE now() END)
    ) AND unique_key = send.unique_key AND NOT dramatiq.has_started(job) AND (alone OR dramatiq.is_own(xmin))
    FOR NO KEY UPDATE SKIP LOCKED;
    IF FOUND THEN
        PERFORM dramatiq.merge_sends(ARRAY[
            (found_id, send.id, clock_timestamp(), send.priority, greatest(due, clock_timestamp()))::dramatiq.merger
        ]);
    END IF;
    RETURN found_message;
END
$$;

-- Ask a queue's workers to fold these jobs with any others of their keys.
CREATE FUNCTION dramatiq.note_keyed(of_queue text, ids uuid[], delay interval DEFAULT '0') RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    -- At the last priority, since a job that is claimed before the note is read is folded then.
    INSERT INTO dramatiq.changed_parent VALUES (of_queue, 2147483647, 'keyed', ids, clock_timestamp() + delay);
END
$$;

-- Fold each key's unstarted rows into its oldest, passing over any that is locked. Returns whether a key had several.
CREATE FUNCTION dramatiq.fold_keys(kinds text[], keys text[]) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    mergers dramatiq.merger[];
    folded uuid[];
BEGIN
    SELECT array_agg(kind), array_agg(key) INTO kinds, keys FROM (
        SELECT DISTINCT kind, key FROM unnest(kinds, keys) AS one (kind, key)
        WHERE (SELECT true FROM dramatiq.unstarted_with_key(kind, key) OFFSET 1 LIMIT 1)
    ) AS shared;
    IF keys IS NULL THEN
        RETURN false;
    END IF;

    SELECT array_agg((oldest, id, sent_at, priority, run_at)::dramatiq.merger), array_agg(id) INTO mergers, folded FROM (
        SELECT locked.*, first_value(id) OVER (PARTITION BY one.ordinality ORDER BY sent_at, id) AS oldest
        FROM unnest(kinds, keys) WITH ORDINALITY AS one (kind, key), LATERAL (
            SELECT message_id AS id, sent_at, priority, run_at FROM dramatiq.queue AS job
            WHERE job.kind = one.kind AND unique_key = one.key AND NOT dramatiq.has_started(job)
            ORDER BY sent_at LIMIT 1000 FOR UPDATE SKIP LOCKED
        ) AS locked
    ) AS send
    -- Its edges go with it. A worker that has one locked may be about to wait for its row.
    WHERE id <> oldest AND (SELECT count(*) FROM dramatiq.dependency WHERE child = id)
        = (SELECT count(*) FROM (SELECT FROM dramatiq.dependency WHERE child = id FOR UPDATE SKIP LOCKED) AS edge)
        -- So do the ids that stand for it, which pruning may have locked.
        AND (SELECT count(*) FROM dramatiq.duplicate WHERE job = id)
        = (SELECT count(*) FROM (SELECT FROM dramatiq.duplicate WHERE job = id FOR UPDATE SKIP LOCKED) AS merged);

    IF folded IS NOT NULL THEN
        PERFORM dramatiq.merge_sends(mergers);
        -- What stood for these, or was sent to them, passes on too.
        UPDATE dramatiq.duplicate SET job = (mergers[array_position(folded, job)]).job WHERE job = ANY (folded);
        PERFORM dramatiq.pass_signals(folded);
        -- Not `remove`, which would delete a signal that has committed since. Its own note will pass that on.
        PERFORM dramatiq.delete_jobs(folded);
        DELETE FROM dramatiq.attempt WHERE message_id = ANY (folded);
        DELETE FROM dramatiq.dependency WHERE child = ANY (folded);
    END IF;
    RETURN true;
END
$$;

-- The same for the keys of these jobs.
CREATE FUNCTION dramatiq.fold_jobs(ids uuid[]) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT dramatiq.fold_keys(array_agg(kind), array_agg(unique_key)) FROM dramatiq.queue AS job
        WHERE message_id = ANY (ids) AND coalesce(unique_key, '') <> '' AND NOT dramatiq.has_started(job)
    );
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
    PERFORM dramatiq.fold_jobs(ids);
    RETURN dramatiq.jobs_behind(ids);
END
$$;
