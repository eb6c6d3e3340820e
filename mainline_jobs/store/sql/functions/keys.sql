-- Concurrency keys. A job gets its key when it is claimed. One that finds the key taken is parked, out of the
-- ready index, until the key is passed on. Whoever grants, parks for or passes a key has its advisory lock.
--
-- While a key has parked jobs, one of these holds: a job has the key, `changed_key` has a note of it, or each
-- lane with a parked job has an earlier one that is ready.

CREATE FUNCTION dramatiq.try_key_lock(kind text, key text) RETURNS boolean
LANGUAGE sql AS $$
    SELECT pg_try_advisory_xact_lock(hashtextextended(kind || E'\x1e' || key, 0))
$$;

-- The fields have the indexes' collation. Otherwise comparing two of these rows could not use the indexes.
CREATE TYPE dramatiq.keyed_job AS (
    id uuid, queue_name text COLLATE "C", priority integer, tenant text COLLATE "C", run_at timestamptz,
    parked boolean, place tid
);

-- The job that has a key, or those that are parked behind it.
CREATE FUNCTION dramatiq.key_turns(of_kind text, key text, parked boolean)
RETURNS SETOF dramatiq.keyed_job
LANGUAGE sql STABLE AS $$
    SELECT message_id, queue_name, priority, coalesce(tenant, ''), run_at, parked, ctid FROM dramatiq.queue
    WHERE kind = of_kind AND concurrency_key = key AND coalesce(hold = 'key', claim IS NOT NULL)
        AND (claim IS NULL)::integer = parked::integer
$$;

-- A key's ready and parked jobs.
CREATE FUNCTION dramatiq.key_waiters(of_kind text, key text)
RETURNS SETOF dramatiq.keyed_job
LANGUAGE sql STABLE AS $$
    SELECT message_id, queue_name, priority, coalesce(tenant, ''), run_at, hold IS NOT NULL, ctid FROM dramatiq.queue
    WHERE kind = of_kind AND concurrency_key = key AND coalesce(hold = 'key', state = 'queued')
$$;

-- Find the key's waiting job that comes just before this position in the index. If there is one, return whether it is
-- in the same lane.
CREATE FUNCTION dramatiq.key_waiter_before(
    of_kind text, key text, in_queue text, at_priority integer, for_tenant text, due timestamptz
) RETURNS TABLE (same_lane boolean)
LANGUAGE sql STABLE AS $$
    SELECT (queue_name, priority, tenant) = (in_queue, at_priority, for_tenant) FROM dramatiq.key_waiters(of_kind, key)
    WHERE (queue_name, priority, tenant, run_at) < (in_queue, at_priority, for_tenant, due)
    ORDER BY queue_name DESC, priority DESC, tenant DESC, run_at DESC LIMIT 1
$$;

-- Whether a queue could start one of a tenant's jobs once it has a thread: it has a worker, and no pause or limit.
CREATE FUNCTION dramatiq.is_open_to(of_queue text, for_tenant text) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM dramatiq.worker WHERE queue_name = of_queue AND NOT stopping)
        AND NOT EXISTS (SELECT FROM dramatiq.pause_of('queue', of_queue))
        AND NOT EXISTS (
            SELECT FROM dramatiq.declared_queue LEFT JOIN dramatiq.own_limit(of_queue, for_tenant) ON true
            WHERE name = of_queue AND coalesce(fleet_limit, most, tenant_limit) IS NOT NULL AND (
                SELECT count(*) >= fleet_limit OR count(*) FILTER (WHERE tenant = for_tenant) >= coalesce(most, tenant_limit)
                FROM dramatiq.running(of_queue, '-infinity', '{}')
            )
        );
END
$$;

-- Whether a key has an earlier job, of the same priority and tenant, in another queue that is open to it.
CREATE FUNCTION dramatiq.waits_elsewhere(job dramatiq.queue) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    other text := '';
BEGIN
    LOOP
        SELECT queue_name INTO other FROM dramatiq.key_waiters(job.kind, job.concurrency_key)
        WHERE queue_name > other ORDER BY queue_name LIMIT 1;
        EXIT WHEN other IS NULL;
        IF other <> job.queue_name
            AND EXISTS (
                SELECT FROM dramatiq.key_waiters(job.kind, job.concurrency_key)
                WHERE queue_name = other AND priority = job.priority AND tenant = coalesce(job.tenant, '')
                    AND run_at < job.run_at
            )
            AND dramatiq.is_open_to(other, job.tenant)
        THEN
            RETURN true;
        END IF;
    END LOOP;
    RETURN false;
END
$$;

-- Of the jobs that a claim has locked, those that may start. The others are parked, or are left ready if
-- another worker is dealing with their key.
CREATE FUNCTION dramatiq.grant_keys(places tid[]) RETURNS tid[]
LANGUAGE plpgsql AS $$
DECLARE
    contested tid[];
    refused tid[];
BEGIN
    SELECT array_agg(ctid) FILTER (WHERE NOT dramatiq.try_key_lock(kind, concurrency_key)) INTO contested
    FROM dramatiq.queue WHERE ctid = ANY (places);
    -- A statement of its own, so that it sees what each lock's last holder committed.
    refused := ARRAY(
        SELECT place FROM (
            SELECT ctid AS place, kind, concurrency_key AS key, queue_name, priority, tenant, run_at,
                row_number() OVER (PARTITION BY kind, concurrency_key ORDER BY priority, run_at) AS rank
            FROM dramatiq.queue
            WHERE ctid = ANY (places) AND concurrency_key IS NOT NULL AND ctid <> ALL (coalesce(contested, '{}'))
        ) AS job
        WHERE rank > 1 OR coalesce((SELECT true FROM dramatiq.key_turns(kind, key, parked => false) LIMIT 1), (
            SELECT CASE
                WHEN same_lane THEN true
                WHEN coalesce(
                    CASE WHEN NOT same_lane THEN (
                        SELECT true FROM dramatiq.key_waiters(kind, key) WHERE queue_name < job.queue_name LIMIT 1
                    ) END,
                    (SELECT true FROM dramatiq.key_waiters(kind, key) WHERE queue_name > job.queue_name LIMIT 1)
                ) THEN (SELECT dramatiq.waits_elsewhere(whole) FROM dramatiq.queue AS whole WHERE ctid = job.place)
            END
            FROM (SELECT) AS one
            LEFT JOIN dramatiq.key_waiter_before(kind, key, job.queue_name, priority, coalesce(tenant, ''), run_at) ON true
        ))
    );
    IF cardinality(refused) = 0 AND contested IS NULL THEN
        RETURN places;
    END IF;

    -- These keys are free, and their jobs were refused only to let an earlier job go first. That job may never start:
    -- its queue or tenant may be paused, or it may be parked itself. So leave a note to unpark them.
    INSERT INTO dramatiq.changed_key (queue_name, kind, key, due)
    SELECT queue_name, kind, key, clock_timestamp() + interval '250 ms' FROM (
        SELECT queue_name, kind, concurrency_key FROM dramatiq.queue WHERE ctid = ANY (places)
        GROUP BY 1, 2, 3 HAVING bool_and(ctid = ANY (refused))
    ) AS job (queue_name, kind, key)
    WHERE (SELECT true FROM dramatiq.key_turns(kind, key, parked => false) LIMIT 1) IS NULL;

    -- If most of the jobs were refused, park their keys' later jobs too, or the next claims would get little else.
    IF cardinality(refused) * 2 >= cardinality(places) THEN
        refused := refused || ARRAY(
            SELECT ctid FROM dramatiq.queue WHERE hold IS NULL AND state::text = 'queued'
                AND ctid = ANY (ARRAY(
                    SELECT later.place FROM (
                        SELECT kind, concurrency_key, queue_name, priority, coalesce(tenant, ''), max(run_at), count(*) OVER ()
                        FROM dramatiq.queue WHERE ctid = ANY (refused) GROUP BY 1, 2, 3, 4, 5
                    ) AS job (kind, key, queue_name, priority, tenant, run_at, lanes), LATERAL (
                        SELECT place, parked FROM dramatiq.key_waiters(kind, key) AS waiter
                        WHERE waiter.queue_name = job.queue_name AND waiter.priority = job.priority
                            AND waiter.tenant = job.tenant AND waiter.run_at >= job.run_at
                        ORDER BY waiter.run_at LIMIT 1000 / lanes
                    ) AS later
                    WHERE NOT parked AND later.place <> ALL (places)
                ))
            FOR NO KEY UPDATE SKIP LOCKED
        );
    END IF;
    PERFORM dramatiq.park_jobs(refused);
    RETURN ARRAY(SELECT place FROM unnest(places) AS place WHERE place <> ALL (refused || contested));
END
$$;

-- Make ready the parked jobs that the caller has locked. Returns their lanes in `of_queue`.
CREATE FUNCTION dramatiq.unpark(of_queue text, places tid[]) RETURNS dramatiq.lane[]
LANGUAGE plpgsql AS $$
DECLARE
    lanes dramatiq.lane[] := '{}';
    freed record;
BEGIN
    FOR freed IN
        SELECT queue_name, (kind, priority, coalesce(tenant, ''), min(run_at), 1, false, NULL, NULL)::dramatiq.lane AS lane
        FROM dramatiq.queue WHERE ctid = ANY (places) GROUP BY queue_name, kind, priority, tenant
    LOOP
        PERFORM dramatiq.wake(freed.queue_name);
        IF freed.queue_name = of_queue THEN
            lanes := lanes || freed.lane;
        END IF;
    END LOOP;
    PERFORM dramatiq.release_jobs(places);
    RETURN lanes;
END
$$;

-- The transaction that frees these keys calls this, to unpark each key's most urgent job. That job may not be able to
-- start. So if the key has jobs in other lanes, a note unparks those a moment later.
CREATE FUNCTION dramatiq.pass_keys(of_queue text, kinds text[], keys text[]) RETURNS dramatiq.lane[]
LANGUAGE plpgsql AS $$
DECLARE
    locked boolean[] := ARRAY(SELECT dramatiq.try_key_lock(kind, key) FROM unnest(kinds, keys) AS freed (kind, key));
    next tid[];
BEGIN
    WITH freed AS MATERIALIZED (
        SELECT kind, key, CASE WHEN have_lock AND same_lane IS NOT TRUE THEN (
            SELECT ctid FROM dramatiq.queue WHERE ctid = best.place AND hold = 'key'
            FOR NO KEY UPDATE SKIP LOCKED
        ) END AS passed_to, same_lane IS NOT NULL OR (
            SELECT true FROM dramatiq.key_waiters(kind, key)
            WHERE (queue_name, priority, tenant) > (best.queue_name, best.priority, best.tenant) LIMIT 1
        ) AS shared
        FROM unnest(kinds, keys, locked) AS freed (kind, key, have_lock) LEFT JOIN LATERAL (
            SELECT * FROM dramatiq.key_turns(kind, key, parked => true) ORDER BY priority, run_at LIMIT 1
        ) AS best ON true
        LEFT JOIN dramatiq.key_waiter_before(kind, key, best.queue_name, best.priority, best.tenant, best.run_at) ON true
        WHERE best.id IS NOT NULL OR NOT have_lock
    ), noted AS (
        INSERT INTO dramatiq.changed_key (queue_name, kind, key, due)
        SELECT of_queue, kind, key, clock_timestamp() + interval '50 ms' * (passed_to IS NOT NULL)::integer
        FROM freed WHERE shared OR passed_to IS NULL
    )
    SELECT array_agg(passed_to) FILTER (WHERE passed_to IS NOT NULL) INTO next FROM freed;
    IF next IS NULL THEN
        RETURN '{}';
    END IF;
    RETURN dramatiq.unpark(of_queue, next);
END
$$;

-- For each noted key that is free, make the first job of each of its lanes ready.
CREATE FUNCTION dramatiq.release_noted_keys(of_queue text, since timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    noted record;
    heads uuid[];
    unparked integer := 0;
BEGIN
    FOR noted IN
        WITH note AS (
            DELETE FROM dramatiq.changed_key WHERE ctid = ANY (ARRAY(
                SELECT ctid FROM dramatiq.changed_key WHERE queue_name = of_queue AND due BETWEEN since AND moment
                ORDER BY due LIMIT 250 FOR UPDATE SKIP LOCKED
            ))
            RETURNING kind, key
        )
        SELECT DISTINCT kind, key FROM note
    LOOP
        IF unparked < 1000 AND dramatiq.try_key_lock(noted.kind, noted.key) THEN
            CONTINUE WHEN EXISTS (SELECT FROM dramatiq.key_turns(noted.kind, noted.key, parked => false));
            heads := ARRAY(
                WITH RECURSIVE head AS (
                    (SELECT * FROM dramatiq.key_waiters(noted.kind, noted.key) ORDER BY 2, 3, 4, 5 LIMIT 1)
                    UNION ALL
                    SELECT next.* FROM head, LATERAL (
                        SELECT * FROM dramatiq.key_waiters(noted.kind, noted.key)
                        WHERE (queue_name, priority, tenant) > (head.queue_name, head.priority, head.tenant)
                        ORDER BY 2, 3, 4, 5 LIMIT 1
                    ) AS next
                )
                SELECT id FROM head WHERE parked LIMIT 1000
            );
            CONTINUE WHEN cardinality(heads) = 0;
            -- A job that someone has locked stays parked.
            PERFORM dramatiq.unpark(of_queue, ARRAY(
                SELECT ctid FROM dramatiq.queue WHERE message_id = ANY (heads) AND coalesce(hold = 'key', false)
                FOR NO KEY UPDATE SKIP LOCKED
            ));
            unparked := unparked + cardinality(heads);
            CONTINUE WHEN cardinality(heads) < 1000
                AND NOT EXISTS (SELECT FROM dramatiq.queue WHERE message_id = ANY (heads) AND coalesce(hold = 'key', false));
        END IF;
        INSERT INTO dramatiq.changed_key (queue_name, kind, key, due)
        VALUES (of_queue, noted.kind, noted.key, clock_timestamp() + interval '20 ms');
    END LOOP;
END
$$;

-- These are triggers so that no way of cancelling, moving or removing a job can strand the jobs parked behind it.
CREATE FUNCTION dramatiq.note_changed_key() RETURNS trigger
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO dramatiq.changed_key (queue_name, kind, key, due)
    VALUES (OLD.queue_name, OLD.kind, OLD.concurrency_key, clock_timestamp());
    RETURN NULL;
END
$$;

CREATE TRIGGER note_changed_key AFTER UPDATE OF hold, queue_name, priority ON dramatiq.queue FOR EACH ROW
WHEN (
    OLD.concurrency_key IS NOT NULL AND OLD.state = 'queued' AND coalesce(OLD.hold = 'key', true)
    AND (NEW.state = 'rejected' OR NEW.queue_name <> OLD.queue_name OR NEW.priority <> OLD.priority)
) EXECUTE FUNCTION dramatiq.note_changed_key();

CREATE TRIGGER note_removed_key AFTER DELETE ON dramatiq.queue FOR EACH ROW
WHEN (OLD.concurrency_key IS NOT NULL AND OLD.state IN ('queued', 'consumed'))
EXECUTE FUNCTION dramatiq.note_changed_key();
