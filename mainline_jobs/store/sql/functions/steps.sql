-- Steps. A record is written under the weakest lock on its job's row, and only if the claim still owns the job.
-- Outcomes, rescues and operators do not wait for that lock. A claim skips it, so the job cannot start again
-- until the record has committed or is gone.

CREATE FUNCTION dramatiq.fence(of_job uuid, by_claim bigint) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    PERFORM FROM dramatiq.queue WHERE message_id = of_job AND claim = by_claim FOR KEY SHARE;
    -- An error, so that a caller's transaction cannot commit whatever its owner catches.
    IF NOT FOUND THEN
        RAISE 'this claim no longer owns job %', of_job;
    END IF;
END
$$;

-- Any jobs' finished steps. Returns the places of those whose claim is late. The names and the values are each
-- joined by a character that they cannot hold.
CREATE FUNCTION dramatiq.record_steps(
    jobs uuid[], claims bigint[], names text, occurrences integer[], durations float8[], results text
) RETURNS integer[]
LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan SET lock_timeout = '100ms' AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    written integer;
BEGIN
    INSERT INTO dramatiq.step (job, sort, name, occurrence, claim, started_at, ended_at, ending, value)
    SELECT job, 'run', name, occurrence, claim, moment - make_interval(secs => seconds), moment, 'done', value::json
    FROM (
        SELECT unnest(jobs), unnest(claims), unnest(string_to_array(names, E'\x1e')), unnest(occurrences),
            unnest(durations), unnest(string_to_array(results, E'\x1e'))
    ) AS new (job, claim, name, occurrence, seconds, value),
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

-- One finished step. If it is there already, that is an error in a caller's transaction, whose writes would
-- otherwise count twice. Elsewhere it is a repeat after a lost reply, and the stored value is returned.
CREATE FUNCTION dramatiq.record_step(
    of_job uuid, by_claim bigint, its_name text, nth integer, seconds float8, its_value json, in_transaction boolean
) RETURNS text
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    PERFORM dramatiq.fence(of_job, by_claim);
    INSERT INTO dramatiq.step (job, sort, name, occurrence, claim, started_at, ended_at, ending, value)
    VALUES (of_job, 'run', its_name, nth, by_claim, moment - make_interval(secs => seconds), moment, 'done', its_value)
    ON CONFLICT DO NOTHING;
    IF FOUND THEN
        RETURN NULL;
    ELSIF in_transaction THEN
        RAISE 'step % of job % is stored already, so this transaction must not commit', quote_literal(its_name), of_job;
    END IF;
    RETURN (SELECT value::text FROM dramatiq.step WHERE (job, sort, name, occurrence) = (of_job, 'run', its_name, nth));
END
$$;

CREATE FUNCTION dramatiq.refuse_step(its_name text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'step % cannot be stored, so this transaction must not commit', quote_literal(its_name);
END
$$;

CREATE FUNCTION dramatiq.claim_mark(job uuid, claim bigint) RETURNS integer
LANGUAGE sql IMMUTABLE AS $$
    SELECT hashtext(job::text || claim::text) & 2147483647
$$;

-- Before a step runs in a caller's transaction. An advisory lock, for which nobody waits, says whose transaction
-- it is. If the occurrence `latest` has been rolled back, it returns those that this claim still has stored.
CREATE FUNCTION dramatiq.begin_step(of_job uuid, by_claim bigint, its_name text, latest integer) RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(1937007984, dramatiq.claim_mark(of_job, by_claim));
    -- The last resort, where the workers' role may not end this session.
    IF current_setting('idle_in_transaction_session_timeout') = '0' THEN
        PERFORM set_config('idle_in_transaction_session_timeout', '1h', true);
    END IF;
    PERFORM dramatiq.fence(of_job, by_claim);
    RETURN CASE WHEN latest IS NOT NULL THEN dramatiq.left_by_rollback(of_job, by_claim, its_name, latest) END;
END
$$;

CREATE FUNCTION dramatiq.left_by_rollback(of_job uuid, by_claim bigint, its_name text, latest integer) RETURNS text
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    IF EXISTS (SELECT FROM dramatiq.step WHERE (job, sort, name, occurrence) = (of_job, 'run', its_name, latest)) THEN
        RETURN NULL;
    END IF;
    RETURN to_json(ARRAY(
        SELECT occurrence FROM dramatiq.step WHERE (job, sort, name) = (of_job, 'run', its_name) AND claim = by_claim
    ));
END
$$;

CREATE FUNCTION dramatiq.step_transactions() RETURNS TABLE (pid integer, transaction text, mark integer)
LANGUAGE sql AS $$
    SELECT pid, virtualtransaction, objid::integer FROM pg_locks
    WHERE locktype = 'advisory' AND classid = 1937007984 AND objsubid = 2
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
$$;

-- End the transactions of steps whose claim has ended. A frozen worker's would keep its job from starting again.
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
    -- In this order, a transaction is stale only if it was open both before and after its claim was missed.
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

-- Begin a sleep or a wait, or see whether it is over. `remaining` is in seconds, and NULL for no end.
CREATE FUNCTION dramatiq.await_step(
    of_job uuid, by_claim bigint, its_sort text, its_name text, nth integer, seconds float8, until timestamptz,
    OUT ending text, OUT value text, OUT remaining float8
)
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_column
DECLARE
    moment timestamptz := clock_timestamp();
    it dramatiq.step;
BEGIN
    PERFORM dramatiq.fence(of_job, by_claim);
    INSERT INTO dramatiq.step (job, sort, name, occurrence, claim, started_at, due_at)
    VALUES (of_job, its_sort, its_name, nth, by_claim, moment, coalesce(until, moment + make_interval(secs => seconds)))
    ON CONFLICT (job, sort, name, occurrence) DO UPDATE SET claim = by_claim
    RETURNING * INTO it;
    IF it.ending IS NULL THEN
        IF its_sort = 'wait_for' THEN
            -- One that came after the timeout is left for the next wait, however late the job runs.
            UPDATE dramatiq.signal SET taken = true WHERE job = of_job AND id = (
                SELECT id FROM dramatiq.signal
                WHERE job = of_job AND name = its_name AND NOT taken AND sent_at <= coalesce(it.due_at, 'infinity')
                ORDER BY number LIMIT 1 FOR UPDATE
            )
            RETURNING payload INTO it.value;
        END IF;
        it.ending := CASE
            WHEN it.value IS NOT NULL THEN 'done'
            WHEN it.due_at <= moment THEN CASE its_sort WHEN 'sleep' THEN 'done' ELSE 'timeout' END
        END;
        IF it.ending IS NOT NULL THEN
            UPDATE dramatiq.step SET ending = it.ending, value = it.value, ended_at = moment
            WHERE (job, sort, name, occurrence) = (of_job, its_sort, its_name, nth);
        END IF;
    END IF;
    ending := it.ending;
    value := it.value::text;
    remaining := date_part('epoch', it.due_at) - date_part('epoch', moment);
END
$$;

-- Ask the jobs' queues to look at what they wait for. A note is only inserted, so it holds nobody up, and
-- whichever of a signal and a suspension commits last has its note read when both can be seen.
CREATE FUNCTION dramatiq.note_waiters(ids uuid[], delay interval DEFAULT '0') RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    queues text[];
BEGIN
    WITH noted AS (
        INSERT INTO dramatiq.changed_parent (queue_name, priority, change, parents, noted_at)
        SELECT queue_name, min(priority), 'waiter', array_agg(message_id), clock_timestamp() + delay
        FROM dramatiq.queue WHERE message_id = ANY (ids) GROUP BY queue_name
        RETURNING queue_name
    )
    SELECT array_agg(queue_name) INTO queues FROM noted;
    PERFORM dramatiq.wake(name) FROM unnest(queues) AS name WHERE delay = '0';
END
$$;

-- Returns 'sent', or else the state of a job that has finished, or 'unknown'. A repeat with the same id is one signal.
CREATE FUNCTION dramatiq.send_signal(its_id uuid, to_job uuid, its_name text, its_payload json) RETURNS text
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    target record;
BEGIN
    SELECT id, state INTO target FROM dramatiq.job WHERE id = coalesce(
        (SELECT message_id FROM dramatiq.queue WHERE message_id = to_job),
        (SELECT job FROM dramatiq.duplicate WHERE message_id = to_job)
    );
    IF NOT FOUND THEN
        RETURN 'unknown';
    ELSIF target.state IN ('done', 'dead', 'cancelled') THEN
        RETURN coalesce((SELECT 'sent' FROM dramatiq.signal WHERE job = target.id AND id = its_id), target.state);
    END IF;
    INSERT INTO dramatiq.signal (job, id, name, payload) VALUES (target.id, its_id, its_name, its_payload)
    ON CONFLICT DO NOTHING;
    PERFORM dramatiq.note_waiters(ARRAY[target.id]);
    RETURN 'sent';
END
$$;

-- These jobs have just been snoozed. Those that did so in a step wait for what their steps wait for.
CREATE FUNCTION dramatiq.suspend(ids uuid[], claims bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    waiters uuid[];
BEGIN
    -- A signal for a step that this run did not reach would wake the job again and again, and never be taken.
    UPDATE dramatiq.step SET claim = 0
    WHERE job = ANY (ids) AND ending IS NULL AND claim NOT IN (0, claims[array_position(ids, job)]);
    WITH suspended AS (
        UPDATE dramatiq.queue
        -- Its age is no longer a sign that it is stale, so max_age must let it run.
        SET forced = true,
            hold = CASE WHEN calls THEN 'parents' ELSE dramatiq.hold_until(least(run_at, due)) END,
            run_at = CASE WHEN calls THEN mtime ELSE least(run_at, due) END
        FROM unnest(ids, claims) AS ended (id, claim), LATERAL (
            SELECT min(due_at) AS due, bool_or(sort = 'call') AS calls, bool_or(sort <> 'sleep') AS listens
            FROM dramatiq.step WHERE job = ended.id AND ending IS NULL AND step.claim = ended.claim
        ) AS open
        WHERE message_id = ended.id AND message_id = ANY (ids) AND listens IS NOT NULL
        RETURNING message_id, listens
    )
    SELECT array_agg(message_id) INTO waiters FROM suspended WHERE listens;
    IF waiters IS NOT NULL THEN
        PERFORM dramatiq.note_waiters(waiters);
    END IF;
END
$$;

-- Wake those of these jobs whose signal has come or whose children have ended.
CREATE FUNCTION dramatiq.review_waiters(ids uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    locked uuid[];
    given_up uuid[];
    queues text[];
BEGIN
    SELECT coalesce(array_agg(message_id), '{}'), array_agg(message_id) FILTER (WHERE cancelled) INTO locked, given_up
    FROM (
        SELECT message_id, cancelled FROM dramatiq.queue WHERE message_id = ANY (ids) FOR NO KEY UPDATE SKIP LOCKED
    ) AS job;
    PERFORM dramatiq.note_waiters(ARRAY(SELECT unnest(ids) EXCEPT SELECT unnest(locked)), '10 ms');
    -- A signal may commit after its job has been removed.
    DELETE FROM dramatiq.signal WHERE job = ANY (ARRAY(
        SELECT unnest(ids) EXCEPT SELECT message_id FROM dramatiq.queue WHERE message_id = ANY (ids)
    ));
    -- It was cancelled while it was sending its children.
    IF given_up IS NOT NULL THEN
        PERFORM dramatiq.cancel_called(given_up);
    END IF;
    PERFORM dramatiq.retry_called(locked);
    WITH woken AS (
        UPDATE dramatiq.queue AS waiter SET hold = NULL, run_at = clock_timestamp(), mtime = clock_timestamp()
        WHERE message_id = ANY (locked) AND CASE hold::text
            -- With an error it is in a retry's backoff, which a signal does not cut short.
            WHEN 'time' THEN error_type IS NULL AND (
                SELECT true FROM dramatiq.step, LATERAL (
                    SELECT FROM dramatiq.signal WHERE job = step.job AND name = step.name AND NOT taken LIMIT 1
                ) AS pending
                WHERE step.job = waiter.message_id AND ending IS NULL AND sort = 'wait_for' AND step.claim <> 0 LIMIT 1
            )
            WHEN 'parents' THEN started_at IS NOT NULL
                AND (SELECT true FROM dramatiq.dependency WHERE child = waiter.message_id AND status <> 'met' LIMIT 1) IS NULL
        END
        RETURNING queue_name
    )
    SELECT array_agg(DISTINCT queue_name) INTO queues FROM woken;
    PERFORM dramatiq.wake(name) FROM unnest(queues) AS name;
END
$$;

CREATE FUNCTION dramatiq.record_progress(reports json) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off SET lock_timeout = '100ms' AS $$
BEGIN
    INSERT INTO dramatiq.progress AS old
    SELECT new.* FROM json_populate_recordset(NULL::dramatiq.progress, reports) AS new,
        LATERAL (SELECT FROM dramatiq.queue WHERE message_id = new.job AND claim = new.claim FOR KEY SHARE) AS owned
    ON CONFLICT (job) DO UPDATE
    SET claim = excluded.claim, number = excluded.number, done = excluded.done, total = excluded.total, note = excluded.note
    WHERE old.claim <> excluded.claim OR old.number < excluded.number;
END
$$;

-- Before these jobs' rows are removed: leave their callers what they need, and remove what is their own.
CREATE FUNCTION dramatiq.forget_steps(ids uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM dramatiq.called WHERE child = ANY (ids)) THEN
        UPDATE dramatiq.called
        SET (ending, result, error_type, error) = (
            SELECT coalesce(ending, 'discarded'), result, error_type, error FROM dramatiq.ending_of(child)
        )
        WHERE child = ANY (ids) AND ending IS NULL;
        PERFORM dramatiq.tell_callers(ids);
    END IF;
    DELETE FROM dramatiq.step WHERE job = ANY (ids);
    IF FOUND THEN
        DELETE FROM dramatiq.called WHERE job = ANY (ids);
    END IF;
    DELETE FROM dramatiq.signal WHERE job = ANY (ids);
    DELETE FROM dramatiq.progress WHERE job = ANY (ids);
END
$$;
