-- What stops a lane: pauses, and the limits on a queue's running jobs. admission.sql has rates and named limits.

-- A queue's running jobs. Every claim leaves a dead index entry, so the scan starts at `since`, and the few
-- jobs that have been running for longer are named in `before`. `count_running` works out both.
CREATE FUNCTION dramatiq.running(of_queue text, since timestamptz, before uuid[])
RETURNS TABLE (id uuid, kind text, tenant text, worker text, ahead boolean, mtime timestamptz)
LANGUAGE sql STABLE AS $$
    -- `cancelled` comes before the time in the index, so each of its values needs a scan of its own.
    SELECT message_id, kind, tenant, worker, ahead, mtime FROM dramatiq.queue
    WHERE state = 'consumed' AND queue_name = of_queue AND NOT cancelled AND mtime >= since
    UNION ALL
    SELECT message_id, kind, tenant, worker, ahead, mtime FROM dramatiq.queue
    WHERE state = 'consumed' AND queue_name = of_queue AND cancelled AND mtime >= since
    UNION ALL
    SELECT message_id, kind, tenant, worker, ahead, mtime FROM dramatiq.queue
    WHERE message_id = ANY (before) AND state::text = 'consumed' AND queue_name = of_queue AND mtime < since
$$;

-- Count other workers' running jobs, and say where later scans of running jobs can start: after all but the 32 oldest,
-- which it names. In a queue with a limit, claims take turns under a lock, so none can commit behind that place. In
-- other queues it allows 20 ms for a late commit, and a later one only makes the shares a little less even.
CREATE FUNCTION dramatiq.count_running(asked dramatiq.request) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    began timestamptz := clock_timestamp();
    since timestamptz := CASE WHEN asked.census = 'full' THEN '-infinity' ELSE to_timestamp(asked.running_since) END;
    next_since timestamptz := CASE
        WHEN coalesce(asked.fleet_limit, asked.tenant_limit) IS NULL THEN began - interval '20 ms' ELSE began
    END;
    times timestamptz[];
    oldest uuid[];
    others json;
BEGIN
    WITH job AS MATERIALIZED (SELECT * FROM dramatiq.running(asked.queue, since, asked.running_before))
    SELECT array_agg(id), array_agg(mtime), (
        SELECT coalesce(json_agg(json_build_array(kind, coalesce(tenant, ''), jobs)), '[]') FROM (
            SELECT kind, tenant, count(*) AS jobs FROM job
            -- Leave out a worker that is prefetching, since there is no telling which of its jobs have started. It
            -- shares its own threads evenly anyway. The 50 ms must be above HAND_BACK_AFTER in worker/claiming/tuning.py.
            WHERE worker <> asked.worker
                AND worker <> ALL (ARRAY(SELECT DISTINCT worker FROM job WHERE ahead AND mtime > began - interval '50 ms'))
            GROUP BY 1, 2
        ) AS held
    )
    INTO oldest, times, others FROM (SELECT id, mtime FROM job WHERE mtime < next_since ORDER BY mtime LIMIT 33) AS old;
    RETURN json_build_object(
        'others', others, 'before', coalesce(oldest[:32], '{}'), 'since', date_part('epoch', least(times[33], next_since)),
        'age', date_part('epoch', began - least(times[33], next_since)),
        'seconds', date_part('epoch', clock_timestamp() - began)
    );
END
$$;

-- Return the lanes with their quotas cut to what pauses and tenant limits allow, and marked if they are `rated`. When
-- `claiming`, each lane's quota reduces the room for the next, and the caller goes on to `admit`.
--
-- A look calls this without `claiming`. It does not check a kind's rates then, but repeats what `admit` last refused.
-- So a look and a claim never disagree about whether a kind is stopped.
CREATE FUNCTION dramatiq.within_limits(asked dramatiq.request, lanes dramatiq.lane[], claiming boolean)
RETURNS dramatiq.lane[]
LANGUAGE plpgsql AS $$
DECLARE
    kinds text[];
    tenants text[];
    -- By name, each with its wait.
    stopped_kinds jsonb;
    paused_tenants jsonb;
    rated text[];
    since timestamptz := to_timestamp(asked.running_since);
    long_running text[] := '{}';
    -- For each lane.
    tenant_waits float8[];
    room bigint[];
    tenants_given text[] := '{}';  -- An entry for each job.
    lane dramatiq.lane;
    result dramatiq.lane[] := '{}';
BEGIN
    IF cardinality(lanes) = 0 THEN
        RETURN lanes;
    END IF;
    -- Every claim asks, and often nothing is paused or limited.
    IF asked.tenant_limit IS NULL AND asked.rates = '{}' THEN
        PERFORM FROM dramatiq.paused UNION ALL SELECT FROM dramatiq.kind_name
        UNION ALL SELECT FROM dramatiq.rate_rule WHERE kind = ANY (ARRAY(SELECT kind FROM unnest(lanes))) LIMIT 1;
        IF NOT FOUND THEN
            RETURN lanes;
        END IF;
    END IF;
    SELECT l.kinds, l.tenants,
        (
            SELECT jsonb_object_agg(listed.kind, wait) FROM unnest(l.kinds) AS listed (kind), LATERAL (
                SELECT wait FROM dramatiq.pause_of('kind', listed.kind)
                UNION ALL
                -- A kind also stops while it is being renamed.
                SELECT -1 FROM dramatiq.kind_name WHERE name = listed.kind AND NOT may_start
            ) AS stop
            -- Usually nothing is stopped, and this saves a look-up for each lane.
            WHERE EXISTS (SELECT FROM dramatiq.paused WHERE scope = 'kind') OR EXISTS (SELECT FROM dramatiq.kind_name)
        ), (
            SELECT jsonb_object_agg(tenant, wait) FROM unnest(l.tenants) AS tenant, dramatiq.pause_of('tenant', tenant)
            WHERE EXISTS (SELECT FROM dramatiq.paused WHERE scope = 'tenant')
        ),
        ARRAY(SELECT kind FROM dramatiq.rate_rule WHERE kind = ANY (l.kinds))
    INTO kinds, tenants, stopped_kinds, paused_tenants, rated
    FROM (SELECT array_agg(kind), array_agg(tenant) FROM unnest(lanes)) AS l (kinds, tenants);
    IF cardinality(rated) > 0 OR asked.rates ?| kinds THEN
        SELECT coalesce(jsonb_object_agg(kind, wait), '{}') || coalesce(stopped_kinds, '{}') INTO stopped_kinds
        FROM (SELECT DISTINCT unnest(kinds)) AS listed (kind), dramatiq.rules_of(kind, '', asked.rates), LATERAL (
            SELECT wait - ago FROM dramatiq.line_of(subject) WHERE NOT claiming AND waiter = asked.queue || ' ' || kind AND ago < wait
            UNION ALL
            SELECT wait FROM dramatiq.pause_of('limit', limit_name)
        ) AS stop (wait);
        IF NOT claiming AND '' <> ANY (tenants) THEN
            WITH rule AS MATERIALIZED (
                SELECT kind, count, period FROM (SELECT DISTINCT unnest(kinds)) AS listed (kind),
                    dramatiq.rules_of(kind, 'any tenant', asked.rates)
                WHERE per_tenant
            )
            SELECT array_agg((
                SELECT max(wait) FROM rule, LATERAL (
                    SELECT cost FROM dramatiq.jobs_of(asked.queue, lanes[n], asked.suspect_ok, asked.version) ORDER BY run_at LIMIT 1
                ) AS first, dramatiq.rate_wait(dramatiq.rate_subject(kind, tenants[n]), count, period, coalesce(cost, 1))
                WHERE kind = kinds[n] AND tenants[n] <> ''
            )) INTO tenant_waits FROM generate_subscripts(lanes, 1) AS n;
        END IF;
    ELSIF coalesce(stopped_kinds, paused_tenants) IS NULL AND asked.tenant_limit IS NULL THEN
        RETURN lanes;
    END IF;

    IF asked.tenant_limit IS NOT NULL THEN
        IF cardinality(asked.running_before) > 0 THEN
            long_running := ARRAY(SELECT tenant FROM dramatiq.queue WHERE message_id = ANY (asked.running_before)
                AND state::text = 'consumed' AND queue_name = asked.queue AND mtime < since);
        END IF;
        room := ARRAY(
            SELECT coalesce((SELECT most FROM dramatiq.own_limit(asked.queue, name)), asked.tenant_limit)
                - cardinality(array_positions(long_running, name)) - (
                    SELECT count(*) FROM dramatiq.queue
                    WHERE claim IS NOT NULL AND queue_name = asked.queue AND tenant = name AND mtime >= since
                )
            FROM unnest(tenants) AS name
        );
    END IF;

    FOREACH lane IN ARRAY lanes LOOP
        lane.whole_kind := coalesce(stopped_kinds ? lane.kind, false);
        lane.wait := coalesce(stopped_kinds ->> lane.kind, paused_tenants ->> lane.tenant);
        IF lane.wait IS NULL AND asked.tenant_limit IS NOT NULL AND lane.tenant <> '' THEN
            lane.wait := CASE WHEN room[cardinality(result) + 1] <= 0 THEN -1 END;
            lane.quota := least(lane.quota, room[cardinality(result) + 1] - cardinality(array_positions(tenants_given, lane.tenant)));
        END IF;
        lane.rated := lane.wait IS NULL AND lane.quota > 0 AND (lane.kind = ANY (rated) OR coalesce(asked.rates ? lane.kind, false));
        lane.wait := coalesce(lane.wait, tenant_waits[cardinality(result) + 1]);

        IF lane.wait IS NOT NULL OR lane.quota < 0 THEN
            lane.quota := 0;
        ELSIF claiming AND asked.tenant_limit IS NOT NULL AND lane.tenant <> '' THEN
            tenants_given := tenants_given || array_fill(lane.tenant, ARRAY[lane.quota]);
        END IF;
        result := result || lane;
    END LOOP;
    RETURN result;
END
$$;

-- Whether the quotas are out of date: a lane that has one has been paused, or its tenant's own limit has changed.
CREATE FUNCTION dramatiq.are_quotas_outdated(asked dramatiq.request, lanes dramatiq.lane[]) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    -- Every claim asks, and usually there are no pauses or own limits.
    IF asked.own_limits IS NULL AND NOT EXISTS (SELECT FROM dramatiq.paused UNION ALL SELECT FROM dramatiq.tenant_limit) THEN
        RETURN false;
    END IF;
    RETURN EXISTS (
        SELECT FROM unnest(lanes) AS lane LEFT JOIN dramatiq.own_limit(asked.queue, lane.tenant) ON true
        WHERE quota > 0 AND most IS DISTINCT FROM (asked.own_limits ->> lane.tenant)::integer
    ) OR EXISTS (
        SELECT FROM (
            SELECT 'queue', asked.queue
            UNION SELECT 'kind', kind FROM unnest(lanes) WHERE quota > 0
            UNION SELECT 'tenant', tenant FROM unnest(lanes) WHERE quota > 0
            UNION SELECT 'limit', limit_name FROM unnest(lanes) AS lane, dramatiq.rules_of(lane.kind, '', asked.rates)
            WHERE quota > 0 AND rated
        ) AS named (scope, name), dramatiq.pause_of(scope, name)
    );
END
$$;

-- Returns a row if the tenant has its own limit in the queue. `pause_of` explains the OFFSET.
CREATE FUNCTION dramatiq.own_limit(of_queue text, its_tenant text) RETURNS TABLE (most integer)
LANGUAGE sql STABLE AS $$
    SELECT most FROM dramatiq.tenant_limit
    WHERE queue_name = of_queue COLLATE "default" AND tenant = its_tenant COLLATE "default" OFFSET 0
$$;
