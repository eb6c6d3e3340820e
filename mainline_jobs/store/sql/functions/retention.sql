-- How long finished jobs are kept, and pruning them. Each queue's setting is read from the database, so every worker
-- obeys it, whichever queues and release it has. `default_keep` is the pruning worker's own `Timings.keep`.

-- Store the retention that the deploys declare. Pruning cannot be undone, so while they disagree the longest setting
-- wins. A deploy of version 2 cannot declare retention, so it counts as declaring what is already stored.
CREATE FUNCTION dramatiq.settle_retention(deploys dramatiq.deploy[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO dramatiq.retention AS old (queue_name, keep, or_default, keep_dead)
    SELECT key, max(wanted.keep), bool_or(wanted.or_default),
        CASE WHEN bool_and(wanted.keep_dead IS NOT NULL) THEN max(wanted.keep_dead) END
    FROM unnest(deploys) AS deploy CROSS JOIN jsonb_each(body -> 'queues')
    LEFT JOIN dramatiq.retention AS stored ON queue_name = key
    CROSS JOIN LATERAL (
        SELECT (value ->> 'keep')::interval, value ->> 'keep' IS NULL, (value ->> 'keep_dead')::interval WHERE value ? 'keep'
        UNION ALL
        SELECT stored.keep, coalesce(stored.or_default, true), stored.keep_dead WHERE NOT value ? 'keep'
    ) AS wanted (keep, or_default, keep_dead)
    GROUP BY key HAVING count(stored.queue_name) + count(wanted.keep) + count(wanted.keep_dead) > 0
    ON CONFLICT (queue_name) DO UPDATE
    SET keep = excluded.keep, or_default = excluded.or_default, keep_dead = excluded.keep_dead
    WHERE (old.keep, old.or_default, old.keep_dead) IS DISTINCT FROM (excluded.keep, excluded.or_default, excluded.keep_dead);
END
$$;

-- Return how long a queue's done and cancelled jobs are kept.
CREATE FUNCTION dramatiq.keep_of(of_queue text, default_keep interval) RETURNS interval
LANGUAGE sql STABLE AS $$
    SELECT coalesce(
        (SELECT greatest(keep, CASE WHEN or_default THEN default_keep END) FROM dramatiq.retention WHERE queue_name = of_queue),
        default_keep
    )
$$;

-- Lock and return a batch of done jobs, from any queue, that are past their retention and have no unexpired result.
CREATE FUNCTION dramatiq.old_done_jobs(default_keep interval, batch integer) RETURNS uuid[]
LANGUAGE plpgsql AS $$
DECLARE
    shortest interval := least(default_keep, (SELECT keep FROM dramatiq.retention ORDER BY keep LIMIT 1));
    oldest record;
    of_queue text := '';
    ended_before timestamptz;
    ids uuid[] := '{}';
BEGIN
    -- Return early if no job is old enough, so that an idle worker does not look at each queue.
    PERFORM FROM dramatiq.queue WHERE state = 'done' AND mtime < now() - shortest ORDER BY mtime LIMIT 1;
    IF NOT FOUND THEN
        RETURN ids;
    END IF;
    WHILE cardinality(ids) < batch LOOP
        SELECT queue_name, mtime INTO oldest FROM dramatiq.queue
        WHERE coalesce(state = 'done', false) AND queue_name > of_queue ORDER BY queue_name, mtime LIMIT 1;
        EXIT WHEN NOT FOUND;
        of_queue := oldest.queue_name;
        ended_before := now() - dramatiq.keep_of(of_queue, default_keep);
        CONTINUE WHEN oldest.mtime >= ended_before;
        ids := ids || ARRAY(
            SELECT message_id FROM dramatiq.queue
            WHERE coalesce(state = 'done', false) AND queue_name = of_queue AND mtime >= oldest.mtime AND mtime < ended_before
                AND coalesce(result_ttl < now(), true)
            ORDER BY mtime LIMIT batch - cardinality(ids)
            FOR UPDATE SKIP LOCKED
        );
    END LOOP;
    RETURN ids;
END
$$;

-- Lock and return a batch of cancelled and dead jobs that are past their retention, in these queues and in any that has
-- a setting. A job that a child still waits for is kept, or the child would wait for a job that nobody can see.
CREATE FUNCTION dramatiq.old_undone_jobs(queues text[], default_keep interval, batch integer) RETURNS uuid[]
LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT message_id FROM (
            SELECT name, true, now() - dramatiq.keep_of(name, default_keep)
            FROM (SELECT unnest(queues) UNION SELECT queue_name FROM dramatiq.retention) AS known (name)
            UNION ALL
            SELECT queue_name, false, now() - keep_dead FROM dramatiq.retention WHERE keep_dead IS NOT NULL
        ) AS rule (of_queue, were_cancelled, ended_before), LATERAL (
            SELECT message_id FROM dramatiq.queue AS job
            WHERE state = 'rejected' AND queue_name = of_queue AND cancelled = were_cancelled AND mtime < ended_before
                AND (SELECT true FROM dramatiq.dependency WHERE parent = job.message_id AND (status = 'met')::integer = 0 LIMIT 1) IS NULL
            ORDER BY mtime LIMIT batch
            FOR UPDATE SKIP LOCKED
        ) AS old
        LIMIT batch
    );
END
$$;

-- Remove one batch of old jobs, and one batch of every other sort of row that expires. Returns whether there may be
-- more.
CREATE FUNCTION dramatiq.prune_queues(queues text[], keep interval, batch integer) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    ids uuid[];
    duplicates uuid[];
    expired integer;
BEGIN
    ids := dramatiq.old_done_jobs(keep, batch) || dramatiq.old_undone_jobs(queues, keep, batch);
    IF cardinality(ids) > 0 THEN
        PERFORM dramatiq.remove(ids);
    END IF;

    -- A row of `duplicate` maps a merged send's id to its job. It is kept while that job is unfinished, is done and
    -- still kept, or is waited for. When the row goes, `was_done` records the id if the job was done, so that a later
    -- send with `after` that id can still start.
    duplicates := ARRAY(
        SELECT message_id FROM dramatiq.duplicate WHERE sent_at < now() - keep LIMIT batch FOR UPDATE SKIP LOCKED
    );
    IF cardinality(duplicates) > 0 THEN
        WITH judged AS MATERIALIZED (
            SELECT message_id, fate, done_since, fate IN ('unfinished', 'running') OR done_since IS NOT NULL OR (
                SELECT true FROM dramatiq.dependency WHERE parent = job AND (status = 'met')::integer = 0 LIMIT 1
            ) IS NOT NULL AS needed
            FROM dramatiq.duplicate, dramatiq.fate(job) LEFT JOIN LATERAL (
                -- Choose a new sent_at with which this row expires along with its job, and never before it.
                SELECT CASE WHEN expires_at >= now() THEN expires_at - keep ELSE now() END
                FROM dramatiq.queue, greatest(mtime + dramatiq.keep_of(queue_name, keep), result_ttl) AS expires_at
                WHERE queue.message_id = job AND fate = 'done'
            ) AS done (done_since) ON true
            WHERE message_id = ANY (duplicates)
        ), kept AS (
            UPDATE dramatiq.duplicate SET sent_at = least(clock_timestamp(), done_since) FROM judged
            WHERE duplicate.message_id = judged.message_id AND needed AND duplicate.message_id = ANY (duplicates)
        ), removed AS (
            DELETE FROM dramatiq.duplicate
            WHERE message_id = ANY (ARRAY(SELECT message_id FROM judged WHERE NOT needed))
        )
        INSERT INTO dramatiq.was_done (id_prefix, marks)
        SELECT left(message_id::text, 10), string_agg(dramatiq.mark_of(message_id), '') FROM judged
        WHERE fate = 'done' AND NOT needed GROUP BY 1;
    END IF;

    DELETE FROM dramatiq.was_done WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM dramatiq.was_done WHERE removed_at < now() - interval '1 year' LIMIT batch FOR UPDATE SKIP LOCKED
    ));
    DELETE FROM dramatiq.erased_undone WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM dramatiq.erased_undone WHERE removed_at < now() - interval '1 year' LIMIT batch FOR UPDATE SKIP LOCKED
    ));
    DELETE FROM dramatiq.rate_start WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM dramatiq.rate_start WHERE expires_at < now() LIMIT batch FOR UPDATE SKIP LOCKED
    ));
    GET DIAGNOSTICS expired = ROW_COUNT;
    RETURN greatest(dramatiq.prune_waits(keep, batch), dramatiq.prune_events(keep, batch), dramatiq.prune_audit(batch))
        OR greatest(cardinality(ids), cardinality(duplicates), expired) >= batch;
END
$$;
