-- The catalog is the database's copy of the app's queues, routes, limits and schedules: the tables declared_queue,
-- route, rate_rule and schedule. `reconcile` derives it from the declarations of the live workers' deploys.
--
-- Triggers insert a mark in catalog_change whenever the workers, the declarations or the catalog change. A heartbeat
-- only looks for a mark, and `reconcile` clears them. So a missed or foreign write is repaired, and that costs nothing
-- while nothing changes.

CREATE FUNCTION dramatiq.mark_catalog() RETURNS trigger
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO dramatiq.catalog_change VALUES (txid_current()) ON CONFLICT DO NOTHING;
    RETURN NULL;
END
$$;

CREATE TRIGGER worker_changed AFTER INSERT OR DELETE OR TRUNCATE ON dramatiq.worker
FOR EACH STATEMENT EXECUTE FUNCTION dramatiq.mark_catalog();
CREATE TRIGGER declaration_changed AFTER INSERT OR UPDATE OR DELETE ON dramatiq.declaration
FOR EACH ROW EXECUTE FUNCTION dramatiq.mark_catalog();
CREATE TRIGGER declared_queue_changed AFTER INSERT OR UPDATE OR DELETE OR TRUNCATE ON dramatiq.declared_queue
FOR EACH STATEMENT EXECUTE FUNCTION dramatiq.mark_catalog();
CREATE TRIGGER route_changed AFTER INSERT OR UPDATE OR DELETE OR TRUNCATE ON dramatiq.route
FOR EACH STATEMENT EXECUTE FUNCTION dramatiq.mark_catalog();
CREATE TRIGGER rate_rule_changed AFTER INSERT OR UPDATE OR DELETE OR TRUNCATE ON dramatiq.rate_rule
FOR EACH STATEMENT EXECUTE FUNCTION dramatiq.mark_catalog();
CREATE TRIGGER schedule_changed
AFTER INSERT OR UPDATE OF kind, queue_name, spec, overlap OR DELETE OR TRUNCATE ON dramatiq.schedule
FOR EACH STATEMENT EXECUTE FUNCTION dramatiq.mark_catalog();

-- A declaration. `serves` is an object whose keys are the queues that its live workers serve, or NULL if it has no
-- workers.
CREATE TYPE dramatiq.deploy AS (body jsonb, since timestamptz, serves jsonb);

-- Merge one part of the declarations ('queues' or 'routes') into one object. Where deploys disagree about a name,
-- prefer a deploy that serves the entry's queue, so that work never moves to a queue before its workers are there. Next
-- prefer a deploy that has any worker, and then the newest.
CREATE FUNCTION dramatiq.decided(part text, deploys dramatiq.deploy[]) RETURNS jsonb
LANGUAGE sql AS $$
    SELECT coalesce(jsonb_object_agg(key, value), '{}') FROM (
        SELECT DISTINCT ON (key) key, value
        FROM unnest(deploys) AS deploy, jsonb_each(body -> part),
            LATERAL (SELECT coalesce(serves ? (value ->> 'queue_name'), false) AS served) AS serving
        ORDER BY key, served DESC, serves IS NOT NULL DESC, since DESC
    ) AS entry
$$;

-- Bring the catalog into line with the declarations, unless nothing has changed or another worker is doing so. SQL
-- cannot work out a cron line's first tick, so this returns the specs of new schedules, and the worker calls it again
-- with their first ticks in `firsts`.
CREATE FUNCTION dramatiq.reconcile(firsts jsonb) RETURNS SETOF jsonb
LANGUAGE plpgsql SET lock_timeout = '1s' AS $$
DECLARE
    deploys dramatiq.deploy[];
    -- Whether to delete what no deploy declares. It is false when no worker is left, and while a worker has yet to
    -- store its declaration.
    may_forget boolean;
    queues jsonb;
    routes jsonb;
BEGIN
    IF NOT EXISTS (SELECT FROM dramatiq.catalog_change)
        OR NOT pg_try_advisory_xact_lock(hashtext('dramatiq.registry'), 0)
    THEN
        RETURN;
    END IF;
    -- Clear the marks before reading, so that a change which this call does not see keeps its mark.
    DELETE FROM dramatiq.catalog_change;

    -- This is one statement, so that all of its parts see the same workers.
    WITH live AS (
        SELECT declaration AS digest, jsonb_object_agg(queue_name, true) AS serves
        FROM dramatiq.worker WHERE declaration IS NOT NULL GROUP BY declaration
    ), arrived AS (
        UPDATE dramatiq.declaration SET expected_until = NULL
        WHERE expected_until IS NOT NULL AND digest IN (SELECT digest FROM live)
    ), departed AS (
        DELETE FROM dramatiq.declaration WHERE expected_until IS NULL AND digest NOT IN (SELECT digest FROM live)
    )
    SELECT
        ARRAY(
            SELECT (body, since, serves)::dramatiq.deploy FROM dramatiq.declaration LEFT JOIN live USING (digest)
            WHERE serves IS NOT NULL OR expected_until IS NOT NULL
        ),
        EXISTS (SELECT FROM live) AND NOT EXISTS (SELECT digest FROM live EXCEPT SELECT digest FROM dramatiq.declaration)
    INTO deploys, may_forget;
    deploys := dramatiq.choose_names(deploys);

    PERFORM dramatiq.settle_retention(deploys);
    queues := dramatiq.decided('queues', deploys);
    DELETE FROM dramatiq.declared_queue AS stored WHERE CASE
        WHEN queues ? name THEN stored <> jsonb_populate_record(NULL::dramatiq.declared_queue, queues -> name)
        ELSE may_forget
    END;
    INSERT INTO dramatiq.declared_queue
    SELECT wanted.* FROM jsonb_each(queues), jsonb_populate_record(NULL::dramatiq.declared_queue, value) AS wanted
    ON CONFLICT DO NOTHING;

    PERFORM dramatiq.reconcile_rules(deploys, may_forget);

    routes := dramatiq.decided('routes', deploys);
    DELETE FROM dramatiq.route AS stored WHERE CASE
        WHEN routes ? kind THEN stored <> jsonb_populate_record(NULL::dramatiq.route, routes -> kind)
        ELSE may_forget
    END;
    INSERT INTO dramatiq.route
    SELECT wanted.* FROM jsonb_each(routes), jsonb_populate_record(NULL::dramatiq.route, value) AS wanted
    ON CONFLICT DO NOTHING;

    -- A schedule begins with its deploy's first worker, and not when the deploy is announced.
    deploys := ARRAY(SELECT deploy FROM unnest(deploys) AS deploy WHERE serves IS NOT NULL);
    routes := dramatiq.decided('routes', deploys);
    WITH removed AS (
        DELETE FROM dramatiq.schedule
        WHERE may_forget AND coalesce(NOT routes -> kind ? 'spec', true)
        RETURNING *
    )
    INSERT INTO dramatiq.lapsed_schedule
    SELECT kind, spec, next_tick, last_tick, last_job, now() + interval '1 hour' FROM removed WHERE NOT routes ? kind
    ON CONFLICT DO NOTHING;

    -- Make an object keyed by spec, because a join would loop over all of the specs for each schedule.
    firsts := (SELECT jsonb_object_agg((value -> 'spec')::text, value -> 'tick') FROM jsonb_array_elements(firsts));
    RETURN QUERY
    WITH revived AS (
        DELETE FROM dramatiq.lapsed_schedule WHERE routes ? kind RETURNING *
    ), changed AS (
        SELECT wanted.kind, wanted.queue_name, wanted.spec, wanted.overlap, revived.last_tick, revived.last_job,
            -- Only a change of timing starts a schedule afresh.
            CASE
                WHEN stored.spec - 'catch_up' = wanted.spec - 'catch_up' THEN stored.next_tick
                WHEN revived.spec - 'catch_up' = wanted.spec - 'catch_up' THEN revived.next_tick
                ELSE (firsts ->> wanted.spec::text)::timestamptz
            END AS next_tick
        FROM jsonb_each(routes) CROSS JOIN jsonb_populate_record(NULL::dramatiq.schedule, value) AS wanted
        LEFT JOIN dramatiq.schedule AS stored ON stored.kind = wanted.kind
        LEFT JOIN revived ON revived.kind = wanted.kind
        WHERE value ? 'spec' AND (stored.queue_name, stored.spec, stored.overlap)
            IS DISTINCT FROM (wanted.queue_name, wanted.spec, wanted.overlap)
    ), written AS (
        INSERT INTO dramatiq.schedule AS old (kind, queue_name, spec, overlap, last_tick, last_job, next_tick)
        SELECT * FROM changed WHERE next_tick IS NOT NULL
        ON CONFLICT (kind) DO UPDATE
        SET queue_name = excluded.queue_name, spec = excluded.spec, overlap = excluded.overlap,
            held_until = NULL, error = NULL,
            -- Read the row itself, since the schedule may have ticked since this statement began.
            next_tick = CASE
                WHEN old.spec - 'catch_up' = excluded.spec - 'catch_up' THEN old.next_tick
                ELSE excluded.next_tick
            END
    )
    SELECT DISTINCT spec FROM changed WHERE next_tick IS NULL;

    -- This call's own writes have left a mark. Keep it only if a schedule still needs its first tick.
    IF NOT FOUND THEN
        DELETE FROM dramatiq.catalog_change WHERE transaction = txid_current();
    END IF;
END
$$;

-- Store a deploy's declaration before its first worker starts, so that its queues and kinds can be paused or sent to.
-- It adds to what the live workers declare, and overrules none of it. It lapses if no worker comes `within` that time.
-- With `instead`, it replaces earlier announcements.
CREATE FUNCTION dramatiq.announce(my_digest text, my_body jsonb, within interval, instead boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('dramatiq.registry'), 0);
    UPDATE dramatiq.declaration SET expected_until = NULL WHERE instead AND expected_until IS NOT NULL;
    INSERT INTO dramatiq.declaration AS old VALUES (my_digest, my_body, clock_timestamp(), now() + within)
    ON CONFLICT (digest) DO UPDATE
    SET expected_until = greatest(old.expected_until, excluded.expected_until),
        since = CASE
            WHEN EXISTS (SELECT FROM dramatiq.worker WHERE declaration = my_digest) THEN old.since
            ELSE excluded.since
        END;
    PERFORM dramatiq.reconcile('[]');
END
$$;

-- Remove lapsed announcements, the saved ticks of dropped schedules and workers' old error reports, and then reconcile.
CREATE FUNCTION dramatiq.tidy_catalog() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE dramatiq.declaration SET expected_until = NULL WHERE expected_until < now();
    DELETE FROM dramatiq.lapsed_schedule WHERE good_until < now();
    DELETE FROM dramatiq.trouble WHERE good_until < now();
    -- After a rollback there may be only the last release's workers, which do not call this themselves.
    IF NOT EXISTS (SELECT FROM dramatiq.worker WHERE version >= 3) THEN
        PERFORM dramatiq.rename_some();
    END IF;
    PERFORM dramatiq.reconcile('[]');
END
$$;
