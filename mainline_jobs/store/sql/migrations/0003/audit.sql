-- What operators have done. Add no column that could hold a job's arguments, a payload or an error's text.
CREATE TABLE dramatiq.audit (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at timestamptz NOT NULL,
    who text NOT NULL,
    via text NOT NULL,
    action text NOT NULL,
    queue text,
    kind text,
    tenant text,
    job uuid,  -- If just one was named.
    name text,  -- Of a limit, a schedule, a signal, an event or a step.
    filter jsonb,  -- What else chose the jobs, such as their state.
    value text,  -- What was set, such as a budget.
    jobs bigint,  -- How many it changed. NULL for an action that is not about jobs.
    erased boolean NOT NULL DEFAULT false,  -- Whether an erasure has removed names from it.
    -- The batches of a change, and a program's repeats of an action, add to the entry that has their key.
    key uuid UNIQUE,
    last_call uuid NOT NULL,
    last_at timestamptz NOT NULL,
    times integer NOT NULL DEFAULT 1
);
CREATE INDEX audit_at ON dramatiq.audit (at);

-- The jobs that each entry changed. A row outlasts its job, so that it can tell who discarded that.
CREATE TABLE dramatiq.audit_job (
    job uuid,
    entry bigint,
    at timestamptz NOT NULL,  -- When the entry first reached the job.
    PRIMARY KEY (job, entry)
);
CREATE INDEX audit_job_at ON dramatiq.audit_job (at);
