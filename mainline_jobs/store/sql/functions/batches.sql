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

-- Make the first of these locked sends the job of all. Their messages are put side by side and not parsed, so that any
-- encoder's will do. encoding.py reads the result as one message.
CREATE FUNCTION dramatiq.join_sends(
    sends uuid[], times timestamptz[], messages text[], items integer, cost bigint, closed boolean
) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    jobs uuid[] := array_fill(sends[1], ARRAY[cardinality(sends) - 1]);
BEGIN
    IF cardinality(sends) > 1 THEN
        PERFORM dramatiq.let_stand_for(sends[2:], jobs, times[2:]);
        PERFORM dramatiq.drop_merged(sends[2:], jobs);
        PERFORM dramatiq.fill_batch(
            sends[1], ('{"mainline:batch":[' || array_to_string(messages, ',') || ']}')::json, items, nullif(cost, 0)::integer
        );
    END IF;
    IF closed THEN
        PERFORM dramatiq.close_jobs(sends[:1]);
    END IF;
END
$$;

-- Join a key's sends into batches, oldest first. A full batch is closed. One that has room is joined only for an
-- operator, or for a claim if it is due. This reads the first `at_least` sends whatever the `deadline`. Returns whether
-- it may have left a full batch.
--
-- It passes over a locked send, unless the sends have a concurrency key. Those keep their order, so it stops there.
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
    at_gap boolean;
    -- The batch that is being filled.
    sends uuid[] := '{}';
    times timestamptz[] := '{}';
    messages text[] := '{}';
    total integer := 0;
    bytes bigint := 0;
    total_cost bigint := 0;
    due timestamptz;
    is_due boolean;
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
        SELECT message_id AS id, sent_at, run_at, items, cost, message, CASE WHEN concurrency_key IS NOT NULL THEN (
            SELECT max(sent_at) FROM dramatiq.unstarted_with_key(of_kind, key) WHERE sent_at >= since AND sent_at < job.sent_at
        ) END AS previous
        FROM dramatiq.queue AS job
        WHERE kind = of_kind AND unique_key = key AND NOT dramatiq.has_started(job) AND sent_at >= since
        ORDER BY sent_at LIMIT most_sends FOR UPDATE SKIP LOCKED
    LOOP
        at_gap := send.previous > coalesce(times[cardinality(times)], '-infinity');
        EXIT WHEN at_gap;
        part := send.message;
        IF starts_with(part, opening) THEN
            part := substr(left(part, -2), length(opening) + 1);
        END IF;
        IF total > 0 AND (
            total + send.items > size OR bytes + octet_length(part) > most_bytes OR total_cost + send.cost > most_cost
        ) THEN
            PERFORM dramatiq.join_sends(sends, times, messages, total, total_cost, closed => true);
            IF seen >= at_least AND clock_timestamp() > deadline THEN
                RETURN true;
            END IF;
            SELECT '{}', '{}', '{}', 0, 0, 0, NULL, true
            INTO sends, times, messages, total, bytes, total_cost, due, any_closed;
        END IF;
        sends := sends || send.id;
        times := times || send.sent_at;
        messages := messages || part;
        total := total + send.items;
        bytes := bytes + octet_length(part) + 1;
        total_cost := total_cost + coalesce(send.cost, 0);
        due := least(due, send.run_at);
        seen := seen + 1;
    END LOOP;

    IF seen = most_sends THEN
        RETURN true;
    END IF;
    is_due := occasion = 'claim' AND due <= clock_timestamp();
    -- A claim starts a send that is alone as it is.
    IF (CASE WHEN cardinality(sends) > 1 THEN total >= size OR is_due OR occasion = 'operator' ELSE total >= size AND NOT is_due END) THEN
        -- One whose cost has grown is left for the next claim, which a stream of sends must not keep doing.
        PERFORM dramatiq.join_sends(
            sends, times, messages, total, total_cost, closed => total >= size OR (is_due AND total_cost > 0)
        );
        RETURN coalesce(at_gap, false);
    END IF;
    RETURN coalesce(at_gap, false) OR (occasion = 'upkeep' AND NOT any_closed);
END
$$;

-- Fold the keys of the rows that a claim has locked, and return the places of those that it may start. A batch is
-- followed to its new place, but with a concurrency key it stays behind any earlier send that could not be joined. Any
-- other row that is removed or changed is no longer at its place, and so is not claimed.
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
        SELECT CASE WHEN id IS NULL THEN place ELSE (
            SELECT ctid FROM dramatiq.queue AS job WHERE message_id = id AND (concurrency_key IS NULL OR (
                SELECT true FROM dramatiq.unstarted_with_key(job.kind, job.unique_key) WHERE sent_at < job.sent_at LIMIT 1
            ) IS NULL)
        ) END
        FROM unnest(places, batches) AS picked (place, id)
    ), NULL) END;
END
$$;
