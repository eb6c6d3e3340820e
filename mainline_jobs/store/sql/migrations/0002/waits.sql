-- When a job that had started was handed back, or when it was moved. It keeps its place, and so its run_at.
ALTER TABLE dramatiq.queue ADD ready_again_at timestamptz;

-- When each thing that bears on waits began or ended: pauses, limits, groups and deploys. Writers only insert.
-- Nothing is known of the time before the first row.
CREATE TABLE dramatiq.circumstance (
    sort text NOT NULL,
    -- The queue, kind or tenant that it applies to, a group's id, or a deploy's digest.
    name text,
    -- A limit, or a group's budget.
    amount integer,
    period interval,
    queue_name text,
    deploy text,
    kinds text[],
    began boolean,
    happened_at timestamptz,
    noted_at timestamptz NOT NULL
);
ALTER TABLE dramatiq.circumstance REPLICA IDENTITY FULL;
CREATE INDEX circumstance_noted ON dramatiq.circumstance (noted_at);

-- Only a new database has the triggers from this moment. In an upgrade they come later, and write the first row.
INSERT INTO dramatiq.circumstance (sort, noted_at)
SELECT 'recording', now() FROM dramatiq.migration WHERE version = 1 AND applied_at = now();

-- Waits that ended with no attempt, in a cancel, a discard or a move. One row stands for a batch of one kind,
-- and describes the job that had waited longest.
CREATE TABLE dramatiq.ended_wait (
    queue_name text COLLATE "C" NOT NULL,
    kind text COLLATE "C" NOT NULL,
    tenant text COLLATE "C",
    concurrency_key text COLLATE "C",
    ready_at timestamptz NOT NULL,
    ended_at timestamptz NOT NULL,
    -- How many of the batch were past the queue's max_wait.
    late integer NOT NULL
);
ALTER TABLE dramatiq.ended_wait REPLICA IDENTITY FULL;
CREATE INDEX ended_wait_ended ON dramatiq.ended_wait (ended_at);
