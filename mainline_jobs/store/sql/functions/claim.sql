-- Claiming. The worker decides which lanes get its threads, and says so in a request. `trip`, at the end of this
-- file, carries that out within the pauses, limits and keys. Its advisory locks end with the transaction, so they
-- work through a pooler.
--
-- A worker keeps its query plans, and may have made them while a table was empty. So the claim's queries spell many
-- conditions in a way that only the right index can serve. A cast such as `state::text`, a `coalesce` or an
-- `OFFSET 0` that changes no result is such a hint, and tests/store/plans fails without it.

-- One kind's ready jobs at one priority for one tenant, which is '' for none, from the time `head` on.
CREATE TYPE dramatiq.lane AS (
    kind text, priority integer, tenant text, head timestamptz,
    -- How many jobs to take from it.
    quota integer,
    -- Whether it is under a rate or a named limit. If a pause or a limit stops it, for how many seconds (-1 if that is
    -- not known), and whether its whole kind is stopped.
    rated boolean, wait float8, whole_kind boolean
);

-- store/claims.py describes the fields. Times are epoch seconds.
CREATE TYPE dramatiq.request AS (
    worker text, epoch integer, queue text, free integer, ahead integer, suspect_ok boolean,
    fair boolean, fleet_limit integer, tenant_limit integer, rates jsonb,
    kinds text[], priorities integer[], tenants text[], heads float8[], quotas integer[],
    held_since float8, horizon float8, running_since float8, running_age float8, running_before uuid[],
    census text, shared boolean, look json, version integer, tenants_here text[],
    -- `trip` fills this in: the own limits of the request's tenants, or NULL if no tenant of the queue has one.
    own_limits jsonb
);

-- Whether a worker may run a job. A suspect was running in two crashes, and a process runs only one at a time. A worker
-- of an older schema version would misread some jobs. Version 2's workers send no version.
CREATE FUNCTION dramatiq.may_run(crashes smallint, min_version smallint, suspect_ok boolean, version integer)
RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT (crashes <> 2 OR suspect_ok) AND (min_version IS NULL OR min_version <= coalesce(version, 2))
$$;

-- When each of a lane's jobs came due, and its cost.
CREATE FUNCTION dramatiq.jobs_of(of_queue text, lane dramatiq.lane, suspect_ok boolean, version integer)
RETURNS TABLE (run_at timestamptz, cost integer)
LANGUAGE sql STABLE AS $$
    SELECT run_at, cost FROM dramatiq.queue
    WHERE state = 'queued' AND hold IS NULL AND queue_name = of_queue AND kind = lane.kind
        AND priority = lane.priority AND coalesce(tenant, '') = lane.tenant AND run_at >= lane.head
        AND dramatiq.may_run(crashes, min_version, suspect_ok, version)
$$;

-- For a queue that is not fair: give the quotas to the oldest jobs across the lanes. A last lane with no
-- quota stands for all of those that were left out, so nothing is taken from beyond its head.
CREATE FUNCTION dramatiq.in_arrival_order(asked dramatiq.request, lanes dramatiq.lane[], wanted integer)
RETURNS dramatiq.lane[]
LANGUAGE plpgsql AS $$
DECLARE
    boundary dramatiq.lane := lanes[cardinality(lanes)];
    oldest integer[] := ARRAY(
        SELECT n FROM generate_subscripts(lanes, 1) AS n, LATERAL (
            SELECT run_at FROM dramatiq.jobs_of(asked.queue, lanes[n], asked.suspect_ok, asked.version)
            WHERE run_at <= CASE
                WHEN boundary.quota = 0 AND boundary.priority = lanes[n].priority THEN boundary.head ELSE 'infinity'
            END
            ORDER BY run_at LIMIT lanes[n].quota
        ) AS job
        ORDER BY lanes[n].priority, run_at LIMIT wanted
    );
BEGIN
    FOR n IN 1..cardinality(lanes) LOOP
        lanes[n].quota := cardinality(array_positions(oldest, n));
    END LOOP;
    RETURN lanes;
END
$$;

-- Lock each lane's oldest jobs, up to its quota, and return their ctids as `places`. From a `rated` lane, take only the
-- `admitted` ones. The first `free` jobs are for free threads, and up to `ahead` more are prefetched. Prefetching stops
-- at the first job that is large, is in a rated lane or has been in a crash, and `cut` says that it did.
CREATE FUNCTION dramatiq.pick(
    asked dramatiq.request, lanes dramatiq.lane[], admitted tid[], free integer, OUT places tid[], OUT cut boolean
)
LANGUAGE plpgsql AS $$
DECLARE
    may_prefetch boolean[];
    keyed boolean;
    unique_kinds text[];
    unique_keys text[];
    must_measure boolean;
    locked integer;
BEGIN
    -- MATERIALIZED: inlined, the planner may run this more than once and claim past the limit.
    WITH job AS MATERIALIZED (
        SELECT job.*, lane.rated FROM unnest(lanes) AS lane, LATERAL (
            SELECT ctid AS place, concurrency_key IS NOT NULL AS has_key,
                crashes = 2 OR pg_column_size(message) >= 1500 AS suspect_or_large, never_ahead, kind, unique_key
            FROM dramatiq.queue
            WHERE state = 'queued' AND hold IS NULL AND queue_name = asked.queue AND kind = lane.kind
                AND priority = lane.priority AND coalesce(tenant, '') = lane.tenant AND run_at >= lane.head
                AND dramatiq.may_run(crashes, min_version, asked.suspect_ok, asked.version)
            ORDER BY run_at LIMIT lane.quota
            FOR UPDATE SKIP LOCKED
        ) AS job
        WHERE NOT lane.rated OR place = ANY (admitted)
        LIMIT free + asked.ahead
    )
    SELECT array_agg(place), array_agg(NOT (suspect_or_large OR never_ahead OR rated)),
        bool_or(has_key), bool_or(suspect_or_large),
        array_agg(kind) FILTER (WHERE unique_key IS NOT NULL), array_agg(unique_key) FILTER (WHERE unique_key IS NOT NULL)
    INTO places, may_prefetch, keyed, must_measure, unique_kinds, unique_keys FROM job;
    locked := cardinality(places);

    IF locked > free THEN
        places := places[:coalesce(array_position(may_prefetch, false, free + 1) - 1, locked)];
    END IF;
    IF must_measure THEN
        -- One suspect at most, and about 4 MB. The messages are measured one by one, since that unpacks them.
        DECLARE
            bytes bigint := 0;
            suspects integer := 0;
        BEGIN
            FOR n IN 1..cardinality(places) LOOP
                SELECT bytes + octet_length(message::text), suspects + (crashes = 2)::integer INTO bytes, suspects
                FROM dramatiq.queue WHERE ctid = places[n];
                IF suspects > 1 OR bytes > 4e6 THEN
                    places := places[:n - (suspects > 1)::integer];
                    EXIT;
                END IF;
            END LOOP;
        END;
    END IF;
    cut := coalesce(cardinality(places) < locked, false);
    IF unique_keys IS NOT NULL THEN
        places := dramatiq.fold_picked(places, unique_kinds, unique_keys);
        -- A batch that has grown costs more than was admitted, so it is left for the next claim.
        IF cardinality(admitted) > 0 THEN
            places := ARRAY(
                SELECT place FROM unnest(places) AS place
                WHERE place = ANY (admitted) OR (SELECT cost IS NULL FROM dramatiq.queue WHERE ctid = place)
            );
        END IF;
    END IF;
    -- Each statement sees newer commits than the last. So these jobs, or the sends that were folded into them, may have
    -- come after a pause or a limit that the trip's earlier checks missed. The next trip goes by the new one.
    IF locked > 0 AND dramatiq.are_quotas_outdated(asked, lanes) THEN
        places := NULL;
        RETURN;
    END IF;
    IF keyed THEN
        places := dramatiq.grant_keys(places);
    END IF;
END
$$;

-- A group's one round trip, in the six steps that are numbered below. It returns the claimed jobs, and then a row
-- with no id, whose message is the report.
--
-- The settings last for the call only. They keep cached plans on their indexes, whatever size the table had
-- when they were made.
CREATE FUNCTION dramatiq.trip(
    request json, done_ids uuid[], done_claims bigint[], started_ago bigint[], ended_ago bigint[], outcomes json
) RETURNS TABLE (
    id text, kind text, priority integer, tenant text, run_at float8, scheduled_at float8, sent_at float8,
    attempt integer, crashes smallint, forced boolean, message text
)
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan SET lock_timeout = '2s'
AS $$
#variable_conflict use_column
DECLARE
    asked dramatiq.request := json_populate_record(NULL::dramatiq.request, request);
    free integer := asked.free;
    member boolean;
    closed boolean;  -- Nothing may be claimed.
    paused_for float8;
    has_own_limits boolean;
    dropped uuid[] := '{}';
    ended record;
    released record;
    unparked dramatiq.lane[] := '{}';
    seen record;
    found_lanes dramatiq.lane[] := '{}';
    looked json;
    counting boolean := false;
    census json;
    surprised boolean := false;
    lanes dramatiq.lane[];
    planned dramatiq.lane;
    admitted tid[];
    too_costly jsonb;
    picked record;
    cut boolean := false;
    token bigint;
    moment timestamptz;
    afterwards json;
BEGIN
    -- The lock holds off this group's rescue or rejoin until the claim has committed and they can see it.
    SELECT (SELECT wait FROM dramatiq.pause_of('queue', asked.queue)),
        EXISTS (SELECT FROM dramatiq.tenant_limit WHERE queue_name = asked.queue)
    INTO paused_for, has_own_limits
    FROM dramatiq.worker AS w WHERE w.id = asked.worker AND w.epoch = asked.epoch FOR KEY SHARE;
    member := FOUND;
    closed := NOT member OR paused_for IS NOT NULL OR free + asked.ahead = 0;

    -- 1. Store the outcomes. A job that ends may pass its concurrency key to a parked one.
    IF cardinality(done_ids) > 0 THEN
        ended := dramatiq.finish_plain(asked.queue, done_ids, done_claims, started_ago, ended_ago);
        dropped := ended.dropped;
        unparked := ended.unparked;
    END IF;
    IF outcomes IS NOT NULL THEN
        ended := dramatiq.end_claims(asked.queue, ARRAY(SELECT json_populate_recordset(NULL::dramatiq.outcome, outcomes)));
        dropped := dropped || ended.dropped;
        unparked := unparked || ended.unparked;
    END IF;

    -- 2. Release the jobs on hold that have come due.
    released := dramatiq.release_held(asked.queue, to_timestamp(asked.held_since), asked.horizon);

    -- 3. Apply the fleet limit. In a queue that limits its running jobs, claims take turns under a lock.
    IF NOT closed THEN
        counting := asked.census IS NOT NULL;
        IF has_own_limits THEN
            asked.tenant_limit := coalesce(asked.tenant_limit, 2147483647);
            SELECT coalesce(jsonb_object_agg(name, most), '{}') INTO asked.own_limits
            FROM unnest(asked.tenants || asked.tenants_here) AS name, dramatiq.own_limit(asked.queue, name);
        END IF;
        IF coalesce(asked.fleet_limit, asked.tenant_limit) IS NOT NULL THEN
            PERFORM pg_advisory_xact_lock(hashtext('dramatiq.fleet'), hashtext(asked.queue));
        END IF;
        -- If the clock has been set back, newer claims have times before `running_since`. The worker measures the
        -- age by its own clock, so going by that moves the start of the scan back by as much.
        asked.running_since := least(asked.running_since, date_part('epoch', clock_timestamp()) - asked.running_age);
        IF asked.fleet_limit IS NOT NULL THEN
            SELECT greatest(least(free, asked.fleet_limit - count(*)), 0) INTO free
            FROM dramatiq.running(asked.queue, to_timestamp(asked.running_since), asked.running_before);
            closed := free = 0;
        END IF;
    END IF;

    -- 4. Look for lanes and count other workers' jobs, for the worker's next plan.
    IF NOT closed AND asked.look IS NOT NULL THEN
        seen := dramatiq.look(asked, unparked);
        found_lanes := seen.lanes;
        looked := seen.report;
        surprised := seen.surprised;
    END IF;
    IF counting AND (asked.shared OR cardinality(found_lanes) > 1) THEN
        census := dramatiq.count_running(asked);
    END IF;

    -- 5. Claim from the plan's lanes, unless the look has shown that the plan is out of date.
    IF NOT (closed OR surprised) AND cardinality(asked.kinds) > 0 THEN
        lanes := ARRAY(
            SELECT (l.kind, l.priority, l.tenant, to_timestamp(l.head), l.quota, false, NULL, NULL)::dramatiq.lane
            FROM unnest(asked.kinds, asked.priorities, asked.tenants, asked.heads, asked.quotas)
                AS l (kind, priority, tenant, head, quota)
        );
        -- Jobs may have turned up before the place where the worker thinks that a lane begins. With very many
        -- lanes this is left to the next plan. worker/claiming/tuning.py keeps SPARE_LANES below the 64.
        IF cardinality(unparked) > 0 OR cardinality(found_lanes) BETWEEN 1 AND 64 THEN
            lanes := dramatiq.with_earliest_heads(lanes, unparked || found_lanes[:64]);
        END IF;
        IF NOT asked.fair AND cardinality(lanes) > 1 THEN
            lanes := dramatiq.in_arrival_order(asked, lanes, free + asked.ahead);
        END IF;
        lanes := dramatiq.within_limits(asked, lanes, claiming => true);
        FOREACH planned IN ARRAY lanes LOOP
            CONTINUE WHEN NOT planned.rated;
            SELECT * INTO lanes, admitted, too_costly FROM dramatiq.admit(asked, lanes);
            EXIT;
        END LOOP;
        picked := dramatiq.pick(asked, lanes, admitted, free);
        cut := picked.cut;

        IF cardinality(picked.places) > 0 THEN
            moment := clock_timestamp();
            -- The claim's number is the time in microseconds. Transaction ids would repeat in a restored database.
            token := extract(epoch FROM moment) * 1000000;
            IF cardinality(admitted) > 0 THEN
                PERFORM dramatiq.count_starts(asked, picked.places, too_costly);
            END IF;
            RETURN QUERY SELECT * FROM dramatiq.start_jobs(picked.places, free, asked.worker, token, moment);
        END IF;

        -- Where each lane begins now, which is NULL if it is empty.
        SELECT json_build_array(
            array_agg((
                SELECT date_part('epoch', job.run_at)
                FROM dramatiq.jobs_of(asked.queue, lane, asked.suspect_ok, asked.version) AS job
                ORDER BY job.run_at LIMIT 1
            )),
            array_agg(lane.quota), array_agg(lane.wait), array_agg(lane.whole_kind)
        ) INTO afterwards FROM unnest(lanes) AS lane;
    END IF;

    -- 6. Report.
    message := json_build_object(
        'member', member, 'claim', token, 'now', date_part('epoch', clock_timestamp()), 'dropped', dropped,
        'began', date_part('epoch', now()), 'again', least(released.again, nullif(paused_for, -1)),
        'behind', released.behind, 'own_limits', asked.own_limits,
        'held_seconds', released.seconds, 'surprised', surprised,
        'room', CASE WHEN NOT closed THEN free + asked.ahead ELSE 0 END, 'cut', cut, 'lanes', afterwards,
        'unparked', CASE WHEN cardinality(unparked) > 0 THEN dramatiq.lanes_as_json(unparked) END,
        'look', looked, 'census', census, 'too_costly', too_costly
    );
    RETURN NEXT;
END
$$;
