-- Admitting jobs under rate limits and named limits. limit_rules.sql says which rules apply. Whoever admits or counts a
-- subject's jobs has its advisory lock until the claim commits, so the count is exact across queues and workers.
--
-- A kind that is refused joins the limit's line, and those behind it must leave room for its job. It leaves the line
-- when it starts one. So kinds take turns, and cheap jobs cannot keep a costly one waiting.

-- A row if a job of this cost does not fit a rate now, with the seconds until it does. Starts are numbered by their
-- cost so far, so it fits once the start that has unit number `last + cost - count` has left the window. A cost above
-- the count needs the whole window.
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

CREATE FUNCTION dramatiq.running_under(of_subject text) RETURNS TABLE (id uuid)
LANGUAGE sql STABLE AS $$
    SELECT id FROM dramatiq.state_of(of_subject), unnest(running) AS id
    WHERE (SELECT claim IS NOT NULL FROM dramatiq.queue WHERE message_id = id)
$$;

-- A waiter is a queue's name, a space and a kind. It was last refused `ago` seconds ago, for a job of that `cost`, and
-- told to ask again after `wait`. Room is kept for it until then, and for `patience` seconds more.
CREATE FUNCTION dramatiq.line_of(of_subject text)
RETURNS TABLE (waiter text, since float8, cost integer, ago float8, wait float8, patience float8)
LANGUAGE sql STABLE AS $$
    SELECT key, since, cost, abs(date_part('epoch', statement_timestamp()) - refused_at), wait, patience
    FROM dramatiq.state_of(of_subject), jsonb_each(line),
        jsonb_to_record(value) AS place (since float8, cost integer, refused_at float8, wait float8, patience float8)
$$;

-- `now_running` is NULL to leave those as they are.
CREATE FUNCTION dramatiq.change_limit(of_subject text, now_running uuid[], leaving text[], joining jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    old dramatiq.limit_state;
BEGIN
    SELECT * INTO old FROM dramatiq.state_of(of_subject);
    IF now_running IS NOT NULL OR old.line ?| leaving OR joining <> '{}' THEN
        WITH replaced AS (DELETE FROM dramatiq.limit_state WHERE subject = of_subject COLLATE "default" AND version = old.version)
        INSERT INTO dramatiq.limit_state VALUES (
            of_subject, coalesce(old.version, 0) + 1, coalesce(now_running, old.running, '{}'),
            coalesce(old.line, '{}') - leaving || joining
        );
    END IF;
END
$$;

-- Put a waiter in the line, or keep its place. Returns when it should ask again: within a second, so that room is not
-- kept for long for a job that has gone. With no telling when a job will end, it asks the less often the longer it waits.
CREATE FUNCTION dramatiq.join_line(subject text, me text, its_cost integer, seconds float8) RETURNS float8
LANGUAGE plpgsql AS $$
DECLARE
    moment float8 := date_part('epoch', statement_timestamp());
    old record;
BEGIN
    SELECT * INTO old FROM dramatiq.line_of(subject) WHERE waiter = me;
    seconds := coalesce(least(seconds, CASE WHEN seconds > 1 THEN 1 END), least(greatest((moment - old.since) / 4, 0.005), 0.5));
    PERFORM dramatiq.change_limit(subject, NULL, '{}', jsonb_build_object(me, jsonb_build_object(
        'since', coalesce(old.since, moment), 'cost', its_cost, 'refused_at', moment, 'wait', seconds,
        -- One that came back late had no thread free. It gets longer next time, or it might never meet its turn.
        'patience', least(greatest(old.patience, 2 * (old.ago - old.wait), 1), 60)
    )));
    RETURN seconds;
END
$$;

-- A deploy has lowered a rate, and this locked job can never fit it. Waiting would hold up its lane for ever.
CREATE FUNCTION dramatiq.reject_too_costly(asked dramatiq.request, place tid, its_cost integer, largest integer) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    outcome dramatiq.outcome;
BEGIN
    outcome.claim := extract(epoch FROM clock_timestamp()) * 1000000;
    SELECT id INTO outcome.id FROM dramatiq.start_jobs(ARRAY[place], 1, asked.worker, outcome.claim, clock_timestamp());
    outcome.ending := 'dead';
    outcome.error_type := 'CostTooHigh';
    outcome.error := format(
        'It did not run: its cost is %s, and its rate limit now allows %s at most. Raise the limit and retry it, '
        'or send the work in smaller jobs.', its_cost, largest
    );
    outcome.traceback := '';
    PERFORM dramatiq.end_claims(asked.queue, ARRAY[outcome]);
END
$$;

-- Lock the oldest jobs of the `rated` lanes for as long as their limits have room, and cut the quotas to those.
CREATE FUNCTION dramatiq.admit(asked dramatiq.request, INOUT lanes dramatiq.lane[], OUT admitted tid[])
LANGUAGE plpgsql AS $$
DECLARE
    lane dramatiq.lane;
    me text;
    job record;
    refusal record;
    largest integer;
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
        lanes[n].quota := 0;
        -- A tenant's count goes under its kind's lock.
        IF NOT stopped ? lane.kind AND EXISTS (
            SELECT FROM dramatiq.rules_of(lane.kind, lane.tenant, asked.rates) AS rule
            WHERE NOT pg_try_advisory_xact_lock(hashtext('dramatiq.rate'), hashtext(split_part(rule.subject, E'\x1e', 1)))
        ) THEN
            stopped := stopped || jsonb_build_object(lane.kind, 0.005);
        END IF;

        IF NOT stopped ? lane.kind THEN
            -- A statement of its own, so that it sees what each lock's last holder committed.
            SELECT running || coalesce(jsonb_object_agg(subject, (SELECT count(*) FROM dramatiq.running_under(subject))), '{}')
            INTO running FROM dramatiq.rules_of(lane.kind, '', asked.rates) WHERE period = 0 AND NOT running ? subject;
            -- None of these is prefetched. One more than the free threads has `pick` say so.
            FOR job IN
                SELECT ctid AS place, coalesce(cost, 1) AS cost FROM dramatiq.queue
                WHERE state = 'queued' AND hold IS NULL AND queue_name = asked.queue AND kind = lane.kind
                    AND priority = lane.priority AND coalesce(tenant, '') = lane.tenant AND run_at >= lane.head
                    AND dramatiq.may_run(crashes, min_version, asked.suspect_ok, asked.version)
                ORDER BY run_at LIMIT least(lane.quota, asked.free + 1) FOR UPDATE SKIP LOCKED
            LOOP
                largest := CASE WHEN job.cost > 1 THEN dramatiq.largest_cost(lane.kind, lane.tenant, asked.rates) END;
                IF job.cost > largest THEN
                    PERFORM dramatiq.reject_too_costly(asked, job.place, job.cost, largest);
                    CONTINUE;
                END IF;

                -- The narrowest rule that refuses, so that a job holds no place in a line while something else stops it.
                SELECT subject, per_tenant, wait, refuses, jsonb_object_agg(
                    subject, jsonb_build_array(added.jobs + 1, added.cost + job.cost)
                ) OVER () AS counted INTO refusal
                FROM dramatiq.rules_of(lane.kind, lane.tenant, asked.rates) AS rule, LATERAL (
                    SELECT coalesce((given -> subject ->> 0)::bigint, 0), coalesce((given -> subject ->> 1)::bigint, 0)
                ) AS added (jobs, cost), LATERAL (
                    -- After its first job, a kind is behind all of the others.
                    SELECT added.jobs + count(*) + 1, added.cost + coalesce(sum(cost), 0) + least(job.cost, rule.count)
                    FROM dramatiq.line_of(subject)
                    WHERE NOT per_tenant AND waiter <> me AND ago < wait + patience
                        AND (added.jobs > 0 OR since < ALL (SELECT since FROM dramatiq.line_of(subject) WHERE waiter = me))
                ) AS needed (jobs, cost)
                LEFT JOIN dramatiq.rate_wait(subject, count, period, needed.cost) ON true, LATERAL (
                    SELECT wait IS NOT NULL
                        OR count < CASE period WHEN 0 THEN (running ->> subject)::bigint + needed.jobs ELSE needed.cost END
                ) AS verdict (refuses)
                ORDER BY refuses DESC NULLS LAST, per_tenant DESC, limit_name, wait DESC NULLS LAST LIMIT 1;

                IF refusal.refuses IS NOT TRUE THEN
                    given := given || coalesce(refusal.counted, '{}');
                    admitted := admitted || job.place;
                    lanes[n].quota := lanes[n].quota + 1;
                    CONTINUE;
                END IF;
                -- If this claim has taken the room itself, the next one finds out for how long.
                IF refusal.per_tenant THEN
                    lanes[n].wait := CASE WHEN NOT given ? refusal.subject THEN refusal.wait END;
                ELSE
                    stopped := stopped || jsonb_build_object(lane.kind, CASE WHEN NOT given ? refusal.subject
                        THEN dramatiq.join_line(refusal.subject, me, job.cost, refusal.wait) END);
                END IF;
                EXIT;
            END LOOP;
        END IF;
        IF stopped ->> lane.kind IS NOT NULL THEN
            lanes[n].wait := stopped ->> lane.kind;
            lanes[n].whole_kind := true;
        END IF;
    END LOOP;
END
$$;

-- Count these locked jobs, which are about to start, against their limits.
CREATE FUNCTION dramatiq.count_starts(asked dramatiq.request, places tid[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    used record;
    latest bigint;
BEGIN
    FOR used IN
        SELECT subject, limit_name, per_tenant, max(rule.count) AS count, max(period) AS period, bool_or(at_once) AS at_once,
            array_agg(message_id) AS ids, array_agg(coalesce(cost, 1)) AS costs, sum(coalesce(cost, 1)) AS total,
            array_agg(queue_name || ' ' || kind) AS waiters
        FROM dramatiq.queue AS job, LATERAL (
            SELECT subject, limit_name, per_tenant, max(count) AS count, max(period) AS period, min(period) = 0 AS at_once
            FROM dramatiq.rules_of(kind, coalesce(tenant, ''), asked.rates) GROUP BY 1, 2, 3
        ) AS rule
        WHERE job.ctid = ANY (places) GROUP BY 1, 2, 3
    LOOP
        IF NOT used.per_tenant THEN
            PERFORM dramatiq.change_limit(used.subject, CASE WHEN used.at_once
                THEN used.ids || ARRAY(SELECT id FROM dramatiq.running_under(used.subject)) END, used.waiters, '{}');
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
