-- What one deploy declares: its queues, routes, limits and schedules. The catalog (declared_queue, route,
-- rate_rule and schedule) is derived from the declarations of the live workers.
CREATE TABLE dramatiq.declaration (
    digest text PRIMARY KEY,
    body jsonb NOT NULL,
    -- The age of the deploy, which a restart of one of its workers does not change.
    since timestamptz NOT NULL,
    -- Set while its first worker is still to come. Until then it counts without one.
    expected_until timestamptz
);

-- NULL for a worker of version 1, which writes to the catalog itself and is judged by the default timings.
ALTER TABLE dramatiq.worker ADD declaration text, ADD stale_after interval, ADD silent_after interval;

-- The transactions that may have left the catalog out of step. Writers only insert, so none waits for another.
CREATE TABLE dramatiq.catalog_change (transaction bigint PRIMARY KEY)
    WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 500, vacuum_truncate = false);

-- What is wrong with a process's groups, including those that never got as far as a row in `worker`.
CREATE TABLE dramatiq.trouble (
    process text PRIMARY KEY,
    host text NOT NULL,
    pid integer NOT NULL,
    groups json NOT NULL,
    -- The process repeats its report for as long as it is true.
    good_until timestamptz NOT NULL
);
