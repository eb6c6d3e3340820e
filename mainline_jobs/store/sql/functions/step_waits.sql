-- What steps wait for: time, signals, events and called jobs. waiters.sql wakes their jobs.

CREATE TYPE dramatiq.step_wait AS (
    sort text, name text, occurrence integer, began bigint, seconds float8, until timestamptz,
    inputs text, signals text[], tries integer, afresh boolean
);

-- The signal that a wait would take now. A signal sent after the timeout is left for the next wait, however late the
-- job runs. A signal that an operator addressed to another wait (`for_wait`) is never taken.
CREATE FUNCTION dramatiq.next_signal(it dramatiq.step) RETURNS SETOF dramatiq.signal
LANGUAGE sql STABLE AS $$
    SELECT first.* FROM unnest(CASE it.sort WHEN 'wait_for' THEN ARRAY[it.name] ELSE it.signals END) AS wanted, LATERAL (
        SELECT * FROM dramatiq.signal
        WHERE job = it.job AND name = wanted AND NOT taken AND sent_at <= coalesce(it.due_at, 'infinity')
            AND coalesce(for_wait = it.started_at, true)
        ORDER BY number LIMIT 1
    ) AS first
    ORDER BY number LIMIT 1
$$;

-- Begin a run's new waits, and end those that are over, in the order in which they ended. `waits` is everything that
-- the run waits for. In each row, `place` is the wait's index in `waits`, and `remaining` is the seconds until it is
-- due, or NULL if it has no deadline.
--
-- A signal is taken only if no other wait has ended, since the job may react to that ending by giving up its other
-- waits, which would lose the signal.
CREATE FUNCTION dramatiq.await_steps(of_job uuid, by_claim bigint, waits json, next_position bigint)
RETURNS TABLE (place integer, ending text, value text, "position" bigint, remaining float8, trace text)
LANGUAGE plpgsql SET enable_seqscan = off AS $$
#variable_conflict use_column
DECLARE
    moment timestamptz := clock_timestamp();
    wanted dramatiq.step_wait[] := ARRAY(SELECT json_populate_recordset(NULL::dramatiq.step_wait, waits));
    it record;
    any_ended boolean := false;
BEGIN
    PERFORM dramatiq.fence(of_job, by_claim);
    PERFORM dramatiq.end_call(of_job, by_claim, w.name, w.occurrence, w.afresh)
    FROM unnest(wanted) AS w, LATERAL (
        SELECT claim FROM dramatiq.step WHERE (job, sort, name, occurrence) = (of_job, 'call', w.name, w.occurrence)
    ) AS known
    WHERE w.sort = 'call' AND (known.claim <> by_claim OR dramatiq.call_is_over(of_job, w.name, w.occurrence));

    INSERT INTO dramatiq.step AS old (job, sort, name, occurrence, claim, started_at, due_at, began, inputs, signals, tries)
    SELECT of_job, sort, name, occurrence, by_claim, moment, coalesce(until, moment + make_interval(secs => seconds)),
        began, inputs, signals, tries
    FROM unnest(wanted) WHERE sort <> 'call'
    ON CONFLICT (job, sort, name, occurrence) DO UPDATE
    SET claim = by_claim, signals = excluded.signals, tries = excluded.tries,
        -- A backoff begins again after each failure.
        due_at = CASE WHEN old.tries < excluded.tries THEN excluded.due_at ELSE old.due_at END,
        ending = CASE WHEN old.tries < excluded.tries THEN NULL ELSE old.ending END
    WHERE old.claim <> by_claim OR old.tries < excluded.tries;
    -- A wait that the run has left, or that a deploy has removed, must not wake the job, and claim 0 marks that. A
    -- caller that gives no position is asking about one wait, so the others are left alone.
    UPDATE dramatiq.step SET claim = 0
    WHERE job = of_job AND ending IS NULL AND claim <> 0 AND next_position IS NOT NULL
        AND (sort, name, occurrence) NOT IN (SELECT sort, name, occurrence FROM unnest(wanted));
    UPDATE dramatiq.signal SET seen = true WHERE job = of_job AND NOT taken AND NOT seen;

    FOR it IN
        SELECT w.ordinality, w.afresh, s.sort, s.name, s.occurrence, s.due_at, s.ending, s.value, s.position,
            signal.id AS signal, signal.name AS signal_name,
            coalesce(signal.payload, event.payload) AS payload, coalesce(signal.trace, event.trace) AS trace
        FROM unnest(wanted) WITH ORDINALITY AS w
        CROSS JOIN LATERAL (
            SELECT step AS whole, step.* FROM dramatiq.step
            WHERE (job, sort, name, occurrence) = (of_job, w.sort, w.name, w.occurrence)
        ) AS s
        LEFT JOIN LATERAL (SELECT * FROM dramatiq.next_signal(s.whole) WHERE s.ending IS NULL) AS signal ON true
        LEFT JOIN LATERAL (
            SELECT * FROM dramatiq.event
            WHERE s.sort = 'wait_for_event' AND name = s.name AND coalesce(set_at <= s.due_at, true) OFFSET 0
        ) AS event ON true
        ORDER BY s.position, CASE
            WHEN s.sort = 'call' AND s.ending IS NOT NULL AND cardinality(wanted) > 1 THEN coalesce((
                SELECT max((SELECT mtime FROM dramatiq.queue WHERE message_id = child)) FROM dramatiq.called
                WHERE (job, name, occurrence) = (of_job, s.name, s.occurrence)
            ), s.started_at)
            ELSE coalesce(signal.sent_at, event.set_at, s.due_at)
        END, w.ordinality
    LOOP
        EXIT WHEN it.signal IS NOT NULL AND any_ended;
        place := it.ordinality - 1;
        remaining := date_part('epoch', it.due_at) - date_part('epoch', moment);
        trace := it.trace::text;
        "position" := it.position;
        IF it.ending IS NULL AND it.payload IS NOT NULL THEN
            ending := 'done';
            value := CASE it.sort WHEN 'wait_for_any' THEN json_build_array(it.signal_name, it.payload) ELSE it.payload END;
            UPDATE dramatiq.signal SET taken = true WHERE job = of_job AND id = it.signal;
        ELSE
            ending := coalesce(it.ending, CASE
                WHEN it.due_at <= moment THEN CASE WHEN it.sort LIKE 'wait%' THEN 'timeout' ELSE 'done' END
            END);
            value := it.value::text;
        END IF;
        IF ending IS NOT NULL AND it.position IS NULL THEN
            -- A call's failure gets its position when the job goes on from it, and a backoff needs none.
            IF NOT (it.sort = 'backoff' OR (ending = 'failed' AND it.afresh)) THEN
                "position" := next_position;
            END IF;
            next_position := next_position + 1;
            UPDATE dramatiq.step
            SET ending = await_steps.ending, value = await_steps.value::json, position = await_steps.position,
                ended_at = moment
            WHERE (job, sort, name, occurrence) = (of_job, it.sort, it.name, it.occurrence);
        END IF;
        any_ended := any_ended OR ending IS NOT NULL;
        RETURN NEXT;
    END LOOP;
END
$$;

-- Returns 'sent', 'unknown', or the state of a job that is done or cancelled. A dead job keeps the signal for its
-- retry. Sending the same id again has no effect.
CREATE FUNCTION dramatiq.send_signal(
    its_id uuid, to_job uuid, its_name text, its_payload json, its_trace json DEFAULT NULL, its_wait timestamptz DEFAULT NULL
) RETURNS text
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    target record;
BEGIN
    SELECT id, state INTO target FROM dramatiq.job WHERE id = coalesce(
        (SELECT message_id FROM dramatiq.queue WHERE message_id = to_job),
        (SELECT job FROM dramatiq.duplicate WHERE message_id = to_job)
    );
    IF NOT FOUND THEN
        RETURN 'unknown';
    ELSIF target.state IN ('done', 'cancelled') THEN
        RETURN coalesce((SELECT 'sent' FROM dramatiq.signal WHERE job = target.id AND id = its_id), target.state);
    END IF;
    INSERT INTO dramatiq.signal (job, id, name, payload, trace, for_wait)
    VALUES (target.id, its_id, its_name, its_payload, its_trace, its_wait) ON CONFLICT DO NOTHING;
    PERFORM dramatiq.note_waiters(ARRAY[target.id]);
    RETURN 'sent';
END
$$;

CREATE FUNCTION dramatiq.note_event_waiters(names text[]) RETURNS void
LANGUAGE sql AS $$
    SELECT dramatiq.note_waiters(array_agg(job)) FROM (
        SELECT job, row_number() OVER () / 500 AS batch FROM dramatiq.step
        WHERE name = ANY (names) AND coalesce(ending, sort) = 'wait_for_event'
    ) AS waiter
    GROUP BY batch
$$;

-- Returns whether the event is new. The first one of a name stays.
CREATE FUNCTION dramatiq.set_event(its_name text, its_payload json, its_trace json, its_tenant text DEFAULT NULL)
RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    INSERT INTO dramatiq.event (name, payload, trace, tenant) VALUES (its_name, its_payload, its_trace, its_tenant)
    ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    PERFORM dramatiq.note_event_waiters(ARRAY[its_name]);
    RETURN true;
END
$$;

-- Check a second time for jobs that wait for new events. If a job began to wait while the event's transaction was
-- open, neither could see the other.
CREATE FUNCTION dramatiq.announce_events() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    names text[];
BEGIN
    WITH announced AS (
        UPDATE dramatiq.event SET announced = true WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM dramatiq.event WHERE NOT announced ORDER BY set_at LIMIT 10000 FOR NO KEY UPDATE SKIP LOCKED
        ))
        RETURNING name
    )
    SELECT array_agg(name) INTO names FROM announced;
    IF names IS NOT NULL THEN
        PERFORM dramatiq.note_event_waiters(names);
    END IF;
END
$$;

-- Remove one batch of old events, except those that a job still waits for. Returns whether there may be more.
CREATE FUNCTION dramatiq.prune_events(keep interval, batch integer) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    removed integer;
BEGIN
    DELETE FROM dramatiq.event WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM dramatiq.event WHERE set_at < now() - keep AND (
            SELECT true FROM dramatiq.step WHERE name = event.name AND coalesce(ending, sort) = 'wait_for_event' LIMIT 1
        ) IS NULL
        ORDER BY set_at LIMIT batch FOR UPDATE SKIP LOCKED
    ));
    GET DIAGNOSTICS removed = ROW_COUNT;
    RETURN removed >= batch;
END
$$;
