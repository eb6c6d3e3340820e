-- Idempotency keys. A key is one more id that stands for a job: a hash of the kind and the key, in `duplicate`. That
-- table's primary key makes a second sender wait for the first one's transaction, and costs a worker nothing. The key
-- is taken for as long as its job's row exists.

CREATE FUNCTION dramatiq.id_of_key(of_kind text, key text) RETURNS uuid
LANGUAGE sql STABLE AS $$
    SELECT encode(substr(sha256(convert_to(of_kind || E'\x1e' || key, 'UTF8')), 1, 16), 'hex')::uuid
$$;

-- A renamed kind has the key under each of its names, oldest first, so that it outlasts the removal of an old one.
CREATE FUNCTION dramatiq.ids_of_key(of_kind text, key text) RETURNS uuid[]
LANGUAGE sql STABLE AS $$
    SELECT ARRAY(SELECT dramatiq.id_of_key(name, key) FROM unnest(dramatiq.names_of(of_kind)) AS name)
$$;

CREATE FUNCTION dramatiq.job_with_key(of_kind text, key text) RETURNS SETOF dramatiq.queue
LANGUAGE plpgsql STABLE SET enable_seqscan = off AS $$
BEGIN
    RETURN QUERY SELECT holder.* FROM unnest(dramatiq.ids_of_key(of_kind, key)) AS id, LATERAL (
        SELECT * FROM dramatiq.queue WHERE message_id = (SELECT job FROM dramatiq.duplicate WHERE message_id = id) OFFSET 0
    ) AS holder LIMIT 1;
END
$$;

-- Give these jobs the keys that have never been used, unless their kind has been renamed. Returns the positions of the
-- other jobs that have a key. It reads no key, so that under SERIALIZABLE it conflicts with no sender of another.
CREATE FUNCTION dramatiq.take_new_keys(jobs dramatiq.new_job[]) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    others bigint[];
BEGIN
    WITH keyed AS (
        SELECT ordinality, id, kind, dramatiq.id_of_key(kind, idempotency_key) AS key
        FROM unnest(jobs) WITH ORDINALITY WHERE idempotency_key IS NOT NULL
    ), first AS (
        -- In the keys' order, so that two such statements cannot deadlock.
        SELECT DISTINCT ON (key) * FROM keyed WHERE (SELECT true FROM dramatiq.kind_name WHERE name = keyed.kind COLLATE "C") IS NULL
        ORDER BY key, ordinality
    ), taken AS (
        INSERT INTO dramatiq.duplicate (message_id, job) SELECT key, id FROM first ORDER BY key
        ON CONFLICT (message_id) DO NOTHING RETURNING message_id
    )
    SELECT ARRAY(
        SELECT ordinality FROM keyed EXCEPT SELECT ordinality FROM first WHERE key IN (SELECT message_id FROM taken)
    ) INTO others;
    RETURN others;
END
$$;

-- If a job has this send's key, merge the send into it and return its message. Otherwise give the send the key.
CREATE FUNCTION dramatiq.merge_repeat(send dramatiq.new_job) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    keys uuid[] := dramatiq.ids_of_key(send.kind, send.idempotency_key);
    seen dramatiq.duplicate;
    first dramatiq.queue;
BEGIN
    LOOP
        SELECT * INTO seen FROM dramatiq.duplicate WHERE message_id = keys[1];
        SELECT * INTO first FROM dramatiq.job_with_key(send.kind, send.idempotency_key);
        EXIT WHEN FOUND;
        -- Unless another sender has taken it meanwhile.
        INSERT INTO dramatiq.duplicate AS taken (message_id, job) VALUES (keys[1], send.id)
        ON CONFLICT (message_id) DO UPDATE SET job = excluded.job, sent_at = excluded.sent_at
        WHERE (taken.job, taken.sent_at) = (seen.job, seen.sent_at);
        IF FOUND THEN
            INSERT INTO dramatiq.duplicate (message_id, job) SELECT unnest(keys[2:]), send.id
            ON CONFLICT (message_id) DO UPDATE SET job = excluded.job, sent_at = excluded.sent_at;
            RETURN NULL;
        END IF;
    END LOOP;
    -- One tenant's job would be dropped, and that tenant handed the other's arguments.
    IF first.tenant <> send.tenant THEN
        RAISE 'a job of % was not sent, since another tenant''s job has its idempotency_key. Put the tenant in the key',
            send.kind;
    END IF;
    IF first.message_id <> send.id THEN
        PERFORM dramatiq.let_stand_for(ARRAY[send.id], ARRAY[first.message_id], ARRAY[now()]);
    END IF;
    RETURN first.message;
END
$$;
