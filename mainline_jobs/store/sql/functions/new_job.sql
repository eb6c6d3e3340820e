-- A job to send. It has a file of its own because types are installed in the order of their files, and a type in
-- outcomes.sql contains it.
CREATE TYPE dramatiq.new_job AS (
    id uuid, queue text, kind text, priority integer, message text,
    delay float8, run_at timestamptz, unique_key text, concurrency_key text, tenant text,
    -- Its parents' ids.
    after json,
    -- For a group's callback, the id of the message that this job was copied from.
    copy_of uuid,
    cost integer, idempotency_key text,
    -- For a debounced send, the most seconds that it may wait. `delay` is then its quiet period.
    at_most float8,
    -- For a send to a batch. `delay` is then the batch's longest wait.
    items integer, batch_size integer,
    min_version smallint
);
