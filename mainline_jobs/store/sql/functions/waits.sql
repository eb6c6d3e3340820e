-- What is recorded so that a wait can be explained afterwards. None of it runs in a job's send, claim or outcome.
--
-- A circumstance is something that decides whether jobs can start: a pause, a limit, a group or a deploy. The table
-- `circumstance` has a row for when each began and another for when it ended. ended_wait has the waits that ended
-- without an attempt, because an operator cancelled, discarded or moved the job.

-- Each overload of circumstances_of returns the circumstances that one row of its table stands for.
CREATE FUNCTION dramatiq.circumstances_of(pause dramatiq.paused) RETURNS SETOF dramatiq.circumstance
LANGUAGE sql STABLE AS $$
    SELECT * FROM jsonb_populate_record(
        NULL::dramatiq.circumstance, jsonb_build_object('sort', pause.scope || '_paused', 'name', pause.name)
    )
$$;

CREATE FUNCTION dramatiq.circumstances_of(queue dramatiq.declared_queue) RETURNS SETOF dramatiq.circumstance
LANGUAGE sql STABLE AS $$
    SELECT one.*
    FROM (VALUES ('fleet_limit', queue.fleet_limit), ('tenant_limit', queue.tenant_limit)) AS limits (sort, most),
        jsonb_populate_record(
            NULL::dramatiq.circumstance, jsonb_build_object('sort', limits.sort, 'name', queue.name, 'amount', most)
        ) AS one
    WHERE most IS NOT NULL
$$;

CREATE FUNCTION dramatiq.circumstances_of(rule dramatiq.rate_rule) RETURNS SETOF dramatiq.circumstance
LANGUAGE sql STABLE AS $$
    SELECT * FROM jsonb_populate_record(NULL::dramatiq.circumstance, jsonb_build_object(
        'sort', CASE
            WHEN rule.per_tenant THEN 'tenant_rate_limit' WHEN rule.limit_name = '' THEN 'rate_limit'
            WHEN rule.period = '0' THEN 'shared_concurrency' ELSE 'shared_rate'
        END,
        -- A named limit has a row for each of its kinds.
        'name', coalesce(nullif(rule.limit_name, ''), rule.kind), 'amount', rule.count, 'period', rule.period,
        'kinds', CASE WHEN rule.limit_name <> '' THEN ARRAY[rule.kind] END
    ))
$$;

CREATE FUNCTION dramatiq.circumstances_of(own dramatiq.tenant_limit) RETURNS SETOF dramatiq.circumstance
LANGUAGE sql STABLE AS $$
    SELECT * FROM jsonb_populate_record(NULL::dramatiq.circumstance, jsonb_build_object(
        'sort', 'own_tenant_limit', 'name', own.tenant, 'queue_name', own.queue_name, 'amount', own.most
    ))
$$;

-- A group is a circumstance only while it may start jobs. It can run the kinds in its own routes and its deploy's.
CREATE FUNCTION dramatiq.circumstances_of(w dramatiq.worker) RETURNS SETOF dramatiq.circumstance
LANGUAGE sql STABLE AS $$
    SELECT * FROM jsonb_populate_record(NULL::dramatiq.circumstance, jsonb_build_object(
        'sort', 'group', 'name', w.id, 'amount', w.budget, 'queue_name', w.queue_name, 'deploy', w.declaration,
        'kinds', ARRAY(SELECT jsonb_object_keys(w.routes))
    ))
    WHERE NOT w.stopping AND w.last_outcomes IS NULL AND w.epoch > 0
$$;

CREATE FUNCTION dramatiq.circumstances_of(deploy dramatiq.declaration) RETURNS SETOF dramatiq.circumstance
LANGUAGE sql STABLE AS $$
    SELECT * FROM jsonb_populate_record(NULL::dramatiq.circumstance, jsonb_build_object(
        'sort', 'deploy', 'name', deploy.digest, 'kinds', ARRAY(SELECT jsonb_object_keys(deploy.body -> 'routes'))
    ))
$$;

CREATE FUNCTION dramatiq.present_circumstances() RETURNS SETOF dramatiq.circumstance
LANGUAGE sql STABLE AS $$
    SELECT one.* FROM dramatiq.paused AS source, dramatiq.circumstances_of(source) AS one
    UNION ALL SELECT one.* FROM dramatiq.declared_queue AS source, dramatiq.circumstances_of(source) AS one
    UNION ALL SELECT one.* FROM dramatiq.rate_rule AS source, dramatiq.circumstances_of(source) AS one
    UNION ALL SELECT one.* FROM dramatiq.tenant_limit AS source, dramatiq.circumstances_of(source) AS one
    UNION ALL SELECT one.* FROM dramatiq.worker AS source, dramatiq.circumstances_of(source) AS one
    UNION ALL SELECT one.* FROM dramatiq.declaration AS source, dramatiq.circumstances_of(source) AS one
$$;

-- Record the circumstances that a change to a row has ended and begun. This is a trigger, so that changes by the last
-- release's processes and by an operator's own SQL are recorded too.
CREATE FUNCTION dramatiq.note_circumstances() RETURNS trigger
LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    ended_at timestamptz := moment;
BEGIN
    IF TG_TABLE_NAME = 'worker' THEN
        -- A group that others have found dead stopped working when it was last heard from.
        IF TG_OP = 'DELETE' OR NEW.last_outcomes IS NOT NULL OR NEW.epoch = 0 THEN
            ended_at := least(OLD.heartbeat_at, moment);
        END IF;
    ELSIF TG_TABLE_NAME = 'paused' THEN
        ended_at := least(OLD.until, moment);
    END IF;
    WITH was AS (SELECT * FROM dramatiq.circumstances_of(OLD) WHERE TG_OP <> 'INSERT'),
        will_be AS (SELECT * FROM dramatiq.circumstances_of(NEW) WHERE TG_OP <> 'DELETE')
    INSERT INTO dramatiq.circumstance (sort, name, amount, period, queue_name, deploy, kinds, began, happened_at, noted_at)
    SELECT sort, name, amount, period, queue_name, deploy, kinds, false, ended_at, moment
    FROM (TABLE was EXCEPT TABLE will_be) AS ended
    UNION ALL
    SELECT sort, name, amount, period, queue_name, deploy, kinds, true, moment, moment
    FROM (TABLE will_be EXCEPT TABLE was) AS begun;
    RETURN NULL;
END
$$;

CREATE TRIGGER pause_noted AFTER INSERT OR UPDATE OR DELETE ON dramatiq.paused
FOR EACH ROW EXECUTE FUNCTION dramatiq.note_circumstances();
CREATE TRIGGER limits_noted AFTER INSERT OR UPDATE OR DELETE ON dramatiq.declared_queue
FOR EACH ROW EXECUTE FUNCTION dramatiq.note_circumstances();
CREATE TRIGGER rate_noted AFTER INSERT OR UPDATE OR DELETE ON dramatiq.rate_rule
FOR EACH ROW EXECUTE FUNCTION dramatiq.note_circumstances();
CREATE TRIGGER own_limit_noted AFTER INSERT OR UPDATE OR DELETE ON dramatiq.tenant_limit
FOR EACH ROW EXECUTE FUNCTION dramatiq.note_circumstances();
CREATE TRIGGER deploy_noted AFTER INSERT OR DELETE ON dramatiq.declaration
FOR EACH ROW EXECUTE FUNCTION dramatiq.note_circumstances();
CREATE TRIGGER group_noted AFTER INSERT OR DELETE ON dramatiq.worker
FOR EACH ROW EXECUTE FUNCTION dramatiq.note_circumstances();
-- The condition keeps an ordinary heartbeat from running the trigger.
CREATE TRIGGER group_change_noted AFTER UPDATE ON dramatiq.worker FOR EACH ROW
WHEN (
    OLD.budget <> NEW.budget OR OLD.stopping <> NEW.stopping OR OLD.epoch <> NEW.epoch
    OR (OLD.last_outcomes IS NULL) <> (NEW.last_outcomes IS NULL)
) EXECUTE FUNCTION dramatiq.note_circumstances();

-- Record the waits of those of these jobs that are ready, since they are about to leave their queue without an attempt.
-- The jobs are locked, so that none starts meanwhile. Each kind gets a row for each of its worst-served tenants, and
-- the first of those rows has the count of all the kind's jobs that were past max_wait.
CREATE FUNCTION dramatiq.end_waits(ids uuid[]) RETURNS void
LANGUAGE plpgsql SET jit = off AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    WITH job AS MATERIALIZED (
        SELECT queue_name, kind, tenant, concurrency_key, greatest(run_at, sent_at, ready_again_at) AS ready_at
        FROM dramatiq.queue
        WHERE message_id = ANY (ids) AND state = 'queued' AND coalesce(hold IN ('time', 'key'), true)
        FOR NO KEY UPDATE
    ), of_tenant AS (
        SELECT DISTINCT ON (queue_name, kind, tenant) job.*,
            count(*) FILTER (WHERE moment - ready_at > max_wait) OVER (PARTITION BY queue_name, kind) AS late
        FROM job LEFT JOIN dramatiq.declared_queue ON name = queue_name
        WHERE ready_at < moment AND kind IS NOT NULL
        ORDER BY queue_name, kind, tenant, ready_at
    ), ranked AS (
        -- Paused tenants are ranked apart, so that they cannot crowd out the others.
        SELECT *, row_number() OVER (PARTITION BY queue_name, kind ORDER BY ready_at, tenant) AS place,
            row_number() OVER (
                PARTITION BY queue_name, kind, (SELECT count(*) FROM dramatiq.pause_of('tenant', tenant COLLATE "default"))
                ORDER BY ready_at, tenant
            ) AS place_among_alike
        FROM of_tenant
    )
    INSERT INTO dramatiq.ended_wait (queue_name, kind, tenant, concurrency_key, ready_at, ended_at, late)
    SELECT queue_name, kind, tenant, concurrency_key, ready_at, moment, CASE place WHEN 1 THEN late ELSE 0 END
    FROM ranked WHERE place_among_alike <= 5;
END
$$;

-- Remove one batch of old ended waits and one of old circumstances. Returns whether there may be more.
CREATE FUNCTION dramatiq.prune_waits(keep interval, batch integer) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    waits integer;
    circumstances integer;
BEGIN
    -- One worker prunes at a time, since circumstances must be deleted strictly from the oldest on.
    IF NOT pg_try_advisory_xact_lock(hashtext('dramatiq.waits'), 0) THEN
        RETURN false;
    END IF;
    DELETE FROM dramatiq.ended_wait WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM dramatiq.ended_wait WHERE ended_at < least(now() - keep, (SELECT dramatiq.summarised_until()))
        ORDER BY ended_at LIMIT batch
    ));
    GET DIAGNOSTICS waits = ROW_COUNT;
    -- Keep the newest of the old rows, because the first row shows from when the record is complete.
    DELETE FROM dramatiq.circumstance WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM dramatiq.circumstance
        WHERE noted_at < (SELECT max(noted_at) FROM dramatiq.circumstance WHERE noted_at < now() - keep)
        ORDER BY noted_at LIMIT batch
    ));
    GET DIAGNOSTICS circumstances = ROW_COUNT;
    RETURN greatest(waits, circumstances) >= batch;
END
$$;
