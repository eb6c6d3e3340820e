-- Summaries of thread time and waits, from which the history is read. Every few seconds, one worker adds the attempts
-- since the last summary. Other workers skip their turn rather than wait for its lock.
--
-- Summaries are made from the jobs' own rows, so a send, a claim and an outcome write none of this, and the history
-- does not depend on a worker's version or survival. Readers call summaries_between for the seconds not yet stored.

-- The lengths of the summaries' periods in seconds, and how long each is kept. Each is a multiple of the one before.
CREATE FUNCTION dramatiq.summary_widths() RETURNS TABLE (width integer, kept interval)
LANGUAGE sql IMMUTABLE AS $$
    VALUES (1, interval '75 min'), (10, '24 h'), (120, '192 h'), (1800, '840 h')
$$;

-- Add up several values of `summary.tenants`, and keep the eight tenants with the most thread time.
CREATE FUNCTION dramatiq.top_tenants(parts jsonb[]) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
BEGIN
    RETURN (
        SELECT jsonb_object_agg(tenant, jsonb_build_array(round(seconds, 3), starts)) FROM (
            SELECT tenant, sum((use -> 0)::numeric) AS seconds, sum((use -> 1)::numeric) AS starts
            FROM unnest(parts) AS part, jsonb_each(part) AS one (tenant, use)
            GROUP BY tenant ORDER BY seconds DESC, tenant LIMIT 8
        ) AS top
    );
END
$$;

-- Summarise the attempts of each second from `since`, which is a whole second, to `until`. Each row has either a
-- summary or a long wait. enable_sort is off because the planner cannot tell how few groups the attempts make, and
-- would sort them, which is slower than hashing.
CREATE FUNCTION dramatiq.summaries_between(since timestamptz, until timestamptz)
RETURNS TABLE (summary dramatiq.summary, wait dramatiq.long_wait)
LANGUAGE plpgsql STABLE SET work_mem = '64MB' SET enable_sort = off
SET max_parallel_workers_per_gather = 0 AS $$
#variable_conflict use_column
DECLARE
    targets jsonb;
    shortest interval;
    first_second float8 := date_part('epoch', since);
    last_second float8 := ceil(date_part('epoch', until)) - 1;
BEGIN
    SELECT jsonb_object_agg(name, date_part('epoch', max_wait)), min(max_wait) INTO targets, shortest
    FROM dramatiq.declared_queue WHERE max_wait IS NOT NULL;

    RETURN QUERY
    -- Group the attempts that began and ended in the same seconds. Only this step handles every attempt, so it keeps to
    -- the cheapest operations.
    WITH alike AS MATERIALIZED (
        SELECT queue_name, kind, tenant, ending, first, last, claimed_until, count(*) AS attempts,
            sum(ended_at - started_at) AS took,
            sum(started_at - first) FILTER (WHERE last > first) AS before_start,
            min(ready_at) AS ready_at, max(started_at - ready_at) AS waited,
            sum(jobs) FILTER (
                WHERE started_at > ready_at + shortest AND date_part('epoch', started_at - ready_at) > (targets -> queue_name)::float8
            ) AS late,
            -- Arrays compare by their first item, so this has the key of the job that was ready first.
            min(ARRAY[date_part('epoch', ready_at), hashtext(
                coalesce(key, (SELECT concurrency_key FROM dramatiq.queue WHERE message_id = id))
            )]) FILTER (
                WHERE (key IS NOT NULL OR id IS NOT NULL) AND started_at > ready_at + least(shortest, '1 s')
            ) AS keyed
        FROM dramatiq.attempts_since(since, NULL, NULL),
            LATERAL (SELECT date_bin('1 s', started_at, 'epoch'), date_bin('1 s', ended_at, 'epoch')) AS second (first, last)
        WHERE started_at < until AND kind IS NOT NULL
        GROUP BY queue_name, kind, tenant, ending, first, last, claimed_until
    ), of_kind AS MATERIALIZED (
        SELECT queue_name, kind, ending, first, last, claimed_until, sum(attempts) AS attempts, sum(took) AS took,
            sum(before_start) AS before_start, min(ready_at) AS ready_at, max(waited) AS waited, sum(late) AS late,
            make_interval(secs => least((targets -> queue_name)::float8, 1)) AS brief
        FROM alike GROUP BY queue_name, kind, ending, first, last, claimed_until
    ), paused AS MATERIALIZED (
        SELECT dramatiq.paused_since(min(ready_at)) FROM of_kind
    ), long AS MATERIALIZED (
        SELECT * FROM dramatiq.worst_waits((
            SELECT array_agg((
                1, CASE WHEN keyed[1] = date_part('epoch', ready_at) THEN keyed[2] END, date_part('epoch', first),
                date_part('epoch', ready_at), date_part('epoch', waited), NULL, queue_name, kind, tenant
            )::dramatiq.long_wait)
            FROM (
                -- Paused tenants are ranked apart, so that they cannot crowd out the others. A tenant may have several rows.
                SELECT *, row_number() OVER (
                    PARTITION BY first, kind, queue_name, tenant IN (TABLE paused) ORDER BY waited DESC
                ) AS place
                FROM alike WHERE first >= since AND waited > least(shortest, '1 s')
            ) AS ranked
            WHERE place <= 20 AND date_part('epoch', waited) > least((targets -> queue_name)::float8, 1)
        ))
    ), part AS (
        SELECT queue_name, kind, NULL AS tenant, ending, first, last, claimed_until, attempts, took, before_start, late,
            CASE WHEN waited <= brief THEN waited END AS brief_wait
        FROM of_kind
        UNION ALL
        -- A tenant that waited may have been at a rate limit, however little it ran.
        SELECT queue_name, kind, tenant, ending, first, last, NULL, attempts, took, before_start, NULL, NULL
        FROM alike WHERE tenant IS NOT NULL AND (took >= '20 ms' OR tenant IN (SELECT tenant FROM long))
    ), spread AS (
        SELECT queue_name, kind, tenant, ending, second, attempts, took, late, brief_wait,
            second = first AS starts,
            second = coalesce(released, last) AND ending NOT IN ('running', 'unheard', 'left') AS ends,
            CASE
                WHEN second > last THEN 0
                WHEN first = last THEN took
                WHEN second = first THEN attempts - before_start
                WHEN second = last THEN took + before_start - attempts * (last - first)
                ELSE attempts
            END AS held,
            CASE WHEN ending = 'unheard' AND second > last THEN attempts ELSE 0 END AS unheard
        FROM (
            SELECT queue_name, kind, tenant, ending, attempts::float8, late, date_part('epoch', brief_wait) AS brief_wait,
                date_part('epoch', first) AS first, date_part('epoch', last) AS last,
                floor(date_part('epoch', claimed_until)) AS released,
                date_part('epoch', took) AS took, date_part('epoch', before_start) AS before_start
            FROM part
        ) AS part, LATERAL (
            SELECT generate_series(
                greatest(first, first_second)::bigint,
                least(CASE ending WHEN 'unheard' THEN released ELSE last END, last_second)::bigint
            )
            UNION ALL
            SELECT released::bigint
            WHERE ending NOT IN ('running', 'unheard') AND released > last AND released <= last_second
        ) AS each (second)
    )
    SELECT (
        1, second, queue_name, kind,
        sum(held) FILTER (WHERE tenant IS NULL),
        sum(unheard) FILTER (WHERE tenant IS NULL),
        coalesce(sum(took) FILTER (WHERE tenant IS NULL AND ends), 0),
        coalesce(sum(attempts) FILTER (WHERE tenant IS NULL AND ends), 0),
        coalesce(sum(attempts) FILTER (WHERE tenant IS NULL AND ends AND ending = 'done'), 0),
        coalesce(sum(attempts) FILTER (WHERE tenant IS NULL AND ends AND ending IN ('retry', 'dead', 'crashed')), 0),
        coalesce(sum(attempts) FILTER (WHERE tenant IS NULL AND starts AND ending <> 'left'), 0),
        coalesce(sum(late) FILTER (WHERE starts), 0),
        max(brief_wait) FILTER (WHERE starts),
        dramatiq.top_tenants(
            array_agg(jsonb_build_object(tenant, ARRAY[held, CASE WHEN starts THEN attempts ELSE 0 END]))
            FILTER (WHERE tenant IS NOT NULL AND ending <> 'left')
        )
    )::dramatiq.summary, NULL::dramatiq.long_wait
    FROM spread GROUP BY second, queue_name, kind
    UNION ALL
    SELECT NULL, ROW(long.*)::dramatiq.long_wait FROM long;
END
$$;

-- If more than `most` attempts have not been summarised, return when the first `most` of them had ended, and otherwise
-- NULL. It does not look unless the summaries are 20 s behind.
CREATE FUNCTION dramatiq.unsummarised_reach(most integer) RETURNS timestamptz
LANGUAGE plpgsql STABLE AS $$
DECLARE
    since timestamptz := dramatiq.summarised_until();
BEGIN
    IF since > now() - interval '20 s' THEN
        RETURN NULL;
    END IF;
    RETURN least(
        (SELECT mtime FROM dramatiq.queue WHERE state = 'done' AND mtime >= since ORDER BY mtime OFFSET most LIMIT 1),
        (SELECT ended_at FROM dramatiq.attempt WHERE ended_at >= since ORDER BY ended_at OFFSET most LIMIT 1)
    );
END
$$;

-- Add the attempts from the end of the summaries up to a whole second, at every width. The caller holds the lock.
CREATE FUNCTION dramatiq.summarise_until(moment timestamptz) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    latest timestamptz := dramatiq.summarised_until();
    known_since timestamptz := (SELECT since FROM dramatiq.summarised WHERE until = latest);
BEGIN
    IF moment <= latest THEN
        RETURN;
    END IF;
    -- This is one statement, so that each attempt is seen either as running or as ended, and never as both.
    WITH fresh AS MATERIALIZED (
        SELECT * FROM dramatiq.summaries_between(latest, moment)
    ), added AS (
        INSERT INTO dramatiq.summary AS old
        SELECT wide.width, starts_at / wide.width * wide.width, queue_name, kind, sum(thread_seconds),
            sum(unheard_seconds), sum(run_seconds), sum(ended), sum(done), sum(failed), sum(started), sum(late),
            max(brief_wait), dramatiq.top_tenants(array_agg(tenants) FILTER (WHERE tenants IS NOT NULL))
        FROM (SELECT (summary).* FROM fresh) AS second, dramatiq.summary_widths() AS wide
        WHERE kind IS NOT NULL GROUP BY 1, 2, 3, 4
        ON CONFLICT (width, starts_at, queue_name, kind) DO UPDATE
        SET thread_seconds = old.thread_seconds + excluded.thread_seconds,
            unheard_seconds = old.unheard_seconds + excluded.unheard_seconds,
            run_seconds = old.run_seconds + excluded.run_seconds,
            ended = old.ended + excluded.ended,
            done = old.done + excluded.done,
            failed = old.failed + excluded.failed,
            started = old.started + excluded.started,
            late = old.late + excluded.late,
            brief_wait = greatest(old.brief_wait, excluded.brief_wait),
            tenants = dramatiq.top_tenants(ARRAY[old.tenants, excluded.tenants])
    ), new_wait AS MATERIALIZED (
        SELECT wide.width, key_hash, starts_at / wide.width * wide.width AS starts_at, ready_at, seconds, unchosen,
            queue_name, kind, tenant
        FROM (SELECT (wait).* FROM fresh) AS second, dramatiq.summary_widths() AS wide WHERE kind IS NOT NULL
    ), rival AS (
        DELETE FROM dramatiq.long_wait WHERE ctid = ANY (ARRAY(
            SELECT place FROM (SELECT DISTINCT width, starts_at FROM new_wait) AS period, LATERAL (
                SELECT ctid AS place, queue_name, kind FROM dramatiq.long_wait
                WHERE width = period.width AND starts_at = period.starts_at OFFSET 0
            ) AS old
            WHERE (queue_name, kind) IN (SELECT queue_name, kind FROM new_wait)
        ))
        RETURNING *
    ), kept AS (
        INSERT INTO dramatiq.long_wait SELECT * FROM dramatiq.worst_waits((
            SELECT array_agg(ROW(one.*)::dramatiq.long_wait) FROM (TABLE new_wait UNION ALL TABLE rival) AS one
        ))
    ), summed AS (
        DELETE FROM dramatiq.removed_attempt WHERE ended_at < moment
    ), replaced AS (
        DELETE FROM dramatiq.summarised WHERE until = latest
    )
    INSERT INTO dramatiq.summarised VALUES (
        coalesce(known_since, '-infinity'), moment, ARRAY(SELECT message_id FROM dramatiq.running_jobs() WHERE mtime < moment)
    );
END
$$;

-- Bring the summaries up to date, unless they already are or another worker is doing so. Returns whether work is left.
CREATE FUNCTION dramatiq.summarise() RETURNS boolean
LANGUAGE plpgsql SET lock_timeout = '2s' AS $$
DECLARE
    latest timestamptz;
    moment timestamptz;
    batch_end timestamptz;
BEGIN
    IF NOT pg_try_advisory_xact_lock(hashtext('dramatiq.summaries'), 0) THEN
        RETURN false;
    END IF;
    latest := dramatiq.summarised_until();
    IF latest > now() THEN
        -- The clock has been set back. Counting some seconds twice is better than missing their waits.
        UPDATE dramatiq.summarised SET until = date_trunc('second', now()) - interval '10 s', running = NULL
        WHERE until = latest;
        RETURN true;
    END IF;
    -- Stay a second behind, since an outcome is stored a moment after its job ends. Stay up to 10 s behind while a
    -- worker's heartbeat is late, since its outcomes may be late too.
    moment := date_trunc('second', greatest(
        least(now(), (SELECT min(heartbeat_at) FROM dramatiq.worker)) - interval '1 s', now() - interval '10 s'
    ));
    IF latest > moment - interval '3 s' THEN
        RETURN false;
    END IF;
    batch_end := date_trunc('second', dramatiq.unsummarised_reach(200000)) + interval '1 s';
    PERFORM dramatiq.summarise_until(least(moment, batch_end));
    RETURN dramatiq.prune_summaries(5000) OR coalesce(batch_end < moment, false);
END
$$;

-- Remove a batch of expired rows of each width. Returns whether there may be more.
CREATE FUNCTION dramatiq.prune_summaries(batch integer) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    wide record;
    expired bigint;
    summaries integer;
    waits integer;
    more boolean := false;
BEGIN
    FOR wide IN SELECT * FROM dramatiq.summary_widths() LOOP
        -- Keep rows for an extra minute, for a reader that has just chosen this width.
        expired := date_part('epoch', now() - wide.kept) - wide.width - 60;
        DELETE FROM dramatiq.summary WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM dramatiq.summary WHERE width = wide.width AND starts_at < expired LIMIT batch
        ));
        GET DIAGNOSTICS summaries = ROW_COUNT;
        DELETE FROM dramatiq.long_wait WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM dramatiq.long_wait WHERE width = wide.width AND starts_at < expired LIMIT batch
        ));
        GET DIAGNOSTICS waits = ROW_COUNT;
        more := more OR greatest(summaries, waits) >= batch;
    END LOOP;
    RETURN more;
END
$$;

-- Remove a tenant's name and keys from the history, once its jobs are gone. Its waits and thread time stay, with no
-- tenant, so that a period in which jobs waited does not come to look quiet. It reads every summary.
CREATE FUNCTION dramatiq.erase_from_history(of_tenant text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    -- A summary that is being made may have read the tenant's jobs.
    PERFORM pg_advisory_xact_lock(hashtext('dramatiq.summaries'), 0);
    UPDATE dramatiq.removed_attempt SET tenant = NULL WHERE tenant = of_tenant;
    UPDATE dramatiq.ended_wait SET tenant = NULL, concurrency_key = NULL WHERE tenant = of_tenant;
    UPDATE dramatiq.long_wait SET tenant = NULL, key_hash = NULL WHERE tenant = of_tenant;
    UPDATE dramatiq.summary SET tenants = nullif(tenants - of_tenant, '{}') WHERE tenants ? of_tenant;
END
$$;
