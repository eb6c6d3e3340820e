-- Rescue and pruning. Every worker does these, so neither depends on any one of them.

-- End a worker's claims, other than those in `kept`, all in the same way. Returns how many.
CREATE FUNCTION dramatiq.take_back(
    from_worker text, of_queue text, kept text[], how text, error_type text, error text
) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    outcome dramatiq.outcome;
    taken integer := 0;
BEGIN
    outcome.ending := how;
    outcome.error_type := error_type;
    outcome.error := error;
    FOR outcome.id, outcome.claim IN
        SELECT message_id, claim FROM dramatiq.queue
        WHERE state = 'consumed' AND queue_name = of_queue AND worker = from_worker
            AND message_id || ':' || claim <> ALL (kept)
    LOOP
        taken := taken + dramatiq.settle(outcome)::integer;
    END LOOP;
    RETURN taken;
END
$$;

-- Take back the jobs of dead workers. A stale heartbeat alone is not enough at first, since a job that holds
-- the GIL stops it too. Only a worker that has been connected for a while is `judging`: after an outage,
-- every heartbeat is stale and every session gone. Nor is one that has just been paused with the rest.
CREATE FUNCTION dramatiq.rescue(me text, judging boolean, stale interval, silent interval)
RETURNS TABLE (worker text, jobs integer)
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off SET lock_timeout = '2s' AS $$
DECLARE
    w dramatiq.worker;
    quiet interval;
    disconnected boolean;
BEGIN
    judging := judging AND NOT EXISTS (SELECT FROM dramatiq.worker WHERE id = me AND heartbeat_at < now() - silent / 2);
    FOR w IN
        SELECT * FROM dramatiq.worker
        WHERE id <> me AND (last_outcomes IS NOT NULL OR (judging AND heartbeat_at < now() - stale))
    LOOP
        quiet := now() - w.heartbeat_at;
        disconnected := w.sessions IS NOT NULL AND NOT EXISTS (SELECT FROM dramatiq.sessions_of(w));
        -- Behind a pooler, a process that said it was exiting is taken at its word.
        CONTINUE WHEN NOT disconnected
            AND quiet < CASE WHEN w.sessions IS NULL AND w.last_outcomes IS NOT NULL THEN stale ELSE silent END;

        PERFORM FROM dramatiq.worker WHERE id = w.id AND heartbeat_at = w.heartbeat_at FOR UPDATE SKIP LOCKED;
        IF NOT FOUND THEN
            -- A worker that froze while reading a large claim still has that transaction open.
            IF quiet > silent THEN
                BEGIN
                    PERFORM pg_terminate_backend(pid) FROM pg_stat_activity
                    WHERE pid IN (SELECT dramatiq.sessions_of(w)) AND wait_event = 'ClientWrite';
                EXCEPTION WHEN insufficient_privilege THEN
                    NULL;
                END;
            END IF;
            CONTINUE;
        END IF;

        BEGIN
            PERFORM dramatiq.settle_all(w.last_outcomes);
        EXCEPTION WHEN data_exception THEN
            NULL;  -- They go back with the rest. Failing here would stop every rescue for good.
        END;
        worker := w.id;
        IF w.stopping THEN
            jobs := dramatiq.take_back(w.id, w.queue_name, '{}', 'interrupted', NULL, NULL);
        ELSE
            jobs := dramatiq.take_back(
                w.id, w.queue_name, '{}', 'crashed', 'WorkerCrashed', 'Its worker crashed or lost touch.'
            );
        END IF;
        DELETE FROM dramatiq.worker WHERE id = w.id;
        PERFORM pg_notify('dramatiq.control', '');
        RETURN NEXT;
    END LOOP;
END
$$;

CREATE FUNCTION dramatiq.remove(ids uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM dramatiq.queue WHERE message_id = ANY (ids);
    DELETE FROM dramatiq.attempt WHERE message_id = ANY (ids);
    DELETE FROM dramatiq.dependency WHERE child = ANY (ids);
END
$$;

-- Remove one batch of old jobs. Returns whether there may be more.
CREATE FUNCTION dramatiq.prune(of_queue text, keep interval, batch integer) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    ids uuid[];
    duplicates integer;
BEGIN
    ids := ARRAY(
        SELECT message_id FROM dramatiq.queue AS job
        WHERE state = 'done' AND mtime < now() - keep AND coalesce(result_ttl < now(), true)
            AND (SELECT true FROM dramatiq.dependency WHERE parent = job.message_id AND status <> 'met' LIMIT 1) IS NULL
        ORDER BY mtime LIMIT batch
        FOR UPDATE SKIP LOCKED
    ) || ARRAY(
        SELECT message_id FROM dramatiq.queue AS job
        WHERE state = 'rejected' AND queue_name = of_queue AND cancelled AND mtime < now() - keep
            AND (SELECT true FROM dramatiq.dependency WHERE parent = job.message_id AND status <> 'met' LIMIT 1) IS NULL
        ORDER BY mtime LIMIT batch
        FOR UPDATE SKIP LOCKED
    );
    IF cardinality(ids) > 0 THEN
        PERFORM dramatiq.remove(ids);
    END IF;
    DELETE FROM dramatiq.duplicate WHERE message_id = ANY (ARRAY(
        SELECT message_id FROM dramatiq.duplicate WHERE sent_at < now() - keep LIMIT batch FOR UPDATE SKIP LOCKED
    ));
    GET DIAGNOSTICS duplicates = ROW_COUNT;
    RETURN greatest(cardinality(ids), duplicates) >= batch;
END
$$;
