-- Renaming a kind's rows to its stored name, which is the one of its names that the database goes by (see
-- kind_names.sql). Workers do this in batches, and never wait for a job's lock.
--
-- When the stored name changes, none of the kind's jobs starts until two things have been renamed: its jobs that have a
-- unique or concurrency key, and the recent starts that its rate limits count. The other ready jobs come next, and last
-- the stored schedules and the scheduled, blocked and dead jobs. A job that this misses, such as one in an open
-- transaction, is renamed once it is ready. Done jobs keep their old name.

-- Rename each kind's pause and declared schedule, and delete its old route. This runs in the transaction that changes
-- the stored name.
CREATE FUNCTION dramatiq.rename_settings() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    old text;
    new text;
BEGIN
    FOR old, new IN
        SELECT name, kind FROM dramatiq.kind_name WHERE name <> kind AND name COLLATE "default" IN (
            SELECT name FROM dramatiq.paused WHERE scope = 'kind'
            UNION ALL SELECT kind FROM dramatiq.route
            UNION ALL SELECT kind FROM dramatiq.schedule
            UNION ALL SELECT kind FROM dramatiq.lapsed_schedule
        )
    LOOP
        PERFORM dramatiq.set_pause('kind', new, until) FROM dramatiq.paused WHERE scope = 'kind' AND name = old;
        DELETE FROM dramatiq.paused WHERE scope = 'kind' AND name = old;
        UPDATE dramatiq.schedule SET kind = new WHERE kind = old AND NOT EXISTS (SELECT FROM dramatiq.schedule WHERE kind = new);
        DELETE FROM dramatiq.schedule WHERE kind = old;
        UPDATE dramatiq.lapsed_schedule SET kind = new
        WHERE kind = old AND NOT EXISTS (SELECT FROM dramatiq.lapsed_schedule WHERE kind = new);
        DELETE FROM dramatiq.lapsed_schedule WHERE kind = old;
        DELETE FROM dramatiq.route WHERE kind = old;
        PERFORM pg_notify('dramatiq.control', '');
    END LOOP;
END
$$;

-- Rename those of these jobs that are not locked. Returns how many it renamed. It also leaves notes, which are rows
-- that ask the workers to check these jobs' keys again under the new name.
CREATE FUNCTION dramatiq.rename_unlocked(ids uuid[]) RETURNS integer
LANGUAGE plpgsql AS $$
BEGIN
    ids := ARRAY(SELECT message_id FROM dramatiq.queue WHERE message_id = ANY (ids) FOR NO KEY UPDATE SKIP LOCKED);
    IF cardinality(ids) = 0 THEN
        RETURN 0;
    END IF;
    PERFORM dramatiq.rename_jobs(ids);
    INSERT INTO dramatiq.changed_key (queue_name, kind, key, due)
    SELECT DISTINCT queue_name, kind, concurrency_key, statement_timestamp() FROM dramatiq.queue
    WHERE message_id = ANY (ids) AND coalesce(hold = 'key', false);
    PERFORM dramatiq.note_keyed(queue_name, array_agg(message_id)) FROM dramatiq.queue AS job
    WHERE message_id = ANY (ids) AND coalesce(unique_key, '') <> '' AND NOT dramatiq.has_started(job) GROUP BY queue_name;
    -- These ready jobs may be older than the point from which workers scan, so make the workers scan everything.
    PERFORM pg_notify('dramatiq.control', '') FROM dramatiq.queue
    WHERE message_id = ANY (ids) AND state = 'queued' AND coalesce(hold::text, 'key') = 'key' LIMIT 1;
    RETURN cardinality(ids);
END
$$;

-- Return a batch of the jobs of this name that hold or wait for a key. Each branch is spelt to match one index.
CREATE FUNCTION dramatiq.keyed_jobs_named(old text, batch integer) RETURNS SETOF uuid
LANGUAGE sql STABLE AS $$
    (
        SELECT message_id FROM dramatiq.queue
        WHERE kind = old AND concurrency_key IS NOT NULL AND coalesce(hold = 'key', claim IS NOT NULL)
        ORDER BY concurrency_key LIMIT batch
    ) UNION ALL (
        SELECT message_id FROM dramatiq.queue
        WHERE kind = old AND concurrency_key IS NOT NULL AND coalesce(hold = 'key', state = 'queued')
        ORDER BY concurrency_key LIMIT batch
    ) UNION ALL (
        SELECT message_id FROM dramatiq.queue WHERE kind = old AND unique_key IS NOT NULL AND started_at IS NULL
        ORDER BY unique_key LIMIT batch
    )
$$;

-- Return a batch of the ready jobs that have one of these names. It descends the index once for each pair of queue and
-- kind. 2147483648 is above every priority, so comparing with it skips to the next pair.
CREATE FUNCTION dramatiq.ready_jobs_named(old text[], batch integer) RETURNS SETOF uuid
LANGUAGE sql STABLE AS $$
    WITH RECURSIVE pair (queue_name, kind) AS (
        SELECT '' COLLATE "C", '' COLLATE "C"
        UNION ALL
        SELECT next.* FROM pair, LATERAL (
            SELECT queue_name, kind FROM dramatiq.queue
            WHERE state = 'queued' AND hold IS NULL
                AND (queue_name, kind, priority) > (pair.queue_name, pair.kind, 2147483648)
            ORDER BY queue_name, kind, priority LIMIT 1
        ) AS next
    )
    SELECT message_id FROM pair, LATERAL (
        SELECT message_id FROM dramatiq.queue
        WHERE state = 'queued' AND hold IS NULL AND queue_name = pair.queue_name AND kind = pair.kind
        ORDER BY priority, coalesce(tenant, ''), run_at LIMIT batch
    ) AS job
    WHERE pair.kind = ANY (old) LIMIT batch
$$;

-- Rename a batch of the starts that a kind's rate limits count. Returns whether there may be more.
CREATE FUNCTION dramatiq.rename_starts(old text, new text, batch integer) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    moved integer;
BEGIN
    -- A claim that began before the name changed may have starts still to commit.
    IF NOT pg_try_advisory_xact_lock(hashtext('dramatiq.rate'), hashtext(old)) THEN
        RETURN true;
    END IF;
    WITH removed AS (
        DELETE FROM dramatiq.rate_start WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM dramatiq.rate_start WHERE split_part(kind, E'\x1e', 1) = old LIMIT batch
        ))
        RETURNING *
    ), added AS (
        INSERT INTO dramatiq.rate_start
        SELECT (jsonb_populate_record(start, jsonb_build_object('kind', new || substr(kind, length(old) + 1)))).*
        FROM (SELECT removed::dramatiq.rate_start, kind FROM removed) AS one (start, kind)
        ON CONFLICT DO NOTHING
    )
    SELECT count(*) INTO moved FROM removed;
    RETURN moved = batch;
END
$$;

-- Do one batch of renaming. Returns whether there is more to do, or NULL if no kind has been renamed. Do not call it in
-- the transaction that changes the stored name: until that commits, jobs may go on starting under the old one.
CREATE FUNCTION dramatiq.rename_some(batch integer DEFAULT 1000) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off SET lock_timeout = '1s' AS $$
DECLARE
    pages CONSTANT integer := 1000;
    old text[];
    stopped text;
    ids uuid[];
    page bigint;
    schedules integer;
BEGIN
    IF NOT dramatiq.has_renames() THEN
        RETURN NULL;
    ELSIF NOT pg_try_advisory_xact_lock(hashtext('dramatiq.rename'), 0) THEN
        RETURN EXISTS (SELECT FROM dramatiq.kind_name WHERE next_page IS NOT NULL);
    END IF;
    SELECT array_agg(name), min(next_page) INTO old, page FROM dramatiq.kind_name WHERE name <> kind;
    -- A pause may have been set just as the name changed, or by the last release.
    PERFORM dramatiq.rename_settings();

    ids := ARRAY(SELECT id FROM unnest(old) AS name, dramatiq.keyed_jobs_named(name, batch) AS id LIMIT batch);
    PERFORM dramatiq.rename_unlocked(ids);
    FOR stopped IN SELECT name FROM dramatiq.kind_name WHERE name = kind AND NOT may_start LOOP
        IF NOT EXISTS (
            SELECT FROM dramatiq.kind_name WHERE kind = stopped AND name <> stopped AND CASE
                WHEN EXISTS (SELECT FROM dramatiq.keyed_jobs_named(name, 1)) THEN true
                ELSE dramatiq.rename_starts(name, kind, batch)
            END
        ) THEN
            UPDATE dramatiq.kind_name SET may_start = true WHERE name = stopped;
            PERFORM pg_notify('dramatiq.control', '');
        END IF;
    END LOOP;
    IF cardinality(ids) = batch
        OR dramatiq.rename_unlocked(ARRAY(SELECT dramatiq.ready_jobs_named(old, batch))) = batch
    THEN
        RETURN true;
    END IF;

    -- No index finds a kind's schedules that are pinned to a queue, so look for those only while `page` is 0, which is
    -- before the scan below has begun.
    UPDATE dramatiq.stored_schedule SET kind = dramatiq.stored_kind(kind) WHERE name = ANY (ARRAY(
        SELECT name FROM dramatiq.stored_schedule WHERE queue_name IS NULL AND kind = ANY (old)
        LIMIT batch FOR NO KEY UPDATE SKIP LOCKED
    ) || ARRAY(
        SELECT name FROM dramatiq.stored_schedule WHERE page = 0 AND queue_name IS NOT NULL AND kind = ANY (old)
        LIMIT batch FOR NO KEY UPDATE SKIP LOCKED
    ));
    GET DIAGNOSTICS schedules = ROW_COUNT;
    IF schedules >= batch THEN
        RETURN true;
    END IF;

    -- No index finds the remaining jobs by kind, so read the whole table once, a range of pages in each call.
    IF page IS NOT NULL THEN
        ids := ARRAY(
            SELECT message_id FROM dramatiq.queue
            WHERE ctid >= format('(%s,0)', page)::tid AND ctid < format('(%s,0)', page + pages)::tid
                AND kind || '' = ANY (old) AND state <> 'done'
            LIMIT batch
        );
        IF dramatiq.rename_unlocked(ids) = 0 OR cardinality(ids) < batch THEN
            page := page + pages;
            UPDATE dramatiq.kind_name
            SET next_page = CASE WHEN page * current_setting('block_size')::bigint < pg_relation_size('dramatiq.queue') THEN page END
            WHERE next_page <= page;
        END IF;
    END IF;
    RETURN EXISTS (SELECT FROM dramatiq.kind_name WHERE next_page IS NOT NULL OR (name = kind AND NOT may_start));
END
$$;
