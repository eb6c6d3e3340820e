-- A group's standing among the workers.

-- Enter a group at boot or after a reconnect, and give back the claims whose reply it never got.
-- Returns its new epoch.
CREATE FUNCTION dramatiq.enter(me dramatiq.worker, held text[]) RETURNS integer
LANGUAGE plpgsql SET enable_seqscan = off SET lock_timeout = '5s' AS $$
BEGIN
    -- Waits for a claim that is still under way on the old connection.
    PERFORM FROM dramatiq.worker WHERE id = me.id FOR UPDATE;
    INSERT INTO dramatiq.worker AS w (
        id, queue_name, host, pid, budget, metrics_address, routes, sessions, epoch, started_at, max_budget,
        declaration, stale_after, silent_after, version
    ) VALUES (
        me.id, me.queue_name, me.host, me.pid, me.budget, me.metrics_address, me.routes, me.sessions, me.epoch,
        coalesce(me.started_at, now()), me.max_budget, me.declaration, me.stale_after, me.silent_after, me.version
    )
    ON CONFLICT (id) DO UPDATE
    SET epoch = me.epoch, sessions = me.sessions, heartbeat_at = clock_timestamp(), routes = me.routes,
        declaration = me.declaration
    WHERE w.epoch < me.epoch;
    -- Otherwise this try was given up on and has arrived late: `held` lacks the claims made since.
    IF FOUND THEN
        PERFORM dramatiq.take_back(me.id, me.queue_name, held, 'returned', NULL, NULL);
    END IF;
    -- Its deploy has arrived, and from now on counts only while it has a worker.
    UPDATE dramatiq.declaration SET expected_until = NULL WHERE digest IN (
        SELECT digest FROM dramatiq.declaration WHERE digest = me.declaration AND expected_until IS NOT NULL
        FOR UPDATE SKIP LOCKED
    );
    RETURN me.epoch;
END
$$;

-- Record a heartbeat, and report what operators and schedules want of the group.
CREATE FUNCTION dramatiq.heartbeat(
    me text, of_queue text, my_sessions integer[], my_budget integer, my_stuck integer, am_stopping boolean
) RETURNS json
LANGUAGE plpgsql SET enable_seqscan = off SET lock_timeout = '1500ms' SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    declared text;
BEGIN
    UPDATE dramatiq.worker
    SET heartbeat_at = clock_timestamp(), sessions = my_sessions, budget = my_budget, stuck = my_stuck,
        stopping = stopping OR am_stopping
    WHERE id = me
    RETURNING declaration INTO declared;
    RETURN json_build_object(
        'now', date_part('epoch', clock_timestamp()),
        'budget', (SELECT budget FROM dramatiq.budget_override WHERE queue_name = of_queue),
        'cancelled', ARRAY(
            SELECT message_id FROM dramatiq.queue
            WHERE state = 'consumed' AND queue_name = of_queue AND cancelled AND worker = me
        ),
        'undeclared', declared IS NOT NULL AND NOT EXISTS (SELECT FROM dramatiq.declaration WHERE digest = declared),
        'catalog_changed', (SELECT max(transaction) FROM dramatiq.catalog_change) IS NOT NULL,
        'next_tick', (SELECT date_part('epoch', min(first_due)) FROM dramatiq.schedule_lanes(me, '-infinity'))
    );
END
$$;

-- A backend that started after the last heartbeat has only inherited the pid. Another role's start is hidden.
-- The view pg_stat_activity would build a row for every backend at each call.
CREATE FUNCTION dramatiq.sessions_of(w dramatiq.worker) RETURNS SETOF integer
LANGUAGE sql AS $$
    SELECT pid FROM unnest(w.sessions) AS session, pg_stat_get_activity(session)
    WHERE pid = session AND coalesce(backend_start <= w.heartbeat_at, true)
$$;

-- Stand in for queues that have no worker, whose jobs may hold up others', and forget what has expired.
CREATE FUNCTION dramatiq.tidy() RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off SET lock_timeout = '2s' AS $$
BEGIN
    IF NOT pg_try_advisory_xact_lock(hashtext('dramatiq.registry'), 0) OR NOT EXISTS (SELECT FROM dramatiq.worker) THEN
        RETURN;
    END IF;
    PERFORM dramatiq.stand_in();
    PERFORM dramatiq.tidy_catalog();
END
$$;
