-- Storing outcomes. An outcome counts only if it carries its job's current claim. A worker gives each time as how long
-- ago it was, so that every stored time is by the database's clock.
--
-- finish_plain and end_claims both return `dropped`, the ids whose outcomes did not count, and `unparked`, the queue's
-- lanes in which a freed concurrency key has made a job ready.

-- The fast path, for jobs that are done and have nothing to store or send. `ids` is sorted, and times are in
-- microseconds.
CREATE FUNCTION dramatiq.finish_plain(
    of_queue text, ids uuid[], claims bigint[], started_ago bigint[], ended_ago bigint[],
    OUT dropped uuid[], OUT unparked dramatiq.lane[]
)
LANGUAGE plpgsql AS $$
DECLARE
    done record := dramatiq.finish_jobs(ids, claims, started_ago, ended_ago);
BEGIN
    PERFORM dramatiq.tell_children(done.finished, 'done');
    -- The summaries stay a second behind, so they may have missed an outcome that is older than that.
    IF 1000000 < ANY (ended_ago) THEN
        PERFORM dramatiq.count_late_outcomes(array_agg(id), array_agg('done'::text), array_agg(ago / 1e6))
        FROM unnest(ids, ended_ago) AS outcome (id, ago) WHERE id = ANY (done.finished);
    END IF;
    unparked := CASE WHEN done.keys IS NULL THEN '{}' ELSE dramatiq.pass_keys(of_queue, done.kinds, done.keys) END;
    dropped := '{}';
    IF cardinality(done.finished) < cardinality(ids) THEN
        dropped := ARRAY(SELECT unnest(ids) EXCEPT ALL SELECT unnest(done.finished));
    END IF;
END
$$;

CREATE TYPE dramatiq.outcome AS (
    id uuid,
    claim bigint,
    -- done, retry, dead, snoozed or cancelled; interrupted by a shutdown; returned unstarted; or crashed.
    ending text,
    started_ago float8,
    ended_ago float8,
    delay float8,
    message text,
    error_type text,
    error text,
    traceback text,
    result text,
    result_ttl float8,
    followers dramatiq.new_job[]
);

-- Store outcomes of any sort, each with its attempt's record, its result and the jobs that follow from it.
CREATE FUNCTION dramatiq.end_claims(
    of_queue text, outcomes dramatiq.outcome[], OUT dropped uuid[], OUT unparked dramatiq.lane[]
)
LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    places tid[];
    endings text[];
    crash_counts integer[];
    kinds text[];
    keys text[];
    done uuid[];
    requeued boolean;
    to_send dramatiq.new_job[];
    notify_results boolean;
    unstarted uuid[];
    to_compensate uuid[];
    any_late boolean;
    oldest dramatiq.attempt[];
BEGIN
    -- Lock each job, and work out its final ending from its outcome, any cancellation and its crashes. A job that has
    -- crashed three times is claimed once more, only so that a worker can declare it dead.
    SELECT array_agg(place), array_agg(final.ending), array_agg(counted.crashes),
        coalesce(array_agg(o.id) FILTER (WHERE place IS NULL), '{}'),
        array_agg(o.id) FILTER (WHERE final.ending = 'done'),
        array_agg(kind) FILTER (WHERE key IS NOT NULL), array_agg(key) FILTER (WHERE key IS NOT NULL),
        bool_or(final.ending NOT IN ('done', 'dead', 'cancelled')),
        bool_or(result IS NOT NULL AND substr(o.id::text, 15, 1) <> '7'),
        array_agg(o.id) FILTER (WHERE final.ending = 'returned' AND unique_key IS NOT NULL),
        array_agg(o.id) FILTER (WHERE cancel_pending), bool_or(ended_ago > 1)
    INTO places, endings, crash_counts, dropped, done, kinds, keys, requeued, notify_results, unstarted, to_compensate,
        any_late
    FROM unnest(outcomes) AS o LEFT JOIN LATERAL (
        SELECT ctid AS place, kind, concurrency_key AS key, unique_key, crashes, cancelled, ahead,
            -- The job has steps and was cancelled while it ran, but has not yet got Cancelled at a step.
            cancelled AND o.ending NOT IN ('done', 'dead') AND dramatiq.has_steps(message_id) AS cancel_pending
        FROM dramatiq.queue
        WHERE message_id = o.id AND claim = o.claim FOR NO KEY UPDATE
    ) AS job ON true, LATERAL (
        SELECT CASE
            -- A run that stored a step got further than the last, so the crashes before it do not count.
            WHEN o.ending = 'crashed' AND EXISTS (
                SELECT FROM dramatiq.step WHERE step.job = o.id AND step.claim = o.claim AND step.ending IS NOT NULL
            ) THEN 1
            WHEN o.ending = 'crashed' AND NOT ahead THEN crashes + 1
            WHEN o.ending IN ('retry', 'snoozed') THEN 0
            ELSE crashes
        END
    ) AS counted (crashes), LATERAL (
        SELECT CASE
            WHEN place IS NULL THEN NULL
            WHEN cancel_pending THEN CASE o.ending WHEN 'cancelled' THEN 'interrupted' ELSE o.ending END
            WHEN cancelled AND o.ending <> 'done' THEN 'cancelled'
            WHEN counted.crashes > 3 THEN 'dead'
            ELSE o.ending
        END
    ) AS final (ending);

    -- Keep only a job's latest 50 attempts, since it may snooze or retry without end. `greatest` keeps their claim
    -- numbers rising even if the clock has been set back.
    IF cardinality(done) IS DISTINCT FROM cardinality(outcomes) THEN
        WITH ended AS MATERIALIZED (
            SELECT o.*, job.*, earlier.* FROM unnest(places, endings, outcomes) AS o (place, final_ending),
                LATERAL (
                    SELECT attempt, queue_name, kind, tenant, worker, started_at,
                        greatest(run_at, sent_at, ready_again_at) AS ready_at
                    FROM dramatiq.queue WHERE ctid = place
                ) AS job,
                LATERAL (
                    SELECT min(claim) AS first, max(claim) AS last, count(*) FROM dramatiq.attempt WHERE message_id = o.id
                ) AS earlier
            WHERE final_ending NOT IN ('done', 'returned')
        ), recorded AS (
            INSERT INTO dramatiq.attempt (
                message_id, claim, attempt, queue_name, kind, tenant, worker, ready_at, started_at, ended_at,
                ending, error_type, error, traceback, last_heard_at
            )
            SELECT id, greatest(claim, last + 1), attempt, queue_name, kind, tenant, worker, ready_at,
                coalesce(moment - make_interval(secs => started_ago), started_at),
                moment - make_interval(secs => coalesce(ended_ago, 0)), final_ending, error_type, error, traceback,
                -- Only a rescue does not know when the job ended.
                CASE WHEN ended_ago IS NULL AND ending IN ('crashed', 'interrupted') THEN (
                    SELECT least(heartbeat_at, moment) FROM dramatiq.worker AS w WHERE w.id = ended.worker
                ) END
            FROM ended
        ), removed AS (
            DELETE FROM dramatiq.attempt WHERE ctid = ANY (ARRAY(
                SELECT (SELECT ctid FROM dramatiq.attempt WHERE message_id = id AND claim = first) FROM ended WHERE count >= 50
            ))
            RETURNING attempt.*::dramatiq.attempt AS whole
        )
        SELECT array_agg(whole) INTO oldest FROM removed;
        PERFORM dramatiq.keep_for_summary(oldest);
    END IF;

    PERFORM dramatiq.end_runs(places, endings, crash_counts, outcomes, moment);
    IF any_late THEN
        PERFORM dramatiq.count_late_outcomes(array_agg(id), endings, array_agg(ended_ago)) FROM unnest(outcomes);
    END IF;

    IF 'snoozed' = ANY (endings) THEN
        PERFORM dramatiq.suspend(array_agg(id), array_agg(claim)) FROM unnest(outcomes) WITH ORDINALITY
        WHERE endings[ordinality] = 'snoozed';
    END IF;
    IF to_compensate IS NOT NULL THEN
        PERFORM dramatiq.wake_to_cancel(to_compensate), dramatiq.cancel_called(to_compensate);
    END IF;
    IF endings && '{dead,cancelled}' THEN
        PERFORM dramatiq.tell_callers(array_agg(id)) FROM unnest(outcomes) WITH ORDINALITY
        WHERE endings[ordinality] IN ('dead', 'cancelled');
    END IF;
    -- These jobs were returned unstarted, and their unique keys may have been sent again while they were claimed.
    IF unstarted IS NOT NULL THEN
        PERFORM dramatiq.note_keyed(of_queue, unstarted);
    END IF;
    IF requeued THEN
        PERFORM dramatiq.wake(of_queue);
    END IF;
    IF done IS NOT NULL THEN
        PERFORM dramatiq.tell_children(done, 'done');
    END IF;
    unparked := CASE WHEN keys IS NULL THEN '{}' ELSE dramatiq.pass_keys(of_queue, kinds, keys) END;
    -- dramatiq-pg's producers wait for a result on this channel. Their ids, unlike ours, are never UUIDs of version 7.
    IF notify_results THEN
        PERFORM pg_notify('dramatiq.' || id || '.results', result) FROM unnest(outcomes)
        WHERE id = ANY (done) AND octet_length(result) < 8000;
    END IF;

    to_send := ARRAY(SELECT unnest(followers) FROM unnest(outcomes) WITH ORDINALITY WHERE places[ordinality] IS NOT NULL);
    IF cardinality(to_send) > 0 THEN
        PERFORM dramatiq.send_or_postpone(of_queue, to_send);
    END IF;
END
$$;

-- Store outcomes without claiming anything. A worker uses this to find which of its outcomes the database refuses. It
-- waits only briefly for a lock.
CREATE FUNCTION dramatiq.end_alone(of_queue text, outcomes json) RETURNS uuid[]
LANGUAGE plpgsql SET enable_seqscan = off SET lock_timeout = '100ms' AS $$
BEGIN
    RETURN (dramatiq.end_claims(of_queue, ARRAY(SELECT json_populate_recordset(NULL::dramatiq.outcome, outcomes)))).dropped;
END
$$;
