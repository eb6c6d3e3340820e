-- Jobs written by stock dramatiq-pg, before the migration or after it. Only theirs have no kind.

CREATE FUNCTION dramatiq.adopted(job dramatiq.queue) RETURNS dramatiq.queue
LANGUAGE plpgsql AS $$
DECLARE
    fields json;
    route dramatiq.route;
    problem text := 'It was rejected by a dramatiq-pg worker.';
BEGIN
    job.queue_name := regexp_replace(job.queue_name, '\.(DQ|XQ)$', '');
    job.mtime := least(job.mtime, now());
    job.sent_at := job.mtime;
    job.run_at := job.mtime;
    -- A consumed job was running or delayed in the memory of a worker that has since been stopped.
    IF job.state IS NULL OR job.state = 'consumed' THEN
        job.state := 'queued';
    END IF;
    BEGIN
        -- Reading any field fails if the document holds a NUL or half a surrogate pair anywhere.
        fields := regexp_replace(job.message::text, '\\u(0000|d[89a-f]..)', '\\u003f', 'gi');
        job.kind := coalesce(left(fields ->> 'actor_name', 200), '');
        job.run_at := coalesce(to_timestamp((fields #>> '{options,eta}')::float8 / 1000), job.run_at);
        job.attempt := coalesce((fields #>> '{options,retries}')::integer, 0) + 1;
    EXCEPTION WHEN data_exception THEN
        job.kind := coalesce(job.kind, '');
    END;

    IF job.state = 'queued' AND job.kind = '' THEN
        job.state := 'rejected';
        problem := 'The message cannot be decoded: it names no actor.';
    END IF;
    IF job.state = 'rejected' THEN
        job.attempt := greatest(job.attempt - 1, 1);
        job.error_type := 'Rejected';
        INSERT INTO dramatiq.attempt
            (message_id, claim, attempt, queue_name, kind, ended_at, ending, error_type, error, traceback)
        VALUES (
            job.message_id, 0, job.attempt, job.queue_name, job.kind, job.mtime, 'dead',
            job.error_type, problem, right(fields #>> '{options,traceback}', 3000)
        ) ON CONFLICT DO NOTHING;
    ELSIF job.state = 'queued' THEN
        SELECT * INTO route FROM dramatiq.route WHERE kind = job.kind;
        job.priority := coalesce(route.priority, 0);
        job.hold := dramatiq.hold_until(job.run_at);
        IF NOT EXISTS (SELECT FROM dramatiq.declared_queue WHERE name = job.queue_name) THEN
            job.hold := CASE WHEN route.kind IS NULL THEN 'route' ELSE job.hold END;
            job.queue_name := coalesce(route.queue_name, job.queue_name);
        END IF;
    END IF;
    RETURN job;
END
$$;

-- SECURITY DEFINER: a producer's role may have rights on the stock table alone.
CREATE FUNCTION dramatiq.adopt() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- The stock result backend upserts a row with no message, which must not replace the job's own.
    IF NEW.message IS NULL THEN
        RETURN dramatiq.adopted(NEW);
    END IF;
    -- The stock insert is an upsert, which would requeue a running job and leave our columns stale.
    PERFORM dramatiq.delete_jobs(ARRAY[NEW.message_id]);
    IF EXISTS (SELECT FROM dramatiq.queue WHERE message_id = NEW.message_id) THEN
        RETURN NULL;
    END IF;
    RETURN dramatiq.adopted(NEW);
END
$$;

CREATE TRIGGER adopt BEFORE INSERT ON dramatiq.queue
FOR EACH ROW WHEN (NEW.kind IS NULL) EXECUTE FUNCTION dramatiq.adopt();
REVOKE EXECUTE ON FUNCTION dramatiq.adopt() FROM PUBLIC;

-- Release stock jobs whose queue has since been declared, or whose kind has since been routed.
CREATE FUNCTION dramatiq.route_strays(batch integer) RETURNS integer
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    places tid[];
    queues text[];
    priorities integer[];
BEGIN
    SELECT array_agg(place), array_agg(queue_name), array_agg(priority) INTO places, queues, priorities FROM (
        SELECT job.ctid, coalesce(declared.name, route.queue_name), coalesce(route.priority, 0)
        FROM dramatiq.queue AS job
        LEFT JOIN dramatiq.declared_queue AS declared ON declared.name = job.queue_name
        LEFT JOIN dramatiq.route ON route.kind = job.kind
        WHERE job.hold = 'route' AND coalesce(declared.name, route.queue_name) IS NOT NULL
        LIMIT batch
        FOR UPDATE OF job SKIP LOCKED
    ) AS stray (place, queue_name, priority);
    IF places IS NULL THEN
        RETURN 0;
    END IF;
    PERFORM dramatiq.route_jobs(places, queues, priorities);
    RETURN cardinality(places);
END
$$;
