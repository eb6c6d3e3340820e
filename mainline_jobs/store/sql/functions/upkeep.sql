-- Rescuing the jobs of dead workers, and removing jobs. Every worker runs the rescue, so it depends on no single one.

-- End a worker's claims with the ending `how`, except those in `kept`, and return how many ended. A job whose row is
-- locked or refuses the change stays as it is, for the next try.
CREATE FUNCTION dramatiq.take_back(
    from_worker text, of_queue text, kept text[], how text, error_type text, error text
) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    outcome dramatiq.outcome;
    outcomes dramatiq.outcome[] := '{}';
BEGIN
    outcome.ending := how;
    outcome.error_type := error_type;
    outcome.error := error;
    FOR outcome.id, outcome.claim IN
        SELECT message_id, claim FROM dramatiq.queue
        WHERE state = 'consumed' AND queue_name = of_queue AND worker = from_worker
            AND message_id || ':' || claim <> ALL (kept)
    LOOP
        outcomes := outcomes || outcome;
    END LOOP;
    RETURN dramatiq.end_those_that_can(of_queue, outcomes);
END
$$;

-- Store as many of these outcomes as possible, and return how many. On an error it tries each half separately, so that
-- one bad or locked job does not hold up the others.
CREATE FUNCTION dramatiq.end_those_that_can(of_queue text, outcomes dramatiq.outcome[]) RETURNS integer
LANGUAGE plpgsql SET lock_timeout = '100ms' AS $$
DECLARE
    half integer := cardinality(outcomes) / 2;
BEGIN
    IF cardinality(outcomes) = 0 THEN
        RETURN 0;
    END IF;
    RETURN cardinality(outcomes) - cardinality((dramatiq.end_claims(of_queue, outcomes)).dropped);
EXCEPTION WHEN OTHERS THEN
    IF half = 0 THEN
        RAISE WARNING 'The claim on job % cannot be ended: %', outcomes[1].id, SQLERRM;
        RETURN 0;
    END IF;
    RETURN dramatiq.end_those_that_can(of_queue, outcomes[:half])
        + dramatiq.end_those_that_can(of_queue, outcomes[half + 1:]);
END
$$;

-- Delete a group's row once its jobs have been taken back, and return whether it did. If a job is left, the row stays
-- so that a rescue tries again, and its epoch is set to 0 so that the group can claim no more.
CREATE FUNCTION dramatiq.dismiss(who text, of_queue text) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM dramatiq.queue WHERE state = 'consumed' AND queue_name = of_queue AND worker = who) THEN
        UPDATE dramatiq.worker SET epoch = 0 WHERE id = who;
        RETURN false;
    END IF;
    DELETE FROM dramatiq.worker WHERE id = who;
    RETURN true;
END
$$;

-- Take back the jobs of dead workers. A worker is dead if its heartbeat is `stale` and its sessions are gone, or if it
-- has been `silent` for much longer. A stale heartbeat alone is not enough, since a job that holds the GIL stops it
-- too.
--
-- The rescuer passes `judging` only once it has been connected for a while, because after an outage every heartbeat is
-- stale and every session is gone. It also judges nobody if its own heartbeat is late, as after a pause of the whole
-- host.
--
-- `stale` and `silent` are the rescuer's own settings. If a worker has stored longer ones, those apply. After an outage
-- it then has that long to come back, measured by how long the rescuer has been `in_touch` with the database.
CREATE FUNCTION dramatiq.rescue(
    me text, judging boolean, stale interval, silent interval, in_touch interval DEFAULT NULL
)
RETURNS TABLE (worker text, jobs integer)
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off SET lock_timeout = '2s' AS $$
DECLARE
    w dramatiq.worker;
    quiet interval;
    disconnected boolean;
BEGIN
    PERFORM dramatiq.end_stale_steps();
    PERFORM dramatiq.announce_events();
    judging := judging AND NOT EXISTS (SELECT FROM dramatiq.worker WHERE id = me AND heartbeat_at < now() - silent / 2);
    FOR w IN
        SELECT * FROM dramatiq.worker
        WHERE id <> me AND (last_outcomes IS NOT NULL OR (
            judging AND heartbeat_at < now() - greatest(stale, stale_after) AND coalesce(in_touch > stale_after, true)
        ))
    LOOP
        quiet := now() - w.heartbeat_at;
        w.stale_after := greatest(stale, w.stale_after);
        w.silent_after := greatest(silent, w.silent_after);
        disconnected := w.sessions IS NOT NULL AND NOT EXISTS (SELECT FROM dramatiq.sessions_of(w));
        -- Behind a pooler, sessions cannot be checked. A worker that has left its last outcomes is exiting, so it need
        -- only be stale.
        CONTINUE WHEN NOT disconnected
            AND quiet < CASE WHEN w.sessions IS NULL AND w.last_outcomes IS NOT NULL THEN w.stale_after ELSE w.silent_after END;

        PERFORM FROM dramatiq.worker WHERE id = w.id AND heartbeat_at = w.heartbeat_at FOR UPDATE SKIP LOCKED;
        IF NOT FOUND THEN
            -- A worker that froze while reading a large claim still has that transaction open. Its session may be newer
            -- than its last heartbeat, so it is found by its lock on the workers' table.
            IF quiet > w.silent_after THEN
                BEGIN
                    PERFORM pg_terminate_backend(pid) FROM pg_stat_activity
                    WHERE datname = current_database() AND wait_event = 'ClientWrite' AND xact_start < now() - w.stale_after
                        AND pid IN (
                            SELECT pid FROM pg_locks WHERE relation = 'dramatiq.worker'::regclass AND mode = 'RowShareLock'
                        );
                EXCEPTION WHEN insufficient_privilege THEN
                    NULL;
                END;
            END IF;
            CONTINUE;
        END IF;

        BEGIN
            PERFORM dramatiq.end_those_that_can(
                w.queue_name, ARRAY(SELECT json_populate_recordset(NULL::dramatiq.outcome, w.last_outcomes))
            );
        EXCEPTION WHEN data_exception THEN
            NULL;  -- Their jobs are taken back below. An error here would stop every rescue for good.
        END;
        worker := w.id;
        IF w.stopping THEN
            jobs := dramatiq.take_back(w.id, w.queue_name, '{}', 'interrupted', NULL, NULL);
        ELSE
            jobs := dramatiq.take_back(
                w.id, w.queue_name, '{}', 'crashed', 'WorkerCrashed', 'Its worker crashed or lost touch.'
            );
        END IF;
        IF dramatiq.dismiss(w.id, w.queue_name) OR jobs > 0 THEN
            PERFORM pg_notify('dramatiq.control', '');
            RETURN NEXT;
        END IF;
    END LOOP;
END
$$;

-- Delete locked jobs with their steps, attempts and edges, and remember in was_done the ones that were done.
CREATE FUNCTION dramatiq.remove(ids uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    done uuid[];
    attempts dramatiq.attempt[];
BEGIN
    PERFORM dramatiq.forget_steps(ids);
    done := dramatiq.delete_jobs(ids);
    INSERT INTO dramatiq.was_done (id_prefix, marks)
    SELECT left(id::text, 10), string_agg(dramatiq.mark_of(id), '') FROM unnest(done) AS id GROUP BY 1;
    WITH deleted AS (DELETE FROM dramatiq.attempt WHERE message_id = ANY (ids) RETURNING attempt.*::dramatiq.attempt AS whole)
    SELECT array_agg(whole) INTO attempts FROM deleted;
    PERFORM dramatiq.keep_for_summary(attempts);
    DELETE FROM dramatiq.dependency WHERE child = ANY (ids);
END
$$;
