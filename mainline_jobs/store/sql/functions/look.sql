-- Finding the lanes that have ready jobs. worker/claiming/lane_discovery.py decides how far each look goes.

-- The lanes that follow `after` in the index, each with the time of its first job. After `most` of one kind's lanes
-- it skips to the next kind, or stops if `one_kind`. A lane costs one descent of the index, however long it is.
CREATE FUNCTION dramatiq.walk_lanes(asked dramatiq.request, after dramatiq.lane, most integer, one_kind boolean)
RETURNS dramatiq.lane[]
LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        WITH RECURSIVE step (kind, priority, tenant, head, n) AS (
            SELECT after.kind COLLATE "C", after.priority, after.tenant COLLATE "C", NULL::timestamptz, 0
            UNION ALL
            SELECT next.*, CASE WHEN next.kind = step.kind THEN step.n + 1 ELSE 1 END
            FROM step, LATERAL (
                SELECT kind, priority, coalesce(tenant, ''), run_at FROM dramatiq.queue
                WHERE state = 'queued' AND hold IS NULL AND queue_name = asked.queue
                    AND dramatiq.may_run(crashes, min_version, asked.suspect_ok, asked.version)
                    AND (kind, priority, coalesce(tenant, '')) > (
                        step.kind, CASE WHEN step.n < most THEN step.priority ELSE 2147483648 END, step.tenant
                    )
                ORDER BY 1, 2, 3, 4 LIMIT 1
            ) AS next
            WHERE NOT one_kind OR (step.kind = after.kind AND step.n < most)
        )
        SELECT (kind, priority, tenant, head, 1, false, NULL, NULL)::dramatiq.lane FROM step
        WHERE n > 0 AND (NOT one_kind OR kind = after.kind)
    );
END
$$;

-- In the form of FoundLane, in store/claims.py.
CREATE FUNCTION dramatiq.lanes_as_json(lanes dramatiq.lane[]) RETURNS json
LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_agg(json_build_array(kind, priority, tenant, date_part('epoch', head), wait, whole_kind)), '[]')
        FROM unnest(lanes)
    );
END
$$;

-- The same lanes, each from the earliest head that either list gives it.
CREATE FUNCTION dramatiq.with_earliest_heads(lanes dramatiq.lane[], found_lanes dramatiq.lane[]) RETURNS dramatiq.lane[]
LANGUAGE plpgsql AS $$
DECLARE
    found_lane dramatiq.lane;
    names text[] := ARRAY(SELECT concat_ws(E'\x1e', kind, priority, tenant) FROM unnest(lanes));
    n integer;
BEGIN
    FOREACH found_lane IN ARRAY found_lanes LOOP
        n := array_position(names, concat_ws(E'\x1e', found_lane.kind, found_lane.priority, found_lane.tenant));
        IF found_lane.head < lanes[n].head THEN
            lanes[n].head := found_lane.head;
        END IF;
    END LOOP;
    RETURN lanes;
END
$$;

-- Look, in store/claims.py, describes the fields.
CREATE TYPE dramatiq.looking AS (
    survey integer, since float8, kinds text[], priorities integer[], arrivals integer, flood_since float8,
    sweeps dramatiq.lane[], page integer,
    careful boolean, expected text[], ignored text[]
);

-- The worker made its plan before this look. So if the look finds a lane that the worker did not expect, and that
-- might have come first, the worker is `surprised`: the trip claims nothing, and the worker plans again.
CREATE FUNCTION dramatiq.look(
    asked dramatiq.request, unparked dramatiq.lane[],
    OUT lanes dramatiq.lane[], OUT report json, OUT surprised boolean
)
LANGUAGE plpgsql AS $$
DECLARE
    look dramatiq.looking := json_populate_record(NULL::dramatiq.looking, asked.look);
    since timestamptz := to_timestamp(look.since);
    began timestamptz := clock_timestamp();
    arrived bigint;
    main json;
    seconds float8;
    cursor dramatiq.lane;
    page dramatiq.lane[];
    pages json[] := '{}';
    last_priority integer := asked.priorities[cardinality(asked.priorities)];
BEGIN
    lanes := '{}';
    -- The survey, or else a try at each likely lane that has no tenant.
    IF look.survey IS NOT NULL THEN
        cursor := ('', -2147483648, '', NULL, NULL, NULL, NULL, NULL);
        lanes := dramatiq.walk_lanes(asked, cursor, look.survey, false);
    ELSIF since IS NOT NULL THEN
        lanes := ARRAY(
            SELECT (l.kind, l.priority, '', job.run_at, 1, false, NULL, NULL)::dramatiq.lane
            FROM unnest(look.kinds, look.priorities) AS l (kind, priority), LATERAL (
                SELECT run_at FROM dramatiq.queue
                WHERE state = 'queued' AND hold IS NULL AND queue_name = asked.queue AND kind = l.kind
                    AND priority = l.priority AND coalesce(tenant, '') = '' AND run_at >= since
                    AND dramatiq.may_run(crashes, min_version, asked.suspect_ok, asked.version)
                ORDER BY run_at LIMIT 1
            ) AS job
        );
    END IF;
    lanes := dramatiq.within_limits(asked, lanes, claiming => false);
    main := dramatiq.lanes_as_json(lanes);

    -- The tenants' latest arrivals.
    IF look.arrivals IS NOT NULL THEN
        SELECT coalesce(array_agg((kind, priority, tenant, head, 1, false, NULL, NULL)::dramatiq.lane), '{}'), sum(jobs)
        INTO page, arrived
        FROM (
            SELECT kind, priority, tenant, min(run_at) AS head, count(*) FILTER (
                WHERE mtime >= coalesce(to_timestamp(look.flood_since), since)
            ) AS jobs FROM (
                SELECT kind, priority, tenant, run_at, mtime FROM dramatiq.queue
                WHERE state = 'queued' AND hold IS NULL AND tenant IS NOT NULL AND queue_name = asked.queue
                    AND mtime >= since AND dramatiq.may_run(crashes, min_version, asked.suspect_ok, asked.version)
                ORDER BY mtime DESC LIMIT look.arrivals
            ) AS latest GROUP BY kind, priority, tenant
        ) AS lane;
        page := dramatiq.within_limits(asked, page, claiming => false);
        lanes := lanes || page;
    END IF;
    report := CASE WHEN arrived IS NOT NULL THEN dramatiq.lanes_as_json(page) ELSE '[]' END;
    seconds := date_part('epoch', clock_timestamp() - began);

    -- The sweeps' next pages.
    FOREACH cursor IN ARRAY coalesce(look.sweeps, '{}') LOOP
        page := dramatiq.walk_lanes(asked, cursor, look.page, true);
        pages := pages || dramatiq.lanes_as_json(dramatiq.within_limits(asked, page, claiming => false));
    END LOOP;

    SELECT look.careful AND EXISTS (
        SELECT FROM unnest(lanes || unparked) AS l
        WHERE l.wait IS NULL AND l.kind <> ALL (look.ignored) AND l.priority <= last_priority
            AND coalesce(concat_ws(E'\x1e', l.kind, l.priority, l.tenant) <> ALL (look.expected), l.priority < asked.priorities[1])
    ) INTO surprised;
    -- In a queue that is not fair, the oldest job may be among the arrivals that were too many to read.
    IF look.careful AND NOT asked.fair AND look.survey IS NULL AND arrived = look.arrivals THEN
        surprised := true;
    END IF;
    report := json_build_object(
        'lanes', main, 'arrivals', report, 'flooded', arrived = look.arrivals, 'seconds', seconds,
        'pages', pages, 'page_seconds', date_part('epoch', clock_timestamp() - began) - seconds
    );
END
$$;
