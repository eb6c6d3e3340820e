-- Releasing jobs that are on hold. A waiting job that is not ready has a `hold`: it waits for a time, a concurrency key
-- or its parents. A queue's workers release such jobs in bounded batches, in the round trip in which they claim.

-- The hold of a job that is due at this time: 'time' if that is in the future, and otherwise NULL.
CREATE FUNCTION dramatiq.hold_until(run_at timestamptz) RETURNS dramatiq.hold
LANGUAGE sql AS $$
    SELECT CASE WHEN run_at > clock_timestamp() THEN 'time'::dramatiq.hold END
$$;

-- Notify a queue's workers that it may have work.
CREATE FUNCTION dramatiq.wake(queue_name text) RETURNS void
LANGUAGE sql AS $$
    SELECT pg_notify('dramatiq.' || queue_name || '.enqueue', '')
$$;

CREATE FUNCTION dramatiq.wake_all(queues text[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF queues IS NOT NULL THEN
        PERFORM dramatiq.wake(name) FROM (SELECT DISTINCT unnest(queues)) AS queue (name);
    END IF;
END
$$;

-- Make ready a batch of the queue's scheduled and retrying jobs that have come due after `since`.
CREATE FUNCTION dramatiq.release_due_jobs(of_queue text, since timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    places tid[];
    kinds text[];
    keys text[];
BEGIN
    SELECT array_agg(ctid), array_agg(kind) FILTER (WHERE batched), array_agg(unique_key) FILTER (WHERE batched)
    INTO places, kinds, keys FROM (
        SELECT ctid, kind, unique_key, batch_size IS NOT NULL AND unique_key IS NOT NULL AS batched FROM dramatiq.queue
        WHERE hold = 'time' AND queue_name = of_queue AND run_at BETWEEN since AND moment
        ORDER BY run_at LIMIT 1000
        FOR NO KEY UPDATE SKIP LOCKED
    ) AS due;
    -- Join the sends of each batch first, which avoids updating rows that are about to be deleted.
    IF keys IS NOT NULL THEN
        PERFORM dramatiq.fold_keys(kinds, keys, 'upkeep');
    END IF;
    PERFORM dramatiq.release_jobs(places);
END
$$;

-- Do one batch of each sort of work that is due in a queue: release scheduled jobs, pass on concurrency keys, make
-- postponed sends and unblock children.
--
-- Each release leaves a dead index entry in the past, so the scans start at `since`. A job that is woken early leaves
-- one in the future, so the scan for jobs ends `horizon` seconds from now. The worker calls again before then.
--
-- `again` is the seconds until there is more to do, or NULL if nothing was found. `behind` means that some work is due
-- already and was left for the next call. `seconds` is how long the first scans took.
CREATE FUNCTION dramatiq.release_held(
    of_queue text, since timestamptz, horizon float8 DEFAULT NULL, OUT again float8, OUT behind boolean, OUT seconds float8
)
LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    next record;
    soonest timestamptz;
    before record;
    jobs_since timestamptz := since;
    jobs_until timestamptz := coalesce(moment + make_interval(secs => horizon), 'infinity');
    read_notes boolean := false;
BEGIN
    -- The first pass finds what is due and releases it. The second only finds what is due next.
    FOR pass IN 1..2 LOOP
        SELECT (
            SELECT run_at FROM dramatiq.queue
            WHERE hold = 'time' AND queue_name = of_queue AND run_at BETWEEN jobs_since AND jobs_until
            ORDER BY run_at LIMIT 1
        ) AS job, (
            SELECT due FROM dramatiq.changed_key WHERE queue_name = of_queue AND due >= since ORDER BY due LIMIT 1
        ) AS key, (
            SELECT due FROM dramatiq.postponed WHERE queue_name = of_queue AND due >= since
            ORDER BY due LIMIT 1
        ) AS send, least((
            SELECT noted_at FROM dramatiq.changed_parent WHERE queue_name COLLATE "C" = of_queue AND noted_at >= since
            ORDER BY noted_at LIMIT 1
        ), (
            SELECT noted_at FROM dramatiq.dependency
            WHERE status = 'check' AND queue_name COLLATE "C" = of_queue AND noted_at >= since
            ORDER BY noted_at LIMIT 1
        )) AS child
        INTO next;
        seconds := coalesce(seconds, date_part('epoch', clock_timestamp() - moment));
        soonest := least(next.job, next.key, next.send, next.child);
        EXIT WHEN pass = 2 OR soonest IS NULL OR soonest > moment;
        before := next;

        IF next.job <= moment THEN
            jobs_since := next.job;  -- Later scans then skip the dead entries before this job.
            PERFORM dramatiq.release_due_jobs(of_queue, jobs_since);
        END IF;
        IF next.key <= moment THEN
            PERFORM dramatiq.release_noted_keys(of_queue, since);
        END IF;
        IF next.send <= moment THEN
            PERFORM dramatiq.send_postponed(of_queue);
        END IF;
        IF next.child <= moment THEN
            read_notes := dramatiq.release_waiting_children(of_queue, next.child);
        END IF;
    END LOOP;
    again := date_part('epoch', soonest) - date_part('epoch', clock_timestamp());
    behind := coalesce(soonest <= moment, false);
    IF behind THEN
        -- If nothing has moved, another transaction has them locked.
        again := CASE WHEN before IS NOT DISTINCT FROM next AND NOT read_notes THEN 0.01 ELSE 0 END;
    END IF;
END
$$;

-- Release held jobs in the queues that have no worker, since other queues' jobs may depend on them.
CREATE FUNCTION dramatiq.stand_in() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM dramatiq.release_held(name, '-infinity') FROM (
        SELECT name FROM dramatiq.declared_queue
        UNION SELECT * FROM (SELECT queue_name FROM dramatiq.changed_key ORDER BY queue_name LIMIT 1000) AS noted
        UNION SELECT * FROM (SELECT queue_name FROM dramatiq.changed_parent ORDER BY queue_name LIMIT 1000) AS noted
        UNION SELECT * FROM (SELECT queue_name FROM dramatiq.postponed ORDER BY queue_name LIMIT 1000) AS noted
        EXCEPT SELECT queue_name FROM dramatiq.worker
    ) AS unserved;
END
$$;
