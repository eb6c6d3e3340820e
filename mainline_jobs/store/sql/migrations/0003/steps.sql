-- New values of a step's `sort`: wait_for_any, wait_for_event, timer (an asyncio timeout), backoff (the wait before a
-- step's next try) and cancel (a cancellation that came between steps). New values of its `ending`: cancelled,
-- rolled_back and abandoned (by the job's own code). A step of any sort may now have failed.
ALTER TABLE dramatiq.step
    -- Each job has one counter, which numbers its steps' beginnings (`began`) and endings (`position`) in the order in
    -- which the job saw them.
    ADD began bigint,
    ADD position bigint,
    -- Digests of its function and arguments, by which a replay notices that it has reached another call.
    ADD inputs text,
    -- What a failed step raises in every later run.
    ADD error json,
    -- The signals that a wait_for_any waits for.
    ADD signals text[] COLLATE "C",
    -- For a backoff, how many times its step has failed.
    ADD tries integer;
-- The open waits for events. The `coalesce` keeps a query for them from using the index step_open.
CREATE INDEX CONCURRENTLY step_awaited_event ON dramatiq.step (name) WHERE coalesce(ending, sort) = 'wait_for_event';

-- The child is part of its caller's clean-up, so it is not cancelled with it.
ALTER TABLE dramatiq.called ADD cleanup boolean NOT NULL DEFAULT false;

-- A step's latest failures, whether or not the job went on from them.
CREATE TABLE dramatiq.step_failure (
    job uuid,
    name text COLLATE "C",
    occurrence integer,
    claim bigint,
    number integer,
    failed_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    error_type text NOT NULL,
    error text NOT NULL,
    traceback text NOT NULL,
    PRIMARY KEY (job, name, occurrence, claim, number)
);

-- `seen` is whether its job has looked for signals since it came. `trace` is its sender's trace context.
ALTER TABLE dramatiq.signal ADD seen boolean NOT NULL DEFAULT false, ADD trace json;

CREATE TABLE dramatiq.event (
    name text COLLATE "C" PRIMARY KEY,
    payload json NOT NULL,
    trace json,
    set_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- Whether its waiters have been looked for since it was committed.
    announced boolean NOT NULL DEFAULT false
);
CREATE INDEX event_set ON dramatiq.event (set_at);
CREATE INDEX event_unannounced ON dramatiq.event (set_at) WHERE NOT announced;

-- Always empty: a transaction that inserts here cannot commit.
CREATE TABLE dramatiq.must_roll_back (step text NOT NULL);
ALTER TABLE dramatiq.must_roll_back REPLICA IDENTITY FULL;

ALTER TABLE dramatiq.queue
    -- The job has steps and was cancelled, so it runs once more, to get Cancelled at a step and to compensate.
    ADD cancelling boolean NOT NULL DEFAULT false,
    -- Workers of a schema version below this would misread the job, so they do not claim it.
    ADD min_version smallint;

-- NULL for a worker of version 2.
ALTER TABLE dramatiq.worker ADD version smallint;
