-- A job's life cycle. Each routine here is one move of the diagram in docs/internals.md, and no other statement
-- changes or deletes a job's row. Features decide which jobs move, lock them, and call these with a batch: of ids,
-- or of `places`, which are the locked rows' ctids. send.sql inserts the rows.

-- A job has started once a worker has claimed it, unless that worker gave it back without running it.
CREATE FUNCTION dramatiq.has_started(job dramatiq.queue) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT job.started_at IS NOT NULL
$$;

-- WAITING

-- Scheduled, retrying or parked -> ready. The jobs keep their run_at, and so their position in the queue.
CREATE FUNCTION dramatiq.release_jobs(places tid[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    UPDATE dramatiq.queue SET hold = NULL, mtime = moment WHERE ctid = ANY (places);
END
$$;

-- Ready -> parked behind a concurrency key.
CREATE FUNCTION dramatiq.park_jobs(places tid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE dramatiq.queue SET hold = 'key' WHERE ctid = ANY (places);
END
$$;

-- Blocked -> ready or scheduled, for the jobs that have no parent left to wait for. Returns whether any job changed.
CREATE FUNCTION dramatiq.unblock_jobs(ids uuid[]) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz;
BEGIN
    ids := ARRAY(
        SELECT message_id FROM dramatiq.queue AS job WHERE message_id = ANY (ids) AND coalesce(hold = 'parents', false)
            AND (SELECT true FROM dramatiq.dependency WHERE child = job.message_id AND coalesce(status <> 'met', false) LIMIT 1) IS NULL
        ORDER BY run_at DESC
    );
    -- Siblings are freed a microsecond apart, so that they start in the order in which they were sent.
    moment := clock_timestamp();
    UPDATE dramatiq.queue
    SET hold = dramatiq.hold_until(run_at),
        scheduled_at = coalesce(scheduled_at, run_at),
        run_at = greatest(run_at, moment - array_position(ids, message_id) * interval '1 microsecond'),
        mtime = moment
    WHERE message_id = ANY (ids) AND coalesce(hold = 'parents', false);
    RETURN FOUND;
END
$$;

-- Blocked for lack of a route -> ready or scheduled, in the queue to which the job's kind is now routed.
CREATE FUNCTION dramatiq.route_jobs(places tid[], queues text[], priorities integer[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE dramatiq.queue AS job
    SET queue_name = route.queue_name, priority = route.priority, hold = dramatiq.hold_until(run_at)
    FROM unnest(places, queues, priorities) AS route (place, queue_name, priority)
    WHERE job.ctid = route.place;
    PERFORM dramatiq.wake_all(queues);
END
$$;

-- A waiting job takes a merged send's time if that is earlier, and its priority if that is more urgent.
CREATE FUNCTION dramatiq.hasten_jobs(ids uuid[], priorities integer[], times timestamptz[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    queues text[];
BEGIN
    WITH hastened AS (
        UPDATE dramatiq.queue AS job
        SET priority = least(job.priority, send.priority), run_at = least(run_at, due), mtime = clock_timestamp(),
            hold = CASE hold WHEN 'time' THEN dramatiq.hold_until(least(run_at, due)) ELSE hold END
        FROM unnest(ids, priorities, times) AS send (id, priority, due)
        WHERE message_id = send.id
        RETURNING queue_name
    )
    SELECT array_agg(queue_name) INTO queues FROM hastened;
    PERFORM dramatiq.wake_all(queues);
END
$$;

-- Ready, parked or scheduled -> ready or scheduled, at the time that merging.sql has worked out for a debounced job. If
-- the send has a message, the job takes it, along with the send's tenant, concurrency key and cost.
CREATE FUNCTION dramatiq.debounce_jobs(sends dramatiq.merger[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    ids uuid[] := ARRAY(SELECT job FROM unnest(sends));
BEGIN
    UPDATE dramatiq.queue AS kept
    SET run_at = send.run_at, due_by = send.due_by, scheduled_at = NULL, mtime = clock_timestamp(),
        hold = CASE
            WHEN hold IN ('parents', 'route') OR send.message IS NULL THEN hold
            WHEN hold = 'key' AND send.run_at <= clock_timestamp()
                AND (kept.tenant, kept.concurrency_key) IS NOT DISTINCT FROM (send.tenant, send.concurrency_key) THEN hold
            ELSE dramatiq.hold_until(send.run_at)
        END,
        message = coalesce(send.message::json, kept.message),
        last_sent_at = CASE WHEN send.message IS NULL THEN last_sent_at ELSE send.sent_at END,
        tenant = CASE WHEN send.message IS NULL THEN kept.tenant ELSE send.tenant END,
        concurrency_key = CASE WHEN send.message IS NULL THEN kept.concurrency_key ELSE send.concurrency_key END,
        cost = CASE WHEN send.message IS NULL THEN kept.cost ELSE send.cost END,
        min_version = 3  -- Version 2's workers might misread the new message, even if they could read the old one.
    FROM unnest(sends) AS send
    WHERE message_id = send.job AND message_id = ANY (ids);
END
$$;

-- Give the first job of a batch the joined messages of all of the batch's sends.
CREATE FUNCTION dramatiq.fill_batch(id uuid, joined json, all_items integer, all_cost integer) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE dramatiq.queue SET message = joined, items = all_items, cost = all_cost, mtime = clock_timestamp()
    WHERE message_id = id;
END
$$;

-- Scheduled -> ready, for a batch or a debounced job that must take no more sends. The job gives up its unique key, so
-- that later sends do not find it.
CREATE FUNCTION dramatiq.close_jobs(ids uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    queues text[];
BEGIN
    WITH closed AS (
        UPDATE dramatiq.queue
        SET unique_key = NULL, hold = nullif(hold, 'time'), run_at = least(run_at, clock_timestamp()), mtime = clock_timestamp()
        WHERE message_id = ANY (ids)
        RETURNING queue_name
    )
    SELECT array_agg(queue_name) INTO queues FROM closed;
    PERFORM dramatiq.wake_all(queues);
END
$$;

-- RUNNING

-- Ready -> running, under the claim number `token`. The first `free` jobs have a thread waiting for them. The rest are
-- prefetched, which the column `ahead` records.
CREATE FUNCTION dramatiq.start_jobs(places tid[], free integer, by_worker text, token bigint, moment timestamptz)
RETURNS TABLE (
    id text, kind text, priority integer, tenant text, run_at float8, scheduled_at float8, sent_at float8,
    attempt integer, crashes smallint, forced boolean, message text
)
LANGUAGE plpgsql AS $$
#variable_conflict use_column
DECLARE
    any_ahead boolean := cardinality(places) > free;
    for_free_threads tid[] := places[:free];
BEGIN
    RETURN QUERY
    UPDATE dramatiq.queue
    SET state = 'consumed', claim = token, worker = by_worker, started_at = moment, mtime = moment,
        ahead = any_ahead AND ctid <> ALL (for_free_threads)
    WHERE ctid = ANY (places)
    RETURNING message_id::text, kind, priority, coalesce(tenant, ''), date_part('epoch', run_at),
        date_part('epoch', scheduled_at), date_part('epoch', greatest(sent_at, ready_again_at)), attempt, crashes, forced,
        message::text;
END
$$;

-- Running -> done, with no result, for the claims that still own their jobs. Returns those jobs, and the kinds and
-- concurrency keys of the ones that held a key. Times are in microseconds.
--
-- `ids` must be sorted: width_bucket finds a job's position in the arrays by binary search. That avoids a join, whose
-- plan would depend on the table's statistics.
CREATE FUNCTION dramatiq.finish_jobs(
    ids uuid[], claims bigint[], started_ago bigint[], ended_ago bigint[],
    OUT finished uuid[], OUT kinds text[], OUT keys text[]
)
LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    WITH updated AS (
        UPDATE dramatiq.queue
        SET state = 'done',
            claim = NULL,
            cancelled = false,
            started_at = moment - started_ago[width_bucket(message_id, ids)] * interval '1 microsecond',
            mtime = moment - ended_ago[width_bucket(message_id, ids)] * interval '1 microsecond'
        WHERE message_id = ANY (ids) AND claim = claims[width_bucket(message_id, ids)]
        RETURNING message_id, kind, concurrency_key AS key
    )
    SELECT coalesce(array_agg(message_id), '{}'),
        array_agg(kind) FILTER (WHERE key IS NOT NULL), array_agg(key) FILTER (WHERE key IS NOT NULL)
    INTO finished, kinds, keys FROM updated;
END
$$;

-- Running -> done, dead, cancelled, retrying, scheduled or ready. end_claims has worked out each job's final ending
-- from its outcome, any cancellation and its crashes. A job that was interrupted, returned unstarted or crashed keeps
-- its run_at, and so its position in the queue, because the job was not at fault.
CREATE FUNCTION dramatiq.end_runs(
    places tid[], final_endings text[], crash_counts integer[], outcomes dramatiq.outcome[], moment timestamptz
) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE dramatiq.queue AS job
    SET claim = NULL,
        crashes = o.crashes,
        state = CASE
            WHEN final_ending = 'done' THEN 'done' WHEN final_ending IN ('dead', 'cancelled') THEN 'rejected' ELSE 'queued'
        END::dramatiq.state,
        cancelled = final_ending = 'cancelled',
        error_type = CASE final_ending WHEN 'returned' THEN job.error_type ELSE o.error_type END,
        started_at = CASE
            -- This claim did not start the job, so restore the start of its last attempt, if any. A job with no
            -- scheduled_at has never run, and any attempts belong to an earlier send of the same message.
            WHEN final_ending = 'returned' THEN (
                SELECT max(earlier.started_at) FROM dramatiq.attempt AS earlier
                WHERE earlier.message_id = job.message_id AND job.scheduled_at IS NOT NULL
            )
            ELSE coalesce(moment - make_interval(secs => started_ago), started_at)
        END,
        mtime = ended,
        ready_again_at = CASE WHEN final_ending IN ('interrupted', 'crashed') THEN ended ELSE ready_again_at END,
        result = CASE WHEN final_ending = 'done' THEN o.result::json END,
        result_ttl = CASE WHEN final_ending = 'done' THEN moment + make_interval(secs => o.result_ttl) END,
        attempt = attempt + (final_ending = 'retry')::integer,
        -- A job that was caught in a crash is never prefetched again.
        never_ahead = never_ahead OR final_ending = 'crashed',
        -- Set scheduled_at whenever a job may run again. A job without one has then never run, and its worker need not
        -- read its steps.
        scheduled_at = CASE WHEN final_ending IN ('done', 'returned') THEN scheduled_at ELSE coalesce(scheduled_at, run_at) END,
        run_at = coalesce(due, run_at),
        hold = dramatiq.hold_until(due),
        message = CASE WHEN due IS NULL OR o.message IS NULL THEN job.message ELSE o.message::json END
    FROM unnest(places, final_endings, crash_counts, outcomes) AS o (place, final_ending, crashes),
        LATERAL (SELECT moment - make_interval(secs => coalesce(ended_ago, 0))) AS at (ended),
        LATERAL (
            SELECT CASE WHEN final_ending IN ('retry', 'snoozed') THEN ended + make_interval(secs => coalesce(delay, 0)) END
        ) AS next (due)
    WHERE job.ctid = o.place;
END
$$;

-- STEPS

-- Snoozed -> suspended in a step. `times` has when each job's first wait ends, and the job is scheduled for then. A job
-- that waits only for the jobs that it has called (`calls`) is blocked instead.
CREATE FUNCTION dramatiq.suspend_jobs(ids uuid[], times timestamptz[], calls boolean[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    -- A run_at that is later than this stands for a wait with no time limit.
    never timestamptz := now() + interval '50 years';
BEGIN
    UPDATE dramatiq.queue
    -- `forced` exempts the job from max_age, since a job that waits in a step is old without being stale.
    SET forced = true,
        hold = CASE WHEN calling AND due IS NULL AND run_at > never THEN 'parents' ELSE dramatiq.hold_until(least(run_at, due)) END,
        run_at = CASE WHEN calling AND due IS NULL AND run_at > never THEN mtime ELSE least(run_at, due) END
    FROM unnest(ids, times, calls) AS waiter (id, due, calling)
    WHERE message_id = waiter.id AND message_id = ANY (ids);
END
$$;

-- Suspended -> ready.
CREATE FUNCTION dramatiq.wake_jobs(ids uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    queues text[];
BEGIN
    WITH woken AS (
        UPDATE dramatiq.queue SET hold = NULL, run_at = clock_timestamp(), mtime = clock_timestamp()
        WHERE message_id = ANY (ids)
        RETURNING queue_name
    )
    SELECT array_agg(queue_name) INTO queues FROM woken;
    PERFORM dramatiq.wake_all(queues);
END
$$;

-- Waiting -> ready, for cancelled jobs that have steps. Each runs once more, and gets Cancelled at its first
-- unfinished step.
CREATE FUNCTION dramatiq.wake_to_cancel(ids uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    queues text[];
BEGIN
    WITH woken AS (
        UPDATE dramatiq.queue
        SET cancelling = true, cancelled = false, min_version = 3, forced = true, error_type = NULL,
            hold = CASE WHEN hold = 'key' THEN hold END, scheduled_at = coalesce(scheduled_at, run_at),
            run_at = CASE WHEN hold IN ('time', 'parents') THEN clock_timestamp() ELSE run_at END, mtime = clock_timestamp()
        WHERE message_id = ANY (ids)
        RETURNING queue_name
    )
    SELECT array_agg(queue_name) INTO queues FROM woken;
    PERFORM dramatiq.wake_all(queues);
END
$$;

-- Keep version 2's workers from claiming these running jobs, which have stored steps that they would misread. `told`
-- means that the jobs have received Cancelled at a step. They then change from `cancelled` to `cancelling`, so that
-- their worker does not interrupt their compensation.
CREATE FUNCTION dramatiq.mark_jobs(ids uuid[], told boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE dramatiq.queue SET min_version = 3, cancelling = cancelling OR told, cancelled = cancelled AND NOT told
    WHERE message_id = ANY (ids) AND (min_version IS NULL OR (told AND NOT cancelling));
END
$$;

-- OPERATORS

-- Waiting -> cancelled. A running job is only flagged: it keeps its thread and counts against its limits until it has
-- really stopped. Both give up their unique key, so that a retry is not merged with a later send.
CREATE FUNCTION dramatiq.cancel_jobs(ids uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE dramatiq.queue
    SET cancelled = true,
        state = CASE state WHEN 'queued' THEN 'rejected' ELSE state END,
        hold = NULL,
        unique_key = NULL,
        mtime = clock_timestamp()
    WHERE message_id = ANY (ids) AND NOT cancelling;
END
$$;

-- Dead, cancelled, scheduled, retrying or suspended -> ready, in the order of `ids`. The jobs in `blocked` wait for
-- their parents again, and a job that was cancelled before its time is scheduled for that time again.
CREATE FUNCTION dramatiq.requeue_jobs(ids uuid[], blocked uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    served text[] := ARRAY(SELECT name FROM dramatiq.declared_queue);
    moment timestamptz := clock_timestamp();
    queues text[];
BEGIN
    WITH updated AS (
        UPDATE dramatiq.queue AS job
        SET attempt = attempt + (state = 'rejected' AND NOT cancelled)::integer,
            state = 'queued',
            hold = CASE
                WHEN message_id = ANY (blocked) THEN 'parents'
                -- A dramatiq-pg producer sent this job to a queue that is not declared, so it needs a route.
                WHEN concurrency_key IS NULL AND served <> '{}' AND queue_name <> ALL (served) THEN 'route'
                WHEN cancelled AND NOT dramatiq.has_started(job) THEN dramatiq.hold_until(run_at)
            END,
            cancelled = false,
            -- A cancelled job that died before it finished compensating goes on compensating.
            cancelling = cancelling AND (error_type IS NOT NULL OR dramatiq.was_told(message_id)),
            crashes = 0,
            forced = true,
            error_type = NULL,
            scheduled_at = coalesce(scheduled_at, run_at),
            -- A microsecond apart, so that they keep their order.
            run_at = greatest(
                moment + place * interval '1 microsecond', CASE WHEN cancelled AND NOT dramatiq.has_started(job) THEN run_at END
            ),
            mtime = clock_timestamp(),
            result = NULL
        FROM unnest(ids) WITH ORDINALITY AS line (id, place)
        WHERE message_id = line.id AND message_id = ANY (ids)
        RETURNING queue_name, hold
    )
    SELECT array_agg(queue_name) INTO queues FROM updated WHERE hold IS DISTINCT FROM 'route';
    PERFORM dramatiq.wake_all(queues);
END
$$;

-- Move waiting, dead or cancelled jobs to another queue, in the same state. Returns the jobs that moved.
CREATE FUNCTION dramatiq.move_jobs(ids uuid[], to_queue text) RETURNS uuid[]
LANGUAGE plpgsql AS $$
BEGIN
    WITH updated AS (
        UPDATE dramatiq.queue
        SET queue_name = to_queue,
            -- A batch's key includes its queue. With the old key, it would go on taking the old queue's sends.
            unique_key = CASE WHEN dramatiq.is_batch_key(unique_key)
                THEN dramatiq.batch_key(batch_size, to_queue, priority, tenant, concurrency_key) ELSE unique_key END,
            ready_again_at = CASE state WHEN 'queued' THEN clock_timestamp() ELSE ready_again_at END,
            mtime = CASE state WHEN 'queued' THEN clock_timestamp() ELSE mtime END,
            hold = CASE hold WHEN 'route' THEN dramatiq.hold_until(run_at) ELSE hold END
        WHERE message_id = ANY (ids) AND state IN ('queued', 'rejected') AND queue_name <> to_queue
        RETURNING message_id
    )
    SELECT coalesce(array_agg(message_id), '{}') INTO ids FROM updated;
    RETURN ids;
END
$$;

-- Any state but running -> deleted. Returns the deleted jobs that were done. A done job's row is the only record of its
-- last attempt, so that is copied to removed_attempt if the summaries have not counted it yet.
CREATE FUNCTION dramatiq.delete_jobs(ids uuid[]) RETURNS uuid[]
LANGUAGE plpgsql AS $$
BEGIN
    WITH deleted AS (
        DELETE FROM dramatiq.queue WHERE message_id = ANY (ids) AND claim IS NULL
        RETURNING message_id, state, queue_name, kind, tenant, worker, greatest(run_at, sent_at, ready_again_at) AS ready_at,
            started_at, mtime
    ), kept_for_summary AS (
        INSERT INTO dramatiq.removed_attempt
        SELECT queue_name, kind, tenant, worker, ready_at, started_at, mtime, 'done' FROM deleted
        WHERE state = 'done' AND mtime >= (SELECT dramatiq.summarised_until())
    )
    SELECT array_agg(message_id) INTO ids FROM deleted WHERE state = 'done';
    RETURN ids;
END
$$;

-- CHANGES THAT LEAVE THE STATE AS IT IS

-- Store a result that the app sets itself, through the results backend. `ttl` is in seconds.
CREATE FUNCTION dramatiq.store_results(ids uuid[], its_result json, ttl float8) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE dramatiq.queue SET result = its_result, result_ttl = now() + make_interval(secs => ttl)
    WHERE message_id = ANY (ids);
END
$$;

-- Give jobs of a renamed kind the name under which that kind is now stored.
CREATE FUNCTION dramatiq.rename_jobs(ids uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE dramatiq.queue AS job SET kind = coalesce((SELECT kind FROM dramatiq.kind_name WHERE name = job.kind), kind)
    WHERE message_id = ANY (ids);
END
$$;

-- Change when waiting jobs are due. The test sandbox uses this to make time pass.
CREATE FUNCTION dramatiq.reschedule_jobs(ids uuid[], times timestamptz[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE dramatiq.queue SET scheduled_at = coalesce(scheduled_at, run_at), run_at = due, due_by = due + (due_by - run_at)
    FROM unnest(ids, times) AS job (id, due) WHERE message_id = job.id;
END
$$;
