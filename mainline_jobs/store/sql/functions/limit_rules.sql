-- Which rules apply to a kind's jobs. Each limit is counted under a key, called its subject: the name of a named limit,
-- the kind for a `rate_limit`, or the kind and tenant for a `tenant_rate_limit`. Otherwise all three work alike.

-- The control characters keep the three sorts of subject apart, since no kind's name contains them.
CREATE FUNCTION dramatiq.rate_subject(kind text, tenant text, limit_name text DEFAULT '') RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN limit_name <> '' THEN E'\x1f' || limit_name WHEN tenant = '' THEN kind ELSE kind || E'\x1e' || tenant END
$$;

-- The rules on a kind's jobs for a tenant, or '' for none: those of every live deploy, and the caller's `own` in case
-- they are not stored yet. `count` is the most cost in any `period` seconds, or if that is 0, the most running jobs.
CREATE FUNCTION dramatiq.rules_of(of_kind text, tenant text, own jsonb)
RETURNS TABLE (subject text, limit_name text, per_tenant boolean, count integer, period float8)
LANGUAGE sql STABLE AS $$
    -- In the collation of the tables' indexes, and not that of the jobs' columns.
    SELECT dramatiq.rate_subject(of_kind, CASE WHEN per_tenant THEN tenant ELSE '' END, limit_name) COLLATE "default", *
    FROM (
        SELECT limit_name, per_tenant, count, date_part('epoch', period) FROM dramatiq.rate_rule
        WHERE kind = of_kind COLLATE "default"
        UNION
        SELECT coalesce(rule ->> 3, ''), (rule ->> 0)::boolean, (rule ->> 1)::integer, (rule ->> 2)::float8
        FROM jsonb_array_elements(own -> of_kind) AS rule
    ) AS rule
    WHERE tenant <> '' OR NOT per_tenant
$$;

-- The highest cost that some live deploy allows one of these jobs, or NULL if no rate applies.
CREATE FUNCTION dramatiq.largest_cost(kind text, tenant text DEFAULT '', own jsonb DEFAULT NULL) RETURNS integer
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT max(count) FROM dramatiq.rules_of(kind, coalesce(tenant, ''), own) WHERE period > 0 GROUP BY subject ORDER BY 1 LIMIT 1);
END
$$;

-- The part of `reconcile` that derives the rules. A kind obeys the limits of every live deploy. A deploy that `migrate`
-- has only announced adds its new named limits, so that older workers obey them from the first send on.
CREATE FUNCTION dramatiq.reconcile_rules(deploys dramatiq.deploy[], may_forget boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    WITH limited AS MATERIALIZED (
        SELECT route.*, value -> 'limit' ->> 'name' AS limit_name, value -> 'limit' -> 'rules' AS rules,
            serves IS NOT NULL AS is_live
        FROM unnest(deploys) AS deploy, jsonb_each(body -> 'routes'), jsonb_populate_record(NULL::dramatiq.route, value) AS route
        WHERE value ?| '{rate_count, tenant_rate_count, limit}'
    ), named AS (
        SELECT DISTINCT limit_name, (rule ->> 0)::integer AS count, (rule ->> 1)::interval AS period
        FROM limited, jsonb_array_elements(rules) AS rule
        WHERE is_live OR limit_name NOT IN (SELECT limit_name FROM limited WHERE is_live AND limit_name IS NOT NULL)
    ), wanted AS (
        SELECT kind, rule.*, '' AS limit_name FROM limited, LATERAL (
            VALUES (false, rate_count, rate_period), (true, tenant_rate_count, tenant_rate_period)
        ) AS rule (per_tenant, count, period)
        WHERE is_live AND count IS NOT NULL
        UNION ALL
        SELECT kind, false, count, period, limit_name FROM limited JOIN named USING (limit_name)
    ), withdrawn AS (
        DELETE FROM dramatiq.rate_rule
        WHERE may_forget AND (kind, per_tenant, count, period, limit_name) NOT IN (TABLE wanted)
    )
    INSERT INTO dramatiq.rate_rule TABLE wanted ON CONFLICT DO NOTHING;
END
$$;
