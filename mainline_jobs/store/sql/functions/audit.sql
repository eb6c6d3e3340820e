-- The audit record: who did what, and to how many jobs.

-- Add to an entry the tenant of the job that it names, so that erasing that tenant finds the entry even after the job
-- has been removed.
CREATE FUNCTION dramatiq.with_tenant(entry jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    named uuid := entry ->> 'job';
BEGIN
    IF named IS NULL THEN
        RETURN entry;
    END IF;
    named := dramatiq.stands_for(named);
    RETURN jsonb_build_object('tenant', (SELECT tenant FROM dramatiq.queue WHERE message_id = named)) || entry;
END
$$;

-- Record an action, in the transaction that performs it. `entry` comes from store/audit.py, and NULL records nothing.
-- An action of many batches calls this in each batch, with the ids of the jobs that it `changed` or with only their
-- number (`counted`). Call it last in the transaction, because it locks the entry's row.
CREATE FUNCTION dramatiq.record_action(entry jsonb, changed uuid[] DEFAULT NULL, counted bigint DEFAULT NULL)
RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    named uuid := entry ->> 'job';
    its_key uuid := entry ->> 'call';
    its_id bigint;
BEGIN
    IF entry IS NULL THEN
        RETURN;
    END IF;
    IF named IS NOT NULL THEN
        named := dramatiq.stands_for(named);
        changed := coalesce(changed, ARRAY[named]);
        entry := dramatiq.with_tenant(entry);
    END IF;
    -- A program may repeat an action very often, as when each job that gets an HTTP 429 pauses its limit. Its repeats
    -- within one hour share an entry.
    IF entry ? 'repeats' THEN
        its_key := md5((entry - 'call' - 'value')::text || floor(date_part('epoch', moment) / 3600));
    END IF;
    INSERT INTO dramatiq.audit AS old
        (at, last_at, key, last_call, who, via, action, queue, kind, tenant, job, name, filter, value, jobs)
    SELECT moment, moment, its_key, (entry ->> 'call')::uuid, who, via, action, queue, kind, tenant, named, name, filter,
        value, coalesce(counted, cardinality(changed))
    FROM jsonb_populate_record(NULL::dramatiq.audit, entry)
    ON CONFLICT (key) DO UPDATE
    SET last_at = moment, last_call = excluded.last_call, value = excluded.value, jobs = old.jobs + excluded.jobs,
        times = old.times + (old.last_call <> excluded.last_call)::integer
    RETURNING id INTO its_id;
    INSERT INTO dramatiq.audit_job SELECT id, its_id, moment FROM unnest(changed) AS id ON CONFLICT DO NOTHING;
END
$$;

-- Remove a tenant's name from the audit record, with the job ids and other names in its entries. Who did what is kept.
--
-- The tenant's name may also be a word inside another name, such as the event "paid:acme". Such an entry loses that
-- name, but keeps its job, which is not the tenant's. `key` is cleared because it is a digest of the names.
CREATE FUNCTION dramatiq.erase_from_audit(of_tenant text) RETURNS void
LANGUAGE sql AS $$
    DELETE FROM dramatiq.audit_job WHERE entry IN (SELECT id FROM dramatiq.audit WHERE tenant = of_tenant);
    UPDATE dramatiq.audit SET tenant = NULL, job = CASE WHEN tenant IS NULL THEN job END, name = NULL, key = NULL, erased = true
    WHERE tenant = of_tenant OR tenant IS NULL AND strpos(name, of_tenant) > 0
        AND name ~ ('(?<![[:alnum:]])' || regexp_replace(of_tenant, '[!-/:-@[-`{-~]', '\\\&', 'g') || '(?![[:alnum:]])')
$$;

-- Remove one batch of old entries, and return whether there may be more. Entries are kept for 400 days, which covers a
-- year and the review that follows it.
CREATE FUNCTION dramatiq.prune_audit(batch integer) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    cutoff timestamptz := now() - interval '400 days';
    entries integer;
    links integer;
BEGIN
    DELETE FROM dramatiq.audit WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM dramatiq.audit WHERE at < cutoff ORDER BY at LIMIT batch FOR UPDATE SKIP LOCKED
    ));
    GET DIAGNOSTICS entries = ROW_COUNT;
    DELETE FROM dramatiq.audit_job WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM dramatiq.audit_job WHERE at < cutoff ORDER BY at LIMIT batch FOR UPDATE SKIP LOCKED
    ));
    GET DIAGNOSTICS links = ROW_COUNT;
    RETURN greatest(entries, links) >= batch;
END
$$;
