-- Pauses, and the limits on running jobs and on starts.

-- A row if this is paused. OFFSET makes it one look-up by both columns for each name: a plan that was made while
-- nothing was paused would otherwise read every pause of the scope.
CREATE FUNCTION dramatiq.pause_of(its_scope text, its_name text) RETURNS TABLE (paused_at timestamptz)
LANGUAGE sql STABLE AS $$
    SELECT since FROM dramatiq.paused WHERE scope = its_scope AND name = its_name COLLATE "default" OFFSET 0
$$;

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

-- A kind's rate limits: those of every live worker, and the caller's `own` in case they are not stored yet.
CREATE FUNCTION dramatiq.rate_rules(of_kind text, for_tenant boolean, own jsonb)
RETURNS TABLE (count integer, period float8)
LANGUAGE sql STABLE AS $$
    SELECT count, date_part('epoch', period) FROM dramatiq.rate_rule WHERE kind = of_kind AND per_tenant = for_tenant
    UNION ALL
    SELECT (rule ->> 1)::integer, (rule ->> 2)::float8 FROM jsonb_array_elements(own -> of_kind) AS rule
    WHERE (rule ->> 0)::boolean = for_tenant
$$;

-- What starts are counted under: a kind, or one tenant's jobs of it.
CREATE FUNCTION dramatiq.rate_subject(kind text, tenant text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE tenant WHEN '' THEN kind ELSE kind || E'\x1e' || tenant END
$$;

-- How many of the next `wanted` starts the rate limits allow now, and if none, the seconds until they allow
-- one. With a tenant these are the limits for each tenant, and with '' those for the whole kind.
CREATE FUNCTION dramatiq.rate_allows(
    of_kind text, tenant text, own jsonb, wanted integer, OUT room integer, OUT wait float8
)
LANGUAGE plpgsql AS $$
DECLARE
    subject text := dramatiq.rate_subject(of_kind, tenant);
    moment timestamptz := clock_timestamp();
BEGIN
    -- Start number n is allowed once start number n - count has left the window.
    SELECT least(wanted, min(left_over)), max(seconds) FILTER (WHERE left_over = 0) INTO room, wait
    FROM dramatiq.rate_rules(of_kind, tenant <> '', own) AS rule,
    LATERAL (SELECT coalesce((SELECT max(number) FROM dramatiq.rate_start WHERE kind = subject), 0) - rule.count) AS edge (number),
    LATERAL (
        SELECT least(wanted, rule.count) - count(*), date_part('epoch', min(started_at) - moment) + rule.period
        FROM dramatiq.rate_start AS start
        WHERE kind = subject AND start.number > edge.number AND start.number <= edge.number + wanted
            AND started_at > moment - make_interval(secs => rule.period)
    ) AS window_of (left_over, seconds);
END
$$;

CREATE FUNCTION dramatiq.count_starts(asked dramatiq.request, places tid[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    used record;
    latest bigint;
BEGIN
    FOR used IN
        -- In the collation of rate_start's index, and not that of the jobs' columns.
        SELECT dramatiq.rate_subject(kind, tenant) COLLATE "default" AS subject, starts, rule.* FROM (
            SELECT kind, subject.tenant, count(*) AS starts
            FROM dramatiq.queue AS job, unnest(ARRAY['', job.tenant]) AS subject (tenant)
            WHERE job.ctid = ANY (places) AND subject.tenant IS NOT NULL GROUP BY 1, 2
        ) AS counted, LATERAL (
            SELECT max(count) AS count, max(period) AS period FROM dramatiq.rate_rules(kind, tenant <> '', asked.rates)
        ) AS rule
        WHERE rule.count IS NOT NULL
    LOOP
        latest := coalesce((SELECT max(number) FROM dramatiq.rate_start WHERE kind = used.subject), 0);
        -- More are kept, and for longer, than these limits need. The next deploy's may look further back.
        INSERT INTO dramatiq.rate_start (kind, number, started_at, expires_at)
        SELECT used.subject, latest + n, clock_timestamp(),
            CASE WHEN strpos(used.subject, E'\x1e') > 0 THEN now() + make_interval(secs => used.period + 3600) END
        FROM generate_series(1, used.starts) AS n;
        latest := latest - used.count - 1000;
        DELETE FROM dramatiq.rate_start WHERE kind = used.subject AND number > latest AND number <= latest + used.starts;
    END LOOP;
END
$$;

-- The same lanes, with their quotas cut to what pauses and limits allow. While `claiming`, what one lane is
-- given is not there for the next, and the rate limits stay locked until the claim commits.
CREATE FUNCTION dramatiq.within_limits(asked dramatiq.request, lanes dramatiq.lane[], claiming boolean)
RETURNS dramatiq.lane[]
LANGUAGE plpgsql AS $$
DECLARE
    kinds text[];
    tenants text[];
    paused_kinds text[];
    paused_tenants text[];
    rated text[];
    since timestamptz := to_timestamp(asked.running_since);
    long_running text[] := '{}';
    running bigint[];
    -- An entry for each start that has been given out.
    kinds_given text[] := '{}';
    tenants_given text[] := '{}';
    subjects_given text[] := '{}';
    given integer;
    lane dramatiq.lane;
    allowed record;
    result dramatiq.lane[] := '{}';
BEGIN
    IF cardinality(lanes) = 0 THEN
        RETURN lanes;
    END IF;
    SELECT l.kinds, l.tenants,
        ARRAY(SELECT kind FROM unnest(l.kinds) AS kind, dramatiq.pause_of('kind', kind)),
        ARRAY(SELECT tenant FROM unnest(l.tenants) AS tenant, dramatiq.pause_of('tenant', tenant)),
        ARRAY(SELECT kind FROM dramatiq.rate_rule WHERE kind = ANY (l.kinds))
    INTO kinds, tenants, paused_kinds, paused_tenants, rated
    FROM (SELECT array_agg(kind), array_agg(tenant) FROM unnest(lanes)) AS l (kinds, tenants);
    IF cardinality(paused_kinds || paused_tenants || rated) = 0 AND asked.tenant_limit IS NULL
        AND (asked.rates ?| kinds) IS NOT TRUE
    THEN
        RETURN lanes;
    END IF;

    IF asked.tenant_limit IS NOT NULL THEN
        IF cardinality(asked.running_before) > 0 THEN
            long_running := ARRAY(SELECT tenant FROM dramatiq.queue WHERE message_id = ANY (asked.running_before)
                AND state::text = 'consumed' AND queue_name = asked.queue AND mtime < since);
        END IF;
        running := ARRAY(
            SELECT cardinality(array_positions(long_running, name)) + (
                SELECT count(*) FROM dramatiq.queue
                WHERE claim IS NOT NULL AND queue_name = asked.queue AND tenant = name AND mtime >= since
            ) FROM unnest(tenants) AS name
        );
    END IF;

    FOREACH lane IN ARRAY lanes LOOP
        IF lane.kind = ANY (paused_kinds) OR lane.tenant = ANY (paused_tenants) THEN
            lane.wait := -1;
            lane.whole_kind := lane.kind = ANY (paused_kinds);
        ELSIF asked.tenant_limit IS NOT NULL AND lane.tenant <> '' THEN
            given := asked.tenant_limit - running[cardinality(result) + 1];
            lane.wait := CASE WHEN given <= 0 THEN -1 END;
            lane.quota := least(lane.quota, given - cardinality(array_positions(tenants_given, lane.tenant)));
        END IF;

        IF lane.wait IS NULL AND lane.quota > 0 AND (lane.kind = ANY (rated) OR asked.rates ? lane.kind) THEN
            lane.rated := true;
            IF claiming AND NOT pg_try_advisory_xact_lock(hashtext('dramatiq.rate'), hashtext(lane.kind)) THEN
                lane.wait := 0.005;
            ELSE
                given := cardinality(array_positions(kinds_given, lane.kind));
                allowed := dramatiq.rate_allows(lane.kind, '', asked.rates, lane.quota + given);
                lane.quota := allowed.room - given;
                lane.wait := allowed.wait;
            END IF;
            lane.whole_kind := lane.wait IS NOT NULL;
            IF lane.wait IS NULL AND lane.quota > 0 AND lane.tenant <> '' THEN
                given := cardinality(array_positions(subjects_given, dramatiq.rate_subject(lane.kind, lane.tenant)));
                allowed := dramatiq.rate_allows(lane.kind, lane.tenant, asked.rates, lane.quota + given);
                lane.quota := allowed.room - given;
                lane.wait := allowed.wait;
            END IF;
        END IF;

        IF lane.wait IS NOT NULL OR lane.quota < 0 THEN
            lane.quota := 0;
        ELSIF claiming AND asked.tenant_limit IS NOT NULL AND lane.tenant <> '' THEN
            tenants_given := tenants_given || array_fill(lane.tenant, ARRAY[lane.quota]);
        END IF;
        IF claiming AND lane.rated THEN
            kinds_given := kinds_given || array_fill(lane.kind, ARRAY[lane.quota]);
            subjects_given := subjects_given || array_fill(dramatiq.rate_subject(lane.kind, lane.tenant), ARRAY[lane.quota]);
        END IF;
        result := result || lane;
    END LOOP;
    RETURN result;
END
$$;
