-- Adopting the jobs that dramatiq-pg's producers write, before the migration or after it. Only their rows have no kind.

-- The message with its NULs and surrogates replaced, because PostgreSQL can read no field of JSON that has one.
CREATE FUNCTION dramatiq.readable(message json) RETURNS json
LANGUAGE sql STABLE AS $$
    SELECT regexp_replace(message::text, '\\u(0000|d[89a-f]..)', '\\u003f', 'gi')::json
$$;

-- A dramatiq-pg row with our columns filled in from its message and its kind's route.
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
        fields := dramatiq.readable(job.message);
        job.kind := dramatiq.stored_kind(coalesce(left(fields ->> 'actor_name', 200), ''));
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

-- Our options in the message of a row that was inserted directly. A value of an unexpected type is taken to be the
-- producer's own option. An option that an insert cannot honour is refused, so that it is never silently ignored.
CREATE FUNCTION dramatiq.options_of(job dramatiq.queue) RETURNS dramatiq.new_job
LANGUAGE plpgsql AS $$
DECLARE
    options json := dramatiq.readable(job.message) -> 'options';
    given dramatiq.new_job;
    reason text;
BEGIN
    IF json_typeof(options) IS DISTINCT FROM 'object' THEN
        options := '{}';
    END IF;
    given := json_populate_record(given, (
        SELECT coalesce(json_object_agg(key, value), '{}') FROM json_each(options)
        WHERE key IN ('tenant', 'unique_key', 'concurrency_key', 'idempotency_key') AND json_typeof(value) IN ('string', 'number')
            OR key IN ('priority', 'cost') AND value::text ~ '^-?[0-9]{1,9}$'
    ));
    given.id := job.message_id;
    given.kind := job.kind;
    given.tenant := coalesce(job.tenant, given.tenant);
    given.unique_key := coalesce(job.unique_key, given.unique_key);
    given.concurrency_key := coalesce(job.concurrency_key, given.concurrency_key);
    given.cost := coalesce(job.cost, given.cost);
    reason := coalesce(dramatiq.invalid_options(given), (
        SELECT format('an insert into the table cannot honour its option %s. Call dramatiq.send', key) FROM json_each(options)
        WHERE key IN ('debounce', 'after', 'run_at') AND json_typeof(value) <> 'null' LIMIT 1
    ));
    IF reason IS NOT NULL THEN
        PERFORM dramatiq.refuse_send(job.kind, reason);
    END IF;
    RETURN given;
END
$$;

-- SECURITY DEFINER, because a producer's role may have rights only on dramatiq-pg's own table.
CREATE FUNCTION dramatiq.adopt() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    given dramatiq.new_job;
BEGIN
    -- dramatiq-pg's result backend upserts a row with no message, which must not replace the job's own row.
    IF NEW.message IS NULL THEN
        RETURN dramatiq.adopted(NEW);
    END IF;
    IF NEW.unique_key IS NOT NULL OR NEW.message::text ~ '"(tenant|[a-z]+_key|priority|cost|debounce|after|run_at)"' THEN
        NEW.kind := dramatiq.stored_kind(coalesce(left(dramatiq.readable(NEW.message) ->> 'actor_name', 200), ''));
        given := dramatiq.options_of(NEW);
        IF given.idempotency_key IS NOT NULL AND dramatiq.merge_repeat(given) IS NOT NULL THEN
            RETURN NULL;
        END IF;
    END IF;
    -- dramatiq-pg's insert is an upsert, which would requeue a running job and leave our columns stale. So the old row
    -- with this id is deleted here, and if its job is running, the insert does nothing.
    PERFORM dramatiq.delete_jobs(ARRAY[NEW.message_id]);
    IF EXISTS (SELECT FROM dramatiq.queue WHERE message_id = NEW.message_id) THEN
        RETURN NULL;
    END IF;
    NEW := dramatiq.adopted(NEW);
    IF given.id IS NOT NULL THEN
        NEW.tenant := given.tenant;
        NEW.concurrency_key := given.concurrency_key;
        NEW.cost := given.cost;
        -- Version 2's workers would run a job that is claimed only to be failed as too costly.
        NEW.min_version := CASE WHEN given.cost IS NULL THEN NEW.min_version ELSE 3 END;
        NEW.priority := coalesce(given.priority, NEW.priority);
    END IF;
    IF given.unique_key IS NOT NULL AND NEW.state = 'queued' THEN
        NEW.unique_key := dramatiq.scoped_key(given.unique_key, given.tenant);
        NEW.sent_at := clock_timestamp();
        PERFORM dramatiq.note_keyed(NEW.queue_name, ARRAY[NEW.message_id]);
    END IF;
    RETURN NEW;
END
$$;

CREATE TRIGGER adopt BEFORE INSERT ON dramatiq.queue
FOR EACH ROW WHEN (NEW.kind IS NULL) EXECUTE FUNCTION dramatiq.adopt();
REVOKE EXECUTE ON FUNCTION dramatiq.adopt() FROM PUBLIC;

-- Release the adopted jobs that had no route, if their queue has since been declared or their kind routed.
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
