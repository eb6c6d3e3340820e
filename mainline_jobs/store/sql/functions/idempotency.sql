-- Idempotency keys. A hash of the kind and the key is stored in `duplicate`, as one more id that stands for the job.
-- That table's primary key makes a second sender wait for the first one's transaction. An index on `queue` would do so
-- too, but every change of a job's state would have to write to it.
--
-- A key is taken for as long as its job's row exists. The next send takes over a key whose job is gone, so nothing has
-- to remove keys in time.

CREATE FUNCTION dramatiq.id_of_key(of_kind text, key text) RETURNS uuid
LANGUAGE sql STABLE AS $$
    SELECT encode(substr(sha256(convert_to(of_kind || E'\x1e' || key, 'UTF8')), 1, 16), 'hex')::uuid
$$;

-- A renamed kind stores the key under each of its names, oldest first, so that the key survives when an old name is
-- dropped.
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

-- The fast path: give each job its key if that has never been used and its kind has never been renamed. Returns the
-- positions of the other keyed jobs, which go through merge_repeat. It reads no key, so under SERIALIZABLE it does not
-- conflict with senders of other keys.
CREATE FUNCTION dramatiq.take_new_keys(jobs dramatiq.new_job[]) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    others bigint[];
BEGIN
    WITH keyed AS (
        SELECT ordinality, id, kind, dramatiq.id_of_key(kind, idempotency_key) AS key
        FROM unnest(jobs) WITH ORDINALITY WHERE idempotency_key IS NOT NULL
    ), first AS (
        -- Keys are inserted in order, so that two such statements cannot deadlock.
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
        -- Take the key. If another sender has taken it since we looked, this changes nothing and the loop looks again.
        INSERT INTO dramatiq.duplicate AS taken (message_id, job) VALUES (keys[1], send.id)
        ON CONFLICT (message_id) DO UPDATE SET job = excluded.job, sent_at = excluded.sent_at
        WHERE (taken.job, taken.sent_at) = (seen.job, seen.sent_at);
        IF FOUND THEN
            INSERT INTO dramatiq.duplicate (message_id, job) SELECT unnest(keys[2:]), send.id
            ON CONFLICT (message_id) DO UPDATE SET job = excluded.job, sent_at = excluded.sent_at;
            RETURN NULL;
        END IF;
    END LOOP;
    -- Merging would drop this tenant's job, and return another tenant's arguments to the sender. The key is not scoped
    -- by tenant, as a unique key is, because `broker.find` looks it up without one.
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
