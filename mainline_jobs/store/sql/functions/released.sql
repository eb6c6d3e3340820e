-- Signatures that an earlier release's processes still call. When one changes, a thin routine with the old
-- signature and the old result goes here, and forwards to the new one.

-- Version 1's heartbeat. Its newest worker publishes its queue's settings, and each reads the schedules whole.
CREATE FUNCTION dramatiq.beat(
    me text, of_queue text, my_sessions integer[], my_budget integer, my_stuck integer, am_stopping boolean
) RETURNS json
LANGUAGE plpgsql SET jit = off AS $$
BEGIN
    RETURN dramatiq.heartbeat(me, of_queue, my_sessions, my_budget, my_stuck, am_stopping)::jsonb || jsonb_build_object(
        'newest', me = (SELECT id FROM dramatiq.worker WHERE queue_name = of_queue ORDER BY started_at DESC LIMIT 1),
        'schedules', ARRAY(
            SELECT jsonb_build_array(kind, spec, date_part('epoch', next_tick))
            FROM dramatiq.schedule WHERE queue_name = of_queue
        )
    );
END
$$;

CREATE FUNCTION dramatiq.tick(of_kind text, seen_spec jsonb, seen timestamptz, following timestamptz, jobs json)
RETURNS text
LANGUAGE sql AS $$
    SELECT CASE WHEN answer = 'sent' THEN answer WHEN answer = 'unstarted' THEN 'skipped' ELSE 'taken' END
    FROM dramatiq.send_tick((of_kind, NULL, seen_spec, seen, following, false, jobs, NULL)::dramatiq.ticking) AS answer
$$;

CREATE FUNCTION dramatiq.send(jobs json, doubt float8) RETURNS SETOF text
LANGUAGE sql AS $$
    SELECT message FROM dramatiq.send_jobs(jobs, doubt, NULL)
$$;

-- Version 1's workers name kinds rather than lanes, and take jobs in the order of their arrival.
CREATE FUNCTION dramatiq.exchange(
    me text, my_epoch integer, of_queue text,
    done_ids uuid[], done_claims bigint[], started_ago bigint[], ended_ago bigint[], outcomes json,
    lanes json, free integer, extra integer, fleet_limit integer, suspect_ok boolean
) RETURNS TABLE (
    id text, kind text, priority integer, run_at float8, scheduled_at float8, ready_at float8,
    attempt integer, suspect boolean, message text
)
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
#variable_conflict use_column
DECLARE
    asked dramatiq.request;
    began timestamptz := clock_timestamp();
    walked dramatiq.lane[];
    heads json;
    seconds float8;
BEGIN
    asked := json_populate_record(asked, json_build_object(
        'worker', me, 'epoch', my_epoch, 'queue', of_queue, 'free', free, 'ahead', extra, 'suspect_ok', suspect_ok,
        'fair', false, 'fleet_limit', fleet_limit, 'held_since', 0, 'running_since', 0,
        'tenant_limit', (SELECT tenant_limit FROM dramatiq.declared_queue WHERE name = of_queue)
    ));
    SELECT jsonb_object_agg(kind, jsonb_build_array(jsonb_build_array(false, rate, period))) INTO asked.rates
    FROM json_to_recordset(lanes) AS l (kind text, rate integer, period float8) WHERE rate IS NOT NULL;
    IF free + extra > 0 THEN
        walked := dramatiq.walk(asked, ('', -2147483648, '', NULL, NULL, NULL, NULL, NULL), 64, false);
        SELECT array_agg(kind), array_agg(priority), array_agg(tenant), array_agg(date_part('epoch', head)),
            array_agg(free + extra), json_object_agg(kind, json_build_array(priority, 0))
        INTO asked.kinds, asked.priorities, asked.tenants, asked.heads, asked.quotas, heads
        FROM (
            SELECT * FROM unnest(dramatiq.within_limits(asked, walked, claiming => false))
            WHERE wait IS NULL AND kind IN (SELECT json_array_elements(lanes) ->> 'kind') ORDER BY priority, head LIMIT 32
        ) AS open;
        seconds := date_part('epoch', clock_timestamp() - began);
    END IF;
    RETURN QUERY
    SELECT id, kind, priority, run_at, coalesce(scheduled_at, run_at), greatest(run_at, sent_at), attempt, crashes = 2,
        CASE WHEN id IS NOT NULL THEN message ELSE (message::jsonb || jsonb_build_object(
            'heads', coalesce(heads, '{}'), 'scan_seconds', seconds,
            'again', least((message::json ->> 'again')::float8, CASE WHEN cardinality(walked) > 0 THEN 0.05 END,
                CASE WHEN outcomes IS NOT NULL OR cardinality(done_ids) > 0 THEN 0 END)
        ))::text END
    FROM dramatiq.trip(to_json(asked), done_ids, done_claims, started_ago, ended_ago, outcomes);
END
$$;

-- For version 1's test sandbox.
CREATE FUNCTION dramatiq.release(of_queue text) RETURNS float8
LANGUAGE sql AS $$
    SELECT again FROM dramatiq.release_held(of_queue, '-infinity')
$$;

CREATE FUNCTION dramatiq.rate_room(
    of_kind text, rate integer, period float8, wanted integer, OUT room integer, OUT again float8
)
LANGUAGE sql AS $$
    SELECT * FROM dramatiq.rate_allows(
        of_kind, '', jsonb_build_object(of_kind, jsonb_build_array(jsonb_build_array(false, rate, period))), wanted
    )
$$;
