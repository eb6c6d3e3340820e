-- Liveness, rescue and pruning. Every worker does these, so none depends on any one of them.

-- End a worker's claims, other than those in `kept`, all in the same way. Returns how many.
CREATE FUNCTION dramatiq.take_back(
    from_worker text, of_queue text, kept text[], how text, error_type text, error text
) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    outcome dramatiq.outcome;
    taken integer := 0;
BEGIN
    outcome.ending := how;
    outcome.error_type := error_type;
    outcome.error := error;
    FOR outcome.id, outcome.claim IN
        SELECT message_id, claim FROM dramatiq.queue
        WHERE state = 'consumed' AND queue_name = of_queue AND worker = from_worker
            AND message_id || ':' || claim <> ALL (kept)
    LOOP
        taken := taken + dramatiq.settle(outcome)::integer;
    END LOOP;
    RETURN taken;
END
$$;

-- Enter a group at boot or after a reconnect, and give back the claims whose reply it never got.
-- Returns its new epoch.
CREATE FUNCTION dramatiq.enter(me dramatiq.worker, held text[]) RETURNS integer
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off SET lock_timeout = '5s' AS $$
BEGIN
    -- Waits for a claim that is still under way on the old connection.
    PERFORM FROM dramatiq.worker WHERE id = me.id FOR UPDATE;
    INSERT INTO dramatiq.worker AS w
        (id, queue_name, host, pid, budget, metrics_address, routes, sessions, epoch, started_at)
    VALUES (
        me.id, me.queue_name, me.host, me.pid, me.budget, me.metrics_address, me.routes, me.sessions, me.epoch,
        coalesce(me.started_at, now())
    )
    ON CONFLICT (id) DO UPDATE
    SET epoch = me.epoch, sessions = me.sessions, heartbeat_at = clock_timestamp()
    WHERE w.epoch < me.epoch;
    -- Otherwise this try was given up on and has arrived late: `held` lacks the claims made since.
    IF FOUND THEN
        PERFORM dramatiq.take_back(me.id, me.queue_name, held, 'returned', NULL, NULL);
    END IF;
    RETURN me.epoch;
END
$$;

-- Record a heartbeat, and report what operators and schedules want of the group.
CREATE FUNCTION dramatiq.beat(
    me text, of_queue text, my_sessions integer[], my_budget integer, my_stuck integer, am_stopping boolean
) RETURNS json
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET lock_timeout = '1500ms' AS $$
BEGIN
    UPDATE dramatiq.worker
    SET heartbeat_at = clock_timestamp(), sessions = my_sessions, budget = my_budget, stuck = my_stuck,
        stopping = stopping OR am_stopping
    WHERE id = me;
    RETURN json_build_object(
        'now', date_part('epoch', clock_timestamp()),
        'budget', (SELECT budget FROM dramatiq.budget_override WHERE queue_name = of_queue),
        'newest', me = (
            SELECT id FROM dramatiq.worker WHERE queue_name = of_queue ORDER BY started_at DESC LIMIT 1
        ),
        'cancelled', ARRAY(
            SELECT message_id FROM dramatiq.queue
            WHERE state = 'consumed' AND queue_name = of_queue AND cancelled AND worker = me
        ),
        'schedules', ARRAY(
            SELECT json_build_array(kind, spec, date_part('epoch', next_tick))
            FROM dramatiq.schedule WHERE queue_name = of_queue
        )
    );
END
$$;

-- A backend that started after the last heartbeat has only inherited the pid. Another role's start is hidden.
CREATE FUNCTION dramatiq.sessions_of(w dramatiq.worker) RETURNS SETOF integer
LANGUAGE sql AS $$
    SELECT pid FROM pg_stat_activity
    WHERE pid = ANY (w.sessions) AND coalesce(backend_start <= w.heartbeat_at, true)
$$;

-- Take back the jobs of dead workers. A stale heartbeat alone is not enough at first, since a job that holds
-- the GIL stops it too. Only a worker that has been connected for a while is `judging`: after an outage,
-- every heartbeat is stale and every session gone. Nor is one that has just been paused with the rest.
CREATE FUNCTION dramatiq.rescue(me text, judging boolean, stale interval, silent interval)
RETURNS TABLE (worker text, jobs integer)
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off SET lock_timeout = '2s' AS $$
DECLARE
    w dramatiq.worker;
    quiet interval;
    disconnected boolean;
BEGIN
    judging := judging AND NOT EXISTS (SELECT FROM dramatiq.worker WHERE id = me AND heartbeat_at < now() - silent / 2);
    FOR w IN
        SELECT * FROM dramatiq.worker
        WHERE id <> me AND (last_outcomes IS NOT NULL OR (judging AND heartbeat_at < now() - stale))
    LOOP
        quiet := now() - w.heartbeat_at;
        disconnected := w.sessions IS NOT NULL AND NOT EXISTS (SELECT FROM dramatiq.sessions_of(w));
        -- Behind a pooler, a process that said it was exiting is taken at its word.
        CONTINUE WHEN NOT disconnected
            AND quiet < CASE WHEN w.sessions IS NULL AND w.last_outcomes IS NOT NULL THEN stale ELSE silent END;

        PERFORM FROM dramatiq.worker WHERE id = w.id AND heartbeat_at = w.heartbeat_at FOR UPDATE SKIP LOCKED;
        IF NOT FOUND THEN
            -- A worker that froze while reading a large claim still has that transaction open.
            IF quiet > silent THEN
                BEGIN
                    PERFORM pg_terminate_backend(pid) FROM pg_stat_activity
                    WHERE pid IN (SELECT dramatiq.sessions_of(w)) AND wait_event = 'ClientWrite';
                EXCEPTION WHEN insufficient_privilege THEN
                    NULL;
                END;
            END IF;
            CONTINUE;
        END IF;

        BEGIN
            PERFORM dramatiq.settle_all(w.last_outcomes);
        EXCEPTION WHEN data_exception THEN
            NULL;  -- They go back with the rest. Failing here would stop every rescue for good.
        END;
        worker := w.id;
        IF w.stopping THEN
            jobs := dramatiq.take_back(w.id, w.queue_name, '{}', 'interrupted', NULL, NULL);
        ELSE
            jobs := dramatiq.take_back(
                w.id, w.queue_name, '{}', 'crashed', 'WorkerCrashed', 'Its worker crashed or lost touch.'
            );
        END IF;
        DELETE FROM dramatiq.worker WHERE id = w.id;
        PERFORM pg_notify('dramatiq.control', '');
        RETURN NEXT;
    END LOOP;
END
$$;

CREATE FUNCTION dramatiq.remove(ids uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM dramatiq.queue WHERE message_id = ANY (ids);
    DELETE FROM dramatiq.attempt WHERE message_id = ANY (ids);
    DELETE FROM dramatiq.dependency WHERE child = ANY (ids);
END
$$;

-- Remove one batch of old jobs. Returns whether there may be more.
CREATE FUNCTION dramatiq.prune(of_queue text, keep interval, batch integer) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    ids uuid[];
    duplicates integer;
BEGIN
    ids := ARRAY(
        SELECT message_id FROM dramatiq.queue AS job
        WHERE state = 'done' AND mtime < now() - keep AND coalesce(result_ttl < now(), true)
            AND (SELECT true FROM dramatiq.dependency WHERE parent = job.message_id AND status <> 'met' LIMIT 1) IS NULL
        ORDER BY mtime LIMIT batch
        FOR UPDATE SKIP LOCKED
    ) || ARRAY(
        SELECT message_id FROM dramatiq.queue AS job
        WHERE state = 'rejected' AND queue_name = of_queue AND cancelled AND mtime < now() - keep
            AND (SELECT true FROM dramatiq.dependency WHERE parent = job.message_id AND status <> 'met' LIMIT 1) IS NULL
        ORDER BY mtime LIMIT batch
        FOR UPDATE SKIP LOCKED
    );
    IF cardinality(ids) > 0 THEN
        PERFORM dramatiq.remove(ids);
    END IF;
    DELETE FROM dramatiq.duplicate WHERE message_id = ANY (ARRAY(
        SELECT message_id FROM dramatiq.duplicate WHERE sent_at < now() - keep LIMIT batch FOR UPDATE SKIP LOCKED
    ));
    GET DIAGNOSTICS duplicates = ROW_COUNT;
    RETURN greatest(cardinality(ids), duplicates) >= batch;
END
$$;

-- Stand in for queues that have no worker, whose jobs may hold up others', and forget the routes and queues
-- that no live worker knows any more.
CREATE FUNCTION dramatiq.tidy() RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET lock_timeout = '2s' AS $$
BEGIN
    IF NOT pg_try_advisory_xact_lock(hashtext('dramatiq.registry'), 0) OR NOT EXISTS (SELECT FROM dramatiq.worker) THEN
        RETURN;
    END IF;
    -- An edge that was checked while the send that its parent matched had yet to commit.
    UPDATE dramatiq.dependency SET status = 'check' WHERE (child, parent) IN (
        SELECT child, parent FROM dramatiq.dependency AS edge JOIN dramatiq.duplicate ON message_id = parent
        WHERE status = 'wait' AND NOT EXISTS (SELECT FROM dramatiq.queue WHERE message_id = edge.parent)
        FOR UPDATE OF edge SKIP LOCKED
    );
    PERFORM dramatiq.release(name) FROM (
        SELECT name FROM dramatiq.declared_queue UNION SELECT queue_name FROM dramatiq.changed_key
        EXCEPT SELECT queue_name FROM dramatiq.worker
    ) AS unserved;
    -- Asked again in this statement's snapshot: the last worker may have left since, and must not take
    -- the registry and the schedules with it.
    DELETE FROM dramatiq.route
    WHERE EXISTS (SELECT FROM dramatiq.worker) AND NOT EXISTS (SELECT FROM dramatiq.worker WHERE routes ? kind);
    DELETE FROM dramatiq.declared_queue
    WHERE name NOT IN (SELECT queue_name FROM dramatiq.route UNION SELECT queue_name FROM dramatiq.worker);
    DELETE FROM dramatiq.schedule WHERE kind NOT IN (SELECT kind FROM dramatiq.route);
END
$$;
