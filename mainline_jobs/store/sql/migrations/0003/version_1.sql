-- Convert what only version 1 stored. The large tables are read only if it left something unfinished.

-- Nothing sets this any more. The column stays while version 2's commands read it.
ALTER TABLE dramatiq.dependency ALTER maybe_pruned SET DEFAULT false;

-- With `maybe_pruned`, a parent that had no row counted as done and pruned. Record that in was_done instead.
INSERT INTO dramatiq.was_done (id_prefix, marks)
SELECT left(parent::text, 10), string_agg(DISTINCT substr(sha256(uuid_send(parent)), 1, 8), '')
FROM dramatiq.dependency
WHERE status = 'check' AND maybe_pruned AND NOT EXISTS (SELECT FROM dramatiq.queue WHERE message_id = parent)
GROUP BY 1;

-- A group was a count in `barrier`, and each member's message had the callbacks. Now a callback is a job that
-- comes after the members.
DO $$
DECLARE
    -- This replaces each \u while a message is taken apart, since reading a field fails on an escaped NUL.
    escape text := '\/' || gen_random_uuid();
    counts jsonb;
    unreadable uuid;
    found_group record;
    callback json;
    terms json;
    its_kind text;
    new dramatiq.queue;
BEGIN
    -- Empty `barrier` first, so that a worker of version 2 either has counted a member already or never will.
    WITH removed AS (DELETE FROM dramatiq.barrier RETURNING key, remaining)
    SELECT jsonb_object_agg(key, remaining) INTO counts FROM removed;
    IF counts IS NULL THEN
        RETURN;
    END IF;

    SELECT message_id INTO unreadable FROM dramatiq.queue, jsonb_object_keys(counts) AS key
    WHERE state <> 'done' AND CASE WHEN message::text LIKE '{"base64":%'
        THEN position(convert_to(key, 'UTF8') IN decode(message ->> 'base64', 'base64')) > 0
    END LIMIT 1;
    IF FOUND THEN
        RAISE 'job % is in a group that the first release sent, and its message is not JSON, so the group''s '
            'callback cannot be read. Let the group finish or discard the job, then run migrate again', unreadable;
    END IF;

    FOR found_group IN
        -- A pipeline's last step is the member, and may have no row yet.
        WITH RECURSIVE step (id, fields) AS (
            SELECT message_id, replace(message::text, '\u', escape)::json FROM dramatiq.queue
            WHERE state <> 'done' AND message::text LIKE '%"group_completion_uuid"%'
            UNION ALL
            SELECT (target ->> 'message_id')::uuid, target FROM step, json_extract_path(fields, 'options', 'pipe_target') AS target
            WHERE json_typeof(target) = 'object'
        )
        SELECT key, array_agg(DISTINCT id) AS members,
            min(fields #>> '{options,group_completion_callbacks}')::json AS callbacks
        FROM step, json_extract_path_text(fields, 'options', 'group_completion_uuid') AS key
        WHERE counts ? key GROUP BY key
    LOOP
        -- A member was discarded or never sent. The group's own id stands for it, as a parent that is yet to be sent.
        IF cardinality(found_group.members) < (counts ->> found_group.key)::integer THEN
            found_group.members := found_group.members || found_group.key::uuid;
        END IF;
        FOR callback IN SELECT json_array_elements(found_group.callbacks) LOOP
            terms := replace((callback -> 'options')::text, escape, '\u');
            terms := CASE WHEN strpos(terms::text, '\u0000') = 0 THEN terms ELSE callback -> 'options' END;
            its_kind := replace((callback -> 'actor_name')::text, escape, '\u')::json #>> '{}';
            INSERT INTO dramatiq.queue (message_id, queue_name, state, hold, kind, priority, run_at, concurrency_key, message)
            SELECT
                -- One message may be the callback of several groups.
                CASE WHEN EXISTS (SELECT FROM dramatiq.queue WHERE message_id = own.id) THEN gen_random_uuid() ELSE own.id END,
                coalesce(terms ->> 'queue', route.queue_name, callback ->> 'queue_name'), 'queued', 'parents', its_kind,
                coalesce((terms ->> 'priority')::integer, route.priority, 0),
                coalesce((terms ->> 'run_at')::timestamptz, now() + (terms ->> 'delay')::float8 * interval '1 ms', now()),
                terms ->> 'concurrency_key', replace(callback::text, escape, '\u')::json
            FROM (SELECT (callback ->> 'message_id')::uuid) AS own (id) LEFT JOIN dramatiq.route ON route.kind = its_kind
            RETURNING * INTO new;
            INSERT INTO dramatiq.dependency (child, parent, queue_name, priority)
            SELECT new.message_id, parent, new.queue_name, new.priority FROM (
                SELECT unnest(found_group.members)
                UNION SELECT (given ->> 0)::uuid FROM json_array_elements(nullif(terms ->> 'after', '')::json) AS given
            ) AS parents (parent);
        END LOOP;
    END LOOP;
END
$$;
