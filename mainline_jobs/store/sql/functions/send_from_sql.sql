-- `dramatiq.send` is public (docs/how-to/sql.md), so its parameters' names are a contract. It makes the same checks and
-- the same message as sending/prepare.py, but reads the published routes in place of the registry.

CREATE FUNCTION dramatiq.refuse_send(of_kind text, reason text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    RAISE invalid_parameter_value USING MESSAGE = format('%L cannot be sent: %s.', of_kind, reason);
END
$$;

-- Why a job's options cannot be used, or NULL if they can. Direct inserts into the table get these checks too.
CREATE FUNCTION dramatiq.invalid_options(job dramatiq.new_job) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT coalesce(
        (
            SELECT name || ' is a text of 1 to 1000 bytes' FROM (VALUES
                ('tenant', job.tenant), ('unique_key', job.unique_key), ('concurrency_key', job.concurrency_key),
                ('idempotency_key', job.idempotency_key)
            ) AS key (name, value) WHERE octet_length(value) NOT BETWEEN 1 AND 1000 LIMIT 1
        ),
        CASE
            WHEN job.idempotency_key IS NOT NULL AND job.unique_key IS NOT NULL
                THEN 'an idempotency_key asks for a job of its own, and a unique_key lets another stand in. Keep one'
            WHEN job.cost < 1 THEN 'cost is at least 1'
            WHEN job.cost IS NOT NULL AND job.cost > dramatiq.largest_cost(job.kind, job.tenant)
                THEN format('a cost of %s could never fit its rate limit', job.cost)
        END
    )
$$;

CREATE FUNCTION dramatiq.send(
    kind text, args json DEFAULT '[]', kwargs json DEFAULT '{}',
    queue text DEFAULT NULL, priority integer DEFAULT NULL, tenant text DEFAULT NULL,
    delay interval DEFAULT NULL, run_at timestamptz DEFAULT NULL, after uuid[] DEFAULT NULL,
    unique_key text DEFAULT NULL, debounce interval DEFAULT NULL, debounce_at_most interval DEFAULT NULL,
    idempotency_key text DEFAULT NULL, concurrency_key text DEFAULT NULL, cost integer DEFAULT NULL,
    max_retries integer DEFAULT NULL, time_limit interval DEFAULT NULL, max_age interval DEFAULT NULL,
    store_results boolean DEFAULT NULL
) RETURNS uuid
LANGUAGE plpgsql AS $$
DECLARE
    route dramatiq.route;
    job dramatiq.new_job;
    made bigint := floor(date_part('epoch', clock_timestamp()) * 1000);
    at_most interval := coalesce(debounce_at_most, 10 * debounce);
    parents json := (SELECT json_agg(json_build_array(parent, NULL)) FROM unnest(after) AS parent);
    reason text;
BEGIN
    SELECT * INTO route FROM dramatiq.route AS known WHERE known.kind = dramatiq.stored_kind(send.kind);
    -- A UUID of version 7, as sending/messages.py makes.
    job.id := lpad(to_hex(made), 12, '0') || '7' || substr(replace(gen_random_uuid()::text, '-', ''), 14);
    job.kind := route.kind;
    job.queue := coalesce(queue, route.queue_name);
    job.priority := coalesce(priority, route.priority);
    job.tenant := tenant;
    job.delay := greatest(date_part('epoch', coalesce(route.batch_wait, debounce, delay)), 0);
    job.run_at := run_at;
    job.after := to_json(nullif(after, '{}'));
    job.unique_key := unique_key;
    job.at_most := date_part('epoch', at_most);
    job.idempotency_key := idempotency_key;
    job.concurrency_key := concurrency_key;
    job.cost := cost;
    job.min_version := 3;  -- Version 2 would not give the arguments their types.
    job.message := json_build_object(
        'queue_name', job.queue, 'actor_name', kind, 'args', args, 'kwargs', kwargs,
        'options', json_strip_nulls(json_build_object(
            'typed_arguments', '["*"]'::json, 'queue', queue, 'priority', priority, 'tenant', tenant, 'after', parents,
            'unique_key', unique_key, 'idempotency_key', idempotency_key, 'concurrency_key', concurrency_key,
            'debounce', CASE WHEN debounce IS NOT NULL THEN ARRAY[job.delay * 1000, job.at_most * 1000] END,
            'cost', cost, 'max_retries', max_retries, 'time_limit', date_part('epoch', time_limit) * 1000,
            'max_age', date_part('epoch', max_age) * 1000, 'store_results', store_results
        )),
        'message_id', job.id, 'message_timestamp', made
    );

    reason := CASE
        WHEN route.kind IS NULL
            THEN 'it has no route. Check its name, or publish the routes: start a worker, or run migrate --app'
        WHEN NOT EXISTS (SELECT FROM dramatiq.declared_queue WHERE name = job.queue)
            THEN format('queue %L is not declared', job.queue)
        WHEN json_typeof(args) IS DISTINCT FROM 'array' THEN 'args is a JSON array, such as json_build_array(7)'
        WHEN json_typeof(kwargs) IS DISTINCT FROM 'object' THEN 'kwargs is a JSON object, such as json_build_object(''id'', 7)'
        WHEN octet_length(job.message) > 16 * 1024 * 1024
            THEN 'its arguments take it past 16 MiB. Store the data elsewhere and pass a reference to it'
        WHEN num_nonnulls(delay, run_at, debounce) > 1 THEN 'delay, run_at and debounce each say when it runs. Keep one'
        WHEN greatest(delay, at_most) > '100 years' OR run_at NOT BETWEEN '0001-01-02' AND now() + '100 years'
            THEN 'it can wait for 100 years at most'
        WHEN array_ndims(after) > 1 OR array_position(after, NULL) IS NOT NULL THEN 'after is a list of ids, with no NULL'
        WHEN max_retries < 0 OR least(time_limit, max_age) < '0' THEN 'max_retries, time_limit and max_age cannot be negative'
        WHEN cost >= 1 AND num_nonnulls(route.rate_count, route.tenant_rate_count) = 0 AND NOT EXISTS (
            SELECT FROM dramatiq.rate_rule AS rule WHERE rule.kind = route.kind AND rule.period > '0'
        ) THEN 'it has no rate, so a cost would have no effect. Give the actor a limit that has a rate, or a rate_limit'
        WHEN route.batch_size IS NOT NULL THEN CASE
            WHEN num_nonnulls(
                delay, run_at, parents, unique_key, at_most, idempotency_key, max_retries, time_limit, max_age, store_results
            ) > 0 THEN 'its sends share a batch, so their only options are queue, priority, tenant, concurrency_key and cost'
            WHEN json_array_length(args) <> 1 OR json_typeof(args -> 0) <> 'array' OR kwargs::jsonb <> '{}'
                THEN 'it takes batches, so its one argument is a list, such as json_build_array(json_build_array(7))'
            WHEN json_array_length(args -> 0) > route.batch_size
                THEN format('a batch has %s items at most. Split the list', route.batch_size)
        END
        WHEN at_most IS NOT NULL THEN CASE
            WHEN debounce IS NULL OR debounce <= '0' OR at_most < debounce
                THEN 'debounce is an interval above zero, and debounce_at_most is no shorter'
            WHEN unique_key IS NULL THEN 'debounce needs a unique_key, which says which sends belong together'
            WHEN parents IS NOT NULL THEN 'a debounced job stands for many sends, so it cannot be after the parents of one'
            WHEN max_age <= debounce THEN 'it would expire before it was due. Make max_age longer than debounce'
        END
    END;
    reason := coalesce(reason, dramatiq.invalid_options(job));
    IF reason IS NOT NULL THEN
        PERFORM dramatiq.refuse_send(kind, reason);
    END IF;
    IF route.batch_size IS NOT NULL THEN
        job.batch_size := route.batch_size;
        job.items := greatest(json_array_length(args -> 0), 1);
    END IF;

    PERFORM FROM dramatiq.put(ARRAY[job], 0, NULL, alone => false);
    RETURN CASE WHEN FOUND THEN dramatiq.stands_for(job.id) ELSE job.id END;
END
$$;
