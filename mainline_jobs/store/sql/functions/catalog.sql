-- The catalog (declared_queue, route, rate_rule and schedule) follows from what the live workers declare.
-- Whatever touches either side leaves a mark. A heartbeat only looks for marks, and `reconcile` clears them.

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

-- A declaration, with the queues that its live workers serve as the keys of an object. NULL if it has none.
CREATE TYPE dramatiq.deploy AS (body jsonb, since timestamptz, serves jsonb);

-- Each name in one part of the declarations, with the entry that counts. A deploy that serves the entry's
-- queue comes first, so that work never moves to a queue before its workers are there; then one with any
-- worker; then the newest.
CREATE FUNCTION dramatiq.decided(part text, deploys dramatiq.deploy[]) RETURNS jsonb
LANGUAGE sql AS $$
    SELECT coalesce(jsonb_object_agg(key, value), '{}') FROM (
        SELECT DISTINCT ON (key) key, value
        FROM unnest(deploys) AS deploy, jsonb_each(body -> part),
            LATERAL (SELECT coalesce(serves ? (value ->> 'queue_name'), false) AS served) AS serving
        ORDER BY key, served DESC, serves IS NOT NULL DESC, since DESC
    ) AS entry
$$;

-- Bring the catalog into step, unless it is already or another worker is at it. SQL cannot read a cron line,
-- so this returns the specs whose first tick it needs, and is called again with those as `firsts`.
CREATE FUNCTION dramatiq.reconcile(firsts jsonb) RETURNS SETOF jsonb
LANGUAGE plpgsql SET lock_timeout = '1s' AS $$
DECLARE
    deploys dramatiq.deploy[];
    -- Nothing is forgotten when the last worker leaves, or while one has yet to say what it declares.
    may_forget boolean;
    queues jsonb;
    routes jsonb;
BEGIN
    IF NOT EXISTS (SELECT FROM dramatiq.catalog_change)
        OR NOT pg_try_advisory_xact_lock(hashtext('dramatiq.registry'), 0)
    THEN
        RETURN;
    END IF;
    -- Before reading, so that a change which this call does not see keeps its mark.
    DELETE FROM dramatiq.catalog_change;

    -- One statement, and so one view of the workers.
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

    -- By spec, since a join would loop over all of them for each schedule.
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
            -- From the row itself, which may have ticked since this statement began.
            next_tick = CASE
                WHEN old.spec - 'catch_up' = excluded.spec - 'catch_up' THEN old.next_tick
                ELSE excluded.next_tick
            END
    )
    SELECT DISTINCT spec FROM changed WHERE next_tick IS NULL;

    -- The mark of this call's own writes stays while a schedule is still to be stored.
    IF NOT FOUND THEN
        DELETE FROM dramatiq.catalog_change WHERE transaction = txid_current();
    END IF;
END
$$;

-- Announce a deploy ahead of its first worker, so that its queues and kinds can be paused or sent to.
-- It adds to what the live workers declare, and overrules none of it.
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
