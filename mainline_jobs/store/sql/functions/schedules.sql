-- Send a schedule's due ticks, unless another worker just has. Returns 'sent', 'skipped' or 'taken'.
CREATE FUNCTION dramatiq.tick(of_kind text, seen_spec jsonb, seen timestamptz, following timestamptz, jobs json)
RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    previous uuid;
BEGIN
    UPDATE dramatiq.schedule SET next_tick = following
    WHERE kind = of_kind AND spec = seen_spec AND next_tick = seen
    RETURNING last_job INTO previous;
    IF NOT FOUND THEN
        RETURN 'taken';
    END IF;
    IF seen_spec ->> 'catch_up' <> 'all' AND EXISTS (
        SELECT FROM dramatiq.queue WHERE message_id = previous AND state::text = 'queued' AND started_at IS NULL
    ) THEN
        RETURN 'skipped';
    END IF;
    IF json_array_length(jobs) > 0 THEN
        PERFORM dramatiq.send(jobs, 0);
        UPDATE dramatiq.schedule
        SET last_tick = (jobs -> -1 ->> 'run_at')::timestamptz, last_job = (jobs -> -1 ->> 'id')::uuid
        WHERE kind = of_kind;
    END IF;
    RETURN 'sent';
END
$$;
