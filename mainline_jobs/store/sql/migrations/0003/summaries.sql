-- What one kind did in one queue in one period. Every moment is in one period of each `width`, which is in seconds.
-- Times are in seconds since 1970. A period in which the kind did nothing has no row.
CREATE TABLE dramatiq.summary (
    width integer,
    starts_at bigint,
    queue_name text COLLATE "C",
    kind text COLLATE "C",
    thread_seconds float8 NOT NULL,
    -- The thread seconds of workers whose heartbeats had stopped, and that may or may not have been alive.
    unheard_seconds float8 NOT NULL,
    -- Of the attempts that ended in the period: how long they took in all, how many they were, and how they ended.
    run_seconds float8 NOT NULL,
    ended integer NOT NULL,
    done integer NOT NULL,
    failed integer NOT NULL,
    -- Of the waits that ended in it: how many led to an attempt, how many were past the queue's max_wait, and the
    -- longest that is too brief for `long_wait`.
    started integer NOT NULL,
    late integer NOT NULL,
    brief_wait real,
    -- The tenants that held the most threads, each with its thread seconds and its starts.
    tenants jsonb,
    PRIMARY KEY (width, starts_at, queue_name, kind)
) WITH (fillfactor = 90);

-- The worst few waits that ended in each summary's period, of those longer than a second or the queue's max_wait.
CREATE TABLE dramatiq.long_wait (
    width integer NOT NULL,
    -- A hash of the job's concurrency key.
    key_hash integer,
    starts_at bigint NOT NULL,
    ready_at float8 NOT NULL,
    seconds float8 NOT NULL,
    -- The part of it in which no pause applied to the job.
    unchosen float8 NOT NULL,
    queue_name text COLLATE "C" NOT NULL,
    kind text COLLATE "C" NOT NULL,
    tenant text COLLATE "C"
);
ALTER TABLE dramatiq.long_wait REPLICA IDENTITY FULL;
CREATE INDEX long_wait_period ON dramatiq.long_wait (width, starts_at, ready_at);

-- Attempts whose job was removed before they had been summarised, and the endings of attempts that were stored too late
-- for their own summary. The next summary counts and deletes them.
CREATE TABLE dramatiq.removed_attempt (
    queue_name text COLLATE "C",
    kind text COLLATE "C",
    tenant text COLLATE "C",
    worker text,
    ready_at timestamptz,
    started_at timestamptz,
    ended_at timestamptz NOT NULL,
    ending text NOT NULL
);
ALTER TABLE dramatiq.removed_attempt REPLICA IDENTITY FULL;
CREATE INDEX removed_attempt_ended ON dramatiq.removed_attempt (ended_at);

-- Its one row has the span of time that the summaries cover. With no row, no job has been summarised or removed yet.
CREATE TABLE dramatiq.summarised (
    since timestamptz NOT NULL,
    until timestamptz PRIMARY KEY,
    -- The jobs that were claimed before `until` and were still running.
    running uuid[]
);

-- After an upgrade, the summaries start an hour back, or later if that hour has more than 50,000 attempts.
INSERT INTO dramatiq.summarised
SELECT second, second FROM date_trunc('second', greatest(
    now() - interval '1 hour',
    -- Anything earlier may have been pruned.
    (SELECT least(run_at, mtime) FROM dramatiq.queue WHERE state = 'done' ORDER BY mtime LIMIT 1),
    (SELECT mtime FROM dramatiq.queue WHERE state = 'done' ORDER BY mtime DESC OFFSET 50000 LIMIT 1),
    (SELECT ended_at FROM dramatiq.attempt ORDER BY ended_at DESC OFFSET 50000 LIMIT 1)
)) AS second
WHERE EXISTS (SELECT FROM dramatiq.queue);

-- For an attempt that a rescue ended: its worker's last heartbeat, after which it held no thread.
ALTER TABLE dramatiq.attempt ADD last_heard_at timestamptz;

CREATE INDEX CONCURRENTLY circumstance_pause ON dramatiq.circumstance (name, noted_at) WHERE sort LIKE '%paused';
