-- Registering a group, its heartbeats and polls, and the upkeep that any worker does.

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
    -- If the epoch was not newer, this call timed out and has arrived late. `held` then lacks the later claims.
    IF FOUND THEN
        PERFORM dramatiq.take_back(me.id, me.queue_name, held, 'returned', NULL, NULL);
    END IF;
    -- A worker of the announced deploy has started. From now on, the deploy counts only while it has a worker.
    UPDATE dramatiq.declaration SET expected_until = NULL WHERE digest IN (
        SELECT digest FROM dramatiq.declaration WHERE digest = me.declaration AND expected_until IS NOT NULL
        FOR UPDATE SKIP LOCKED
    );
    RETURN me.epoch;
END
$$;

-- When each of these groups next has a schedule to tick, if that is before `until`. Only the groups that may have one
-- are looked at closely, so that the others cost next to nothing.
CREATE FUNCTION dramatiq.next_ticks(ids text[], queues text[], until timestamptz) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    due_queues text[] := ARRAY(
        SELECT DISTINCT queue_name FROM dramatiq.schedule
        WHERE queue_name = ANY (queues) AND greatest(next_tick, held_until) < until
    );
    due_kinds text[] := '{}';
BEGIN
    IF (SELECT name FROM dramatiq.stored_schedule ORDER BY name LIMIT 1) IS NOT NULL THEN
        due_queues := due_queues || ARRAY(
            SELECT queue FROM unnest(queues) AS queue WHERE until > (
                SELECT due_at FROM dramatiq.stored_schedule WHERE queue_name = queue COLLATE "C" ORDER BY due_at LIMIT 1
            )
        );
        -- One descent for each kind, however many schedules it has.
        due_kinds := ARRAY(
            WITH RECURSIVE first (kind, due_at) AS (
                SELECT '' COLLATE "C", NULL::timestamptz
                UNION ALL
                SELECT next.* FROM first, LATERAL (
                    SELECT kind, due_at FROM dramatiq.stored_schedule
                    WHERE queue_name IS NULL AND kind > first.kind ORDER BY kind, due_at LIMIT 1
                ) AS next
            )
            SELECT kind FROM first WHERE due_at < until
        );
    END IF;
    IF cardinality(due_queues || due_kinds) = 0 THEN
        RETURN '{}';
    END IF;
    RETURN (
        SELECT coalesce(json_object_agg(id, tick) FILTER (WHERE tick IS NOT NULL), '{}') FROM (
            SELECT id, (SELECT date_part('epoch', min(first_due)) FROM dramatiq.schedule_lanes(id, '-infinity')) AS tick
            FROM dramatiq.worker WHERE id = ANY (ids) AND (queue_name = ANY (due_queues) OR routes ?| due_kinds)
        ) AS candidate
    );
END
$$;

-- Record one heartbeat for several groups of a process, and report what operators and schedules want of them.
-- The arrays run in step, but for `busy_queues`, which are those in which the groups hold any job. A group is `missed` if
-- its row is gone, shut out or locked. Waiting for that lock would make the other groups look dead.
CREATE FUNCTION dramatiq.heartbeats(
    ids text[], queues text[], epochs integer[], budgets integer[], stuck_jobs integer[], are_stopping boolean[],
    busy_queues text[], my_sessions integer[], horizon interval
) RETURNS json
LANGUAGE plpgsql SET enable_seqscan = off
SET lock_timeout = '1500ms' SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    recorded text[];
    digests text[];
    missed text[] := '{}';
BEGIN
    WITH beaten AS (
        UPDATE dramatiq.worker AS w
        SET heartbeat_at = clock_timestamp(), sessions = my_sessions, budget = mine.budget, stuck = mine.stuck,
            stopping = w.stopping OR mine.stopping
        FROM unnest(ids, epochs, budgets, stuck_jobs, are_stopping) AS mine (id, epoch, budget, stuck, stopping),
            LATERAL (SELECT FROM dramatiq.worker WHERE id = mine.id FOR NO KEY UPDATE SKIP LOCKED) AS unlocked
        WHERE w.id = mine.id
        RETURNING w.id, w.epoch = mine.epoch AS current, w.declaration
    )
    SELECT array_agg(id) FILTER (WHERE current), array_agg(DISTINCT declaration) INTO recorded, digests FROM beaten;
    IF cardinality(recorded) IS DISTINCT FROM cardinality(ids) THEN
        missed := ARRAY(SELECT unnest(ids) EXCEPT SELECT unnest(recorded));
    END IF;
    RETURN json_build_object(
        'now', date_part('epoch', clock_timestamp()),
        'missed', missed,
        'budgets', (
            SELECT coalesce(json_object_agg(queue_name, budget), '{}') FROM dramatiq.budget_override
            WHERE queue_name = ANY (queues)
        ),
        'cancelled', ARRAY(
            SELECT message_id FROM unnest(busy_queues) AS busy, dramatiq.queue
            WHERE state = 'consumed' AND queue_name = busy AND cancelled AND worker = ANY (ids)
        ),
        'undeclared', ARRAY(
            SELECT mine FROM unnest(digests) AS mine
            WHERE mine IS NOT NULL AND (SELECT true FROM dramatiq.declaration WHERE digest = mine) IS NULL
        ),
        'catalog_changed', (SELECT max(transaction) FROM dramatiq.catalog_change) IS NOT NULL,
        'next_ticks', dramatiq.next_ticks(ids, queues, clock_timestamp() + horizon)
    );
END
$$;

-- Which of these queues need a round trip: they have a ready job, or `release_held` will find something within
-- `horizon`. It leaves pauses and limits to the trip, and waits for no row's lock. It also returns the queues that
-- were slow to check, as they are while vacuum is held off, with the seconds that each took.
CREATE FUNCTION dramatiq.poll(queues text[], horizon interval) RETURNS TABLE (queue text, seconds float8)
LANGUAGE plpgsql SET enable_sort = off
SET lock_timeout = '1500ms' SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    until timestamptz := clock_timestamp() + horizon;
BEGIN
    RETURN QUERY
    SELECT name, date_part('epoch', ended - began) FROM (
        SELECT name, clock_timestamp() AS began, coalesce((
            SELECT run_at FROM dramatiq.queue WHERE state = 'queued' AND hold IS NULL AND queue_name = name
            ORDER BY kind, priority, coalesce(tenant, ''), run_at LIMIT 1
        ), (
            SELECT run_at FROM dramatiq.queue WHERE hold = 'time' AND queue_name = name AND run_at < until
            ORDER BY run_at LIMIT 1
        ), (
            SELECT due FROM dramatiq.changed_key WHERE queue_name = name AND due < until ORDER BY due LIMIT 1
        ), (
            SELECT due FROM dramatiq.postponed WHERE queue_name = name AND due < until ORDER BY due LIMIT 1
        ), (
            SELECT noted_at FROM dramatiq.changed_parent WHERE queue_name COLLATE "C" = name ORDER BY noted_at LIMIT 1
        ), (
            SELECT noted_at FROM dramatiq.dependency WHERE status = 'check' AND queue_name COLLATE "C" = name
            ORDER BY noted_at LIMIT 1
        )) AS found, clock_timestamp() AS ended
        FROM unnest(queues) AS name
    ) AS checked
    WHERE checked.found IS NOT NULL OR ended - began > interval '10 ms';
END
$$;

-- A worker's live sessions. A backend that started after the last heartbeat has only reused the pid. PostgreSQL hides
-- the start of another role's backend, so that one counts. The view pg_stat_activity is not used because it builds a
-- row for every backend at each call.
CREATE FUNCTION dramatiq.sessions_of(w dramatiq.worker) RETURNS SETOF integer
LANGUAGE sql AS $$
    SELECT pid FROM unnest(w.sessions) AS session, pg_stat_get_activity(session)
    WHERE pid = session AND coalesce(backend_start <= w.heartbeat_at, true)
$$;

-- Do the upkeep of queues that have no worker, whose jobs may hold up other queues' jobs, and remove what has expired.
CREATE FUNCTION dramatiq.tidy() RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off SET lock_timeout = '2s' AS $$
BEGIN
    IF NOT pg_try_advisory_xact_lock(hashtext('dramatiq.registry'), 0) OR NOT EXISTS (SELECT FROM dramatiq.worker) THEN
        RETURN;
    END IF;
    PERFORM dramatiq.stand_in();
    PERFORM dramatiq.forget_ended_pauses();
    PERFORM dramatiq.tidy_catalog();
END
$$;
