-- Batches. A send to a kind that takes batches is a row whose unique key is that of its batch, so it is merged as
-- merging.sql describes, but for two things. The messages are joined, and that waits until the batch is full or is
-- claimed, since joining them as they came would write the growing message once for each.

-- Sends share a batch only if they agree on all that says where, when and for whom their job runs.
CREATE FUNCTION dramatiq.batch_key(size integer, queue text, priority integer, tenant text, concurrency_key text) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT E'\x1ebatch ' || encode(substr(sha256(convert_to(
        ROW(size, queue, priority, tenant, concurrency_key)::text, 'UTF8'
    )), 1, 15), 'base64')
$$;

CREATE FUNCTION dramatiq.is_batch_key(key text) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT starts_with(key, E'\x1ebatch ')
$$;

-- Make one job of locked sends, which all name the first as their job. Their messages are put side by side and not
-- parsed, so that any encoder's will do. encoding.py reads the result as one message.
CREATE FUNCTION dramatiq.join_sends(sends dramatiq.merger[], messages text[], items integer, cost bigint, closed boolean)
RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF cardinality(sends) > 1 THEN
        PERFORM dramatiq.fold_sends(sends[2:]);
        PERFORM dramatiq.fill_batch(
            sends[1].job, ('{"mainline:batch":[' || array_to_string(messages, ',') || ']}')::json, items, nullif(cost, 0)::integer
        );
    END IF;
    IF closed THEN
        PERFORM dramatiq.close_jobs(ARRAY[sends[1].job]);
    END IF;
END
$$;

-- Join a key's sends into batches, oldest first, passing over any that is locked. A full batch is closed. One that has
-- room is joined only for an operator, or for a claim if it is due, which closes it too. This reads the first
-- `at_least` sends whatever the `deadline`. Returns whether it may have left a full batch.
CREATE FUNCTION dramatiq.fold_batches(of_kind text, key text, occasion text, at_least integer, deadline timestamptz)
RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    opening text := '{"mainline:batch":[';
    most_bytes integer := 16 * 1024 * 1024 - length(opening) - 2;
    most_cost integer;
    most_sends integer := at_least + 10001;  -- Past the largest batch.
    size integer;
    whose text;
    since timestamptz;
    send record;
    part text;
    seen integer := 0;
    any_closed boolean := false;
    -- The batch that is being filled.
    sends dramatiq.merger[] := '{}';
    messages text[] := '{}';
    head uuid;
    total integer := 0;
    bytes bigint := 0;
    total_cost bigint := 0;
    due boolean := false;
BEGIN
    -- Only this scan steps over the dead entries of the key's earlier batches.
    SELECT batch_size, tenant, sent_at INTO size, whose, since FROM dramatiq.queue AS job
    WHERE kind = of_kind AND unique_key = key AND NOT dramatiq.has_started(job) ORDER BY sent_at LIMIT 1;
    most_cost := coalesce(dramatiq.largest_cost(of_kind, whose), 2147483647);
    -- Most notes find room left. That is told without a lock, which a claim would skip, and so split the batch.
    IF size IS NULL OR occasion = 'upkeep' AND (
        SELECT sum(items) < size AND sum(stored) < most_bytes AND coalesce(sum(cost), 0) <= most_cost FROM (
            SELECT items, cost, pg_column_size(message) AS stored FROM dramatiq.queue AS job
            WHERE kind = of_kind AND unique_key = key AND NOT dramatiq.has_started(job) AND sent_at >= since
            ORDER BY sent_at LIMIT size
        ) AS waiting
    ) THEN
        RETURN false;
    END IF;

    FOR send IN
        SELECT message_id AS id, sent_at, priority, run_at, items, cost, message FROM dramatiq.queue AS job
        WHERE kind = of_kind AND unique_key = key AND NOT dramatiq.has_started(job) AND sent_at >= since
        ORDER BY sent_at LIMIT most_sends FOR UPDATE SKIP LOCKED
    LOOP
        part := send.message;
        IF starts_with(part, opening) THEN
            part := substr(left(part, -2), length(opening) + 1);
        END IF;
        IF head IS NOT NULL AND (
            total + send.items > size OR bytes + octet_length(part) > most_bytes OR total_cost + send.cost > most_cost
        ) THEN
            PERFORM dramatiq.join_sends(sends, messages, total, total_cost, closed => true);
            IF seen >= at_least AND clock_timestamp() > deadline THEN
                RETURN true;
            END IF;
            SELECT NULL, '{}', '{}', 0, 0, 0, false, true
            INTO head, sends, messages, total, bytes, total_cost, due, any_closed;
        END IF;
        head := coalesce(head, send.id);
        sends := sends || (head, send.id, send.sent_at, send.priority, send.run_at, NULL, NULL, NULL, NULL, NULL)::dramatiq.merger;
        messages := messages || part;
        total := total + send.items;
        bytes := bytes + octet_length(part) + 1;
        total_cost := total_cost + coalesce(send.cost, 0);
        due := due OR send.run_at <= clock_timestamp();
        seen := seen + 1;
    END LOOP;

    IF seen = most_sends THEN
        RETURN true;
    END IF;
    due := due AND occasion = 'claim';
    -- A claim starts a send that is alone as it is.
    IF (CASE WHEN cardinality(sends) > 1 THEN total >= size OR due OR occasion = 'operator' ELSE total >= size AND NOT due END) THEN
        PERFORM dramatiq.join_sends(sends, messages, total, total_cost, closed => total >= size OR due);
        RETURN false;
    END IF;
    RETURN occasion = 'upkeep' AND NOT any_closed;
END
$$;

-- Fold the keys of the rows that a claim has locked, and return the places of those that it may start. A batch is
-- followed to its new place. Any other row that is removed or changed is no longer at its place, and so is not claimed.
CREATE FUNCTION dramatiq.fold_picked(places tid[], kinds text[], keys text[]) RETURNS tid[]
LANGUAGE plpgsql AS $$
DECLARE
    batches uuid[];
BEGIN
    IF EXISTS (SELECT FROM unnest(keys) AS key WHERE dramatiq.is_batch_key(key)) THEN
        batches := ARRAY(
            SELECT (SELECT message_id FROM dramatiq.queue WHERE ctid = place AND batch_size IS NOT NULL) FROM unnest(places) AS place
        );
    END IF;
    PERFORM dramatiq.fold_keys(kinds, keys, 'claim');
    RETURN CASE WHEN batches IS NULL THEN places ELSE array_remove(ARRAY(
        SELECT CASE WHEN id IS NULL THEN place ELSE (SELECT ctid FROM dramatiq.queue WHERE message_id = id) END
        FROM unnest(places, batches) AS picked (place, id)
    ), NULL) END;
END
$$;
