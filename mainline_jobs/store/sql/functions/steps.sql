-- Storing steps. A step is written under the weakest lock on its job's row (FOR KEY SHARE), and only if the claim still
-- owns the job. Outcomes, rescues and operators do not wait for that lock. A claim skips a locked row, so the job
-- cannot start again until the step has committed or rolled back.

-- Take that lock, and raise an error if the claim no longer owns the job.
CREATE FUNCTION dramatiq.fence(of_job uuid, by_claim bigint) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    PERFORM FROM dramatiq.queue WHERE message_id = of_job AND claim = by_claim FOR KEY SHARE;
    -- An error aborts the caller's transaction, so it cannot commit even if the app catches the exception.
    IF NOT FOUND THEN
        PERFORM FROM dramatiq.queue WHERE message_id = of_job;
        RAISE 'this claim no longer owns job %', of_job || CASE WHEN FOUND THEN '' ELSE ', which is not here' END;
    END IF;
END
$$;

-- Store finished steps of any number of jobs. Returns the indexes, from 0, of those whose claim no longer owns the job.
-- The names, results and digests are each joined by a character that they cannot contain.
CREATE FUNCTION dramatiq.record_steps(
    jobs uuid[], claims bigint[], names text, occurrences integer[], durations float8[], results text,
    beginnings bigint[] DEFAULT NULL, positions bigint[] DEFAULT NULL, digests text DEFAULT NULL
) RETURNS integer[]
LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET lock_timeout = '100ms' AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    written integer;
BEGIN
    INSERT INTO dramatiq.step (job, sort, name, occurrence, claim, started_at, ended_at, ending, value, began, position, inputs)
    SELECT job, 'run', name, occurrence, claim, moment - make_interval(secs => seconds), moment, 'done', value::json,
        began, place, inputs
    FROM (
        SELECT unnest(jobs), unnest(claims), unnest(string_to_array(names, E'\x1e')), unnest(occurrences),
            unnest(durations), unnest(string_to_array(results, E'\x1e')), unnest(beginnings), unnest(positions),
            unnest(string_to_array(digests, E'\x1e'))
    ) AS new (job, claim, name, occurrence, seconds, value, began, place, inputs),
        LATERAL (SELECT FROM dramatiq.queue WHERE message_id = new.job AND claim = new.claim FOR KEY SHARE) AS owned;
    GET DIAGNOSTICS written = ROW_COUNT;
    IF written = cardinality(jobs) THEN
        RETURN '{}';
    END IF;
    RETURN ARRAY(
        SELECT n - 1 FROM generate_subscripts(jobs, 1) AS n
        WHERE (SELECT claim FROM dramatiq.queue WHERE message_id = jobs[n]) IS DISTINCT FROM claims[n]
    );
END
$$;

-- Store one finished step. If it is already stored and this is a caller's transaction, raise an error, because that
-- transaction's writes would otherwise happen twice. In any other case this is a repeat after a lost reply, so return
-- the stored value.
CREATE FUNCTION dramatiq.record_step(
    of_job uuid, by_claim bigint, its_name text, nth integer, seconds float8, its_value json, in_transaction boolean,
    beginning bigint DEFAULT NULL, place bigint DEFAULT NULL, digests text DEFAULT NULL
) RETURNS text
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    PERFORM dramatiq.fence(of_job, by_claim);
    INSERT INTO dramatiq.step (job, sort, name, occurrence, claim, started_at, ended_at, ending, value, began, position, inputs)
    VALUES (
        of_job, 'run', its_name, nth, by_claim, moment - make_interval(secs => seconds), moment, 'done', its_value,
        beginning, place, digests
    )
    ON CONFLICT DO NOTHING;
    IF FOUND THEN
        RETURN NULL;
    ELSIF in_transaction THEN
        RAISE 'step % of job % is stored already, so this transaction must not commit', quote_literal(its_name), of_job;
    END IF;
    RETURN (SELECT value::text FROM dramatiq.step WHERE (job, sort, name, occurrence) = (of_job, 'run', its_name, nth));
END
$$;

CREATE TYPE dramatiq.step_ending AS (
    sort text, name text, occurrence integer, began bigint, position bigint, inputs text,
    ending text, seconds float8, value text, error text
);

-- Store the endings of steps that a job has gone on from, and add to its steps' failures. `told` means that the job has
-- received Cancelled at a step, so whatever it does from now on is compensation.
CREATE FUNCTION dramatiq.record_endings(of_job uuid, by_claim bigint, endings json, failures json, told boolean)
RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    ended dramatiq.step_ending[] := ARRAY(SELECT json_populate_recordset(NULL::dramatiq.step_ending, endings));
    failed dramatiq.step_failure[] := ARRAY(SELECT json_populate_recordset(NULL::dramatiq.step_failure, failures));
BEGIN
    PERFORM dramatiq.fence(of_job, by_claim);
    INSERT INTO dramatiq.step AS old (
        job, sort, name, occurrence, claim, started_at, ended_at, ending, value, error, began, position, inputs
    )
    SELECT of_job, sort, name, occurrence, by_claim, moment - make_interval(secs => seconds), moment, ending,
        value::json, error::json, began, position, inputs
    FROM unnest(ended)
    ON CONFLICT (job, sort, name, occurrence) DO UPDATE
    SET claim = by_claim, ended_at = moment, ending = excluded.ending, began = excluded.began, position = excluded.position
    WHERE old.position IS NULL AND (old.ending IS NULL OR old.sort = 'call');

    -- Once a job has gone on from a call, it no longer waits for that call's children.
    UPDATE dramatiq.dependency SET status = 'met' WHERE child = of_job AND status <> 'met' AND parent = ANY (ARRAY(
        SELECT called.child FROM unnest(ended) AS e
        JOIN dramatiq.called ON (called.job, called.name, called.occurrence) = (of_job, e.name, e.occurrence)
        WHERE e.sort = 'call'
    ));

    INSERT INTO dramatiq.step_failure (job, name, occurrence, claim, number, error_type, error, traceback)
    SELECT of_job, name, occurrence, by_claim, number, error_type, error, traceback FROM unnest(failed)
    ON CONFLICT DO NOTHING;
    -- Keep only each step's latest 25 failures.
    DELETE FROM dramatiq.step_failure WHERE ctid = ANY (ARRAY(
        SELECT place FROM unnest(failed) AS new, LATERAL (
            SELECT ctid AS place FROM dramatiq.step_failure WHERE (job, name, occurrence) = (of_job, new.name, new.occurrence)
            ORDER BY claim DESC, number DESC OFFSET 25
        ) AS older
    ));

    IF cardinality(ended) > 0 OR told THEN
        PERFORM dramatiq.note_endings(of_job, told);
    END IF;
END
$$;

-- When a job replays a step that was rolled back, it inserts a row in must_roll_back, and this trigger then fails the
-- commit. So the transaction ends as it did the first time. The error code is that of a serialization failure, which is
-- what an app's retry loop expects.
CREATE FUNCTION dramatiq.fail_commit() RETURNS trigger
LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'step % was rolled back in an earlier run, so this transaction cannot commit', quote_literal(NEW.step)
        USING ERRCODE = 'serialization_failure';
END
$$;

CREATE CONSTRAINT TRIGGER fail_commit AFTER INSERT ON dramatiq.must_roll_back DEFERRABLE INITIALLY DEFERRED
FOR EACH ROW EXECUTE FUNCTION dramatiq.fail_commit();

-- Return the advisory lock key that identifies a claim's transactions.
CREATE FUNCTION dramatiq.claim_mark(job uuid, claim bigint) RETURNS integer
LANGUAGE sql IMMUTABLE AS $$
    SELECT hashtext(job::text || claim::text) & 2147483647
$$;

-- Call this before a step runs in a caller's transaction. It takes an advisory lock that blocks nobody, and that only
-- shows `end_stale_steps` which claim the transaction belongs to. Returns what `left_by_rollback` does, if `latest` is
-- given.
CREATE FUNCTION dramatiq.begin_step(of_job uuid, by_claim bigint, its_name text, latest integer) RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(1937007984, dramatiq.claim_mark(of_job, by_claim));
    -- This timeout ends an abandoned transaction if the workers' role may not terminate the session.
    IF current_setting('idle_in_transaction_session_timeout') = '0' THEN
        PERFORM set_config('idle_in_transaction_session_timeout', '1h', true);
    END IF;
    PERFORM dramatiq.fence(of_job, by_claim);
    RETURN CASE WHEN latest IS NOT NULL THEN dramatiq.left_by_rollback(of_job, by_claim, its_name, latest) END;
END
$$;

-- Return NULL if the step's occurrence `latest` is still stored. Otherwise that was rolled back, so return the
-- occurrences that this claim still has stored, as JSON.
CREATE FUNCTION dramatiq.left_by_rollback(of_job uuid, by_claim bigint, its_name text, latest integer) RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM dramatiq.step WHERE (job, sort, name, occurrence) = (of_job, 'run', its_name, latest)) THEN
        RETURN NULL;
    END IF;
    RETURN to_json(ARRAY(
        SELECT occurrence FROM dramatiq.step WHERE (job, sort, name) = (of_job, 'run', its_name) AND claim = by_claim
    ));
END
$$;

-- List the open transactions that have called `begin_step`.
CREATE FUNCTION dramatiq.step_transactions() RETURNS TABLE (pid integer, transaction text, mark integer)
LANGUAGE sql STABLE AS $$
    SELECT pid, virtualtransaction, objid::integer FROM pg_locks
    WHERE locktype = 'advisory' AND classid = 1937007984 AND objsubid = 2
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
$$;

-- Terminate the step transactions whose claim has ended. Otherwise a frozen worker's transaction would keep its job
-- from starting again.
CREATE FUNCTION dramatiq.end_stale_steps() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    open text[] := ARRAY(SELECT transaction FROM dramatiq.step_transactions());
    running integer[];
    stale integer;
BEGIN
    IF cardinality(open) = 0 THEN
        RETURN;
    END IF;
    -- We list the transactions both before and after the running claims, and terminate only those in both lists. So one
    -- whose claim began in between is safe.
    running := ARRAY(SELECT dramatiq.claim_mark(message_id, claim) FROM dramatiq.queue WHERE state = 'consumed');
    FOR stale IN SELECT pid FROM dramatiq.step_transactions() WHERE transaction = ANY (open) AND mark <> ALL (running) LOOP
        BEGIN
            PERFORM pg_terminate_backend(stale);
        EXCEPTION WHEN insufficient_privilege THEN
            NULL;  -- The timeout that begin_step set will end it.
        END;
    END LOOP;
END
$$;

-- Store running jobs' progress. It ignores a report that is out of order, or whose claim no longer owns the job.
CREATE FUNCTION dramatiq.record_progress(reports json) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET lock_timeout = '100ms' AS $$
BEGIN
    INSERT INTO dramatiq.progress AS old
    SELECT new.* FROM json_populate_recordset(NULL::dramatiq.progress, reports) AS new,
        LATERAL (SELECT FROM dramatiq.queue WHERE message_id = new.job AND claim = new.claim FOR KEY SHARE) AS owned
    ON CONFLICT (job) DO UPDATE
    SET claim = excluded.claim, number = excluded.number, done = excluded.done, total = excluded.total, note = excluded.note
    WHERE old.claim <> excluded.claim OR old.number < excluded.number;
END
$$;

-- Call this before deleting these jobs. It copies their endings to the jobs that called them, and deletes their steps,
-- signals and progress.
CREATE FUNCTION dramatiq.forget_steps(ids uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM dramatiq.called WHERE child = ANY (ids)) THEN
        UPDATE dramatiq.called
        SET (ending, result, error_type, error) = (
            SELECT coalesce(ending, 'discarded'), result, error_type, error FROM dramatiq.ending_of(child)
        )
        WHERE child = ANY (ids) AND ending IS NULL;
        -- Record the child's tenant if it is not the caller's, so that erasing that tenant finds this copy.
        UPDATE dramatiq.called SET tenant = (SELECT tenant FROM dramatiq.queue WHERE message_id = child)
        WHERE child = ANY (ids) AND nullif(
            (SELECT tenant FROM dramatiq.queue WHERE message_id = child), (SELECT tenant FROM dramatiq.queue WHERE message_id = job)
        ) IS NOT NULL;
        PERFORM dramatiq.tell_callers(ids);
    END IF;
    DELETE FROM dramatiq.step WHERE job = ANY (ids);
    IF FOUND THEN
        DELETE FROM dramatiq.called WHERE job = ANY (ids);
    END IF;
    DELETE FROM dramatiq.step_failure WHERE job = ANY (ids);
    DELETE FROM dramatiq.signal WHERE job = ANY (ids);
    DELETE FROM dramatiq.progress WHERE job = ANY (ids);
END
$$;
