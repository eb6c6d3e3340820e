-- Runs on dramatiq-pg's own schema, whether that was just built or has been in use.

CREATE TABLE dramatiq.migration (
    version integer PRIMARY KEY,
    applied_at timestamptz NOT NULL DEFAULT now()
);
INSERT INTO dramatiq.migration (version) VALUES (1);

-- Why a queued job cannot be claimed yet: its run time, its parents, its turn at a concurrency key, or
-- the lack of a route. Held jobs are outside the ready index, so a claim never reads past them.
CREATE TYPE dramatiq.hold AS ENUM ('time', 'parents', 'key', 'route');

-- Every update would have to maintain this index; the partial ones that follow replace it.
DROP INDEX IF EXISTS dramatiq.queue_state_mtime_idx;

ALTER TABLE dramatiq.queue
    -- jsonb reorders keys, rewrites numbers and refuses NUL.
    ALTER message TYPE json,
    ALTER result TYPE json,
    -- Names lead the indexes, and comparing them by a language's rules is many times slower.
    ALTER queue_name TYPE text COLLATE "C",
    -- The last change of state, and so the end of a finished job. The stock default is wrong outside UTC.
    ALTER mtime SET DEFAULT now(),
    ADD sent_at timestamptz NOT NULL DEFAULT now(),
    ADD run_at timestamptz NOT NULL DEFAULT now(),
    -- The first run_at, once a retry or a release has moved that on.
    ADD scheduled_at timestamptz,
    ADD started_at timestamptz,
    -- Set exactly while the job is running. An outcome counts only if it carries this number.
    ADD claim bigint,
    ADD priority integer NOT NULL DEFAULT 0,
    -- The attempt that is running, or comes next. Crashes, snoozes and hand-backs leave it alone.
    ADD attempt integer NOT NULL DEFAULT 1,
    ADD hold dramatiq.hold,
    ADD crashes smallint NOT NULL DEFAULT 0,
    ADD cancelled boolean NOT NULL DEFAULT false,
    -- Claimed before a thread was free, so a crash may have come before it started.
    ADD ahead boolean NOT NULL DEFAULT false,
    ADD never_ahead boolean NOT NULL DEFAULT false,
    ADD kind text COLLATE "C",
    ADD worker text,
    -- What it died of, or will retry after. Copied from the attempt, so that a filter needs no join.
    ADD error_type text COLLATE "C",
    -- Cleared when the job starts, which frees the key.
    ADD unique_key text COLLATE "C",
    ADD concurrency_key text COLLATE "C",
    -- Vacuum after a fixed number of dead rows, not a share of the table: the history makes the table
    -- large while the churn is all at the head of the ready index. The room left in each page lets a
    -- job's next version stay beside the last.
    SET (
        fillfactor = 80,
        autovacuum_vacuum_scale_factor = 0.01,
        autovacuum_vacuum_threshold = 5000,
        autovacuum_vacuum_cost_delay = 1,
        autovacuum_vacuum_cost_limit = 1000,
        autovacuum_analyze_scale_factor = 0.05,
        vacuum_index_cleanup = on,
        -- Truncating takes a lock that would stop every queue.
        vacuum_truncate = false
    );

-- Each attempt that did not end in done. A done job's last attempt is in its own row.
CREATE TABLE dramatiq.attempt (
    message_id uuid NOT NULL,
    claim bigint NOT NULL,
    attempt integer NOT NULL,
    queue_name text NOT NULL,
    kind text NOT NULL,
    worker text,
    ready_at timestamptz,
    started_at timestamptz,
    ended_at timestamptz NOT NULL,
    ending text NOT NULL,
    error_type text,
    error text,
    traceback text,
    PRIMARY KEY (message_id, claim)
);
CREATE INDEX attempt_ended ON dramatiq.attempt (ended_at);

-- One row for each live group.
CREATE TABLE dramatiq.worker (
    id text PRIMARY KEY,
    queue_name text NOT NULL,
    host text NOT NULL,
    pid integer NOT NULL,
    budget integer NOT NULL,
    metrics_address text,
    -- Kind to queue, for every kind that the worker knows.
    routes jsonb NOT NULL,
    started_at timestamptz NOT NULL DEFAULT now(),
    heartbeat_at timestamptz NOT NULL DEFAULT now(),
    -- Its backends' pids. NULL behind a pooler, where they prove nothing.
    sessions integer[],
    -- Rises with each reconnect, which shuts out a claim still under way on the old connection.
    epoch integer NOT NULL DEFAULT 1,
    stuck integer NOT NULL DEFAULT 0,
    stopping boolean NOT NULL DEFAULT false,
    -- Left by a process that is exiting with jobs still running: their outcomes, for once it is gone.
    last_outcomes json
) WITH (fillfactor = 30, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 500);

-- The registry as the workers last published it, for stock producers and for tools without the app.
CREATE TABLE dramatiq.declared_queue (
    name text PRIMARY KEY,
    budget integer NOT NULL,
    fleet_limit integer,
    max_wait interval
);
CREATE TABLE dramatiq.route (
    kind text PRIMARY KEY,
    queue_name text NOT NULL,
    priority integer NOT NULL,
    rate_count integer,
    rate_period interval
);

CREATE TABLE dramatiq.paused (
    scope text CHECK (scope IN ('queue', 'kind')),
    name text,
    since timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (scope, name)
);
CREATE TABLE dramatiq.budget_override (
    queue_name text PRIMARY KEY,
    budget integer NOT NULL CHECK (budget >= 1)
);

CREATE TABLE dramatiq.schedule (
    kind text PRIMARY KEY,
    queue_name text NOT NULL,
    -- cron and timezone, or every (in seconds), and catch_up.
    spec jsonb NOT NULL,
    next_tick timestamptz NOT NULL,
    last_tick timestamptz,
    last_job uuid
);

-- An edge is 'check' when it is new or its parent has finished, until the child's queue has looked at it.
CREATE TABLE dramatiq.dependency (
    child uuid,
    parent uuid,
    queue_name text NOT NULL,
    status text NOT NULL DEFAULT 'check' CHECK (status IN ('check', 'wait', 'met')),
    -- A parent that is not in the table was done and removed if this is set, and is yet to be sent if not.
    maybe_pruned boolean NOT NULL,
    PRIMARY KEY (child, parent)
);
CREATE INDEX dependency_parent ON dramatiq.dependency (parent);
CREATE INDEX dependency_unmet ON dramatiq.dependency (child) WHERE status <> 'met';
-- Not deduplicated, here and wherever a claim reads: a merged entry stays live while any of its rows does,
-- and every read fetches the dead ones again.
CREATE INDEX dependency_to_check ON dramatiq.dependency (queue_name) WITH (deduplicate_items = off)
    WHERE status = 'check';

-- A send that matched a waiting job's unique key, so that `after` its message means after that job.
CREATE TABLE dramatiq.duplicate (
    message_id uuid PRIMARY KEY,
    job uuid NOT NULL,
    sent_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX duplicate_sent ON dramatiq.duplicate (sent_at);

-- A concurrency key that may be free, or have a new job waiting for it. Senders only ever insert here,
-- so a caller's open transaction blocks nobody.
CREATE TABLE dramatiq.changed_key (
    queue_name text NOT NULL,
    kind text NOT NULL,
    key text NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000, vacuum_truncate = false);
CREATE INDEX changed_key_queue ON dramatiq.changed_key (queue_name) WITH (deduplicate_items = off);

-- The latest starts of each rate-limited kind, as many as its limit.
CREATE TABLE dramatiq.rate_start (
    kind text,
    number bigint,
    started_at timestamptz NOT NULL,
    PRIMARY KEY (kind, number)
);

-- How many jobs of a Dramatiq group must still finish before its completion callbacks are sent.
CREATE TABLE dramatiq.barrier (
    key text PRIMARY KEY,
    remaining integer NOT NULL
);
