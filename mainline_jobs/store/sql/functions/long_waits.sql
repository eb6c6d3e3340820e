-- Choosing which waits the history keeps. A wait's `unchosen` seconds are those in which no pause applied to the job.
-- Waits are ranked by those, so that a wait that an operator caused by pausing never hides one that nobody intended.

-- The names of the queues, kinds, tenants and named limits that have been paused at any time since then, and the kinds
-- of those limits.
CREATE FUNCTION dramatiq.paused_since(since timestamptz) RETURNS SETOF text
LANGUAGE sql STABLE AS $$
    WITH pause AS (
        SELECT name FROM dramatiq.paused
        UNION
        SELECT name FROM dramatiq.circumstance WHERE noted_at >= $1 AND right(sort, 7) = '_paused'
    )
    TABLE pause UNION SELECT kind FROM dramatiq.rate_rule WHERE limit_name IN (TABLE pause)
$$;

-- For how many seconds of `during` a pause applied to a job with this queue, kind and tenant.
CREATE FUNCTION dramatiq.seconds_paused(of_queue text, of_kind text, of_tenant text, during tstzrange) RETURNS float8
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT coalesce(sum(date_part('epoch', upper(part) - lower(part))), 0) FROM unnest((
            SELECT range_agg(tstzrange(least(since, until), until) * during)
            FROM (
                VALUES ('queue', of_queue), ('kind', of_kind), ('tenant', of_tenant)
                UNION SELECT 'limit', limit_name FROM dramatiq.rate_rule WHERE kind = of_kind COLLATE "default"
            ) AS its (scope, name), LATERAL (
                SELECT since, coalesce(until, 'infinity') FROM dramatiq.paused
                WHERE scope = its.scope AND name = its.name COLLATE "default"
                UNION ALL
                SELECT coalesce((
                    SELECT happened_at FROM dramatiq.circumstance
                    WHERE sort LIKE '%paused' AND name = ended.name AND sort = ended.sort AND began
                        AND noted_at < ended.noted_at
                    ORDER BY noted_at DESC LIMIT 1
                ), '-infinity'), happened_at
                FROM dramatiq.circumstance AS ended
                WHERE sort LIKE '%paused' AND name = its.name COLLATE "default" AND sort = its.scope || '_paused'
                    AND NOT began AND noted_at >= lower(during)
            ) AS pause (since, until)
        )) AS part
    );
END
$$;

-- Choose the waits to keep for each period, queue and kind: the worst wait of each of the five worst-served tenants, by
-- `unchosen` seconds; the longest wait; and the one that began first. It works out `unchosen` where that is NULL.
CREATE FUNCTION dramatiq.worst_waits(waits dramatiq.long_wait[]) RETURNS SETOF dramatiq.long_wait
LANGUAGE plpgsql STABLE STRICT AS $$
DECLARE
    paused text[] := ARRAY(
        SELECT dramatiq.paused_since(to_timestamp(min(ready_at))) FROM unnest(waits) WHERE unchosen IS NULL
    );
BEGIN
    RETURN QUERY
    WITH measured AS MATERIALIZED (
        SELECT width, key_hash, starts_at, ready_at, seconds, coalesce(unchosen, seconds - CASE
            WHEN ARRAY[queue_name, kind, tenant] && paused THEN dramatiq.seconds_paused(
                queue_name, kind, tenant, tstzrange(to_timestamp(ready_at), to_timestamp(ready_at + seconds))
            )
            ELSE 0
        END) AS unchosen, queue_name, kind, tenant
        FROM unnest(waits)
    ), of_tenant AS (
        SELECT *, row_number() OVER (
            PARTITION BY width, starts_at, queue_name, kind, tenant ORDER BY unchosen DESC, seconds DESC
        ) = 1 AS tenants_worst
        FROM measured
    ), ranked AS (
        SELECT *,
            tenants_worst AND row_number() OVER (period ORDER BY tenants_worst DESC, unchosen DESC, seconds DESC) <= 5
            OR row_number() OVER (period ORDER BY seconds DESC, tenants_worst DESC) = 1
            OR row_number() OVER (period ORDER BY ready_at, tenants_worst DESC) = 1 AS kept
        FROM of_tenant WINDOW period AS (PARTITION BY width, starts_at, queue_name, kind)
    )
    SELECT width, key_hash, starts_at, ready_at, seconds, unchosen, queue_name, kind, tenant FROM ranked WHERE kept;
END
$$;
