ALTER TABLE dramatiq.queue
    -- What the job counts for against a rate limit. NULL counts as 1.
    ADD cost integer,
    -- Set on a debounced job: the time past which no send can put it off, and when its message was sent.
    ADD due_by timestamptz,
    ADD last_sent_at timestamptz,
    -- Set on a job of a kind that takes batches: how many items it has, and how many a batch may have.
    ADD items integer,
    ADD batch_size integer;

-- For `dramatiq.send`, which has no actor to ask.
ALTER TABLE dramatiq.route ADD batch_size integer, ADD batch_wait interval;
