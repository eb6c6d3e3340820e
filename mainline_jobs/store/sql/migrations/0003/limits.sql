-- Named limits, pauses that end by themselves, and one tenant's own limit.

-- A named limit has a row for each of its rules and each kind that shares it. A kind's own rate limits have no name.
-- A rule whose period is zero limits the jobs that run at once.
ALTER TABLE dramatiq.rate_rule
    ADD limit_name text NOT NULL DEFAULT '',
    DROP CONSTRAINT rate_rule_pkey,
    ADD PRIMARY KEY (kind, per_tenant, count, period, limit_name);

-- From now on `number` is the sum of the costs so far, this start's included. Until now each start has cost 1.
ALTER TABLE dramatiq.rate_start ADD cost integer NOT NULL DEFAULT 1;

-- Who holds a limit and who waits for it. Each change replaces the row by one with the next version, which is found
-- in one descent of the index even while an open transaction keeps the old ones from being vacuumed.
CREATE TABLE dramatiq.limit_state (
    subject text,
    version bigint,
    -- The jobs that may still be running. A job's end writes nothing here.
    running uuid[] NOT NULL,
    -- The kinds that wait their turn. `line_of` in functions/admission.sql reads it.
    line jsonb NOT NULL,
    PRIMARY KEY (subject, version)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000, vacuum_truncate = false);

-- NULL for a pause that lasts until it is resumed.
ALTER TABLE dramatiq.paused
    ADD until timestamptz,
    DROP CONSTRAINT paused_scope_check,
    ADD CONSTRAINT paused_scope_check CHECK (scope IN ('queue', 'kind', 'tenant', 'limit'));
CREATE INDEX CONCURRENTLY paused_until ON dramatiq.paused (until) WHERE until IS NOT NULL;

-- An operator's limit for one tenant, in place of the queue's tenant_limit.
CREATE TABLE dramatiq.tenant_limit (
    queue_name text,
    tenant text,
    most integer NOT NULL CHECK (most >= 1),
    PRIMARY KEY (queue_name, tenant)
);
