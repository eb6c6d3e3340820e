-- Sending jobs that have no terms. send.sql has the rules, and the routine for all others.

-- One job with no terms. A procedure, because a call needs no plan and returns no row.
CREATE PROCEDURE dramatiq.send_one(
    id uuid, queue text, kind text, priority integer, message json, doubt float8, notify boolean
)
LANGUAGE plpgsql AS $$
BEGIN
    LOOP
        INSERT INTO dramatiq.queue (message_id, queue_name, state, kind, priority, message)
        VALUES (id, queue, 'queued', kind, priority, message)
        ON CONFLICT (message_id) DO NOTHING;
        EXIT WHEN FOUND;
        EXIT WHEN NOT dramatiq.forget_finished(ARRAY[id], doubt);
    END LOOP;
    IF dramatiq.should_wake(queue, notify) THEN
        PERFORM dramatiq.wake(queue);
    END IF;
END
$$;

-- Many jobs with no terms. The lists are joined by a character that JSON and kinds cannot hold.
-- A queue, kind or priority that all of the jobs share is given once.
CREATE FUNCTION dramatiq.send_plain(
    ids uuid[], queues text, kinds text, priorities integer[], messages text, doubt float8, notify boolean DEFAULT NULL
) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    queue_list text[] := string_to_array(queues, E'\x1e');
    kind_list text[] := string_to_array(kinds, E'\x1e');
    first_queue text := queue_list[1];
    first_kind text := kind_list[1];
    added integer;
BEGIN
    LOOP
        INSERT INTO dramatiq.queue (message_id, queue_name, state, kind, priority, message, run_at)
        SELECT id, coalesce(queue, first_queue), 'queued', coalesce(kind, first_kind),
            coalesce(priority, priorities[1]), message::json, clock_timestamp()
        FROM (
            SELECT unnest(ids), unnest(queue_list), unnest(kind_list), unnest(priorities),
                unnest(string_to_array(messages, E'\x1e'))
        ) AS job (id, queue, kind, priority, message)
        ON CONFLICT (message_id) DO NOTHING;
        GET DIAGNOSTICS added = ROW_COUNT;
        EXIT WHEN added = cardinality(ids);
        EXIT WHEN NOT dramatiq.forget_finished(ids, doubt);
    END LOOP;
    PERFORM dramatiq.wake(queue) FROM (SELECT DISTINCT unnest(queue_list)) AS sent (queue)
    WHERE dramatiq.should_wake(queue, notify);
END
$$;
