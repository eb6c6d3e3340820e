-- A job to send. Types are installed in the order of their files, and outcomes.sql has one that holds this.
CREATE TYPE dramatiq.new_job AS (
    id uuid, queue text, kind text, priority integer, message text,
    delay float8, run_at timestamptz, unique_key text, concurrency_key text, tenant text,
    -- Its parents' ids.
    after json,
    -- For a group's callback, the id of the message that this job was copied from.
    copy_of uuid,
    cost integer, idempotency_key text,
    -- If it is debounced, `delay` is the quiet period, and this the most seconds that it may wait.
    at_most float8,
    -- If its kind takes batches, `delay` is the longest wait for one.
    items integer, batch_size integer,
    min_version smallint
);
