-- Sending schedules' ticks. A declared schedule comes from an actor's options and is in the table `schedule`. A stored
-- one comes from `broker.schedules`, is in stored_schedule, and has a message. They are otherwise alike.

-- Every schedule, declared or stored.
CREATE VIEW dramatiq.timetable AS
SELECT kind AS name, false AS stored, kind, queue_name AS queue, NULL AS tenant, spec,
    coalesce(overlap, true) AS overlap, next_tick, last_tick, last_job, error,
    held_until, NULL::timestamptz AS set_at, NULL AS message, NULL::timestamptz AS paused_at, ran_tick, ran_job
FROM dramatiq.schedule
UNION ALL
SELECT name, true, kind,
    coalesce(queue_name, (SELECT route.queue_name FROM dramatiq.route WHERE route.kind = own.kind COLLATE "default")),
    tenant, spec, overlap, next_tick, last_tick, last_job,
    -- No worker tries to tick an unknown kind, so none would record this error. A database with no routes at all has
    -- had no worker yet.
    CASE WHEN paused_at IS NULL AND EXISTS (SELECT FROM dramatiq.route) AND kind NOT IN (
        SELECT kind FROM dramatiq.route UNION ALL SELECT name FROM dramatiq.kind_name JOIN dramatiq.route USING (kind)
    ) THEN 'no worker knows that kind.' ELSE error END,
    held_until, set_at, message, paused_at, ran_tick, ran_job
FROM dramatiq.stored_schedule AS own;

-- A group ticks three sets of schedules: its queue's declared ones, the stored ones that are pinned to its queue, and
-- the stored ones of each kind that it routes. For each set, return when its first schedule is due after `since`. A
-- paused schedule is never due.
CREATE FUNCTION dramatiq.schedule_lanes(me text, since timestamptz)
RETURNS TABLE (lane text, of_name text, first_due timestamptz)
LANGUAGE plpgsql AS $$
DECLARE
    of_queue text := (SELECT queue_name FROM dramatiq.worker WHERE id = me);
BEGIN
    RETURN QUERY
    SELECT 'declared', of_queue, min(greatest(next_tick, held_until)) FROM dramatiq.schedule
    -- Appending an empty object makes PostgreSQL unpack the routes once, and only if the queue has a schedule.
    WHERE queue_name = of_queue AND (SELECT routes || '{}' FROM dramatiq.worker WHERE id = me) ? kind
        AND greatest(next_tick, held_until) > since;
    -- With min(), a plan that was made on an empty table would read every row.
    IF (SELECT name FROM dramatiq.stored_schedule ORDER BY name LIMIT 1) IS NOT NULL THEN
        RETURN QUERY
        SELECT 'pinned', of_queue, (
            SELECT nullif(due_at, 'infinity') FROM dramatiq.stored_schedule
            WHERE queue_name = of_queue COLLATE "C" AND due_at > since ORDER BY due_at LIMIT 1
        )
        UNION ALL
        SELECT 'routed', known, (
            SELECT nullif(due_at, 'infinity') FROM dramatiq.stored_schedule
            WHERE queue_name IS NULL AND kind = known COLLATE "C" AND due_at > since ORDER BY due_at LIMIT 1
        )
        FROM dramatiq.worker, jsonb_object_keys(routes) AS known WHERE id = me;
    END IF;
END
$$;

-- Return a batch of a group's due schedules, with about `bytes` of messages at most, and when the next one is due. A
-- locked row is skipped: another worker is ticking it, or a caller's open transaction has changed it.
CREATE FUNCTION dramatiq.due_schedules(me text, batch integer, bytes integer) RETURNS json
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    head record;
    kinds text[] := '{}';
    names text[] := '{}';
    room integer := batch;
BEGIN
    FOR head IN SELECT * FROM dramatiq.schedule_lanes(me, '-infinity') WHERE first_due <= moment ORDER BY first_due LOOP
        CASE head.lane
        WHEN 'declared' THEN
            kinds := ARRAY(
                SELECT kind FROM dramatiq.schedule
                WHERE queue_name = head.of_name AND (SELECT routes || '{}' FROM dramatiq.worker WHERE id = me) ? kind
                    AND greatest(next_tick, held_until) <= moment
                ORDER BY greatest(next_tick, held_until) LIMIT room FOR NO KEY UPDATE SKIP LOCKED
            );
        WHEN 'pinned' THEN
            names := names || ARRAY(
                SELECT name::text FROM dramatiq.stored_schedule
                WHERE queue_name = head.of_name COLLATE "C" AND due_at <= moment
                ORDER BY due_at LIMIT room FOR NO KEY UPDATE SKIP LOCKED
            );
        ELSE
            names := names || ARRAY(
                SELECT name::text FROM dramatiq.stored_schedule
                WHERE queue_name IS NULL AND kind = head.of_name COLLATE "C" AND due_at <= moment
                ORDER BY due_at LIMIT room FOR NO KEY UPDATE SKIP LOCKED
            );
        END CASE;
        room := batch - cardinality(kinds) - cardinality(names);
        EXIT WHEN room = 0;
    END LOOP;
    RETURN json_build_object(
        'now', moment,
        'next', (SELECT min(first_due) FROM dramatiq.schedule_lanes(me, moment)),
        'due', ARRAY(
            SELECT json_build_array(name, kind, spec, overlap, next_tick, set_at, message) FROM (
                SELECT *, sum(octet_length(message)) OVER earlier AS before FROM (
                    SELECT kind AS name, kind, spec, coalesce(overlap, true) AS overlap, next_tick,
                        NULL::timestamptz AS set_at, NULL AS message
                    FROM dramatiq.schedule WHERE kind = ANY (kinds)
                    UNION ALL
                    SELECT name, kind, spec, overlap, next_tick, set_at, message
                    FROM dramatiq.stored_schedule WHERE name = ANY (names COLLATE "C")
                ) AS due
                WINDOW earlier AS (ORDER BY next_tick ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
            ) AS weighed
            WHERE coalesce(before, 0) < bytes
        )
    );
END
$$;

-- A worker's request to tick a due schedule. The first four fields are as the worker read them, so that a change since
-- then can be noticed; `set_at` is NULL for a declared schedule. `following` is the next tick, and `behind` means that
-- it is due too. `error` says why the worker could not make the jobs.
CREATE TYPE dramatiq.ticking AS (
    name text, set_at timestamptz, spec jsonb, seen timestamptz,
    following timestamptz, behind boolean, jobs json, error text
);

-- Whether a tick's job has started. During a pause, a schedule's last job may still be waiting, or have been withdrawn.
CREATE FUNCTION dramatiq.tick_has_run(of_job uuid) RETURNS boolean
LANGUAGE plpgsql STABLE SET enable_seqscan = off AS $$
DECLARE
    its_job uuid := dramatiq.stands_for(of_job);
BEGIN
    RETURN its_job IS NOT NULL AND coalesce(
        (SELECT dramatiq.has_started(job) FROM dramatiq.queue AS job WHERE message_id = its_job),
        (SELECT fate = 'done' FROM dramatiq.fate(its_job))
    );
END
$$;

-- Set a schedule's next tick, how long to leave it alone (`hold`), its error, and the job that was just `sent`, if any.
-- `last_ran` means that its previous job has started, and so becomes the latest that is known to have run.
CREATE FUNCTION dramatiq.move_schedule(
    t dramatiq.ticking, to_tick timestamptz, hold interval, problem text, sent json, last_ran boolean DEFAULT false
) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    tick timestamptz := sent ->> 'run_at';
    job uuid := sent ->> 'id';
BEGIN
    IF t.set_at IS NULL THEN
        UPDATE dramatiq.schedule
        SET next_tick = to_tick, held_until = clock_timestamp() + hold, error = problem,
            last_tick = coalesce(tick, last_tick), last_job = coalesce(job, last_job),
            ran_tick = CASE WHEN last_ran THEN last_tick ELSE ran_tick END,
            ran_job = CASE WHEN last_ran THEN last_job ELSE ran_job END
        WHERE kind = t.name;
    ELSE
        UPDATE dramatiq.stored_schedule
        SET next_tick = to_tick, held_until = clock_timestamp() + hold, error = problem,
            last_tick = coalesce(tick, last_tick), last_job = coalesce(job, last_job),
            ran_tick = CASE WHEN last_ran THEN last_tick ELSE ran_tick END,
            ran_job = CASE WHEN last_ran THEN last_job ELSE ran_job END
        WHERE name = t.name COLLATE "C";
    END IF;
END
$$;

-- How long to wait before trying a tick again. The delay grows with the time that it has waited `since`.
CREATE FUNCTION dramatiq.tick_pause(since timestamptz) RETURNS interval
LANGUAGE sql AS $$
    SELECT least(greatest((clock_timestamp() - since) / 4, interval '0.1 s'), interval '30 s')
$$;

CREATE FUNCTION dramatiq.is_paused(of_queue text, of_kind text, of_tenant text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM (VALUES ('queue', of_queue), ('kind', of_kind), ('tenant', of_tenant)) AS own (scope, name),
            dramatiq.pause_of(scope, name)
    );
END
$$;

-- Remove a tick's job that a pause holds, unless it has started, an operator has retried it, or a merged send, a child
-- or a signal depends on it. The schedule's pause need not hold it: the job may have been moved, or the schedule changed.
CREATE FUNCTION dramatiq.withdraw_tick(of_job uuid) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM dramatiq.queue AS job
    WHERE message_id = of_job AND state = 'queued' AND NOT dramatiq.has_started(job) AND NOT forced
        AND dramatiq.is_paused(queue_name, kind, tenant)
    FOR UPDATE SKIP LOCKED;
    -- This is a separate statement, so that it sees a send that was merged just before the lock.
    IF FOUND AND NOT (
        EXISTS (SELECT FROM dramatiq.duplicate WHERE job = of_job)
        OR EXISTS (SELECT FROM dramatiq.dependency WHERE parent = of_job)
        OR EXISTS (SELECT FROM dramatiq.signal WHERE job = of_job)
    ) THEN
        PERFORM dramatiq.remove(ARRAY[of_job]);
    END IF;
END
$$;

-- Send one schedule's due ticks, and say what became of them:
--   sent        also when there were none to send
--   taken       another worker was first, or the schedule has changed
--   unstarted   skipped, since the last tick has not started
--   unfinished  skipped, since the last tick has not ended and they may not overlap
--   paused      skipped, as catch_up asks of ticks in a pause
--   held        to be tried again, or left until the schedule is resumed
--   failed      the same, with an error on the schedule's row
CREATE FUNCTION dramatiq.send_tick(t dramatiq.ticking) RETURNS text
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off SET lock_timeout = '50ms' AS $$
DECLARE
    it record;
    last record;
    catch_up text := t.spec ->> 'catch_up';
    of_queue text := t.jobs -> 0 ->> 'queue';
    answer text := 'sent';
BEGIN
    IF t.set_at IS NULL THEN
        SELECT kind, NULL::text AS tenant, coalesce(overlap, true) AS overlap, last_job, false AS paused
        INTO it FROM dramatiq.schedule
        WHERE kind = t.name AND spec = t.spec AND next_tick = t.seen FOR NO KEY UPDATE SKIP LOCKED;
    ELSE
        SELECT kind, tenant, overlap, last_job, paused_at IS NOT NULL AS paused INTO it FROM dramatiq.stored_schedule
        WHERE name = t.name COLLATE "C" AND set_at = t.set_at AND next_tick = t.seen FOR NO KEY UPDATE SKIP LOCKED;
    END IF;
    IF NOT FOUND THEN
        RETURN 'taken';
    ELSIF it.paused THEN
        -- The worker read it just before the pause, or version 2's `set` has cleared its hold.
        UPDATE dramatiq.stored_schedule SET held_until = 'infinity' WHERE name = t.name COLLATE "C";
        RETURN 'held';
    END IF;

    IF of_queue IS NOT NULL THEN
        BEGIN
            -- Ticks in a pause are missed ticks. Each is handled as it comes, so that the jobs waiting at the end of
            -- the pause are those that catch_up asks for: all of them, the latest, or none.
            IF catch_up <> 'all' AND dramatiq.is_paused(of_queue, it.kind, it.tenant) THEN
                PERFORM dramatiq.withdraw_tick(it.last_job);
                answer := CASE catch_up WHEN 'none' THEN 'paused' ELSE answer END;
            END IF;

            -- Find the last tick's job if it is unfinished. Ignore one that a deploy left behind in a queue with no
            -- worker, which would otherwise stop the schedule.
            SELECT NOT dramatiq.has_started(previous) AS unstarted, sent_at INTO last
            FROM dramatiq.queue AS previous
            WHERE message_id = (SELECT dramatiq.stands_for(it.last_job))
                AND state IN ('queued', 'consumed')
                AND (queue_name = of_queue OR EXISTS (SELECT FROM dramatiq.worker WHERE queue_name = previous.queue_name));
            IF FOUND AND answer = 'sent' THEN
                IF catch_up = 'all' AND NOT it.overlap THEN
                    PERFORM dramatiq.move_schedule(t, t.seen, dramatiq.tick_pause(last.sent_at), NULL, NULL);
                    RETURN 'held';
                ELSIF catch_up <> 'all' AND last.unstarted THEN
                    answer := 'unstarted';
                ELSIF NOT it.overlap THEN
                    answer := 'unfinished';
                END IF;
            END IF;
            IF answer = 'sent' THEN
                PERFORM dramatiq.enqueue(t.jobs, 0, NULL, alone => true);
            END IF;
        EXCEPTION
            WHEN lock_not_available THEN  -- A migration may hold the lock.
                PERFORM dramatiq.move_schedule(t, t.seen, dramatiq.tick_pause(t.seen), NULL, NULL);
                RETURN 'held';
            WHEN OTHERS THEN
                t.error := 'The database refused: ' || SQLERRM;
        END;
    END IF;

    IF t.error IS NOT NULL THEN
        PERFORM dramatiq.move_schedule(t, t.seen, dramatiq.tick_pause(t.seen - interval '4 s'), t.error, NULL);
        RETURN 'failed';
    END IF;
    PERFORM dramatiq.move_schedule(
        t, t.following, CASE WHEN t.behind THEN interval '0' END, NULL, CASE answer WHEN 'sent' THEN t.jobs -> -1 END,
        dramatiq.tick_has_run(it.last_job)
    );
    RETURN answer;
END
$$;

-- Call send_tick for each schedule in order, and return its answers. It stops after 0.2 s, so that it does not keep the
-- worker's other duties waiting.
CREATE FUNCTION dramatiq.send_ticks(ticks json) RETURNS SETOF text
LANGUAGE plpgsql AS $$
DECLARE
    t dramatiq.ticking;
BEGIN
    FOR t IN SELECT * FROM json_populate_recordset(NULL::dramatiq.ticking, ticks) LOOP
        RETURN NEXT dramatiq.send_tick(t);
        EXIT WHEN clock_timestamp() > statement_timestamp() + interval '0.2 s';
    END LOOP;
END
$$;
