-- Admitting jobs under rate limits and named limits. limit_rules.sql says which rules apply. Whoever admits or counts a
-- subject's jobs has its advisory lock until the claim commits, so the count is exact across queues and workers.
--
-- A kind that is refused joins the limit's line, and those behind it must leave room for its job. It leaves the line
-- when it starts one, or has none left to start. So kinds take turns, and cheap jobs cannot keep a costly one waiting.

-- Returns a row, with the seconds to wait, if a job of this cost does not fit a rate now. `rate_start` numbers each
-- start by the total cost so far. So the job fits once the start that has unit number `last + cost - count` has left
-- the window, which takes one look-up. A cost above the count needs the whole window.
CREATE FUNCTION dramatiq.rate_wait(subject text, count integer, period float8, wanted bigint) RETURNS TABLE (wait float8)
LANGUAGE sql STABLE AS $$
    SELECT wait FROM (
        SELECT max(number) + least(wanted, count) - count FROM dramatiq.rate_start WHERE kind = subject
    ) AS edge (unit), LATERAL (
        SELECT number - cost AS before, date_part('epoch', started_at - clock_timestamp()) + period AS wait
        FROM dramatiq.rate_start WHERE kind = subject AND number >= unit ORDER BY number LIMIT 1
    ) AS start
    WHERE period > 0 AND before < unit AND wait > 0
$$;

CREATE FUNCTION dramatiq.state_of(of_subject text) RETURNS SETOF dramatiq.limit_state
LANGUAGE sql STABLE AS $$
    SELECT * FROM dramatiq.limit_state WHERE subject = of_subject COLLATE "default" ORDER BY version DESC LIMIT 1
$$;

-- The jobs that are running under a concurrency. Ended jobs stay in `limit_state.running` until the next claim drops
-- them, so that no outcome, rescue or cancel has to.
CREATE FUNCTION dramatiq.running_under(of_subject text) RETURNS TABLE (id uuid)
LANGUAGE sql STABLE AS $$
    SELECT id FROM dramatiq.state_of(of_subject), unnest(running) AS id
    WHERE (SELECT claim IS NOT NULL FROM dramatiq.queue WHERE message_id = id)
$$;

-- Whether a kind has a ready job in this queue that no pause or rename stops. The `likely` job is tried first, since a
-- walk through the kind's lanes steps over dead index entries.
CREATE FUNCTION dramatiq.has_job_to_start(of_queue text, of_kind text, likely uuid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    after_priority bigint := -2147483649;
    after_tenant text := '';
BEGIN
    PERFORM FROM dramatiq.pause_of('queue', of_queue) UNION ALL SELECT FROM dramatiq.pause_of('kind', of_kind);
    IF FOUND OR dramatiq.stored_kind(of_kind) <> of_kind THEN
        RETURN false;
    END IF;
    IF (
        SELECT state = 'queued' AND hold IS NULL AND queue_name = of_queue AND NOT EXISTS (SELECT FROM dramatiq.pause_of('tenant', tenant))
        FROM dramatiq.queue WHERE message_id = likely
    ) THEN
        RETURN true;
    END IF;
    LOOP
        SELECT priority, coalesce(tenant, '') INTO after_priority, after_tenant FROM dramatiq.queue
        WHERE state = 'queued' AND hold IS NULL AND queue_name = of_queue AND kind = of_kind
            AND (priority, coalesce(tenant, '')) > (after_priority, after_tenant)
        ORDER BY 1, 2 LIMIT 1;
        EXIT WHEN NOT FOUND OR NOT EXISTS (SELECT FROM dramatiq.pause_of('tenant', after_tenant));
    END LOOP;
    RETURN after_priority IS NOT NULL;
END
$$;

-- The limit's line. A waiter is named by its queue, a space and its kind. It was last refused `ago` seconds ago, for a
-- job of that `cost`, and was told to ask again after `wait` seconds. Room is kept for it until then, and for
-- `patience` seconds more.
--
-- A waiter with no job to start is left out. Its room would go unused, and might be just what its jobs are waiting
-- for: an earlier job with the same concurrency key may need it.
CREATE FUNCTION dramatiq.line_of(of_subject text)
RETURNS TABLE (waiter text, waiting_kind text, since float8, cost integer, ago float8, wait float8, patience float8)
LANGUAGE sql STABLE AS $$
    SELECT key, kind, since, cost, abs(date_part('epoch', statement_timestamp()) - refused_at), wait, patience
    FROM dramatiq.state_of(of_subject), jsonb_each(line),
        jsonb_to_record(value) AS place (job uuid, since float8, cost integer, refused_at float8, wait float8, patience float8),
        substr(key, strpos(key, ' ') + 1) AS kind
    WHERE dramatiq.has_job_to_start(split_part(key, ' ', 1), kind, job)
$$;

-- Change a limit's running jobs, unless `now_running` is NULL, and its line. Each change inserts a row with the next
-- version. Updates to one row would make it ever slower to read while a transaction holds off vacuum. Waiters that
-- `line_of` leaves out are dropped, so one that comes back joins at the end.
CREATE FUNCTION dramatiq.change_limit(of_subject text, now_running uuid[], leaving text, joining jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    old dramatiq.limit_state;
BEGIN
    SELECT * INTO old FROM dramatiq.state_of(of_subject);
    IF now_running IS NOT NULL OR old.line ? leaving OR joining <> '{}' THEN
        IF old.line <> '{}' THEN
            old.line := (SELECT jsonb_object_agg(waiter, old.line -> waiter) FROM dramatiq.line_of(of_subject));
        END IF;
        WITH replaced AS (DELETE FROM dramatiq.limit_state WHERE subject = of_subject COLLATE "default" AND version = old.version)
        INSERT INTO dramatiq.limit_state VALUES (
            of_subject, coalesce(old.version, 0) + 1, coalesce(now_running, old.running, '{}'),
            coalesce(old.line, '{}') - leaving || joining
        );
    END IF;
END
$$;

-- Put a waiter in the line for this job, or keep its place. Returns the seconds after which it should ask again. That is
-- one at most, so that room is not kept for long for a worker that has gone. `seconds` is NULL when it waits for a
-- running job to end, and it then asks less often the longer it has waited.
CREATE FUNCTION dramatiq.join_line(subject text, me text, job uuid, its_cost integer, seconds float8) RETURNS float8
LANGUAGE plpgsql AS $$
DECLARE
    moment float8 := date_part('epoch', statement_timestamp());
    ready_for float8 := (SELECT moment - date_part('epoch', mtime) FROM dramatiq.queue WHERE message_id = job);
    old record;
BEGIN
    SELECT * INTO old FROM dramatiq.line_of(subject) WHERE waiter = me;
    seconds := coalesce(least(seconds, CASE WHEN seconds > 1 THEN 1 END), least(greatest((moment - old.since) / 4, 0.005), 0.5));
    PERFORM dramatiq.change_limit(subject, NULL, me, jsonb_build_object(me, jsonb_build_object(
        'job', job, 'since', coalesce(old.since, moment), 'cost', its_cost, 'refused_at', moment, 'wait', seconds,
        -- A waiter that came back late, though this job was ready, had no free thread. Keep its turn for twice that long
        -- next time, up to a minute, or it might never get one. The room is unused meanwhile.
        'patience', CASE WHEN old IS NULL THEN 1 ELSE least(greatest(old.patience, 2 * least(old.ago - old.wait, ready_for)), 60) END
    )));
    RETURN seconds;
END
$$;

-- Find the first of a lane's jobs, with these costs, that a rule refuses. If several rules refuse it, return the
-- narrowest, so that the job takes no place in a shared line while its own limit stops it. `running` and `given` are as
-- in `admit`.
CREATE FUNCTION dramatiq.first_refusal(
    own jsonb, lane dramatiq.lane, me text, costs integer[], running jsonb, given jsonb
) RETURNS TABLE (n bigint, subject text, per_tenant boolean, wait float8)
LANGUAGE sql STABLE AS $$
    SELECT n, subject, per_tenant, wait FROM dramatiq.rules_of(lane.kind, lane.tenant, own) AS rule, LATERAL (
        -- Under a concurrency each job weighs 1.
        SELECT coalesce(sum(weight), 0), coalesce(sum(weight) FILTER (WHERE ahead), 0) FROM (
            SELECT CASE period WHEN 0 THEN 1 ELSE cost END AS weight, waiter, ago < wait + patience AS kept,
                coalesce(since < min(since) FILTER (WHERE waiter = me) OVER (), true) AS ahead
            FROM dramatiq.line_of(subject) WHERE NOT per_tenant
        ) AS place WHERE kept AND waiter <> me
    ) AS line (everyone, ahead), LATERAL (
        -- After its first job, a kind is behind all of the others.
        SELECT n, CASE WHEN n > 1 OR given ? subject THEN everyone ELSE ahead END + CASE period
            WHEN 0 THEN (running ->> subject)::bigint + coalesce((given -> subject ->> 0)::bigint, 0) + n
            ELSE coalesce((given -> subject ->> 1)::bigint, 0) + sum(cost) OVER (ORDER BY n) - greatest(cost - count, 0)
        END
        FROM unnest(costs) WITH ORDINALITY AS job (cost, n)
    ) AS job (n, needed) LEFT JOIN dramatiq.rate_wait(subject, count, period, needed) ON true
    WHERE needed > count OR wait IS NOT NULL
    ORDER BY n, per_tenant DESC, limit_name, wait DESC NULLS LAST LIMIT 1
$$;

-- Lock the oldest jobs of the `rated` lanes, and cut the quotas to those that their limits have room for. A job
-- that can never fit is admitted at no cost, and `too_costly` maps its id to its error. The worker fails it without
-- running it, so that its callbacks are sent. Left waiting, it would hold up its lane for ever.
CREATE FUNCTION dramatiq.admit(
    asked dramatiq.request, INOUT lanes dramatiq.lane[], OUT admitted tid[], OUT too_costly jsonb
)
LANGUAGE plpgsql AS $$
DECLARE
    lane dramatiq.lane;
    me text;
    rules record;
    one text;
    places tid[];
    ids uuid[];
    costs integer[];
    largest integer;
    refusal record;
    total bigint;
    -- By subject: the jobs that were running, and the jobs and the cost that this claim has added.
    running jsonb := '{}';
    given jsonb := '{}';
    -- By kind, the wait of those that get no more. A tenant's cheap job must not take the room for another's costly one.
    stopped jsonb := '{}';
BEGIN
    admitted := '{}';
    FOR n IN 1..cardinality(lanes) LOOP
        lane := lanes[n];
        CONTINUE WHEN NOT lane.rated;
        me := asked.queue || ' ' || lane.kind;
        places := '{}';
        <<checking>>
        BEGIN
            -- These jobs are never prefetched. Admitting one more than the free threads makes `pick` report `cut`.
            EXIT checking WHEN stopped ? lane.kind OR cardinality(admitted) > asked.free;
            -- A tenant's rate is guarded by its kind's lock.
            SELECT coalesce(array_agg(DISTINCT subject), '{}') AS subjects, array_agg(subject) FILTER (WHERE period = 0) AS at_once,
                bool_and(pg_try_advisory_xact_lock(hashtext('dramatiq.rate'), hashtext(split_part(subject, E'\x1e', 1)))) AS locked
            INTO rules FROM dramatiq.rules_of(lane.kind, lane.tenant, asked.rates);
            IF NOT rules.locked THEN
                stopped := stopped || jsonb_build_object(lane.kind, 0.005);
                EXIT checking;
            END IF;
            FOREACH one IN ARRAY coalesce(rules.at_once, '{}') LOOP
                CONTINUE WHEN running ? one;
                running := running || jsonb_build_object(one, (SELECT count(*) FROM dramatiq.running_under(one)));
            END LOOP;

            -- A full limit may admit only one, so no more than 64 are locked for it.
            SELECT coalesce(array_agg(place), '{}'), array_agg(message_id), array_agg(cost) INTO places, ids, costs FROM (
                SELECT ctid AS place, message_id, coalesce(cost, 1) AS cost FROM dramatiq.queue
                WHERE state = 'queued' AND hold IS NULL AND queue_name = asked.queue AND kind = lane.kind
                    AND priority = lane.priority AND coalesce(tenant, '') = lane.tenant AND run_at >= lane.head
                    AND dramatiq.may_run(crashes, min_version, asked.suspect_ok, asked.version)
                ORDER BY run_at LIMIT least(lane.quota, asked.free + 1, 64) FOR UPDATE SKIP LOCKED
            ) AS job;
            largest := CASE WHEN 1 < ANY (costs) THEN dramatiq.largest_cost(lane.kind, lane.tenant, asked.rates) END;
            IF largest < ANY (costs) THEN
                FOR i IN 1..cardinality(places) LOOP
                    CONTINUE WHEN costs[i] <= largest;
                    SELECT coalesce(too_costly, '{}') || jsonb_build_object(message_id, format(
                        'It did not run: its cost is %s, and its rate limit now allows %s at most. Raise the limit and '
                        'retry it, or send the work in smaller jobs.', costs[i], largest
                    )) INTO too_costly FROM dramatiq.queue WHERE ctid = places[i];
                    costs[i] := 0;
                END LOOP;
            END IF;

            SELECT * INTO refusal FROM dramatiq.first_refusal(asked.rates, lane, me, costs, running, given);
            IF FOUND THEN
                places := places[:refusal.n - 1];
                -- If this claim has taken the room itself, the next one finds out for how long.
                IF refusal.n > 1 OR given ? refusal.subject THEN
                    stopped := stopped || CASE WHEN refusal.per_tenant THEN '{}' ELSE jsonb_build_object(lane.kind, NULL) END;
                ELSIF refusal.per_tenant THEN
                    lanes[n].wait := refusal.wait;
                ELSE
                    stopped := stopped || jsonb_build_object(
                        lane.kind, dramatiq.join_line(refusal.subject, me, ids[1], costs[1], refusal.wait)
                    );
                END IF;
            END IF;
            EXIT checking WHEN places = '{}';
            total := 0;
            FOR i IN 1..cardinality(places) LOOP
                total := total + costs[i];
            END LOOP;
            FOREACH one IN ARRAY rules.subjects LOOP
                given := given || jsonb_build_object(one, jsonb_build_array(
                    coalesce((given -> one ->> 0)::bigint, 0) + cardinality(places), coalesce((given -> one ->> 1)::bigint, 0) + total
                ));
            END LOOP;
        END;
        admitted := admitted || places;
        lanes[n].quota := cardinality(places);
        IF stopped ->> lane.kind IS NOT NULL THEN
            lanes[n].wait := stopped ->> lane.kind;
            lanes[n].whole_kind := true;
        END IF;
    END LOOP;
END
$$;

-- Count these locked jobs, which are about to start, against their limits. The `too_costly` ones will not run.
CREATE FUNCTION dramatiq.count_starts(asked dramatiq.request, places tid[], too_costly jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    used record;
    previous text;
    running uuid[];
    latest bigint;
BEGIN
    FOR used IN
        -- A subject comes once for each kind that has it. The earlier kinds' jobs are not yet marked as running.
        SELECT * FROM (
            SELECT kind, subject.tenant, array_agg(message_id) AS ids, array_agg(coalesce(cost, 1)) AS costs, sum(coalesce(cost, 1)) AS total
            FROM dramatiq.queue AS job, unnest(ARRAY['', job.tenant]) AS subject (tenant)
            WHERE job.ctid = ANY (places) AND subject.tenant IS NOT NULL AND (too_costly ? message_id::text) IS NOT TRUE
            GROUP BY 1, 2
        ) AS started, LATERAL (
            SELECT subject, limit_name, per_tenant, max(count) AS count, max(period) AS period, min(period) = 0 AS at_once
            FROM dramatiq.rules_of(kind, tenant, asked.rates) WHERE per_tenant = (tenant <> '') GROUP BY 1, 2, 3
        ) AS rule
        ORDER BY subject
    LOOP
        IF used.at_once AND used.subject IS DISTINCT FROM previous THEN
            running := ARRAY(SELECT id FROM dramatiq.running_under(used.subject));
            previous := used.subject;
        END IF;
        running := running || CASE WHEN used.at_once THEN used.ids END;
        IF NOT used.per_tenant THEN
            PERFORM dramatiq.change_limit(used.subject, CASE WHEN used.at_once THEN running END, asked.queue || ' ' || used.kind, '{}');
        END IF;
        CONTINUE WHEN used.period = 0;
        latest := coalesce((SELECT max(number) FROM dramatiq.rate_start WHERE kind = used.subject), 0);
        -- A service counts a call when it arrives, a little after the claim. So under a named limit a start counts
        -- from later on: by a twentieth of the period, or a second at most.
        INSERT INTO dramatiq.rate_start (kind, number, cost, started_at, expires_at)
        SELECT used.subject, latest + sum(cost) OVER (ORDER BY n), cost,
            clock_timestamp() + make_interval(secs => CASE used.limit_name WHEN '' THEN 0 ELSE least(used.period / 20, 1) END),
            CASE WHEN used.per_tenant THEN now() + make_interval(secs => used.period + 3600) END
        FROM unnest(used.costs) WITH ORDINALITY AS job (cost, n);
        -- More are kept, and for longer, than these limits need. The next deploy's may look further back.
        latest := latest - used.count - 1000;
        DELETE FROM dramatiq.rate_start WHERE kind = used.subject AND number > latest AND number <= latest + used.total;
    END LOOP;
END
$$;
