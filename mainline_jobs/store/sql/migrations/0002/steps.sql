-- What a job has done so far. `sort` is run, sleep, wait_for or call.
CREATE TABLE dramatiq.step (
    job uuid,
    sort text COLLATE "C",
    name text COLLATE "C",
    occurrence integer,
    -- The last claim to reach it, or 0 if the job has since waited elsewhere: a deploy may have removed the step.
    claim bigint NOT NULL,
    started_at timestamptz NOT NULL,
    -- When a sleep ends, or a wait times out.
    due_at timestamptz,
    ended_at timestamptz,
    -- done, timeout, or failed for a call with a child that is not done. NULL while the job waits in it.
    ending text,
    value json,
    PRIMARY KEY (job, sort, name, occurrence)
);
CREATE INDEX step_open ON dramatiq.step (job) WHERE ending IS NULL;

CREATE TABLE dramatiq.signal (
    job uuid,
    id uuid,
    number bigint GENERATED ALWAYS AS IDENTITY,
    name text COLLATE "C" NOT NULL,
    payload json NOT NULL,
    sent_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    taken boolean NOT NULL DEFAULT false,
    PRIMARY KEY (job, id)
);
CREATE INDEX signal_pending ON dramatiq.signal (job, name, number) WHERE NOT taken;

-- The children of each step.call. How one ended is copied here when its caller reads it or its row is removed.
CREATE TABLE dramatiq.called (
    job uuid,
    name text COLLATE "C",
    occurrence integer,
    position integer,
    child uuid NOT NULL,
    kind text NOT NULL,
    -- done, dead, cancelled or discarded.
    ending text,
    result json,
    error_type text,
    error text,
    -- Whether the caller's cancellation cancelled it, and it has not been retried since.
    cancelled_along boolean NOT NULL DEFAULT false,
    PRIMARY KEY (job, name, occurrence, position)
);
CREATE INDEX called_child ON dramatiq.called (child);

-- The edge's parent was sent by its child's step.call, so any ending meets it.
ALTER TABLE dramatiq.dependency ADD called boolean NOT NULL DEFAULT false;

CREATE TABLE dramatiq.progress (
    job uuid PRIMARY KEY,
    -- The claim and the count of its reports, so that a late write cannot replace a newer one.
    claim bigint NOT NULL,
    number bigint NOT NULL,
    done float8 NOT NULL,
    total float8,
    note text
) WITH (fillfactor = 50);
