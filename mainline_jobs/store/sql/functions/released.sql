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
