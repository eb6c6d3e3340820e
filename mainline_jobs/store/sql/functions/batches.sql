-- Batches. A send to a kind that takes batches is a row whose unique key identifies its batch. It is merged as
-- merging.sql describes, with two differences. The job gets the messages of all its sends. And senders only insert: the
-- rows are joined once, when the batch is full, claimed or named by an operator, so that the growing message is not
-- rewritten for each send.

-- Sends share a batch only if they agree on everything that decides where, when and for whom their job runs.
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

-- Merge these locked sends into the first. Their messages are put in a list without being parsed, so that any encoder
-- works. encoding.py reads that list as one message.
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

-- Join a key's sends into batches, oldest first. A full batch is closed to further sends. One with room left is joined
-- only for an operator, or for a claim if it is due. The first `at_least` sends are read even after the `deadline`.
-- Returns whether a full batch may be left to join.
--
-- A locked send is skipped. But sends with a concurrency key must keep their order, so for those it stops at a locked
-- one.
CREATE FUNCTION dramatiq.fold_batches(of_kind text, key text, occasion text, at_least integer, deadline timestamptz)
RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    opening text := '{"mainline:batch":[';
    most_bytes integer := 16 * 1024 * 1024 - length(opening) - 2;
    most_cost integer;
    most_sends integer := at_least + 10001;  -- More than the largest batch (MOST_ITEMS in batch.py).
    size integer;
    batch_tenant text;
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
    -- Later scans start at `since`, so only this one steps over the dead index entries of the key's earlier batches.
    SELECT batch_size, tenant, sent_at INTO size, batch_tenant, since FROM dramatiq.queue AS job
    WHERE kind = of_kind AND unique_key = key AND NOT dramatiq.has_started(job) ORDER BY sent_at LIMIT 1;
    most_cost := coalesce(dramatiq.largest_cost(of_kind, batch_tenant), 2147483647);
    -- Upkeep mostly finds that the batch still has room. It checks that without locking, because a claim would skip the
    -- locked rows and so split the batch.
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
    -- A single send needs no joining, so a claim starts it as it is.
    IF (CASE WHEN cardinality(sends) > 1 THEN total >= size OR is_due OR occasion = 'operator' ELSE total >= size AND NOT is_due END) THEN
        -- If joining raises the batch's cost, this claim leaves it for the next. Close it, or a stream of sends could
        -- keep it from ever starting.
        PERFORM dramatiq.join_sends(
            sends, times, messages, total, total_cost, closed => total >= size OR (is_due AND total_cost > 0)
        );
        RETURN coalesce(at_gap, false);
    END IF;
    RETURN coalesce(at_gap, false) OR (occasion = 'upkeep' AND NOT any_closed);
END
$$;

-- Fold the keys of the rows that a claim has locked, and return the ctids of those that it may start. Joining a batch
-- changes its ctid, so the new one is returned. But a batch with a concurrency key is left out if an earlier send could
-- not be joined. Any other row that the fold changes or deletes keeps its stale ctid here, and so is not claimed.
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
